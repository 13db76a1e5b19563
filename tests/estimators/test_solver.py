"""Tests of the solver's components, run as plain Python on one spot."""

import numpy as np
import pytest

from streamloc.backends.cpu.linear_algebra import (
    compute_inverse_diagonal,
    eliminate_forward,
    get_slot,
    substitute_backward,
)
from streamloc.noise.poisson import Poisson
from streamloc.noise.weighted import Weighted
from streamloc.psf.airy import Airy
from streamloc.psf.elliptical import Elliptical, RotatedElliptical
from streamloc.psf.gaussian import Gaussian, GaussianProfile
from streamloc.psf.model import TABLE_SLOTS

PSF = Gaussian(1.3, 100.0, 3.0, 3.5)


def compute_image_and_jacobian(psf, parameters):
    tables, jacobians = np.empty(TABLE_SLOTS), np.empty((7, 7, psf.count_parameters()))
    psf.prepare_box(parameters, 7, 7, tables)
    image = [psf.evaluate_pixel(parameters, tables, x, y, jacobians[y, x]) for y, x in np.ndindex(7, 7)]
    return np.array(image), jacobians.reshape(49, -1)


@pytest.mark.parametrize("psf", [PSF, GaussianProfile(PSF), Elliptical(*PSF), RotatedElliptical(*PSF), Airy(*PSF)])
def test_jacobians_match_finite_differences(psf):
    parameters = np.array([900, 3.2, 1.4, 3.9, 0.4, -0.5])[: psf.count_parameters()]
    jacobian = compute_image_and_jacobian(psf, parameters)[1]
    for derivatives, step in zip(jacobian.T, np.diag(0.005 * parameters), strict=True):
        difference = (
            compute_image_and_jacobian(psf, parameters + step)[0]
            - compute_image_and_jacobian(psf, parameters - step)[0]
        )
        np.testing.assert_allclose(derivatives, difference / (2 * step.sum()), atol=2e-3 * abs(derivatives).max())


@pytest.mark.parametrize("observed", [-5.0, 0.0, 17.0, 400.0])
@pytest.mark.parametrize("noise", [Poisson(2.0, 3.0), Weighted(2.0, 3.0)])
def test_noise_model_derivative_matches_finite_difference(noise, observed):
    cost_decrease = noise.compute_pixel_cost(observed, 19.9)[0] - noise.compute_pixel_cost(observed, 20.1)[0]
    assert noise.compute_pixel_cost(observed, 20.0)[1:] == pytest.approx((cost_decrease / 0.2, 1 / 43), rel=1e-2)


@pytest.mark.parametrize("sigma", [0.9, 1.35, 2.5])
def test_width_prior_derivative_matches_finite_difference(sigma):
    cost_decrease = PSF.evaluate_shape_prior(sigma - 0.002)[0] - PSF.evaluate_shape_prior(sigma + 0.002)[0]
    assert PSF.evaluate_shape_prior(sigma)[1] == pytest.approx(cost_decrease / 0.004, rel=1e-2)


@pytest.mark.parametrize("n", [1, 3, 5])
def test_linear_algebra_matches_numpy(n):
    rng = np.random.default_rng(n)
    basis, rhs = rng.normal(size=(n, 20)), rng.normal(size=n)
    matrix = basis @ basis.T
    system, solution, diagonal = np.full(n * (n + 1), np.nan), np.empty(n), np.empty(n)
    for i, j in zip(*np.triu_indices(n, m=n + 1), strict=True):
        system[get_slot(n, i, j)] = np.c_[matrix, rhs][i, j]
    eliminate_forward(system, n)
    substitute_backward(system, n, solution)
    compute_inverse_diagonal(system, n, diagonal)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, rhs), rtol=1e-5)
    np.testing.assert_allclose(diagonal, np.diag(np.linalg.inv(matrix)), rtol=1e-5)

"""The exact likelihood of an EMCCD pixel: Poisson photons, gamma-distributed gain and Gaussian read noise.

Where most pixels receive no photon, a pixel's value shows whether it received one, and the excess noise nearly vanishes
(Chao et al. 2013). With the value x and the read noise σ in photons, the density of x for μ expected photons is

    exp(−μ) × g(x) × (r + μ I₁(2√z) ÷ √z),    z = μ x⁺

g is the density for one photon, r the likelihood ratio of no photon to one, and x⁺ the expected charge before read
noise. The formula is exact up to two photons. For more, its error is of order (σ ÷ x)².
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamloc.core.camera import Camera
from streamloc.noise.model import MASKED_PEDESTAL
from streamloc.simd import Lanes, exp_of_negative, inlined, log, maximum, minimum, sqrt, where

MIN_EM_GAIN = 20  # below this, the gain register's output is not gamma-distributed
READ_NOISE_RANGE = (0.01, 0.35)  # photons; above the upper limit, single photons cannot be distinguished from noise
MIN_EXPECTED_PHOTONS = 2e-3


class Emccd(NamedTuple):
    """The read noise in photons, and the coefficients of a rational fit to a pixel's inverse Fisher information."""

    read_noise: float
    excess_reduction: float
    linear_coefficient: float
    quadratic_coefficient: float
    variance_floor: float

    @staticmethod
    def supports_camera(camera: Camera) -> bool:
        return camera.em_gain >= MIN_EM_GAIN and camera.maps is None and camera.dark_variance < READ_NOISE_RANGE[1] ** 2

    @classmethod
    def from_camera(cls, camera: Camera) -> Emccd:
        return _fit_variance_model(max(camera.dark_variance**0.5, READ_NOISE_RANGE[0]))

    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        mean = maximum(expected, MIN_EXPECTED_PHOTONS)
        t = maximum(observed * (1 / self.read_noise) - self.read_noise, -5.0)
        mills = _compute_inverse_mills_ratio(t)
        charge = self.read_noise * (t + mills)
        root = sqrt(mean * charge)
        i0, i1 = _compute_scaled_bessels(root)
        odds = mills * (1 / self.read_noise)
        mixture = odds * exp_of_negative(-2.0 * root) + mean * i1
        root_difference = (mean - charge) / (sqrt(mean) + sqrt(charge))
        cost = root_difference * root_difference - log(mixture / _compute_max_likelihood(charge, odds))
        valid = expected < 0.5 * MASKED_PEDESTAL
        return where(valid, cost, 0.0), where(valid, i0 / mixture - 1.0, 0.0), 1.0 / _compute_variance(self, mean)

    def get_min_expected(self) -> float:
        return MIN_EXPECTED_PHOTONS


@lru_cache
def _fit_variance_model(read_noise: float) -> Emccd:
    """Fit the coefficients of `_compute_variance` to the numerically integrated Fisher information."""
    from scipy.optimize import least_squares
    from scipy.special import ive, log_ndtr

    mean = np.geomspace(0.01, 20, 24)[:, None]
    x = read_noise * np.sinh(np.linspace(-2.5, np.arcsinh(80 / read_noise), 1500))
    t = x / read_noise - read_noise
    mills = np.exp(-0.5 * t * t - log_ndtr(t)) / np.sqrt(2 * np.pi)
    root = np.sqrt(mean * read_noise * (t + mills))
    mixture = mills / read_noise * np.exp(-2 * root) + mean * ive(1, 2 * root) / root
    density = mixture * np.exp(2 * root - mean - x + read_noise**2 / 2 + log_ndtr(t))
    information = np.trapezoid(density * (ive(0, 2 * root) / mixture - 1) ** 2, x)
    fit = least_squares(
        lambda p: _compute_variance(Emccd(read_noise, *p), mean[:, 0]) * information - 1,
        (0.5, 0.5, 0.1, 0.01),
        bounds=((-5, 0, 0, 0), (1, 10, 10, 1)),
    )
    return Emccd(read_noise, *map(float, fit.x))


@inlined
def _compute_variance(noise: Emccd, mean: Lanes) -> Lanes:
    """Return the inverse Fisher information of a pixel with `mean` expected photons."""
    return (
        mean
        * (
            2.0
            - noise.excess_reduction / (1.0 + mean * (noise.linear_coefficient + mean * noise.quadratic_coefficient))
        )
        + noise.variance_floor
    )


@inlined
def _compute_max_likelihood(charge: Lanes, odds: Lanes) -> Lanes:
    """Return the approximate maximum over μ of exp(−μ − x⁺) × (r + μ I₁(2√z) ÷ √z), for x⁺ = `charge` and r = `odds`.

    It makes the cost half a deviance, and does not affect a fit. The first term is the maximum if it is at μ = 0.
    """
    interior = (1.0 + 1.4 * minimum(odds, 1.0)) / sqrt(math.e**2 + 4 * math.pi * charge)
    return maximum(odds / (1.0 + charge), interior)


@inlined
def _compute_inverse_mills_ratio(t: Lanes) -> Lanes:
    """Return the standard normal PDF divided by its CDF, for `t` > −5."""
    a = abs(t)
    u = 1.0 / (1.0 + 0.25 * a)
    # The Mills ratio: the upper tail's probability at `a`, divided by the density there.
    mills = u * (0.2634378 + u * (0.1262114 + u * (0.6861834 + u * (-0.6084530 + u * (0.8547900 + u * -0.0688272)))))
    density = 0.39894228 * exp_of_negative(-0.5 * a * a)
    return where(t < 0.0, 1.0 / mills, density / (1.0 - density * mills))


@inlined
def _compute_scaled_bessels(root: Lanes) -> tuple[Lanes, Lanes]:
    """Return I₀(2 root) and I₁(2 root) ÷ root, both multiplied by exp(−2 root)."""
    z = minimum(root * root, 9.0)
    i0 = i1 = 1.0 + 0.0 * z
    for k in range(10, 0, -1):
        i0, i1 = 1.0 + i0 * z * (1 / (k * k)), 1.0 + i1 * z * (1 / (k * k + k))
    scale, u = exp_of_negative(-2.0 * root), 1.0 / (16.0 * maximum(root, 3.0))
    prefactor = sqrt(1.27323954 * u)
    asymptotic_i0 = prefactor * (1.0 + u * (1.0 + u * (4.5 + u * (37.5 + u * 700.0))))
    asymptotic_i1 = prefactor * 16.0 * u * (1.0 - u * (3.0 + u * (7.5 + u * (52.5 + u * 900.0))))
    return where(root < 3.0, i0 * scale, asymptotic_i0), where(root < 3.0, i1 * scale, asymptotic_i1)

"""Elliptical Gaussian fits to each plane of a measured PSF."""

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.bivariate import ELLIPSE_SLOTS, PIXEL_VARIANCE, evaluate_ellipse, fill_ellipse

Floats = NDArray[np.float64]

FRACTION, CENTER_X, CENTER_Y, XX, XY, YY = range(6)
MAX_ITERATIONS, MAX_RELATIVE_STEP, TOLERANCE = 40, 0.3, 1e-3


def crop_center(images: NDArray[np.floating], size: int) -> Floats:
    """Return the central `size` × `size` pixels of each of `images`, zero-padded if they are smaller."""
    margin = (size - images.shape[-1]) // 2
    if margin > 0:
        return np.pad(images.astype(float), [(0, 0)] * (images.ndim - 2) + [(margin, margin)] * 2)
    return images[..., -margin : size - margin, -margin : size - margin].astype(float)


def fit_ellipses(planes: NDArray[np.floating], box_size: int, background: float = 0.01) -> Floats:
    """Return one row per plane: the fraction of the photons, the centre's offset, and the covariance, in pixels.

    No real PSF is Gaussian, so the result depends on `box_size` and on `background`, which is per pixel and relative to
    the emitter's photons. The covariance includes PIXEL_VARIANCE.
    """
    observed = np.maximum(crop_center(planes, box_size), 0).reshape(len(planes), -1) + background
    parameters = np.zeros((7, len(planes), 1))
    parameters[FRACTION] = np.maximum((observed - background).sum(axis=1, keepdims=True), 1e-6)
    parameters[-1] = background
    parameters[[XX, YY]] = np.clip(
        parameters[FRACTION] / (2 * np.pi * observed.max(axis=1, keepdims=True)), 0.5, box_size
    )
    active = np.arange(len(planes))
    for _ in range(MAX_ITERATIONS):
        current = parameters[:, active]
        expected, jacobian = _linearize_ellipses(current, box_size)
        weighted = jacobian / (expected + current[-1])[:, None]
        fisher = (weighted @ jacobian.transpose(0, 2, 1)) * (1 + 1e-3 * np.eye(7)) + 1e-12 * np.eye(7)
        step = np.linalg.solve(fisher, weighted @ (observed[active] - expected - current[-1])[:, :, None]).transpose(
            1, 0, 2
        )
        scale = np.sqrt(current[XX] * current[YY])
        step_size = (
            abs(step)
            / np.stack([current[FRACTION], scale**0.5, scale**0.5, current[XX], scale, current[YY], current[-1]])
        ).max(0)
        current += step / np.maximum(step_size / MAX_RELATIVE_STEP, 1)
        current[[XX, YY]] = np.clip(current[[XX, YY]], 2 * PIXEL_VARIANCE, box_size**2)
        current[XY] = np.clip(current[XY], *np.multiply.outer((-0.95, 0.95), np.sqrt(current[XX] * current[YY])))
        parameters[:, active] = current
        if not len(active := active[step_size[:, 0] > TOLERANCE]):
            break
    return parameters[:-1, :, 0].T


def _linearize_ellipses(ellipses: Floats, box_size: int) -> tuple[Floats, Floats]:
    """Return each plane's model image and Jacobian. `ellipses` has shape (parameters, planes, 1)."""
    rows, columns = np.indices((box_size, box_size), np.float32).reshape(2, -1)
    tables = np.empty((ELLIPSE_SLOTS, *ellipses.shape[1:]), np.float32)
    fill_ellipse(tables, *(ellipses[[CENTER_X, CENTER_Y]] + box_size / 2), *ellipses[[XX, XY, YY]])
    fraction, *slopes = evaluate_ellipse(tables, columns, rows)
    expected = ellipses[FRACTION] * fraction
    return expected, np.stack([fraction, *(expected * slope for slope in slopes), np.ones_like(expected)], axis=1)


def compute_gaussian_mismatch(
    planes: NDArray[np.floating], ellipses: Floats, box_size: int, background: float
) -> tuple[Floats, Floats]:
    """Return two measures, per plane, of the mismatch between the Gaussians `ellipses` and the real PSF `planes`.

    The first is the true displacement in z per unit of a fit's step: the fit's steps and its z error are too small by
    this factor. The second is the deviance that the mismatch adds, divided by the spot's squared significance.
    """
    observed = np.maximum(crop_center(planes, box_size), 0).reshape(len(planes), -1)
    expected, jacobian = _linearize_ellipses(ellipses.T[:, :, None], box_size)
    offset = np.maximum((observed - expected).mean(axis=1, keepdims=True), 0)
    weight = 1 / (expected + offset + background)
    z_derivative = np.einsum("zk,zkp->zp", np.gradient(ellipses, axis=0), jacobian[:, :-1])
    fit_jacobian = np.concatenate([jacobian[:, [FRACTION, CENTER_X, CENTER_Y, -1]], z_derivative[:, None]], axis=1)
    weighted = fit_jacobian * weight[:, None]
    inverse = np.linalg.pinv(weighted @ fit_jacobian.transpose(0, 2, 1))
    response = np.einsum("zk,zkp,zp->z", inverse[:, -1], weighted, np.gradient(observed, axis=0))
    excess_deviance = (
        ((observed - expected - offset) ** 2 * weight).sum(axis=1)
        * inverse[:, FRACTION, FRACTION]
        / ellipses[:, FRACTION] ** 2
    )
    return 1 / response.clip(0.5, 1.5), excess_deviance


def compute_axis_sigmas(xx: Floats, xy: Floats, yy: Floats, angle: float | Floats) -> tuple[Floats, Floats]:
    """Return the sigmas parallel and perpendicular to `angle`, which is in radians from +x towards +y."""
    mean, half_difference = (xx + yy) / 2 - PIXEL_VARIANCE, (xx - yy) / 2 * np.cos(2 * angle) + xy * np.sin(2 * angle)
    return np.sqrt(np.maximum(mean + half_difference, 0)), np.sqrt(np.maximum(mean - half_difference, 0))


def compute_astigmatism_angle(ellipses: Floats) -> float:
    """Return the angle in radians of the axis of astigmatism that is nearest to x."""
    elongation = (ellipses[:, XX] - ellipses[:, YY] + 2j * ellipses[:, XY]) / (ellipses[:, XX] + ellipses[:, YY])
    return float(np.angle(np.sum(elongation**2))) / 4

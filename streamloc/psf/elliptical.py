"""Gaussians with covariance SHAPE² × [[1 + e, d], [d, 1 − e]], where e is ELONGATION_XY and d is ELONGATION_DIAGONAL.

SHAPE is thus the root mean square of the two widths, and e and d are the elongation that the shape test
measures: (σ₁² − σ₂²) ÷ (σ₁² + σ₂²), along the axes and along the diagonals.
"""

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.bivariate import PIXEL_VARIANCE, evaluate_ellipse, fill_ellipse
from streamloc.psf.ellipses import Floats, compute_axis_sigmas
from streamloc.psf.gaussian import X_PROFILE, Y_PROFILE, Gaussian, apply_gaussian_step, fill_profile, load_profile
from streamloc.psf.model import EXTRA, PHOTONS, SHAPE, X, Y
from streamloc.simd import Lanes, Slots, clip, inlined, load, maximum, sqrt, store

ELONGATION_XY, ELONGATION_DIAGONAL = EXTRA, EXTRA + 1
MAX_ELONGATION = 0.9  # an axis ratio of 4.4
MAX_ELONGATION_STEP = 0.3
# Index into the tables, after both profiles: each width ÷ SHAPE, then each width's derivative in ELONGATION_XY.
_SCALE_SLOTS = 3 * 2 * Y_PROFILE


class Elliptical(Gaussian):
    """A Gaussian with separate widths along x and y, integrated over each pixel."""

    def count_parameters(self) -> int:
        return 5

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        sigma = load(emitter, SHAPE)
        x_scale = sqrt(1.0 + load(emitter, ELONGATION_XY))
        y_scale = sqrt(1.0 - load(emitter, ELONGATION_XY))
        fill_profile(tables, X_PROFILE, columns, load(emitter, X), sigma * x_scale)
        fill_profile(tables, Y_PROFILE, rows, load(emitter, Y), sigma * y_scale)
        store(tables, _SCALE_SLOTS, x_scale)
        store(tables, _SCALE_SLOTS + 1, y_scale)
        store(tables, _SCALE_SLOTS + 2, 0.5 * sigma / x_scale)
        store(tables, _SCALE_SLOTS + 3, -0.5 * sigma / y_scale)

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        x_profile, x_slope, x_dsigma = load_profile(tables, X_PROFILE + column)
        y_profile, y_slope, y_dsigma = load_profile(tables, Y_PROFILE + row)
        row_photons, column_photons = load(emitter, PHOTONS) * y_profile, load(emitter, PHOTONS) * x_profile
        dsigma_x, dsigma_y = row_photons * x_dsigma, column_photons * y_dsigma
        store(jacobian, PHOTONS, y_profile * x_profile)
        store(jacobian, X, row_photons * x_slope)
        store(jacobian, Y, column_photons * y_slope)
        store(jacobian, SHAPE, dsigma_x * load(tables, _SCALE_SLOTS) + dsigma_y * load(tables, _SCALE_SLOTS + 1))
        store(
            jacobian,
            ELONGATION_XY,
            dsigma_x * load(tables, _SCALE_SLOTS + 2) + dsigma_y * load(tables, _SCALE_SLOTS + 3),
        )
        return row_photons * x_profile

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_gaussian_step(self, emitter, step, updated)
        store(
            updated,
            ELONGATION_XY,
            clip(_step_elongation(emitter, step, ELONGATION_XY), -MAX_ELONGATION, MAX_ELONGATION),
        )


class RotatedElliptical(Gaussian):
    """An elliptical Gaussian at any angle."""

    def count_parameters(self) -> int:
        return 6

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        variance = load(emitter, SHAPE) * load(emitter, SHAPE)
        half_difference = variance * load(emitter, ELONGATION_XY)
        xy = variance * load(emitter, ELONGATION_DIAGONAL)
        mean_variance = variance + PIXEL_VARIANCE
        fill_ellipse(
            tables,
            load(emitter, X),
            load(emitter, Y),
            mean_variance + half_difference,
            xy,
            mean_variance - half_difference,
        )

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        fraction, dx, dy, dxx, dxy, dyy = evaluate_ellipse(tables, column, row)
        sigma, expected = load(emitter, SHAPE), load(emitter, PHOTONS) * fraction
        dvariance = dxx + dyy + load(emitter, ELONGATION_XY) * (dxx - dyy) + load(emitter, ELONGATION_DIAGONAL) * dxy
        store(jacobian, PHOTONS, fraction)
        store(jacobian, X, expected * dx)
        store(jacobian, Y, expected * dy)
        store(jacobian, SHAPE, expected * (2.0 * sigma) * dvariance)
        store(jacobian, ELONGATION_XY, expected * (sigma * sigma) * (dxx - dyy))
        store(jacobian, ELONGATION_DIAGONAL, expected * (sigma * sigma) * dxy)
        return expected

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_gaussian_step(self, emitter, step, updated)
        elongation_xy = _step_elongation(emitter, step, ELONGATION_XY)
        elongation_diagonal = _step_elongation(emitter, step, ELONGATION_DIAGONAL)
        scale = MAX_ELONGATION / maximum(
            sqrt(elongation_xy * elongation_xy + elongation_diagonal * elongation_diagonal), MAX_ELONGATION
        )
        store(updated, ELONGATION_XY, elongation_xy * scale)
        store(updated, ELONGATION_DIAGONAL, elongation_diagonal * scale)


def compute_ellipse_axes(psf: Gaussian, columns: NDArray[np.float32]) -> tuple[Floats, Floats, Floats]:
    """Return the widths parallel and perpendicular to an angle, and that angle in radians, from parameter `columns`."""
    variance, elongation_xy = columns[SHAPE] ** 2, columns[ELONGATION_XY]
    rotated = isinstance(psf, RotatedElliptical)
    elongation_diagonal = columns[ELONGATION_DIAGONAL] if rotated else 0 * elongation_xy
    angle = 0.5 * np.arctan2(elongation_diagonal, elongation_xy) if rotated else np.zeros_like(elongation_xy)
    xx, yy = variance * (1 + elongation_xy) + PIXEL_VARIANCE, variance * (1 - elongation_xy) + PIXEL_VARIANCE
    return *compute_axis_sigmas(xx, variance * elongation_diagonal, yy, angle), angle


@inlined
def _step_elongation(emitter: Slots, step: Slots, parameter: int) -> Lanes:
    return load(emitter, parameter) + clip(load(step, parameter), -MAX_ELONGATION_STEP, MAX_ELONGATION_STEP)

"""An elliptical Gaussian whose shape is a function of z (Huang et al. 2008), so that z is fitted directly.

The covariance is a spline in z, so the axes may have any angle. So is the centre, which shifts with z in real optics.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.bivariate import ELLIPSE_SLOTS, PIXEL_VARIANCE, evaluate_ellipse, fill_ellipse
from streamloc.psf.bspline import (
    PADDING_KNOTS,
    WEIGHT_SLOTS,
    ZAxis,
    apply_step_3d,
    compute_z_knots,
    fill_z_weights,
    interpolate_in_z,
)
from streamloc.psf.ellipses import CENTER_X, CENTER_Y, FRACTION, XX, XY, YY
from streamloc.psf.model import PHOTONS, SHAPE, Psf, X, Y
from streamloc.simd import Lanes, Slots, allocate_scratch, clip, load, maximum, sqrt, store

# Indices into the tables. The derivatives with respect to z are in the order of `curves`.
_FRACTION_SLOT, _Z_SLOPE_SLOTS = ELLIPSE_SLOTS, ELLIPSE_SLOTS + 1


class _AstigmaticFields(NamedTuple):
    axis: ZAxis
    curves: NDArray[np.float32]  # the knots of each column of `fit_ellipses`, then those of the z step factor


class Astigmatic(_AstigmaticFields, Psf):
    @classmethod
    def from_ellipses(
        cls, axis: ZAxis, ellipses: NDArray[np.float64], z_step_factors: NDArray[np.float64]
    ) -> Astigmatic:
        """Build the PSF from `ellipses`, the result of `fit_ellipses`.

        `z_step_factors` scale each plane's steps in z, which are too short where the real PSF is far from Gaussian.
        """
        return cls(axis, compute_z_knots(np.vstack([ellipses.T, z_step_factors])).astype(np.float32).ravel())

    def count_parameters(self) -> int:
        return 4

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        weights, values = allocate_scratch(emitter, WEIGHT_SLOTS), allocate_scratch(emitter, 6)
        plane = fill_z_weights(self.axis, weights, emitter)
        for curve in range(6):
            value, slope = interpolate_in_z(
                self.curves, plane, curve * (self.axis.plane_count + PADDING_KNOTS), weights
            )
            store(values, curve, value)
            store(tables, _Z_SLOPE_SLOTS + curve, slope)
        xx, yy = maximum(load(values, XX), PIXEL_VARIANCE), maximum(load(values, YY), PIXEL_VARIANCE)
        max_xy = 0.98 * sqrt(xx * yy)
        x, y = load(emitter, X) + load(values, CENTER_X), load(emitter, Y) + load(values, CENTER_Y)
        fill_ellipse(tables, x, y, xx, clip(load(values, XY), -max_xy, max_xy), yy)
        store(tables, _FRACTION_SLOT, maximum(load(values, FRACTION), 1e-3))
        store(tables, _Z_SLOPE_SLOTS + FRACTION, load(tables, _Z_SLOPE_SLOTS + FRACTION) / load(tables, _FRACTION_SLOT))

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        density, dx, dy, dxx, dxy, dyy = evaluate_ellipse(tables, column, row)
        fraction, slopes = density * load(tables, _FRACTION_SLOT), tables[_Z_SLOPE_SLOTS:]
        expected = fraction * load(emitter, PHOTONS)
        center_term = load(slopes, FRACTION) + dx * load(slopes, CENTER_X) + dy * load(slopes, CENTER_Y)
        store(jacobian, PHOTONS, fraction)
        store(jacobian, X, expected * dx)
        store(jacobian, Y, expected * dy)
        store(
            jacobian,
            SHAPE,
            expected * (center_term + dxx * load(slopes, XX) + dxy * load(slopes, XY) + dyy * load(slopes, YY)),
        )
        return expected

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        weights = allocate_scratch(emitter, WEIGHT_SLOTS)
        plane = fill_z_weights(self.axis, weights, emitter)
        step_factor = interpolate_in_z(self.curves, plane, 6 * (self.axis.plane_count + PADDING_KNOTS), weights)[0]
        store(step, SHAPE, step_factor * load(step, SHAPE))
        apply_step_3d(self.axis, emitter, step, updated)

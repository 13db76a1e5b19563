"""The Airy pattern, (2 J₁(v) ÷ v)², integrated over each pixel.

SHAPE and PHOTONS are scaled to lie within a few percent of a Gaussian fit to the core, so the width and photon priors
that were estimated with a Gaussian also apply. The total number of photons is PHOTONS ÷ CORE_FRACTION.
"""

import math

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from streamloc.psf.gaussian import Gaussian
from streamloc.psf.model import PHOTONS, SHAPE, X, Y
from streamloc.simd import Lanes, Slots, inlined, load, maximum, minimum, splat, sqrt, store, where

WAVENUMBER = 2 * math.pi * 0.21  # v per sigma: σ = 0.21 λ ÷ NA
CORE_FRACTION = 0.87  # fraction of the photons that a Gaussian fit finds
# Beyond this v², the pattern is replaced by its mean over a ring. The two are equal here, just past the third ring.
MAX_V_SQUARED = 12.53**2
QUADRATURE_OFFSET = 0.5 / math.sqrt(3)  # two Gauss-Legendre points along each side of a pixel
_V_SQUARED_SCALE, _HEIGHT, _INVERSE_SIGMA = range(3)


def _compute_amplitude_series() -> tuple[float, ...]:
    """Return the coefficients of 2 J₁(v) ÷ v in powers of 2 v² ÷ MAX_V_SQUARED − 1, highest first, accurate to 1e-6."""
    angles = np.pi * (np.arange(32) + 0.5) / 32  # nodes for Poisson's integral for J₁; the midpoint rule is exact

    def compute_amplitude(t: Lanes) -> Lanes:
        return np.cos(np.outer(np.sqrt(0.5 * MAX_V_SQUARED * (t + 1)), np.cos(angles))) @ np.sin(angles) ** 2 / 16

    return tuple(chebyshev.cheb2poly(Chebyshev.interpolate(compute_amplitude, 11).coef)[::-1].astype(np.float32))


_AMPLITUDE_SERIES = _compute_amplitude_series()


class Airy(Gaussian):
    """An Airy PSF with the same width prior as `Gaussian`."""

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        inverse = 1.0 / load(emitter, SHAPE)
        store(tables, _V_SQUARED_SCALE, WAVENUMBER**2 * inverse * inverse)
        # The 16 includes a factor of 4 for the sum over the quadrature points.
        store(tables, _HEIGHT, load(tables, _V_SQUARED_SCALE) * (1 / (16 * math.pi * CORE_FRACTION)))
        store(tables, _INVERSE_SIGMA, inverse)

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        v_squared_scale, height = load(tables, _V_SQUARED_SCALE), load(tables, _HEIGHT)
        total = slope_x = slope_y = radial_slope = zero = splat(tables, 0.0)
        for y_offset in (0.5 - QUADRATURE_OFFSET, 0.5 + QUADRATURE_OFFSET):
            for x_offset in (0.5 - QUADRATURE_OFFSET, 0.5 + QUADRATURE_OFFSET):
                dx, dy = column + x_offset - load(emitter, X), row + y_offset - load(emitter, Y)
                v_squared = v_squared_scale * (dx * dx + dy * dy)
                intensity, slope = _compute_intensity(v_squared, zero)
                total, radial_slope = total + intensity, radial_slope + slope * v_squared
                slope_x, slope_y = slope_x + slope * dx, slope_y + slope * dy
        scale = load(emitter, PHOTONS) * height
        store(jacobian, PHOTONS, height * total)
        store(jacobian, X, -2.0 * scale * v_squared_scale * slope_x)
        store(jacobian, Y, -2.0 * scale * v_squared_scale * slope_y)
        store(jacobian, SHAPE, -2.0 * scale * load(tables, _INVERSE_SIGMA) * (total + radial_slope))
        return scale * total


@inlined
def _compute_intensity(v_squared: Lanes, zero: Lanes) -> tuple[Lanes, Lanes]:
    """Return the intensity at `v_squared`, and its derivative with respect to `v_squared`."""
    t, amplitude, slope = minimum(v_squared, MAX_V_SQUARED) * (2 / MAX_V_SQUARED) - 1.0, zero, zero
    for coefficient in _AMPLITUDE_SERIES:
        amplitude, slope = amplitude * t + coefficient, slope * t + amplitude
    inner, inverse = v_squared < MAX_V_SQUARED, 1.0 / maximum(v_squared, MAX_V_SQUARED)
    mean = (4 / math.pi) * inverse * sqrt(inverse)
    return where(inner, amplitude * amplitude, mean), where(
        inner, amplitude * slope * (4 / MAX_V_SQUARED), -1.5 * mean * inverse
    )

"""A Gaussian with any covariance, sampled at the centre of each pixel.

To approximate integration over the pixel, the caller adds PIXEL_VARIANCE to xx and yy.
"""

import math

from streamloc.simd import Lanes, Slots, exp_of_negative, inlined, load, sqrt, store

PIXEL_VARIANCE = 1 / 12
_X, _Y, _XX, _XY, _YY, _HEIGHT, ELLIPSE_SLOTS = range(7)


@inlined
def fill_ellipse(tables: Slots, x: Lanes, y: Lanes, xx: Lanes, xy: Lanes, yy: Lanes) -> None:
    """Write the Gaussian at (`x`, `y`) to `tables`. The covariance (`xx`, `xy`, `yy`) must be positive definite."""
    inverse = 1.0 / (xx * yy - xy * xy)
    store(tables, _X, x - 0.5)
    store(tables, _Y, y - 0.5)
    store(tables, _XX, yy * inverse)
    store(tables, _XY, -xy * inverse)
    store(tables, _YY, xx * inverse)
    store(tables, _HEIGHT, sqrt(inverse) * (0.5 / math.pi))


@inlined
def evaluate_ellipse(tables: Slots, column: Lanes, row: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Return a pixel's fraction of the photons, and the derivatives of its logarithm in x, y, xx, xy and yy."""
    u, v = column - load(tables, _X), row - load(tables, _Y)
    xx, xy, yy = load(tables, _XX), load(tables, _XY), load(tables, _YY)
    dx, dy = xx * u + xy * v, xy * u + yy * v
    fraction = load(tables, _HEIGHT) * exp_of_negative(-0.5 * (u * dx + v * dy))
    return fraction, dx, dy, 0.5 * (dx * dx - xx), dx * dy - xy, 0.5 * (dy * dy - yy)

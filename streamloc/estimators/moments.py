"""Single-pass estimates of a spot's width, photons and approximate position, from its PSF-weighted moments.

They initialize the fits, and supply photons, background and width for estimators that find only a position.
"""

import math

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.linear_algebra import (
    MAX_UNKNOWNS,
    SYSTEM_SLOTS,
    eliminate_forward,
    get_slot,
    substitute_backward,
)
from streamloc.backends.cpu.method import Estimate
from streamloc.psf.bivariate import PIXEL_VARIANCE
from streamloc.psf.gaussian import MIN_SIGMA, X_PROFILE, Y_PROFILE, fill_profile, load_profile
from streamloc.psf.model import TABLE_SLOTS
from streamloc.simd import Lanes, Slots, allocate_scratch, clip, inlined, load, maximum, splat, sqrt, store


@inlined
def _sum_profile_products(
    tables: Slots, start: int, pixel_count: int
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Return the sums of g, h, g², gh, h² and d² along one axis.

    g is the profile in `tables`; h and d are its derivatives with respect to sigma and to the centre.
    """
    g = h = gg = gh = hh = dd = 0.0
    for pixel in range(pixel_count):
        fraction, dcenter, dsigma = load_profile(tables, start + pixel)
        g, h, dd = g + fraction, h + dsigma, dd + dcenter * dcenter
        gg, gh, hh = gg + fraction * fraction, gh + fraction * dsigma, hh + dsigma * dsigma
    return g, h, gg, gh, hh, dd


@inlined
def compute_moments(box: Box, x: Lanes, y: Lanes, psf_sigma: float) -> Estimate:
    """Regress `box` on a Gaussian at (`x`, `y`), its derivative with respect to sigma, and a constant.

    The `variance` of the result is 0.
    """
    tables, sigma = allocate_scratch(box.signal, TABLE_SLOTS), splat(box.signal, psf_sigma)
    fill_profile(tables, X_PROFILE, box.columns, x, sigma)
    fill_profile(tables, Y_PROFILE, box.rows, y, sigma)
    sum_spot = sum_width = sum_x = sum_y = total = 0.0
    for row in range(box.rows):
        row_spot = row_width = row_x = 0.0
        for column in range(box.columns):
            signal = load(box.signal, row * box.columns + column)
            fraction, dx, dsigma = load_profile(tables, X_PROFILE + column)
            row_spot, row_x, row_width = row_spot + fraction * signal, row_x + dx * signal, row_width + dsigma * signal
            total += signal
        fraction, dy, dsigma = load_profile(tables, Y_PROFILE + row)
        sum_spot, sum_x, sum_y = sum_spot + fraction * row_spot, sum_x + fraction * row_x, sum_y + dy * row_spot
        sum_width += fraction * row_width + dsigma * row_spot

    gx, hx, ggx, ghx, hhx, ddx = _sum_profile_products(tables, X_PROFILE, box.columns)
    gy, hy, ggy, ghy, hhy, ddy = _sum_profile_products(tables, Y_PROFILE, box.rows)
    system, solution = allocate_scratch(box.signal, SYSTEM_SLOTS), allocate_scratch(box.signal, MAX_UNKNOWNS)
    store(system, get_slot(3, 0, 0), ggx * ggy)
    store(system, get_slot(3, 0, 1), ghx * ggy + ggx * ghy)
    store(system, get_slot(3, 0, 2), gx * gy)
    store(system, get_slot(3, 0, 3), sum_spot)
    store(system, get_slot(3, 1, 1), hhx * ggy + 2.0 * ghx * ghy + ggx * hhy)
    store(system, get_slot(3, 1, 2), hx * gy + gx * hy)
    store(system, get_slot(3, 1, 3), sum_width)
    store(system, get_slot(3, 2, 2), box.columns * box.rows)
    store(system, get_slot(3, 2, 3), total)
    eliminate_forward(system, 3)
    substitute_backward(system, 3, solution)

    # A Gaussian window shrinks second moments by a known factor, so the linear terms give the width of any Gaussian.
    amplitude, window = maximum(load(solution, 0), 1.0), sigma * sigma + PIXEL_VARIANCE
    widening = clip(load(solution, 1) * sigma / (window * amplitude), -10.0, 0.4)
    area_ratio = 1.0 / (1.0 - 2.0 * widening)
    photons = amplitude * (1.0 - widening) * (0.5 + 0.5 * area_ratio)
    background = load(solution, 2) - (photons - amplitude) * (0.5 / (box.columns * box.rows))
    return Estimate(
        x + clip(sum_x / (amplitude * ddx * ggy), -1.0, 1.0),
        y + clip(sum_y / (amplitude * ddy * ggx), -1.0, 1.0),
        photons,
        background,
        sqrt(maximum(window * area_ratio - PIXEL_VARIANCE, MIN_SIGMA**2)),
        splat(box.signal, 0.0),
        load(solution, 0) > 0.0,
        0.0,
        0.0,
    )


@inlined
def complete_estimate(box: Box, x: Lanes, y: Lanes, variance: Lanes, psf_sigma: float) -> Estimate:
    """Return an `Estimate` with `x`, `y` and `variance`, and the other fields from the moments at that position."""
    spot = compute_moments(box, x, y, psf_sigma)
    return Estimate(x, y, spot.photons, spot.background, spot.sigma, variance, spot.converged, 0.0, 0.0)


@inlined
def compute_peak_height(spot: Estimate) -> Lanes:
    """Return the photons above the background in a pixel at the centre of `spot`."""
    return spot.photons / (2 * math.pi * (spot.sigma * spot.sigma + PIXEL_VARIANCE))

"""Fit residuals, and the statistics of them that indicate an additional emitter."""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.likelihood import (
    ALL_TABLE_SLOTS,
    compute_expected_signal,
    prepare_emitter_rows,
    prepare_emitter_tables,
)
from streamloc.backends.cpu.linear_algebra import MAX_UNKNOWNS
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.noise.model import Noise
from streamloc.psf.gaussian import X_PROFILE, Y_PROFILE, fill_profile, load_profile
from streamloc.psf.model import TABLE_SLOTS, Psf
from streamloc.simd import (
    Lanes,
    Slots,
    allocate_scratch,
    inlined,
    load,
    maximum,
    specialized,
    splat,
    sqrt,
    store,
    where,
)

MAX_BOX_PIXELS = 2 * MAX_BOX_SIZE * MAX_BOX_SIZE  # two views
FILTER_RADIUS_SIGMAS = 2.0  # radius of the matched filter


class Residuals(NamedTuple):
    slope: Slots  # per pixel: (observed − expected) ÷ variance
    weight: Slots  # per pixel: 1 ÷ variance
    box_size: int


@specialized
def fill_residuals(
    psf: Psf, noise: Noise, emitter_count: int, box: Box, parameters: Slots, residuals: Residuals
) -> None:
    tables, jacobian = allocate_scratch(parameters, ALL_TABLE_SLOTS), allocate_scratch(parameters, MAX_UNKNOWNS)
    prepare_emitter_tables(psf, emitter_count, box, parameters, tables)
    for row in range(box.rows):
        prepare_emitter_rows(psf, emitter_count, box, parameters, tables, row)
        for column in range(box.columns):
            pixel = row * box.columns + column
            pedestal = load(box.pedestal, pixel)
            signal = compute_expected_signal(psf, emitter_count, parameters, tables, column, row, jacobian)
            expected = maximum(signal, noise.get_min_expected())
            _, slope, weight = noise.compute_pixel_cost(load(box.signal, pixel) + pedestal, expected + pedestal)
            store(residuals.slope, pixel, slope)
            store(residuals.weight, pixel, weight)


@inlined
def compute_residual_elongation(
    residuals: Residuals, x: Lanes, y: Lanes, sigma: Lanes, photons: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the elongation (σ₁² − σ₂²) ÷ (σ₁² + σ₂²) along the axes and the diagonals, and the variance of each.

    These are the residuals' quadrupole moments, u² − v² and 2uv, weighted by the PSF and the inverse noise variance.
    """
    box_size, tables = residuals.box_size, allocate_scratch(residuals.slope, TABLE_SLOTS)
    fill_profile(tables, X_PROFILE, box_size, x, sigma)
    fill_profile(tables, Y_PROFILE, box_size, y, sigma)
    axes_moment = diagonal_moment = information = splat(tables, 0.0)
    for row in range(box_size):
        y_profile, y_slope, y_dsigma = load_profile(tables, Y_PROFILE + row)
        for column in range(box_size):
            x_profile, x_slope, x_dsigma = load_profile(tables, X_PROFILE + column)
            axes_term, diagonal_term = x_dsigma * y_profile - x_profile * y_dsigma, 2.0 * sigma * y_slope * x_slope
            slope = load(residuals.slope, row * box_size + column)
            axes_moment, diagonal_moment = axes_moment + axes_term * slope, diagonal_moment + diagonal_term * slope
            weight = load(residuals.weight, row * box_size + column)
            information += (axes_term * axes_term + diagonal_term * diagonal_term) * weight
    scale = 0.5 * sigma * photons  # d(image) ÷ d(elongation) is `scale` × `axes_term`, or × `diagonal_term`
    normalization = 2.0 / (information * scale)
    return axes_moment * normalization, diagonal_moment * normalization, normalization / scale


@inlined
def compute_residual_excess(residuals: Residuals, view_count: int, x: Lanes, y: Lanes, sigma: Lanes) -> Lanes:
    """Return the z-score of the squared residuals, against pure noise, in a Gaussian window at (`x`, `y`)."""
    box_size, tables = residuals.box_size, allocate_scratch(residuals.slope, TABLE_SLOTS)
    fill_profile(tables, X_PROFILE, box_size, x, sigma)
    fill_profile(tables, Y_PROFILE, box_size, y, sigma)
    excess = window_square_sum = splat(tables, 0.0)
    for row in range(view_count * box_size):
        y_profile = load_profile(tables, Y_PROFILE + row % box_size)[0]
        for column in range(box_size):
            window = y_profile * load_profile(tables, X_PROFILE + column)[0]
            slope = load(residuals.slope, row * box_size + column)
            excess += window * (slope * slope / load(residuals.weight, row * box_size + column) - 1.0)
            window_square_sum += window * window
    return excess / sqrt(2.0 * window_square_sum)


@inlined
def find_residual_peak(residuals: Residuals, view_count: int, sigma: float) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return x, y, photons and squared significance of the best additional spot, excluding the box's border pixels."""
    box_size, like = residuals.box_size, residuals.slope
    radius = min(int(FILTER_RADIUS_SIGMAS * sigma + 0.5), box_size // 2)
    taps = allocate_scratch(like, TABLE_SLOTS)
    slopes, weights = allocate_scratch(like, MAX_BOX_SIZE), allocate_scratch(like, MAX_BOX_SIZE)
    fill_profile(taps, 0, radius + 1, splat(like, 0.5), splat(like, sigma))
    x = y = photons = best_score = splat(like, 0.0)
    for row in range(1, box_size - 1):
        for column in range(box_size):
            slope = weight = splat(like, 0.0)
            for index in range(max(row - radius, 0), min(row + radius + 1, box_size)):
                tap = load_profile(taps, abs(index - row))[0]
                for view in range(view_count):
                    slope += tap * load(residuals.slope, (view * box_size + index) * box_size + column)
                    weight += tap * tap * load(residuals.weight, (view * box_size + index) * box_size + column)
            store(slopes, column, slope)
            store(weights, column, weight)
        for column in range(1, box_size - 1):
            slope = weight = splat(like, 0.0)
            for index in range(max(column - radius, 0), min(column + radius + 1, box_size)):
                tap = load_profile(taps, abs(index - column))[0]
                slope, weight = slope + tap * load(slopes, index), weight + tap * tap * load(weights, index)
            amplitude = slope / weight
            is_better = amplitude * abs(slope) > best_score
            x, y = where(is_better, column + 0.5, x), where(is_better, row + 0.5, y)
            photons, best_score = where(is_better, amplitude, photons), where(is_better, amplitude * slope, best_score)
    return x, y, photons, best_score

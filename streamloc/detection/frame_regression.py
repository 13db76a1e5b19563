"""Measure how each frame's background differs from its map.

Excitation flickers, autofluorescence bleaches, and the sample drifts. A robust linear regression on a subset of the
pixels follows all three, with an offset, a gain and a shift.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import ABOVE, BELOW, CENTRE, LEFT, RIGHT, STENCIL_SIZE, Map
from streamloc.core.frames import Pixels, as_read_only
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH, allocate_scratch, inlined, kernel, load_run, store_run, where

# The probes are runs of `RUN_LENGTH` pixels: some evenly spread, and some where the map is steepest.
MIN_RUNS, MAX_RUNS, PIXELS_PER_RUN, STEEP_RUNS = 64, 1024, 1024, 32
OUTLIER_SIGMAS = 2.5  # a pixel this far above the regression belongs to a molecule
# These priors keep the gain and the shift, in pixels, near 0 if the probes have no contrast.
GAIN_PRIOR_STD, SHIFT_PRIOR_STD = 1.0, 0.3
MAX_SHIFT = 1.0  # pixels; the range of the stencil
MEAN, GAIN, X_SLOPE, Y_SLOPE, TERM_COUNT = range(5)
_SUM_SLOTS = TERM_COUNT * RUN_LENGTH
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class FrameFits(NamedTuple):
    """Each frame is about level + stencil applied to the structure + offset."""

    stencils: NDArray[np.float32]
    offsets: NDArray[np.float32]
    mean_changes: NDArray[np.float32]  # of the probes, from `level`


class Probes(NamedTuple):
    """Runs of pixels, and the regression on them."""

    starts: NDArray[np.intp]  # indices into the flattened frame
    level: NDArray[np.float32]
    outlier_limits: NDArray[np.float32]
    terms: NDArray[np.float32]  # shape (TERM_COUNT, pixels), with a weighted mean of 0 except for `MEAN`
    term_means: NDArray[np.float32]  # which were subtracted
    projection: NDArray[np.float32]  # like `terms`: maps residuals to coefficients

    @classmethod
    def from_maps(
        cls,
        level: Map,
        structure: Map,
        noise: AduNoise,
        sources_adu: NDArray[np.float32] | None = None,
        *,
        follows_drift: bool = True,
    ) -> Probes:
        """`structure` is padded. `sources_adu` is the image of point sources that the frames have and `level` lacks."""
        width = level.shape[1] - RUN_LENGTH
        starts = np.concatenate([_spread_runs(len(level) * width), _find_steepest_runs(structure, width)])
        level_values, outlier_limits, weights = np.empty((3, len(starts) * RUN_LENGTH), np.float32)
        terms, projection = np.empty((2, TERM_COUNT, len(weights)), np.float32)
        probes = cls(starts, level_values, outlier_limits, terms, np.zeros(TERM_COUNT, np.float32), projection)
        sources = np.empty(0, np.float32) if sources_adu is None else sources_adu.ravel()
        _sample_maps(level, structure, sources, noise, noise.zero_adu, 0.5 * follows_drift, probes, weights)
        normal = np.diag([1e-30, GAIN_PRIOR_STD**-2, SHIFT_PRIOR_STD**-2, SHIFT_PRIOR_STD**-2])
        _centre_terms(probes, weights, normal)
        _fill_projection(probes, weights, np.linalg.inv(normal))
        return probes

    def fit_frames(self, pixels: Pixels, iteration_count: int) -> FrameFits:
        count = len(pixels)
        fits = FrameFits(
            np.empty((count, STENCIL_SIZE), np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
        )
        _fit_frames(self, as_read_only(pixels).reshape(count, -1), iteration_count, fits)
        return fits


def _spread_runs(pixel_count: int) -> NDArray[np.intp]:
    run_count = min(max(pixel_count // PIXELS_PER_RUN, MIN_RUNS), MAX_RUNS, pixel_count // RUN_LENGTH)
    # Each run has a different offset in its interval, or all could fall on the same columns.
    interval, indices = pixel_count / max(run_count, 1), np.arange(run_count)
    return np.asarray(indices * interval + indices * _GOLDEN_RATIO % 1 * (interval - RUN_LENGTH), np.intp)


def _find_steepest_runs(structure: Map, width: int) -> NDArray[np.intp]:
    """Return the runs with the most contrast. A small feature that no probe sees would get an arbitrary gain."""
    run_count = -(-width // RUN_LENGTH)
    contrasts = np.empty((len(structure) - 2, run_count), np.float32)
    _measure_contrasts(structure, contrasts)
    count = min(STEEP_RUNS, len(contrasts) * width // RUN_LENGTH)
    y, run = np.divmod(np.argpartition(-contrasts.ravel(), max(count - 1, 0))[:count], run_count)
    return np.asarray(np.sort(np.minimum(y * width + run * RUN_LENGTH, len(contrasts) * width - RUN_LENGTH)))


@kernel
def _sample_maps(
    level: Map,
    structure: Map,
    sources_adu: NDArray[np.float32],
    noise: AduNoise,
    zero_adu: float,
    slope_scale: float,
    probes: Probes,
    weights: NDArray[np.float32],
) -> None:
    """Fill `weights`, and the `level`, `outlier_limits` and `terms` of `probes`. `sources_adu` is flat, or empty."""
    width, terms = level.shape[1] - RUN_LENGTH, probes.terms
    for run, start in enumerate(probes.starts):
        y, x = divmod(start, width)
        for pixel in range(run * RUN_LENGTH, (run + 1) * RUN_LENGTH):
            value = probes.level[pixel] = level[y, x]
            variance = max(noise.slope * value + noise.intercept, 2 * noise.floor)
            variance += min(value - zero_adu, 0.0) ** 2  # no light is negative: it may be a time stamp
            probes.outlier_limits[pixel] = OUTLIER_SIGMAS * math.sqrt(variance)
            weights[pixel] = 1 / (variance + (float(sources_adu[y * width + x]) ** 2 if len(sources_adu) else 0.0))
            terms[MEAN, pixel], terms[GAIN, pixel] = 1, structure[y + 1, x + 1]
            terms[X_SLOPE, pixel] = slope_scale * (structure[y + 1, x + 2] - structure[y + 1, x])
            terms[Y_SLOPE, pixel] = slope_scale * (structure[y + 2, x + 1] - structure[y, x + 1])
            y, x = (y, x + 1) if x + 1 < width else (y + 1, 0)


@inlined
def _sum_products(a: NDArray[np.float32], b: NDArray[np.float32], weights: NDArray[np.float32]) -> float:
    total = 0.0
    for pixel in range(len(weights)):
        total += float(a[pixel]) * b[pixel] * weights[pixel]
    return total


@kernel
def _centre_terms(probes: Probes, weights: NDArray[np.float32], normal: NDArray[np.float64]) -> None:
    """Subtract the weighted means from the terms of `probes`, and add their weighted products to `normal`."""
    terms = probes.terms
    normal[MEAN, MEAN] += _sum_products(terms[MEAN], terms[MEAN], weights)
    for a in range(GAIN, TERM_COUNT):
        mean = probes.term_means[a] = _sum_products(terms[MEAN], terms[a], weights) / normal[MEAN, MEAN]
        for pixel in range(len(weights)):
            terms[a, pixel] -= mean
        for b in range(GAIN, a + 1):
            normal[a, b] = normal[b, a] = normal[a, b] + _sum_products(terms[a], terms[b], weights)


@kernel
def _fill_projection(probes: Probes, weights: NDArray[np.float32], inverse: NDArray[np.float64]) -> None:
    for a in range(TERM_COUNT):
        for pixel in range(len(weights)):
            total = 0.0
            for b in range(TERM_COUNT):
                total += inverse[a, b] * probes.terms[b, pixel]
            probes.projection[a, pixel] = total * weights[pixel]


@kernel
def _measure_contrasts(structure: Map, contrasts: NDArray[np.float32]) -> None:
    squares = allocate_scratch(contrasts[0], RUN_LENGTH)
    for y in range(len(contrasts)):
        for run in range(contrasts.shape[1]):
            x = run * RUN_LENGTH
            dx = load_run(structure[y + 1], x + 2) - load_run(structure[y + 1], x)
            dy = load_run(structure[y + 2], x + 1) - load_run(structure[y], x + 1)
            store_run(squares, 0, dx * dx + dy * dy)
            contrasts[y, run] = squares.sum()


@kernel
def _fit_frames(probes: Probes, frames: Pixels, iteration_count: int, fits: FrameFits) -> None:
    """Start from least squares without the shift, and correct that by the residuals in each later iteration.

    Outliers are first clipped, which cannot lock in a wrong start, and then ignored, which leaves no bias.
    """
    sums, coefficients = allocate_scratch(fits.offsets, _SUM_SLOTS), allocate_scratch(fits.offsets, TERM_COUNT)
    for index in range(len(frames)):
        coefficients[:] = 0
        for iteration in range(iteration_count):
            sums[:] = 0
            for run in range(len(probes.starts)):
                start = run * RUN_LENGTH
                residual = load_run(frames[index], probes.starts[run]) - load_run(probes.level, start)
                if iteration:
                    for term in range(TERM_COUNT):
                        residual -= load_run(probes.terms[term], start) * coefficients[term]
                    limit = load_run(probes.outlier_limits, start)
                    residual = where(
                        residual < limit, residual, limit * (1.0 if iteration < iteration_count - 2 else 0.0)
                    )
                for term in range(TERM_COUNT if iteration else X_SLOPE):
                    step = load_run(probes.projection[term], start) * residual
                    store_run(sums, term * RUN_LENGTH, load_run(sums, term * RUN_LENGTH) + step)
            for lane in range(RUN_LENGTH):
                for term in range(TERM_COUNT):
                    coefficients[term] += sums[term * RUN_LENGTH + lane]
        gain, scale = coefficients[GAIN], max(1 + coefficients[GAIN], 0.1)
        dx = min(max(coefficients[X_SLOPE] / scale, -MAX_SHIFT), MAX_SHIFT)
        dy = min(max(coefficients[Y_SLOPE] / scale, -MAX_SHIFT), MAX_SHIFT)
        stencil = fits.stencils[index]  # quadratic interpolation at (dx, dy)
        stencil[LEFT], stencil[RIGHT] = 0.5 * scale * dx * (dx - 1), 0.5 * scale * dx * (dx + 1)
        stencil[ABOVE], stencil[BELOW] = 0.5 * scale * dy * (dy - 1), 0.5 * scale * dy * (dy + 1)
        stencil[CENTRE] = gain - scale * (dx * dx + dy * dy)
        fits.mean_changes[index] = fits.offsets[index] = coefficients[MEAN]
        for term in range(GAIN, TERM_COUNT):
            fits.offsets[index] -= coefficients[term] * probes.term_means[term]

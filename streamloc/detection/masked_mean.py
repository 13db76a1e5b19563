"""The mean of each pixel over the frames in which no blinking molecule lights it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamloc.backends.cpu.background_maps import (
    BackgroundMaps,
    Map,
    get_background_row,
    load_background_run,
    pad_structure,
)
from streamloc.backends.cpu.blur import (
    MARGIN,
    Blur,
    allocate_aligned_rows,
    compute_blurred_run,
    compute_gaussian_taps,
    load_unblurred_run,
    move_to_row,
)
from streamloc.core.frames import Frame, as_read_only
from streamloc.detection.frame_regression import GAIN, Probes
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH, kernel, load_run, maximum, sqrt, store_run, where

QUARTILE_FRAME_COUNT = 12
QUARTILE_BIAS = 0.8  # standard deviations by which the third lowest of 12 values lies below their mean
MASK_SIGMAS = 3.0  # a pixel is masked where the blurred frame exceeds the reference by this many standard deviations
MASK_BLUR_RADIUS_SIGMAS = 2.5
REFERENCE_WEIGHT = 0.05  # in frames; the reference determines only pixels that are always masked
MIN_LIGHT_SIGMAS, MIN_SCALE = 5.0, 0.05
BAND_PIXELS, MIN_BAND_ROWS = 1 << 17, 32  # the maps of one band of rows stay in the processor's cache
REGRESSION_ITERATIONS = 6  # enough if molecules cover most of the frame


class WeightedSum(NamedTuple):
    total: Map  # in ADU
    weight: Map  # in frames of the reference's brightness, so that flicker cancels in total ÷ weight


class _Exposure(NamedTuple):
    offset: float  # of the frame from its `BackgroundMaps`
    scale: float  # its light ÷ that of the reference
    zero_adu: float


def compute_lower_quartile(samples: Sequence[Frame]) -> Frame:
    """Return each pixel's lower quartile over `QUARTILE_FRAME_COUNT` of `samples`.

    A median would include molecules with a duty cycle of 50%.
    """
    selected = (samples[k * len(samples) // QUARTILE_FRAME_COUNT] for k in range(QUARTILE_FRAME_COUNT))
    quartile = np.empty_like(samples[0], order="C")
    _select_third_lowest(tuple(as_read_only(frame).ravel() for frame in selected), quartile.ravel())
    return quartile


@kernel
def remove_quartile_bias(quartile: Map, noise: AduNoise) -> None:
    for row in quartile:
        for x in range(0, len(row) - RUN_LENGTH, RUN_LENGTH):
            value = load_run(row, x)
            store_run(row, x, value + QUARTILE_BIAS * sqrt(maximum(noise.slope * value + noise.intercept, noise.floor)))


def sum_unmasked_pixels(samples: Sequence[Frame], reference: Map, noise: AduNoise, sigma: float) -> WeightedSum:
    """Sum `samples` wherever they do not exceed `reference`, which is fitted to each frame, on the scale of a PSF."""
    height, width = samples[0].shape
    sums = WeightedSum(*(allocate_aligned_rows(height, width + RUN_LENGTH) for _ in range(2)))
    np.multiply(reference, REFERENCE_WEIGHT, out=sums.total)
    sums.weight[:] = REFERENCE_WEIGHT
    taps = compute_gaussian_taps(
        sigma, min(max(round(MASK_BLUR_RADIUS_SIGMAS * sigma), 2), MARGIN, height - 1, width - 1)
    )
    blur = Blur.from_taps(taps, width).unroll_taps()
    variance_factor = float(MASK_SIGMAS * (2 * taps @ taps - taps[0] ** 2)) ** 2
    structure = pad_structure(reference)
    probes = Probes.from_maps(reference, structure, noise)
    # Noise limits the scale of a frame with almost no light.
    light = max(float(probes.term_means[GAIN]) - noise.zero_adu, MIN_LIGHT_SIGMAS * math.sqrt(2 * noise.floor))
    fits = [probes.fit_frames(frame[None], REGRESSION_ITERATIONS) for frame in samples]
    exposures = [
        _Exposure(float(fit.offsets[0]), max(1 + float(fit.mean_changes[0]) / light, MIN_SCALE), noise.zero_adu)
        for fit in fits
    ]
    band_rows, radius = max(BAND_PIXELS // width, MIN_BAND_ROWS), len(taps) - 1
    for top in range(0, height, band_rows):
        start, stop = max(top - radius, 0), min(top + band_rows + radius, height)
        level, band_structure = reference[start:stop], structure[start : stop + 2]
        band_sums = WeightedSum(sums.total[top : top + band_rows], sums.weight[top : top + band_rows])
        for frame, fit, exposure in zip(samples, fits, exposures, strict=True):
            band, background = (
                as_read_only(frame[start:stop]),
                BackgroundMaps(level, band_structure, fit.stencils, level),
            )
            _add_unmasked_pixels(band, background, exposure, blur, noise, variance_factor, top - start, band_sums)
    return sums


@kernel
def _select_third_lowest(samples: tuple[Frame, ...], quartile: Frame) -> None:
    for pixel in range(len(quartile)):
        a, b, c = samples[0][pixel], samples[1][pixel], samples[2][pixel]
        first, second, third = min(a, b, c), max(min(a, b), min(max(a, b), c)), max(a, b, c)
        for k in range(3, QUARTILE_FRAME_COUNT):
            value = samples[k][pixel]
            first, second, third = min(first, value), min(second, max(first, value)), min(third, max(second, value))
        quartile[pixel] = third


@kernel
def _add_unmasked_pixels(
    frame: Frame,
    background: BackgroundMaps,
    exposure: _Exposure,
    blur: Blur,
    noise: AduNoise,
    variance_factor: float,
    first_row: int,
    sums: WeightedSum,
) -> None:
    """Add the rows of `frame` from `first_row` on to `sums`. Its other rows are only the margin of `blur`."""
    for y in range(first_row + len(sums.total)):
        move_to_row(blur, frame, background, 0, y)
        if y < first_row:
            continue
        background_row = get_background_row(background, 0, y)
        total, weight = sums.total[y - first_row], sums.weight[y - first_row]
        for x in range(0, frame.shape[1], RUN_LENGTH):
            blurred, level = compute_blurred_run(blur, x)[0], load_background_run(background_row, x)
            variance = maximum((blurred + level) * noise.slope + noise.intercept, noise.floor)
            excess = blurred - exposure.offset
            is_clear = excess * abs(excess) < variance * variance_factor
            value = load_unblurred_run(blur, x) + level + (exposure.scale - 1) * exposure.zero_adu
            store_run(total, x, load_run(total, x) + where(is_clear, value, 0.0))
            store_run(weight, x, load_run(weight, x) + where(is_clear, exposure.scale, 0.0))

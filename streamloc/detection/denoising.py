"""Denoise a mean image with a locally adaptive Wiener filter.

The noise of a per-pixel mean would shift dim spots, and a blur would move edges and fibres into the residual. So the
mean is shrunk towards its smoothed version only where the two agree within that noise.
"""

from typing import NamedTuple

import numpy as np

from streamloc.backends.cpu.background_maps import BackgroundMaps, Map, make_zero_map
from streamloc.backends.cpu.blur import (
    MARGIN,
    Blur,
    allocate_aligned_rows,
    compute_blurred_run,
    compute_gaussian_taps,
    move_to_row,
)
from streamloc.detection.masked_mean import WeightedSum
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH, any_lane, kernel, load_run, maximum, store_run

# In PSF widths: the Gaussian that passes all that the optics can draw, the smoothing box, and the window of the power.
FINE_SIGMA, COARSE_RADIUS, POWER_RADIUS = 0.7, 5.0, 3.0
NOISE_POWER_FACTOR = 1.5  # above 1, since the local power of pure noise fluctuates
MIN_PIXEL_WEIGHT = 3.0  # in frames; a pixel with less is completed from its neighbours
STRUCTURE_POWER = 0.1  # detail with this fraction of a frame's variance must follow the excitation
# The detection filter's radius in PSF widths, and the fraction of its squared weights that is spread over its box.
FILTER_RADIUS, FILTER_BOX_FRACTION = 2.5, 0.35


class _Bands(NamedTuple):
    coarse: Map
    detail: Map  # the mean minus `coarse`
    power: Map  # the squared detail that passes the fine Gaussian ÷ its noise variance


def denoise_mean(sums: WeightedSum, noise: AduNoise, sigma: float) -> tuple[Map, bool]:
    """Return the denoised mean of `sums`, and whether it has detail that is significant in a single frame."""
    height, width = len(sums.total), sums.total.shape[1] - RUN_LENGTH
    coarse_radius, power_radius = (
        min(round(radius * sigma), MARGIN, height - 1, width - 1) for radius in (COARSE_RADIUS, POWER_RADIUS)
    )
    taps, zero = (
        compute_gaussian_taps(FINE_SIGMA * sigma, coarse_radius),
        BackgroundMaps.from_level(make_zero_map(width)),
    )
    bands = _Bands(*(allocate_aligned_rows(height, width + RUN_LENGTH) for _ in range(3)))
    noise_fraction = float(2 * taps @ taps - taps[0] ** 2) ** 2
    _split_bands(sums, zero, Blur.from_taps(taps, width), Blur.from_taps(taps, width), noise, noise_fraction, bands)
    power_blur = Blur.from_taps(compute_gaussian_taps(sigma, power_radius), width)
    structure_power = STRUCTURE_POWER * float(sums.weight[::8, :width:8].max()) / noise_fraction
    return bands.coarse, _add_significant_detail(bands, zero, power_blur, structure_power)


def compute_noise_level(level: Map, sigma: float, offset: float) -> Map:
    """Return `BackgroundMaps.noise_level`. Beside a bright edge, the filter has more noise than its central pixel."""
    height, width = len(level), level.shape[1] - RUN_LENGTH
    radius = min(round(FILTER_RADIUS * sigma), MARGIN, height - 1, width - 1)
    blur, noise_level = (
        Blur.from_taps(compute_gaussian_taps(sigma / 2**0.5, radius), width),
        allocate_aligned_rows(*level.shape),
    )
    _mix_blurs(
        np.maximum(level, np.float32(offset)), BackgroundMaps.from_level(make_zero_map(width)), blur, noise_level
    )
    return noise_level


@kernel
def _mix_blurs(image: Map, zero: BackgroundMaps, blur: Blur, mixed: Map) -> None:
    width, box_weight = image.shape[1] - RUN_LENGTH, FILTER_BOX_FRACTION / len(blur.ring_indices) ** 2
    for y in range(len(image)):
        move_to_row(blur, image[:, :width], zero, 0, y)
        for x in range(0, width, RUN_LENGTH):
            gaussian_mean, box_sum = compute_blurred_run(blur, x)
            store_run(mixed[y], x, gaussian_mean * (1 - FILTER_BOX_FRACTION) + box_sum * box_weight)


@kernel
def _split_bands(
    sums: WeightedSum,
    zero: BackgroundMaps,
    total_blur: Blur,
    weight_blur: Blur,
    noise: AduNoise,
    noise_fraction: float,
    bands: _Bands,
) -> None:
    width = sums.total.shape[1] - RUN_LENGTH
    for y in range(len(sums.total)):
        move_to_row(total_blur, sums.total[:, :width], zero, 0, y)
        move_to_row(weight_blur, sums.weight[:, :width], zero, 0, y)
        for x in range(0, width, RUN_LENGTH):
            (fine_total, box_total), (fine_weight, box_weight) = (
                compute_blurred_run(total_blur, x),
                compute_blurred_run(weight_blur, x),
            )
            fine, coarse = fine_total / maximum(fine_weight, 1e-3), box_total / maximum(box_weight, 1e-3)
            weight = load_run(sums.weight[y], x)
            missing_weight = maximum(MIN_PIXEL_WEIGHT - weight, 0.0)
            mean = (load_run(sums.total[y], x) + missing_weight * fine) / (weight + missing_weight)
            variance = maximum(noise.slope * fine + noise.intercept, noise.floor)
            store_run(bands.coarse[y], x, coarse)
            store_run(bands.detail[y], x, mean - coarse)
            store_run(bands.power[y], x, (fine - coarse) * (fine - coarse) * fine_weight / (variance * noise_fraction))


@kernel
def _add_significant_detail(bands: _Bands, zero: BackgroundMaps, blur: Blur, structure_power: float) -> bool:
    """Add the detail to `bands.coarse`, times the Wiener gain. Return whether its power reaches `structure_power`."""
    width, inverse_area, is_structured = bands.power.shape[1] - RUN_LENGTH, 1 / len(blur.ring_indices) ** 2, False
    for y in range(len(bands.power)):
        move_to_row(blur, bands.power[:, :width], zero, 0, y)
        for x in range(0, width, RUN_LENGTH):
            power = compute_blurred_run(blur, x)[1] * inverse_area
            gain = maximum(1.0 - NOISE_POWER_FACTOR / power, 0.0)
            store_run(bands.coarse[y], x, load_run(bands.coarse[y], x) + gain * load_run(bands.detail[y], x))
            is_structured |= any_lane(power > structure_power)
    return is_structured

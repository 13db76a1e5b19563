"""Estimate each pixel's background from sample frames: all that is steady, except point sources such as fiducials."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import BackgroundMaps, Map, make_zero_map, pad_structure
from streamloc.backends.cpu.blur import allocate_aligned_rows
from streamloc.core.frames import Frame, Pixels
from streamloc.detection.denoising import compute_noise_level, denoise_mean
from streamloc.detection.field_stop import FieldStop, find_field_stop
from streamloc.detection.frame_regression import Probes
from streamloc.detection.hot_pixels import measure_hot_pixels
from streamloc.detection.masked_mean import (
    WeightedSum,
    compute_lower_quartile,
    remove_quartile_bias,
    sum_unmasked_pixels,
)
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH

MIN_MASKING_PASSES, MAX_MASKING_PASSES = 2, 5
MAX_MASKING_PIXELS = 3 << 20  # limits the passes over large frames, which would delay a live run
# Where a smaller fraction of the frames is unmasked, molecules may have raised the reference, so masking is repeated.
MIN_CLEAR_FRACTION = 0.4
# Masking has converged if a pass changes the frames that such pixels lack by a factor in this range. That deficit grows
# while the reference falls on a busy structure, and shrinks while it falls under a uniformly crowded frame.
CONVERGED_DEFICIT_RATIOS = (0.9, 1.02)
MAX_BRIGHTNESS_CHANGE = 0.5  # of a smooth background, in standard deviations of one pixel
REGRESSION_ITERATIONS = 5


class Structure(NamedTuple):
    """The part of a background that follows the excitation and the drift."""

    padded_map: Map
    noise_level: Map
    probes: Probes


@dataclass(frozen=True)
class Background:
    level: Map
    structure: Structure | None = None  # None if `level` is too smooth for its changes to matter
    field_stop: FieldStop | None = None
    is_known: bool = False  # estimated for each pixel; otherwise it is flat, or flat in each biplane half
    quartile_adu: float = 0.0  # the mean of the sample frames' lower quartile

    @classmethod
    def make_flat(cls, width: int) -> Background:
        """Return a background of 0, for which each box fits its own level."""
        return cls(make_zero_map(width))

    def fit_frames(self, pixels: Pixels) -> BackgroundMaps:
        """Return the background of each frame of `pixels`. It depends on no other frame."""
        if self.structure is None:
            return BackgroundMaps.from_level(self.level)
        stencils = self.structure.probes.fit_frames(pixels, REGRESSION_ITERATIONS).stencils
        return BackgroundMaps(self.level, self.structure.padded_map, stencils, self.structure.noise_level)

    def matches_brightness(self, quartile: Frame, noise: AduNoise) -> bool:
        """Return True if the lower `quartile` of newer frames is about as bright as that of the sample frames."""
        variance = max(noise.slope * self.quartile_adu + noise.intercept, noise.floor)
        return (_compute_mean(quartile) - self.quartile_adu) ** 2 < MAX_BRIGHTNESS_CHANGE**2 * variance

    def crop_rows(self, rows: slice, noise: AduNoise) -> Background:
        if not self.is_known:
            return self
        if self.structure is None:
            return Background(self.level[rows], is_known=True)
        level, padded_map = self.level[rows], self.structure.padded_map[rows.start : rows.stop + 2]
        return Background(
            level,
            Structure(padded_map, self.structure.noise_level[rows], Probes.from_maps(level, padded_map, noise)),
            is_known=True,
        )


@dataclass(frozen=True)
class SteadyImage:
    """What remains of sample frames without the blinking molecules."""

    sums: WeightedSum  # without hot pixels
    image: Frame  # their mean, with the type of the frames
    hot_pixels: Map | None  # the excess of each, in ADU
    quartile_adu: float = 0.0


def compute_steady_image(samples: Sequence[Frame], noise: AduNoise, sigma: float, saturation_adu: float) -> SteadyImage:
    """Average `samples`, masking the molecules that blink. `sigma` is the PSF's width in pixels."""
    height, width = samples[0].shape
    reference = allocate_aligned_rows(height, width + RUN_LENGTH)
    reference[:, :width] = quartile = compute_lower_quartile(samples)
    remove_quartile_bias(reference, noise)
    sums, deficit = sum_unmasked_pixels(samples, reference, noise, sigma), 0.0
    for _ in range(min(max(MAX_MASKING_PIXELS // (height * width), MIN_MASKING_PASSES), MAX_MASKING_PASSES) - 1):
        weights, min_weight = sums.weight[:, :width], MIN_CLEAR_FRACTION * len(samples)
        previous_deficit, deficit = deficit, float((min_weight - weights[weights < min_weight]).sum())
        low, high = (ratio * previous_deficit for ratio in CONVERGED_DEFICIT_RATIOS)
        if not deficit or low <= deficit <= high:
            break
        sums = sum_unmasked_pixels(samples, denoise_mean(sums, noise, sigma)[0], noise, sigma)
    # Rounded for float frames too, so that a movie gives the same result as integers and as floats.
    mean = np.divide(sums.total, sums.weight, out=reference)[:, :width]
    image = np.rint(mean, out=mean)
    if np.issubdtype(quartile.dtype, np.integer):
        image.clip(0, np.iinfo(quartile.dtype).max, out=image)
    image = image.astype(quartile.dtype)
    np.copyto(image, quartile, where=quartile == saturation_adu)  # exactly, so that fits mask these pixels
    hot_pixels = allocate_aligned_rows(height, width + RUN_LENGTH)
    if not measure_hot_pixels(image, noise, hot_pixels):
        return SteadyImage(sums, image, None, _compute_mean(quartile))
    image -= hot_pixels[:, :width].astype(image.dtype)
    np.subtract(sums.total, hot_pixels * sums.weight, out=sums.total)
    return SteadyImage(sums, image, hot_pixels, _compute_mean(quartile))


def _compute_mean(image: Frame) -> float:
    return float(image[:: max(len(image) // 32, 1)].mean(dtype=float))


def build_background(
    steady: SteadyImage,
    sources_adu: NDArray[np.float32] | None,
    noise: AduNoise,
    sigma: float,
    offset: float,
    *,
    follows_drift: bool,
) -> Background:
    """Return the background of `steady` without `sources_adu`, the image of its point sources."""
    total, weight = steady.sums
    if sources_adu is not None:
        total = total - np.pad(sources_adu, ((0, 0), (0, RUN_LENGTH))) * weight
    level, is_structured = denoise_mean(WeightedSum(total, weight), noise, sigma)
    structure = field_stop = None
    if is_structured:
        field_stop = find_field_stop(level, noise, sigma, offset)
        # A source's model overshoots where its pixels are saturated, and that part does not follow the excitation.
        padded_map = pad_structure(level)
        np.maximum(padded_map, np.float32(offset), out=padded_map)
    if steady.hot_pixels is not None:
        level += steady.hot_pixels
    if is_structured:
        probes = Probes.from_maps(level, padded_map, noise, sources_adu, follows_drift=follows_drift)
        structure = Structure(padded_map, compute_noise_level(level, sigma, offset), probes)
    return Background(level, structure, field_stop, is_known=True, quartile_adu=steady.quartile_adu)

"""Keep steady sources that move between frames, such as a vibrating bead, out of the background.

Masking distorts the mean image of such a source, so subtracting its model leaves an error as large as its light.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import Frame
from streamloc.detection.background import SteadyImage
from streamloc.detection.masked_mean import WeightedSum
from streamloc.localization.steady_sources import SteadySources
from streamloc.localization.strategies.base import Stamps
from streamloc.noise.poisson import AduNoise

# Fractions of the sample frames that are not masked: on a still source, and on a hot pixel beside a moving one.
MIN_STILL_CLEAR_FRACTION, MIN_HOT_PIXEL_CLEAR_FRACTION = 0.75, 0.1
MIN_BRIGHT_PIXEL_FRACTION = 0.05  # of a source's peak
# A source lights the pixels where it exceeds this fraction of their noise, and a margin for its motion. Farther out, a
# low weight would only blur the cell's structure.
MIN_LIT_NOISE_FRACTION, LIT_MARGIN_PIXELS = 0.2, 2
MAX_LOCAL_CONTRAST = 30.0  # peak ÷ background; the tails of a brighter source outweigh any structure in its box
MAX_STILL_SHIFT = 0.03  # pixels; the median over the frames


def downweight_moving_sources(
    steady: SteadyImage, sources: SteadySources, samples: Sequence[Frame], noise: AduNoise
) -> SteadyImage:
    """Return `steady`, the masked mean of `samples`, with little weight wherever a moving source is bright."""
    if sources.image_adu is None or sources.stamps is None:
        return steady
    stamps = sources.stamps
    is_moving = _find_distorted(stamps, steady) & _find_moving(stamps, samples)
    indices = stamps.indices[is_moving][_find_lit_pixels(stamps, steady, noise)[is_moving]]
    if not indices.size:
        return steady
    total, weight = (plane.copy() for plane in steady.sums)
    rows, columns = lit = np.divmod(np.unique(indices), steady.image.shape[1])
    mean = total[lit] / weight[lit]
    light = np.zeros(np.add(total.shape, 2), np.float32)  # with a margin of one pixel
    light[1:, 1:][lit] = np.maximum(np.mean([frame[lit] for frame in samples], axis=0) - mean, sources.image_adu[lit])
    error = np.max([light[rows + dy, columns + dx] for dy, dx in np.ndindex(3, 3)], axis=0)
    variance = np.maximum(noise.slope * mean + noise.intercept, noise.floor) / weight[lit]
    for plane in (total, weight):
        plane[lit] *= variance / (variance + error**2)
    if (hot_pixels := steady.hot_pixels) is not None:  # the distorted image has sharp features too
        hot_pixels = hot_pixels.copy()
        hot_pixels[lit] *= steady.sums.weight[lit] > MIN_HOT_PIXEL_CLEAR_FRACTION * len(samples)
    return replace(steady, sums=WeightedSum(total, weight), hot_pixels=hot_pixels)


def _find_lit_pixels(stamps: Stamps, steady: SteadyImage, noise: AduNoise) -> NDArray[np.bool_]:
    pixels = steady.image.take(stamps.indices)
    variances = np.maximum(noise.slope * pixels + noise.intercept, noise.floor)
    is_lit = np.asarray(stamps.photons > MIN_LIT_NOISE_FRACTION * np.sqrt(variances))
    backgrounds = np.median(pixels - stamps.photons, axis=(1, 2, 3)) - noise.zero_adu
    is_lit[stamps.photons.max(axis=(1, 2, 3)) > MAX_LOCAL_CONTRAST * backgrounds] = True
    for _ in range(LIT_MARGIN_PIXELS):
        for view in (is_lit, is_lit.swapaxes(2, 3)):
            view[..., 1:] |= view[..., :-1].copy()
            view[..., :-1] |= view[..., 1:].copy()
    return is_lit


def _find_distorted(stamps: Stamps, steady: SteadyImage) -> NDArray[np.bool_]:
    """Return a mask of the `stamps` that have a bright pixel that was masked in many of the frames."""
    frame_counts = steady.sums.weight[np.divmod(stamps.indices, steady.image.shape[1])]
    is_masked = frame_counts < MIN_STILL_CLEAR_FRACTION * frame_counts.max(axis=(1, 2, 3), keepdims=True).clip(min=1)
    is_bright = stamps.photons > MIN_BRIGHT_PIXEL_FRACTION * stamps.photons.max(axis=(1, 2, 3), keepdims=True)
    return np.asarray((is_masked & is_bright).any(axis=(1, 2, 3)))


def _find_moving(stamps: Stamps, samples: Sequence[Frame]) -> NDArray[np.bool_]:
    """Return a mask of the `stamps` whose position differs between `samples`, by projection on their gradients."""
    gradients = np.array(np.gradient(stamps.photons, axis=(2, 3)))
    gradients /= np.maximum(np.square(gradients).sum(axis=(2, 3, 4), keepdims=True), 1e-30)
    shifts = np.array([(gradients * frame.take(stamps.indices)).sum(axis=(2, 3, 4)) for frame in samples])
    distances = np.linalg.norm(shifts - np.median(shifts, axis=0), axis=1)
    return np.asarray(np.median(distances, axis=0) > MAX_STILL_SHIFT)

"""Measurement of a frame's noise, for frames that are noisier than the camera's settings predict.

That happens if the background was subtracted or a gain is wrong. The predicted noise would then give false detections,
split molecules, and precisions that are too small.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.camera import MIN_SHOT_LEVEL_STDS, Camera
from streamloc.noise.poisson import Poisson

CELLS_PER_AXIS = 48
MIN_CELL_COUNT = 4096  # gives the variance to 3%; small frames are pooled to reach it
MAX_EXCESS_NOISE = 2.0  # of electron multiplication
MIN_PARTLY_CLIPPED_FRACTION = 0.25  # of the cells; white noise exceeds it if 26% to 93% of the pixels are clipped
MIN_CLIPPED_EXCESS_RATIO = 1.5  # median of the unclipped pixels ÷ the mean of a photon counter with as many zeros


def measure_noise(frames: Sequence[NDArray[Any]], camera: Camera) -> Poisson:
    """Return the camera's noise model, with its variance raised if the last `frames` clearly exceed it."""
    nominal = Poisson.from_camera(camera)
    rows, columns = (slice(0, size - 1, max(2, size // CELLS_PER_AXIS)) for size in frames[-1].shape)
    frames = frames[-math.ceil(MIN_CELL_COUNT / max(frames[-1][rows, columns].size, 1)) :]
    cells = np.array([[frame[y:, x:][rows, columns] for frame in frames] for y in (0, 1) for x in (0, 1)], np.float32)
    cells = cells.reshape(4, cells[0].size)
    if not (half_count := cells.shape[1] // 2):
        return nominal
    if (clipped_variance := _measure_clipped_variance(cells, camera)) > nominal.dark_variance:
        return Poisson(nominal.excess_noise, clipped_variance)
    # The mixed second difference of a 2×2 cell cancels linear gradients, and has the variance of one pixel.
    a, b, c, d = cells
    levels, differences = (a + b + c + d) / 4, (a - b - c + d) / 2
    order = np.argpartition(levels, half_count)
    squares = np.sort(differences[order[:half_count]].astype(float) ** 2) * camera.photons_per_adu**2
    variance = float(np.minimum(squares, squares[int(0.98 * half_count)]).mean())  # clipped to exclude hot pixels
    median, dark_mean = (
        (float(level) - camera.offset) * camera.photons_per_adu
        for level in (levels[order[half_count]], levels[order[:half_count]].mean())
    )
    # A cell that is dark because of shot noise has less variance too, unlike one that is dark because of read noise.
    shot_variance = nominal.excess_noise * max(median, 0)
    photons = median + (dark_mean - median) * shot_variance / (shot_variance + nominal.dark_variance)
    if variance > (1.2 + 4 * math.sqrt(2 / half_count)) * (nominal.excess_noise * photons + nominal.dark_variance):
        return _raise_variance(nominal, photons, variance)
    return nominal


def _raise_variance(nominal: Poisson, photons: float, variance: float) -> Poisson:
    """Return a model that has `variance` at a background of `photons`, and at least the variance of `nominal`.

    Over an unsubtracted background, the surplus is attributed first to an EM gain that the camera's settings omit,
    which multiplies the variance of the spots too. The remainder is the same in every pixel.
    """
    excess_noise = nominal.excess_noise
    if photons > MIN_SHOT_LEVEL_STDS * math.sqrt(variance):
        excess_noise = min((variance - nominal.dark_variance) / photons, MAX_EXCESS_NOISE)
    return Poisson(excess_noise, max(variance - excess_noise * photons, nominal.dark_variance))


def _measure_clipped_variance(cells: NDArray[np.float32], camera: Camera) -> float:
    """Return the variance in photons² that `cells`, of shape (4, cell count), had before clipping at their minimum.

    Return 0 if they are not clipped. Subtracting a median in unsigned integers clips half of the background's pixels,
    which hides most of the variance but leaves the upper tail that causes false detections.
    """
    heights = cells - cells.min()
    clipped_counts = np.count_nonzero(heights == 0, axis=0)
    is_partly_clipped = (clipped_counts == 2) | (clipped_counts == 3)  # excludes spots and masked regions
    if is_partly_clipped.mean() < MIN_PARTLY_CLIPPED_FRACTION:
        return 0.0
    clipped_fraction = float(clipped_counts[clipped_counts > 0].sum()) / cells.size
    tail = heights[:, is_partly_clipped]
    tail_photons = float(np.median(tail[tail > 0])) * camera.photons_per_adu
    counter_photons = -math.log(clipped_fraction) / (1 - clipped_fraction) * max(camera.photons_per_adu, 1)
    if tail_photons < MIN_CLIPPED_EXCESS_RATIO * counter_photons:
        return 0.0
    normal = NormalDist()
    return (tail_photons / (normal.inv_cdf((1 + clipped_fraction) / 2) - normal.inv_cdf(clipped_fraction))) ** 2

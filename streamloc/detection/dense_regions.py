"""Detection of regions where active molecules are too dense to resolve, as at the start of a dSTORM acquisition.

A dense region is speckled, so its peak density is near the maximum possible. Its histogram is nearly symmetric, whereas
separate spots make a few pixels much brighter than the rest and so give a high skewness.
"""

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import Pixels, as_read_only
from streamloc.core.spots import Peaks
from streamloc.simd import inlined, kernel

TILE_SIZE = 32.0  # in PSF widths
MIN_PEAK_DENSITY = 0.025  # peaks per σ²; the maximum possible is 0.032
MIN_PEAK_COUNT = 8
MIN_RESOLVED_SKEWNESS = 1.0  # of a tile's pixels. It is 2 at 4 molecules per µm², and 1 at 20, for a PSF of 120 nm.
MIN_DEFOCUSED_SKEWNESS = 0.3  # in 3D, defocused spots add a background on which sharp spots remain resolvable


def find_dense_peaks(pixels: Pixels, peaks: Peaks, sigma: float, min_skewness: float) -> NDArray[np.bool_]:
    """Return a mask of the `peaks` that lie in a tile with many peaks and a skewness below `min_skewness`."""
    tiles = np.zeros((len(pixels), *(max(1, round(size / (TILE_SIZE * sigma))) for size in pixels.shape[1:])), np.int32)
    min_peak_count = max(MIN_PEAK_COUNT, MIN_PEAK_DENSITY * pixels[0].size / (tiles[0].size * sigma**2))
    is_dense = np.empty(len(peaks), np.bool_)
    _mark_dense_peaks(as_read_only(pixels), peaks, min_peak_count, min_skewness, tiles, is_dense)
    return is_dense


@inlined
def _compute_skewness(tile: Pixels) -> float:
    m1 = m2 = m3 = 0.0
    for row in tile:
        for pixel in row:
            value = float(pixel) - float(tile[0, 0])
            m1, m2, m3 = m1 + value, m2 + value * value, m3 + value * value * value
    m1, m2, m3 = m1 / tile.size, m2 / tile.size, m3 / tile.size
    return float((m3 - 3 * m1 * m2 + 2 * m1**3) / (m2 - m1 * m1) ** 1.5)


@kernel
def _mark_dense_peaks(
    pixels: Pixels,
    peaks: Peaks,
    min_peak_count: float,
    min_skewness: float,
    tiles: NDArray[np.int32],
    is_dense: NDArray[np.bool_],
) -> None:
    """Fill `is_dense`. `tiles` must be zeroed: it accumulates the peak counts, and dense tiles are then set to −1."""
    (frame_count, rows, columns), height, width = tiles.shape, pixels.shape[1], pixels.shape[2]
    y_scale, x_scale = rows / height, columns / width
    for frame, y, x in peaks:
        tiles[frame, int(y * y_scale), int(x * x_scale)] += 1
    for frame in range(frame_count):
        for row in range(rows):
            for column in range(columns):
                if tiles[frame, row, column] >= min_peak_count:
                    top, left = row * height // rows, column * width // columns
                    tile = pixels[frame, top : (row + 1) * height // rows, left : (column + 1) * width // columns]
                    tiles[frame, row, column] = -1 if _compute_skewness(tile) < min_skewness else 0
    for index, (frame, y, x) in enumerate(peaks):
        is_dense[index] = tiles[frame, int(y * y_scale), int(x * x_scale)] < 0

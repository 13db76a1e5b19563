"""Find hot pixels in a mean image. They are sharper than any PSF."""

import numpy as np

from streamloc.backends.cpu.background_maps import Map
from streamloc.backends.cpu.blur import mirror_index
from streamloc.core.frames import Frame
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH, Lanes, Mask, any_lane, inlined, kernel, load_run

HOT_PIXEL_SIGNIFICANCE = 2.5  # in standard deviations of one frame
MAX_HOT_NEIGHBOUR_RATIO = 0.25  # even a PSF of 0.5 pixels raises its neighbours by more than this fraction of its peak


@inlined
def _is_significant_excess(value: Lanes, baseline: Lanes, noise: AduNoise) -> Mask:
    excess = value - baseline
    return (excess > 0.0) & (excess * excess > HOT_PIXEL_SIGNIFICANCE**2 * (noise.slope * baseline + noise.intercept))


@inlined
def _average_neighbours(image: Frame, y: int, x: int, distance: int) -> float:
    """Return the mean of the four pixels at `distance` from (`x`, `y`), with the image mirrored at its border."""
    height, width = image.shape
    vertical = float(image[mirror_index(y - distance, height), x]) + image[mirror_index(y + distance, height), x]
    return (
        float(vertical + image[y, mirror_index(x - distance, width)] + image[y, mirror_index(x + distance, width)]) / 4
    )


@kernel
def measure_hot_pixels(image: Frame, noise: AduNoise, excess_map: Map) -> int:
    """Write each hot pixel's excess over its neighbours to the zeroed `excess_map`, and return their count."""
    (height, width), count = image.shape, 0
    for y in range(height):
        row, above = image[y], image[mirror_index(y - 1, height)]
        for start in range(0, width, RUN_LENGTH):
            if start + RUN_LENGTH <= width and not any_lane(
                _is_significant_excess(load_run(row, start), load_run(above, start), noise)
            ):
                continue
            for x in range(start, min(start + RUN_LENGTH, width)):
                neighbour_mean = _average_neighbours(image, y, x, 1)
                excess = row[x] - neighbour_mean
                if (
                    _is_significant_excess(row[x], neighbour_mean, noise)
                    and neighbour_mean - _average_neighbours(image, y, x, 2) < MAX_HOT_NEIGHBOUR_RATIO * excess
                ):
                    excess_map[y, x] = np.rint(excess)
                    count += 1
    return count

"""Kernels that unpack stored localizations and rasterize them.

`points` has one row (x, y, precision) in nm per localization, with a fourth column if the precision along y differs.
An image has one plane of counts, and one additional plane per row of `weights`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamloc.simd.cache import kernel

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

FRAME, Z, Z_PRECISION, AZIMUTH = range(4)  # row indices of `attributes`, which has one column per point
IS_FIDUCIAL = -1  # its last row, with or without z
FIDUCIAL_BIT = 1 << 8  # of the first word of a packed row

RADIUS_SIGMAS = 3.0  # a Gaussian is truncated at this radius
MIN_SIGMA_PIXELS = 0.5  # the sum of a narrower Gaussian would depend on its subpixel position


@kernel
def unpack_points(
    words: NDArray[np.uint32],
    spans: NDArray[np.int64],
    code_mask: NDArray[np.bool_],
    precisions: Floats,
    origins: Floats,
    frame_bits: int,
    unit_nm: float,
    z_range: tuple[float, float],
    keep_fiducials: bool,
    points: Floats,
    attributes: Floats,
) -> int:
    """Unpack the rows of `words` that pass the filters into `points` and `attributes`, and return their count.

    `PointStore` describes the packing. A row of `spans` is (start, stop, first frame, bits dropped from frames).
    `origins` has one row (x, y, z) per 2 ** `frame_bits` frames: the drift-corrected position of a packed zero.
    """
    count, has_z = 0, words.shape[1] > 3
    for span in range(len(spans)):
        first_frame, dropped_bits = spans[span, 2], spans[span, 3]
        for k in range(spans[span, 0], spans[span, 1]):
            x, y, codes = np.int64(words[k, 0]), np.int64(words[k, 1]), np.int64(words[k, 2])
            frame = first_frame + (((x & 255) << 8 | y & 255) << dropped_bits)
            points[count, 0] = (x >> 9 << 1) * unit_nm + origins[frame >> frame_bits, 0]
            points[count, 1] = (y >> 8) * unit_nm + origins[frame >> frame_bits, 1]
            points[count, 2], attributes[FRAME, count] = precisions[0, codes >> 24], frame
            is_fiducial = (x & FIDUCIAL_BIT) != 0
            attributes[IS_FIDUCIAL, count] = is_fiducial
            passes = code_mask[0, codes & 255] & code_mask[1, codes >> 8 & 255] & (keep_fiducials | (not is_fiducial))
            if has_z:
                z_word = np.int64(words[k, 3])
                z = np.float32(z_word & 65535) + origins[frame >> frame_bits, 2]
                attributes[Z, count], attributes[Z_PRECISION, count] = z, precisions[1, z_word >> 16 & 255]
                attributes[AZIMUTH, count] = z_word >> 24
                passes &= code_mask[4, z_word >> 16 & 255] & (z_range[0] <= z) & (z <= z_range[1])
            count += passes & code_mask[2, codes >> 16 & 255] & code_mask[3, codes >> 24]
    return count


@kernel
def bin_points(points: Floats, weights: Floats, left_nm: float, top_nm: float, pixel_nm: float, image: Floats) -> None:
    """Add each point to the pixel of `image` that contains it."""
    _, height, width = image.shape
    scale = 1 / pixel_nm
    for k in range(len(points)):
        x, y = (points[k, 0] - left_nm) * scale, (points[k, 1] - top_nm) * scale
        if 0 <= x < width and 0 <= y < height:
            image[0, int(y), int(x)] += 1
            for plane in range(len(weights)):
                image[plane + 1, int(y), int(x)] += weights[plane, k]


@kernel
def splat_points(
    points: Floats, weights: Floats, left_nm: float, top_nm: float, pixel_nm: float, image: Floats, profile: Floats
) -> None:
    """Add each point to `image` as a Gaussian whose σ is its precision. `profile` is a scratch buffer of one row.

    If `weights` has as many rows as `image` has planes, there is no plane of counts.
    """
    plane_count, height, width = image.shape
    scale, weight_offset = 1 / pixel_nm, plane_count - len(weights)
    for k in range(len(points)):
        x, y = (points[k, 0] - left_nm) * scale - 0.5, (points[k, 1] - top_nm) * scale - 0.5
        sigma_x, sigma_y = max(points[k, 2] * scale, MIN_SIGMA_PIXELS), max(points[k, -1] * scale, MIN_SIGMA_PIXELS)
        radius_x, radius_y = RADIUS_SIGMAS * sigma_x + 0.5, RADIUS_SIGMAS * sigma_y + 0.5
        if not (-radius_x < x < width + radius_x and -radius_y < y < height + radius_y):
            continue
        first = max(math.ceil(x - radius_x), 0)
        column_count = min(math.ceil(x + radius_x), width) - first
        decay = -0.5 / (sigma_x * sigma_x)
        for j in range(column_count):
            profile[j] = math.exp(np.float32(decay * (first + j - x) * (first + j - x)))
        decay, norm = -0.5 / (sigma_y * sigma_y), 0.5 / (math.pi * sigma_x * sigma_y)
        for i in range(max(math.ceil(y - radius_y), 0), min(math.ceil(y + radius_y), height)):
            row_weight = np.float32(norm * math.exp(np.float32(decay * (i - y) * (i - y))))
            for plane in range(plane_count):
                weight = row_weight if plane < weight_offset else row_weight * weights[plane - weight_offset, k]
                row = image[plane, i, first:]
                for j in range(column_count):
                    row[j] += weight * profile[j]


@kernel
def blur_counts(counts: Floats, image: Floats) -> None:
    """Write `counts` blurred by (1, 4, 1)/6 along each axis to `image`, to match the narrowest splatted Gaussian."""
    height, width = image.shape
    four, norm = np.float32(4), np.float32(1 / 36)
    for i in range(height):
        above, centre, below = counts[max(i - 1, 0)], counts[i], counts[min(i + 1, height - 1)]
        previous_sum = current_sum = above[0] + four * centre[0] + below[0]
        for j in range(width):
            right = min(j + 1, width - 1)
            next_sum = above[right] + four * centre[right] + below[right]
            image[i, j] = (previous_sum + four * current_sum + next_sum) * norm
            previous_sum, current_sum = current_sum, next_sum

"""A combined Gaussian and box filter, computed row by row in buffers that fit in the processor's cache.

The frame is mirrored at its borders, so it must be larger than the filters' radius.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import (
    BackgroundMaps,
    BackgroundRow,
    get_background_row,
    get_background_value,
    load_background_run,
)
from streamloc.simd import RUN_LENGTH, Lanes, inlined, load_run, prefetch, store_run

MARGIN = 16  # one cache line of padding at each end of a buffer row; also the maximum filter radius
UNROLLED_RADII = (2, 3, 4, 5, 6)

Row = NDArray[np.float32]


class Blur(NamedTuple):
    taps: Any  # one half of the Gaussian, starting at its centre: an array or a tuple
    ring_buffer: NDArray[np.float32]  # the most recent input rows
    ring_indices: NDArray[np.uintp]  # the ring buffer's index for each row of the filter window, from the top
    column_sums: NDArray[np.float32]  # two rows: the vertical pass of the Gaussian and of the box filter

    @classmethod
    def from_taps(cls, taps: NDArray[np.float32], width: int) -> Blur:
        size = 2 * len(taps) - 1
        return cls(taps, allocate_padded_rows(size, width), np.empty(size, np.uintp), allocate_padded_rows(2, width))

    def unroll_taps(self) -> Blur:
        """Return the filter with `taps` as a tuple if its radius is in `UNROLLED_RADII`.

        Kernels are compiled separately for each tuple length, and then run twice as fast.
        """
        return self._replace(taps=tuple(self.taps)) if len(self.taps) - 1 in UNROLLED_RADII else self


@inlined
def get_gaussian_radius(radius: int) -> int:
    """Return `radius` without the outermost tap, which adds under 1% to a spot's significance and 10% to the time."""
    return radius - 1 if radius > 2 else radius


def compute_gaussian_taps(sigma: float, radius: int) -> NDArray[np.float32]:
    """Return one half of a Gaussian with a sum of 1, from its centre to `radius`."""
    taps = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    taps[get_gaussian_radius(radius) + 1 :] = 0
    taps /= 2 * taps.sum() - taps[0]
    return np.asarray(taps, np.float32)


def allocate_padded_rows(count: int, width: int) -> NDArray[np.float32]:
    """Return `count` zeroed rows of at least `width` values, plus `MARGIN` at each end."""
    return allocate_aligned_rows(count, -(-width // RUN_LENGTH) * RUN_LENGTH + 2 * MARGIN)


def allocate_aligned_rows(count: int, length: int) -> NDArray[np.float32]:
    """Return zeroed rows, aligned to a cache line. A vector load that crosses cache lines runs at half speed."""
    buffer = np.zeros(count * length + MARGIN, np.float32)
    offset = -buffer.__array_interface__["data"][0] // 4 % MARGIN
    return buffer[offset : offset + count * length].reshape(count, length)


@inlined
def mirror_index(index: int, length: int) -> int:
    return max(min(abs(index), 2 * (length - 1) - abs(index)), 0)


@inlined
def _subtract_background_row(raw: NDArray[Any], background_row: BackgroundRow, target: NDArray[np.float32]) -> None:
    width = len(raw)
    if width < RUN_LENGTH:
        for x in range(width):
            target[x] = raw[x] - get_background_value(background_row, x)
    else:
        for start in range(0, width, RUN_LENGTH):
            x = min(start, width - RUN_LENGTH)
            store_run(target, x, load_run(raw, x) - load_background_run(background_row, x))


@inlined
def move_to_row(blur: Blur, frame: NDArray[Any], background: BackgroundMaps, frame_index: int, y: int) -> None:
    """Run the vertical pass for row `y` of `frame` minus its background. Call it for each row in order, from 0."""
    taps, ring, ring_indices, sums = blur
    (height, width), radius, size = frame.shape, len(taps) - 1, 2 * len(taps) - 1
    oldest = y % size
    for k in range(size):
        ring_indices[k] = oldest + k - (size if oldest + k >= size else 0)
    is_wide = width >= RUN_LENGTH  # if so, the newest row is loaded inside the filter loop
    for k in range(size - 1 if y else 0, size - is_wide):
        source = mirror_index(y - radius + k, height)
        _subtract_background_row(
            frame[source], get_background_row(background, frame_index, source), ring[ring_indices[k]]
        )

    newest, prefetch_row = mirror_index(y + radius, height), min(y + radius + 2, height - 1)
    raw, background_row = frame[newest], get_background_row(background, frame_index, newest)
    for start in range(0, width, RUN_LENGTH):
        x = max(min(start, width - RUN_LENGTH), 0)
        prefetch(frame[prefetch_row], x)
        if is_wide:
            store_run(ring[ring_indices[size - 1]], x, load_run(raw, x) - load_background_run(background_row, x))
        box_sum = load_run(ring[ring_indices[radius]], x)
        gaussian_sum = box_sum * taps[0]
        for k in range(1, radius + 1):
            pair = load_run(ring[ring_indices[radius - k]], x) + load_run(ring[ring_indices[radius + k]], x)
            box_sum += pair
            if k <= get_gaussian_radius(radius):
                gaussian_sum += pair * taps[k]
        store_run(sums[0], MARGIN + x, gaussian_sum)
        store_run(sums[1], MARGIN + x, box_sum)
    last = MARGIN + width - 1
    for k in range(1, radius + 1):
        for row in (sums[0], sums[1]):
            row[MARGIN - k], row[last + k] = row[MARGIN + k], row[last - k]


@inlined
def load_unblurred_run(blur: Blur, x: int) -> Lanes:
    return load_run(blur.ring_buffer[blur.ring_indices[len(blur.taps) - 1]], x)


@inlined
def compute_blurred_run(blur: Blur, x: int) -> tuple[Lanes, Lanes]:
    """Return the Gaussian mean and the box sum for `RUN_LENGTH` pixels of the current row, from column `x`."""
    gaussian_row, box_row, center = blur.column_sums[0], blur.column_sums[1], MARGIN + x
    gaussian_sum, box_sum = load_run(gaussian_row, center) * blur.taps[0], load_run(box_row, center)
    for k in range(1, len(blur.taps)):
        if k <= get_gaussian_radius(len(blur.taps) - 1):
            gaussian_sum += (load_run(gaussian_row, center - k) + load_run(gaussian_row, center + k)) * blur.taps[k]
        box_sum += load_run(box_row, center - k) + load_run(box_row, center + k)
    return gaussian_sum, box_sum

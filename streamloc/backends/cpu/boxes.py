"""Extract the box of pixels around each spot into blocks, with one spot per SIMD lane."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import ABOVE, BELOW, CENTRE, LEFT, RIGHT, STENCIL_SIZE, BackgroundMaps
from streamloc.backends.cpu.task import Blocks
from streamloc.core.frames import MAX_BOX_SIZE, MIN_BOX_SIZE, Pixels
from streamloc.noise.model import MASKED_PEDESTAL
from streamloc.simd import (
    LANE_COUNT,
    Lanes,
    Slots,
    allocate_scratch,
    gather_four,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    where,
)

# Block layout: the header slots below, then each pixel's signal, then each pixel's pedestal.
PEAK_X, PEAK_Y = range(2)  # detected position in the box; off-centre only at the frame border
MEAN_PEDESTAL, SATURATED_COUNT = range(2, 4)  # mean known background in the pedestal; number of saturated pixels
BACKGROUND_FLOOR, HEADER_SLOTS = range(4, 6)  # minimum of the known background, which stays in the signal
_PADDED_BOX_AREA = (MAX_BOX_SIZE + 2) ** 2


class Box(NamedTuple):
    """A view of a block's pixels, in photons. A pixel's value is `signal` + `pedestal`; a model fits only `signal`.

    `pedestal` is the known, non-negative part: background structure and the dark current of hot pixels. It also holds a
    pixel's extra read noise, as the photon count of equal variance (Huang et al. 2013). For a saturated pixel it is
    `MASKED_PEDESTAL`.
    """

    signal: Slots
    pedestal: Slots
    columns: int
    rows: int


@inlined
def get_box(block: Slots, box_size: int) -> Box:
    return get_multi_view_box(block, box_size, 1)


@inlined
def get_multi_view_box(block: Slots, box_size: int, view_count: int) -> Box:
    row_count = view_count * box_size
    return Box(block[HEADER_SLOTS:], block[HEADER_SLOTS + row_count * box_size :], box_size, row_count)


@inlined
def get_peak_position(block: Slots) -> tuple[Lanes, Lanes]:
    return load(block, PEAK_X), load(block, PEAK_Y)


@inlined
def get_mean_pedestal(block: Slots) -> Lanes:
    """Return the known background per pixel, which must be added to a fitted background."""
    return load(block, MEAN_PEDESTAL)


def clamp_box_size(box_size: int, shape: tuple[int, ...]) -> int:
    """Limit `box_size` to the largest odd size that fits a frame of `shape`, but return at least `MIN_BOX_SIZE`."""
    return max(MIN_BOX_SIZE, min(box_size, MAX_BOX_SIZE, (min(shape) - 1) // 2 * 2 + 1))


def count_box_slots(box_size: int, view_count: int = 1) -> int:
    return HEADER_SLOTS + 2 * view_count * box_size * box_size


@inlined
def compute_box_start(peak: int, box_size: int, length: int) -> int:
    """Return the first row or column of the box around `peak`, shifted to lie within an axis of `length` pixels."""
    return min(max(peak - box_size // 2, 0), length - box_size)


class BoxSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def extract_boxes(self, peaks: NDArray[np.int32], blocks: Blocks) -> None: ...


class BoxExtractor(NamedTuple):
    pixels: Pixels
    background: BackgroundMaps
    box_size: int
    offset: float
    photons_per_adu: float
    saturation_adu: float = np.inf
    extra_variance: NDArray[np.float32] | None = None  # per pixel, in ADU²

    @property
    def shape(self) -> tuple[int, ...]:
        """The (frame count, height, width) of the field that contains the emitters."""
        return self.pixels.shape

    def extract_boxes(self, peaks: NDArray[np.int32], blocks: Blocks) -> None:
        """Fill `blocks` with the boxes around the leading (frame, row, column) entries of `peaks`.

        Unused lanes repeat the last peak.
        """
        starts = np.empty((3, LANE_COUNT), np.intp)
        _extract_boxes(
            self._replace(extra_variance=None),
            self.pixels.ravel(),
            self.background.level.ravel(),
            self.background.structure.ravel(),
            peaks,
            starts,
            blocks,
        )
        if self.extra_variance is not None:
            _add_variance(self.extra_variance, self.photons_per_adu**2, self.box_size, peaks, blocks)


@inlined
def _gather_pixels(image: NDArray[Any], pitch: int, starts: NDArray[np.intp], box_size: int, target: Slots) -> None:
    for row in range(box_size):
        for offset in range(0, box_size, 4):
            column = min(offset, box_size - 4)
            values = gather_four(image, starts, row * pitch + column)
            for k in range(4):
                store(target, row * box_size + column + k, values[k])


@inlined
def _add_structure_change(
    maps: BackgroundMaps,
    structure: NDArray[np.float32],
    starts: NDArray[np.intp],
    box_size: int,
    stencil: Slots,
    level: Slots,
) -> None:
    """Apply each lane's `stencil` to its box of the flattened `structure`, and add the result to `level`."""
    padded, size = allocate_scratch(level, _PADDED_BOX_AREA), box_size + 2
    _gather_pixels(structure, maps.structure.shape[1], starts, size, padded)
    for row in range(box_size):
        for column in range(box_size):
            pixel, centre = row * box_size + column, (row + 1) * size + column + 1
            value = load(level, pixel) + load(padded, centre) * load(stencil, CENTRE)
            value += load(padded, centre - 1) * load(stencil, LEFT) + load(padded, centre + 1) * load(stencil, RIGHT)
            value += load(padded, centre - size) * load(stencil, ABOVE)
            store(level, pixel, value + load(padded, centre + size) * load(stencil, BELOW))


@kernel
def _extract_boxes(
    extractor: BoxExtractor,
    pixels: Pixels,
    background: NDArray[np.float32],
    structure: NDArray[np.float32],
    peaks: NDArray[np.int32],
    starts: NDArray[np.intp],
    blocks: Blocks,
) -> None:
    """Fill `blocks`. `pixels`, `background` and `structure` are the flattened arrays of `extractor`."""
    _, height, width = extractor.pixels.shape
    box_size, photons_per_adu = extractor.box_size, extractor.photons_per_adu
    area, pitch = box_size * box_size, extractor.background.level.shape[1] if len(extractor.background.level) > 1 else 0
    for index in range(len(blocks)):
        block = blocks[index]
        stencil = allocate_scratch(block, STENCIL_SIZE)
        signal, pedestal = block[HEADER_SLOTS:], block[HEADER_SLOTS + area :]
        for frame, y, x in peaks[(index + 1) * LANE_COUNT : (index + 2) * LANE_COUNT]:
            top, left = compute_box_start(y, box_size, height), compute_box_start(x, box_size, width)
            for row in range(top, top + box_size):
                prefetch(pixels, (frame * height + row) * width + x)
                if len(background) > 1 << 16:  # a small map stays in the cache
                    prefetch(background, row * pitch + left)
                    prefetch(background, row * pitch + left + box_size - 1)
        for lane in range(LANE_COUNT):
            frame, y, x = peaks[min(index * LANE_COUNT + lane, len(peaks) - 1)]
            top, left = compute_box_start(y, box_size, height), compute_box_start(x, box_size, width)
            block[PEAK_X, lane], block[PEAK_Y, lane] = x - left + 0.5, y - top + 0.5
            starts[0, lane], starts[1, lane] = (frame * height + top) * width + left, top * pitch + left
            if len(structure):
                starts[2, lane] = top * extractor.background.structure.shape[1] + left
                for tap in range(STENCIL_SIZE):
                    stencil[tap, lane] = extractor.background.stencils[frame, tap]
        _gather_pixels(pixels, width, starts[0], box_size, signal)
        _gather_pixels(background, pitch, starts[1], box_size, pedestal)
        if len(structure):
            _add_structure_change(extractor.background, structure, starts[2], box_size, stencil, pedestal)
        # A background below the offset is no light: it is a time stamp, or the overshoot of a bead's model. Such a
        # pixel must not pull the floor below 0 photons, and its deficit counts as its error.
        floor = load(pedestal, 0)
        for pixel in range(area):
            floor = maximum(floor, load(pedestal, pixel))
        for pixel in range(area):
            floor = where(load(pedestal, pixel) < extractor.offset, floor, minimum(floor, load(pedestal, pixel)))
        pedestal_sum = saturated_count = splat(block, 0.0)
        for pixel in range(area):
            value, above_floor = load(signal, pixel), load(pedestal, pixel) - floor
            saturated = abs(value - extractor.saturation_adu) <= 0.0
            pedestal_sum, saturated_count = pedestal_sum + above_floor, saturated_count + where(saturated, 1.0, 0.0)
            store(signal, pixel, (value - extractor.offset - above_floor) * photons_per_adu)
            known = above_floor * photons_per_adu
            store(pedestal, pixel, where(saturated, MASKED_PEDESTAL, where(known < 0.0, known * known, known)))
        store(block, MEAN_PEDESTAL, pedestal_sum * (photons_per_adu / area))
        store(block, SATURATED_COUNT, saturated_count)
        store(block, BACKGROUND_FLOOR, floor * photons_per_adu)


@kernel
def _add_variance(
    extra_variance: NDArray[np.float32], scale: float, box_size: int, peaks: NDArray[np.int32], blocks: Blocks
) -> None:
    for index in range(len(blocks)):
        pedestal = blocks[index, HEADER_SLOTS + box_size * box_size :]
        for lane in range(LANE_COUNT):
            _, y, x = peaks[min(index * LANE_COUNT + lane, len(peaks) - 1)]
            top = compute_box_start(y, box_size, extra_variance.shape[0])
            left = compute_box_start(x, box_size, extra_variance.shape[1])
            for row in range(box_size):
                for column in range(box_size):
                    pedestal[row * box_size + column, lane] += extra_variance[top + row, left + column] * scale

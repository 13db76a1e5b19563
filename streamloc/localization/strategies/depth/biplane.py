"""Map between the two halves of a biplane frame. Positions refer to the first; a mirrored second half is flipped."""

from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import make_zero_map
from streamloc.backends.cpu.boxes import (
    BACKGROUND_FLOOR,
    HEADER_SLOTS,
    MEAN_PEDESTAL,
    PEAK_X,
    PEAK_Y,
    SATURATED_COUNT,
    BoxExtractor,
    count_box_slots,
)
from streamloc.backends.cpu.task import Blocks
from streamloc.core.errors import InputError
from streamloc.core.spots import Peaks
from streamloc.detection.background import Background
from streamloc.psf.calibration import BiplaneLayout
from streamloc.simd import LANE_COUNT


class Registration(NamedTuple):
    """The affine transform between the halves. Vectors are (row, column), as in peaks."""

    shape: tuple[int, int]  # of the frame
    second_origin: tuple[int, int]
    flipped_axes: tuple[int, ...]  # negative indices of the axes along which the second half is mirrored
    matrix: NDArray[np.float64]  # `matrix` @ position + `shift` maps the first half to the unmirrored second
    shift: NDArray[np.float64]

    @classmethod
    def from_halves(cls, halves: BiplaneLayout, shape: tuple[int, ...]) -> Registration:
        """Build the registration for frames of `shape`. Raise `InputError` if `halves` cannot be used for them."""
        height, width = halves.shape
        if halves.shape != shape:
            raise InputError(
                f"the biplane PSF was calibrated on frames of {width} × {height} pixels, but these have "
                f"{shape[1]} × {shape[0]}: use the same region of the chip for beads and sample"
            )
        second_origin = (height // 2, 0) if halves.stacked else (0, width // 2)
        transform = np.array(halves.transform)[::-1][:, [1, 0, 2]]
        flipped_axes = tuple(axis - 2 for axis in range(2) if transform[axis, axis] < 0)
        for axis in flipped_axes:
            transform[axis] = (0, 0, second_origin[axis] + halves.shape[axis]) - transform[axis]
        if abs(transform[:, :2] - np.eye(2)).max() > 0.3:
            raise InputError("the biplane halves are rotated or scaled too far relative to each other: align them")
        return cls(halves.shape, second_origin, flipped_axes, transform[:, :2], transform[:, 2])

    @property
    def first_shape(self) -> tuple[int, int]:
        return self.second_origin[0] or self.shape[0], self.second_origin[1] or self.shape[1]

    @property
    def second_region(self) -> tuple[EllipsisType, slice, slice]:
        return ..., slice(self.second_origin[0], self.shape[0]), slice(self.second_origin[1], self.shape[1])

    def unmirror_frames(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return `image`, which is a stack of frames or a pixel map, with its second half flipped if it is mirrored."""
        if not self.flipped_axes:
            return image
        unmirrored = image.copy()
        unmirrored[self.second_region] = np.flip(image[self.second_region], self.flipped_axes)
        return unmirrored

    def estimate_flat_background(self, frame: NDArray[Any]) -> Background:
        """Return a background that is constant in each half, since the splitting ratio is rarely exactly 1:1."""
        height, width = self.first_shape
        first_level = np.median(frame[:height, :width])
        background = make_zero_map(self.shape[1]).repeat(self.shape[0], axis=0) + first_level
        background[self.second_region] = np.median(frame[self.second_region])
        return Background(np.asarray(background, np.float32))

    def map_to_first(self, peaks: Peaks) -> Peaks:
        """Map `peaks` from either half of the raw frame into the first half. Drop those that fall outside it."""
        positions, in_second = peaks[:, 1:] + 0.5, (peaks[:, 1:] >= self.second_origin).all(axis=1)
        for axis in self.flipped_axes:
            positions[in_second, axis] = self.second_origin[axis] + self.shape[axis] - positions[in_second, axis]
        positions[in_second] = _apply_matrix(np.linalg.inv(self.matrix), positions[in_second] - self.shift)
        inside = ((positions >= 0) & (positions < self.first_shape)).all(axis=1)
        return np.column_stack([peaks[:, 0], positions]).astype(np.int32)[inside]

    def map_to_second(self, peaks: Peaks, margin: int) -> Peaks:
        """Map `peaks` from the first half into the unmirrored second, clipped to `margin` pixels from its borders."""
        positions = _apply_matrix(self.matrix, peaks[:, 1:] + 0.5) + self.shift
        positions = positions.clip(np.add(self.second_origin, margin), np.subtract(self.shape, margin + 1))
        return np.column_stack([peaks[:, 0], positions]).astype(np.int32)


def _apply_matrix(matrix: NDArray[Any], vectors: NDArray[Any]) -> NDArray[np.float64]:
    """Multiply `vectors` by `matrix` without BLAS, whose rounding depends on the number of vectors."""
    return np.asarray(vectors[:, :1] * matrix[:, 0] + vectors[:, 1:] * matrix[:, 1])


class BiplaneBoxExtractor(NamedTuple):
    """Extracts one box from each half, around the same sample position."""

    unmirrored: BoxExtractor
    registration: Registration

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.unmirrored.pixels), *self.registration.first_shape

    def extract_boxes(self, peaks: Peaks, blocks: Blocks) -> None:
        """Fill `blocks` with both views. `peaks` are the centres of boxes that lie inside the first half."""
        registration, box_size = self.registration, self.unmirrored.box_size
        first_centres = peaks[np.minimum(np.arange(len(blocks) * LANE_COUNT), len(peaks) - 1)]
        second_centres = registration.map_to_second(first_centres, box_size // 2)
        view_blocks = np.empty((2, len(blocks), count_box_slots(box_size), LANE_COUNT), np.float32)
        self.unmirrored.extract_boxes(first_centres, view_blocks[0])
        self.unmirrored.extract_boxes(second_centres, view_blocks[1])

        floors = view_blocks[:, :, BACKGROUND_FLOOR]
        excess, area = floors - floors.min(axis=0), box_size * box_size
        for view, (box, view_excess) in enumerate(zip(view_blocks, excess[:, :, None], strict=True)):
            signal, pedestal = (blocks[:, HEADER_SLOTS + k * area :][:, :area] for k in (view, 2 + view))
            np.subtract(box[:, HEADER_SLOTS : HEADER_SLOTS + area], view_excess, out=signal)
            np.add(box[:, HEADER_SLOTS + area :], view_excess, out=pedestal)
        blocks[:, MEAN_PEDESTAL] = (view_blocks[:, :, MEAN_PEDESTAL] + excess).mean(axis=0)
        blocks[:, SATURATED_COUNT] = view_blocks[:, :, SATURATED_COUNT].sum(axis=0)
        corners = (
            _apply_matrix(registration.matrix, first_centres[:, 1:] - box_size // 2)
            + registration.shift
            - (second_centres[:, 1:] - box_size // 2)
        )
        blocks[:, PEAK_Y], blocks[:, PEAK_X] = corners.T.reshape(2, -1, LANE_COUNT)

"""Compute the expected image of emitters, each in its own box."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import Box, BoxSource, count_box_slots, get_peak_position
from streamloc.backends.cpu.joint_fit import subtract_neighbours
from streamloc.backends.cpu.task import Blocks, run_task
from streamloc.core.spots import Peaks
from streamloc.psf.model import MAX_PARAMETERS, Psf
from streamloc.simd import LANE_COUNT, Slots, store

_EMITTER_SLOTS = 2 * MAX_PARAMETERS  # after the box: the emitter, and one without photons that ends the list


class RenderTask(NamedTuple):
    psf: Psf
    box_size: int

    def process_block(self, block: Slots, result: Slots) -> None:
        for pixel in range(len(result)):
            store(result, pixel, 0.0)
        corner_x, corner_y = get_peak_position(block)
        box = Box(block, result, self.box_size, self.psf.count_views() * self.box_size)
        subtract_neighbours(self.psf.bind_view_offset(corner_x, corner_y), block[len(block) - _EMITTER_SLOTS :], box)


def render_emitters(
    task: RenderTask, parameters: NDArray[np.float32], box_centres: Peaks, box_source: BoxSource
) -> NDArray[np.float32]:
    """Return photons of shape (emitters, views, rows, columns). Positions in `parameters` are relative to each box."""
    view_count = task.psf.count_views()
    box_slot_count = count_box_slots(task.box_size, view_count)

    def fill_blocks(first_emitter: int, blocks: Blocks) -> None:
        box_source.extract_boxes(box_centres[first_emitter:], blocks)  # for the offset between the views
        rows = parameters.take(first_emitter + np.arange(len(blocks) * LANE_COUNT), axis=0, mode="clip")
        blocks[:, box_slot_count:] = 0
        blocks[:, box_slot_count:][:, :MAX_PARAMETERS] = rows.reshape(len(blocks), LANE_COUNT, -1).transpose(0, 2, 1)

    pixel_count = view_count * task.box_size**2
    results = run_task(task, len(parameters), box_slot_count + _EMITTER_SLOTS, pixel_count, fill_blocks)
    return results.transpose(0, 2, 1).reshape(-1, view_count, task.box_size, task.box_size)[: len(parameters)]

"""Run a per-spot computation over blocks of `LANE_COUNT` spots."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from streamloc.simd.cache import kernel
from streamloc.simd.compose import kernel_protocol
from streamloc.simd.lanes import LANE_COUNT
from streamloc.simd.memory import Slots

BATCH_BYTES = 700_000  # small enough to stay in the CPU cache between filling and processing

Blocks = NDArray[np.float32]  # shape (block count, slot count, LANE_COUNT)


@kernel_protocol
class Task(Protocol):
    """A computation that is the same for every spot."""

    @abstractmethod
    def process_block(self, block: Slots, result: Slots) -> None:
        """Fill `result` from `block`, which may be overwritten."""


@kernel
def _process_blocks(task: Task, blocks: Blocks, results: Blocks) -> None:
    for index in range(len(blocks)):
        task.process_block(blocks[index], results[index])


def run_task(
    task: Task, spot_count: int, input_slots: int, result_slots: int, fill_blocks: Callable[[int, Blocks], None]
) -> Blocks:
    """Run `task` on `spot_count` spots in cache-sized batches, and return the result blocks.

    `fill_blocks(first_spot, blocks)` must write every lane of `blocks`, starting with spot index `first_spot`.
    """
    results = np.empty((-(-spot_count // LANE_COUNT), result_slots, LANE_COUNT), np.float32)
    batch_size = max(1, BATCH_BYTES // (4 * LANE_COUNT * input_slots))
    blocks = np.empty((min(batch_size, len(results)), input_slots, LANE_COUNT), np.float32)
    for start in range(0, len(results), batch_size):
        batch_results = results[start : start + batch_size]
        fill_blocks(start * LANE_COUNT, blocks[: len(batch_results)])
        _process_blocks(task, blocks[: len(batch_results)], batch_results)
    return results

"""A size-limited buffer of the frames that the analyzer has not stored yet."""

import mmap
import threading
import time
from collections import deque
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from streamloc.core.errors import InputError
from streamloc.core.frames import FIRST_BLOCK_FRAMES, Pixels
from streamloc.wire.memory import allocate_buffer, create_shared_memory
from streamloc.wire.messages import MAX_FRAMES_PER_MESSAGE, MAX_SHARED_MEMORY_BYTES

BLOCK_BYTES = 4 << 20  # small frames are contiguous in a block, so one message can carry many without a copy
# The analyzer stores no frame of a run's first block until the last one arrives, and after dropped frames each of them
# may take a slot of its own. Two more slots accept frames while that block is analyzed.
MIN_SLOT_COUNT = FIRST_BLOCK_FRAMES + 2
MAX_PREALLOCATED_BLOCKS, MAX_PREALLOCATED_BYTES = 16, 64 << 20


@dataclass(frozen=True)
class FrameBlock:
    """Consecutive frames, with one Unix time in `timestamps` for each frame in `pixels`."""

    first_frame: int
    pixels: Pixels
    timestamps: list[float]
    byte_offset: int  # of `pixels` in the shared memory

    @property
    def stop_frame(self) -> int:
        return self.first_frame + len(self.timestamps)


class _Slot(NamedTuple):
    byte_offset: int
    memory: memoryview  # faster than an ndarray to slice on the camera thread


@dataclass(slots=True)
class _PendingBlock:
    first_frame: int
    stop_frame: int
    slot: _Slot
    timestamps: list[float]


class SendBuffer:
    """The camera thread puts frames in; the connection thread reads and releases them.

    Slots are allocated on demand, up to `limit_bytes` or `MIN_SLOT_COUNT` frames, whichever is more. Recently freed
    slots are reused first, while they are in the CPU cache. With `share_memory`, `memory_handle` identifies the memory
    to the analyzer; it is None if sharing fails.
    """

    def __init__(self, first_frame: Pixels, limit_bytes: int, *, share_memory: bool = False) -> None:
        if limit_bytes < 2 * first_frame.nbytes:
            raise InputError(
                f"buffer_bytes is {limit_bytes:,}, but two frames take {2 * first_frame.nbytes:,} bytes: increase it"
            )
        limit_bytes = max(limit_bytes, MIN_SLOT_COUNT * first_frame.nbytes)
        max_block_bytes = min(BLOCK_BYTES, limit_bytes // MIN_SLOT_COUNT)
        frames_per_block = min(MAX_FRAMES_PER_MESSAGE, max(1, max_block_bytes // first_frame.nbytes))
        self._shape, self._frame_bytes = first_frame.shape, first_frame.nbytes
        self._block_bytes = frames_per_block * first_frame.nbytes
        self._dtype = first_frame.dtype.newbyteorder("<")
        self._unallocated_count = limit_bytes // self._block_bytes
        self._preallocation_target = max(2, min(MAX_PREALLOCATED_BLOCKS, MAX_PREALLOCATED_BYTES // first_frame.nbytes))
        shared = create_shared_memory(limit_bytes) if share_memory and limit_bytes <= MAX_SHARED_MEMORY_BYTES else None
        self.memory_handle, self._shared_memory = shared[0] if shared else None, shared[1] if shared else None
        self._free_slots: list[_Slot] = []
        self._pending_blocks: deque[_PendingBlock] = deque()
        self._lock = threading.Lock()

    def put(self, number: int, frame: Pixels, age_s: float = 0) -> bool:
        """Copy `frame` in as frame `number`. Return False if the buffer is full.

        Buffered frames are never evicted, since they may be in transit.
        """
        size = self._frame_bytes
        if size > BLOCK_BYTES // 2:
            return self._put_large_frame(number, frame, age_s)
        with self._lock:
            block = self._pending_blocks[-1] if self._pending_blocks else None
            if block is None or block.stop_frame != number or len(block.timestamps) * size == self._block_bytes:
                if (slot := self._acquire_slot()) is None:
                    return False
                self._pending_blocks.append(block := _PendingBlock(number, number, slot, []))
            start = len(block.timestamps) * size
            # NumPy's copy would release the GIL, and a busy thread could then block the camera thread for 5 ms.
            block.slot.memory[start : start + size] = np.ascontiguousarray(frame, self._dtype).data.cast("B")
            block.timestamps.append(time.time() - age_s)
            block.stop_frame += 1
        return True

    def _put_large_frame(self, number: int, frame: Pixels, age_s: float) -> bool:
        """Copy without holding the lock or the GIL. A copy into new memory would starve the connection thread."""
        with self._lock:
            if (slot := self._acquire_slot()) is None:
                return False
        np.frombuffer(slot.memory, self._dtype).reshape(self._shape)[:] = frame
        with self._lock:
            self._pending_blocks.append(_PendingBlock(number, number + 1, slot, [time.time() - age_s]))
        return True

    def get_block_from(self, number: int) -> FrameBlock | None:
        """Return a view of the oldest block's frames from `number` on, or None. It is valid until they are released."""
        with self._lock:
            if not self._pending_blocks or self._pending_blocks[-1].stop_frame <= number:
                return None
            block = next(dropwhile(lambda block: block.stop_frame <= number, self._pending_blocks))
            skip_count = max(0, number - block.first_frame)
            timestamps = block.timestamps[skip_count:]
        pixels = np.frombuffer(block.slot.memory, self._dtype).reshape(-1, *self._shape)[
            skip_count : skip_count + len(timestamps)
        ]
        return FrameBlock(
            block.first_frame + skip_count, pixels, timestamps, block.slot.byte_offset + skip_count * self._frame_bytes
        )

    def release(self, stored: int) -> None:
        """Free the blocks whose frames are all below `stored`."""
        with self._lock:
            while self._pending_blocks and self._pending_blocks[0].stop_frame <= stored:
                self._free_slots.append(self._pending_blocks.popleft().slot)

    def clear(self) -> None:
        """Free all memory. Call after the run has ended."""
        with self._lock:
            self._pending_blocks.clear()
            self._free_slots.clear()
            self._shared_memory = None

    def preallocate_slot(self) -> None:
        """Allocate and touch a slot if few are free, so that its page faults do not delay the camera thread."""
        with self._lock:
            # Leave the last slots unallocated: `put` must not fail because one is being initialized here.
            if not len(self._free_slots) < self._preallocation_target < self._unallocated_count:
                return
            slot = self._allocate_slot()
        np.frombuffer(slot.memory, np.uint8)[:: mmap.PAGESIZE] = 0
        with self._lock:
            self._free_slots.insert(0, slot)

    def _acquire_slot(self) -> _Slot | None:
        """Return a slot, or None if all are in use. Avoid the last one freed: the analyzer may still display it."""
        if len(self._free_slots) > 1:
            return self._free_slots.pop(-2)
        if self._unallocated_count:
            return self._allocate_slot()
        return self._free_slots.pop() if self._free_slots else None

    def _allocate_slot(self) -> _Slot:
        self._unallocated_count -= 1
        offset, size = self._unallocated_count * self._block_bytes, self._block_bytes
        return _Slot(
            offset,
            (
                allocate_buffer(size) if self._shared_memory is None else self._shared_memory[offset : offset + size]
            ).data,
        )

"""Reusable pixel buffers. The page faults of a newly allocated buffer cost more than the copy into it."""

import threading
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from streamloc.wire.memory import allocate_buffer

Buffer = NDArray[np.uint8]


class BufferPool:
    """Retains up to `limit_bytes` of released buffers. Sizes are powers of two, so unequal messages can reuse them."""

    def __init__(self, limit_bytes: int) -> None:
        self._remaining_bytes = limit_bytes
        self._free_buffers: defaultdict[int, list[Buffer]] = defaultdict(list)
        self._lock = threading.Lock()

    def acquire(self, size: int) -> Buffer:
        """Return a buffer of at least `size` bytes."""
        size = 1 << (size - 1).bit_length()
        with self._lock:
            if self._free_buffers[size]:
                self._remaining_bytes += size
                return self._free_buffers[size].pop()
        return allocate_buffer(size)

    def release(self, buffer: Buffer) -> None:
        with self._lock:
            if len(buffer) <= self._remaining_bytes:
                self._remaining_bytes -= len(buffer)
                self._free_buffers[len(buffer)].append(buffer)

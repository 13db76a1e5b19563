"""Validate one sender's `frames` messages and assemble them into chunks, with credit-based flow control."""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.frames import FrameChunk, as_pixels
from streamloc.live.ingest.buffer_pool import Buffer, BufferPool
from streamloc.wire.memory import attach_shared_memory
from streamloc.wire.messages import (
    MAX_FRAMES_PER_MESSAGE,
    MAX_PIXEL_BYTES,
    Frames,
    Hello,
    ProtocolError,
    SharedMemoryHandle,
)

WINDOW_BYTES = 128 << 20  # limit on received, unanalyzed pixels; the sender buffers the rest until they are stored
WINDOW_FRAMES = 8 * MAX_FRAMES_PER_MESSAGE  # for tiny frames, the per-frame overhead exceeds the pixels


@dataclass(frozen=True)
class ReceivedChunk:
    chunk: FrameChunk
    sent_s: NDArray[np.float64]
    buffer: Buffer | None  # None if the pixels are in shared memory, where they stay valid until they are stored
    size_bytes: int  # before conversion of the pixel type


class FrameReceiver:
    """The ingest thread calls `accept` and `reset_connection`; the collector calls `release` and `pool.release`."""

    def __init__(self, hello: Hello, next_frame: int) -> None:
        self.hello = hello
        self.next_frame = next_frame
        self._frame_bytes = hello.frame_bytes
        self._window_bytes = max(2 * self._frame_bytes, min(WINDOW_BYTES, WINDOW_FRAMES * self._frame_bytes))
        self.pool = BufferPool(self._window_bytes)
        self._arrived_bytes = 0  # pixel bytes since the last `Welcome`, including rejected ones
        self._accepted_bytes = 0
        self._released_bytes = 0
        self._partial_buffer: Buffer | None = None  # frame `next_frame`, while it is incomplete
        self._partial_bytes = 0
        self._shared_memory: Buffer | None = None

    @property
    def credit(self) -> int:
        return self._arrived_bytes + self._free_bytes

    @property
    def _free_bytes(self) -> int:
        return self._window_bytes - (self._accepted_bytes - self._released_bytes) - self._partial_bytes

    def reset_connection(self, memory_handle: SharedMemoryHandle | None = None) -> bool:
        """Restart the credit count and discard any partial frame. Return whether `memory_handle` could be attached."""
        self._arrived_bytes = 0
        self._discard_partial_frame()
        self._shared_memory = attach_shared_memory(memory_handle) if memory_handle else None
        return self._shared_memory is not None

    def release(self, received: ReceivedChunk) -> None:
        self._released_bytes += received.size_bytes

    def accept(self, header: Frames, payload: memoryview | None) -> ReceivedChunk | None:
        """Return the message's frames, or None if `header.more` is set.

        A `payload` of None means shared memory. Invalid frames count as dropped, and raise `ProtocolError`.
        """
        self._arrived_bytes += header.count * self._frame_bytes if payload is None else len(payload)
        if header.first < self.next_frame:
            raise ProtocolError(
                "sequence",
                f"frame {header.first} was ignored: frame numbers must increase, and the next is {self.next_frame}",
            )
        if header.first > self.next_frame or header.offset == 0:
            self._discard_partial_frame()
        self.next_frame = header.first
        stop = header.first + header.count
        try:
            received = self._read_shared_memory(header) if payload is None else self._assemble_payload(header, payload)
        except InputError as error:
            self._discard_partial_frame()
            self.next_frame = stop
            frame_range = f"frame {header.first}" if header.count == 1 else f"frames {header.first} to {stop - 1}"
            raise ProtocolError("dropped", f"dropped {frame_range}: {error}") from None
        if received:
            self._discard_partial_frame()
            self.next_frame = stop
            self._accepted_bytes += received.size_bytes
        return received

    def _check_message(self, header: Frames, size: int) -> None:
        hello, expected_bytes, end_offset = self.hello, header.count * self._frame_bytes, header.offset + size
        if size > MAX_PIXEL_BYTES and (header.at is None or header.count > 1):
            raise InputError(
                f"{size:,} bytes in a message are over the limit of {MAX_PIXEL_BYTES:,}: "
                "send fewer frames, or split a frame with offset and more"
            )
        if header.count > 1 and (header.more or header.offset):
            raise InputError(
                f"count is {header.count}, but must be 1 when offset or more is set: send one frame per message"
            )
        if header.offset != self._partial_bytes:
            raise InputError(f"offset is {header.offset:,}, but byte {self._partial_bytes:,} is next")
        if end_offset >= expected_bytes if header.more else end_offset != expected_bytes:
            raise InputError(
                f"got {end_offset:,} bytes, but {header.count} × {hello.height} × {hello.width} monochrome "
                f"{hello.dtype} pixels take {expected_bytes:,}: "
                "start a new run when the shape changes, and send one channel of RGB"
            )
        if header.times is not None and len(header.times) != header.count:
            raise InputError(f"got {len(header.times)} times for {header.count} frames: send one per frame, or none")
        if size > self._free_bytes:
            raise InputError(f"{size:,} bytes were sent beyond the credit: wait for an ack that raises it")

    def _assemble_payload(self, header: Frames, payload: memoryview) -> ReceivedChunk | None:
        self._check_message(header, len(payload))
        size = header.count * self._frame_bytes
        if self._partial_buffer is None:
            self._partial_buffer = self.pool.acquire(size)
        self._partial_bytes += len(payload)
        self._partial_buffer[header.offset : self._partial_bytes] = np.frombuffer(payload, np.uint8)
        return None if header.more else self._build_chunk(header, self._partial_buffer[:size], self._partial_buffer)

    def _read_shared_memory(self, header: Frames) -> ReceivedChunk:
        start, size = header.at or 0, header.count * self._frame_bytes
        if self._shared_memory is None:
            raise InputError("the sender's memory is not shared: send the pixels as a second part")
        if start + size > len(self._shared_memory) or start % self.hello.pixel_type.itemsize:
            raise InputError(
                f"at is {start:,}, but {size:,} bytes from there are misaligned or outside the shared memory"
            )
        self._check_message(header, size)
        return self._build_chunk(header, self._shared_memory[start : start + size], None)

    def _build_chunk(self, header: Frames, data: Buffer, buffer: Buffer | None) -> ReceivedChunk:
        frames = data.view(self.hello.pixel_type).reshape(-1, self.hello.height, self.hello.width)
        chunk = FrameChunk(header.first, as_pixels(frames, header.first))
        return ReceivedChunk(chunk, np.full(header.count, header.times or time.time(), float), buffer, len(data))

    def _discard_partial_frame(self) -> None:
        self._partial_buffer, self._partial_bytes = None, 0

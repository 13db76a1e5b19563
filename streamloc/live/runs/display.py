"""A run's reconstruction, widefield image and latest frame, which account for most of its memory."""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import FrameChunk, Pixels
from streamloc.core.localizations import Localizations
from streamloc.core.spots import Spots
from streamloc.localization.result import ChunkResult
from streamloc.render.reconstruction import Reconstruction

MAX_PENDING_UPDATES = 50  # the collector blocks beyond this
WIDEFIELD_PIXELS_PER_S, WIDEFIELD_BURST_PIXELS = 1e7, 1 << 20
FIDUCIAL_GRID_NM = 100  # the positions of fiducials are rounded to this, which bounds their number


@dataclass(frozen=True)
class Preview:
    """A copy of one raw frame, with its spots and localizations."""

    frame: int
    pixels: Pixels
    spots: Spots
    localizations: Localizations


class WidefieldAccumulator:
    """Averages a rate-limited sample of the frames: at most `WIDEFIELD_PIXELS_PER_S`. Thread-safe."""

    def __init__(self) -> None:
        self._sum: NDArray[np.float32] | None = None
        self._frame_count, self._next_sample_s = 0, 0.0
        self._lock = threading.Lock()
        self._fiducial_cells: set[complex] = set()
        self._fiducial_lock = threading.Lock()

    def add_fiducials(self, x_nm: NDArray[Any], y_nm: NDArray[Any]) -> None:
        """Record that fiducials were at these raw positions."""
        cells = np.unique(np.rint(x_nm / FIDUCIAL_GRID_NM) + 1j * np.rint(y_nm / FIDUCIAL_GRID_NM)).tolist()
        with self._fiducial_lock:
            self._fiducial_cells.update(cells)

    def get_fiducial_positions(self) -> NDArray[np.float64]:
        """Return a row (x, y) in nm for each rounded position that `add_fiducials` recorded."""
        with self._fiducial_lock:
            cells = np.array(list(self._fiducial_cells), complex)
        return np.asarray(FIDUCIAL_GRID_NM * np.column_stack([cells.real, cells.imag]))

    def sample_frames(self, pixels: Pixels) -> None:
        if time.monotonic() >= self._next_sample_s and self._lock.acquire(blocking=False):
            try:
                sample = pixels[: max(WIDEFIELD_BURST_PIXELS // pixels[0].size, 1)]
                # A single frame may be large, so it is not copied by `sum`.
                total = sample[0] if len(sample) == 1 else sample.sum(axis=0, dtype=np.float32)
                self._sum = total.astype(np.float32) if self._sum is None else np.add(self._sum, total, out=self._sum)
                self._frame_count += len(sample)
                self._next_sample_s = (
                    max(self._next_sample_s, time.monotonic() - 0.1) + sample.size / WIDEFIELD_PIXELS_PER_S
                )
            finally:
                self._lock.release()

    def compute_mean(self) -> NDArray[np.float32] | None:
        with self._lock:
            return None if self._sum is None else self._sum / np.float32(self._frame_count)


class Variant(NamedTuple):
    """How the rows of a further reconstruction derive from the stored ones."""

    merged: bool
    has_final_marks: bool  # fiducials are marked from the complete table, as in a download


@dataclass
class VariantReconstruction:
    reconstruction: Reconstruction
    source_row_count: int = 0  # stored rows read so far
    loaded: threading.Event = field(default_factory=threading.Event)


class Display:
    def __init__(self, reconstruction: Reconstruction) -> None:
        self.reconstruction = reconstruction
        self.variants: dict[Variant, VariantReconstruction] = {}  # each is created on first request; copy-on-write
        self.widefield = WidefieldAccumulator()
        self.loaded = threading.Event()  # set once the reconstruction has every stored localization
        self._latest_result: ChunkResult | None = None
        self._lock = threading.Lock()

    def set_latest_result(self, result: ChunkResult) -> None:
        """Reference the pixels of `result` until the next call. A frame is copied only when a viewer requests it."""
        with self._lock:
            self._latest_result = result

    def close(self) -> None:
        """Copy the last frame, and drop the reference to its buffer."""
        with self._lock:
            if (result := self._latest_result) is not None:
                last_frame = result.chunk.first_frame + len(result.chunk) - 1
                self._latest_result = replace(result, chunk=FrameChunk(last_frame, result.chunk.pixels[-1:].copy()))

    def get_preview(self) -> Preview | None:
        with self._lock:
            if (result := self._latest_result) is None:
                return None
            pixels = result.chunk.pixels[-1].copy()
        frame = result.chunk.first_frame + len(result.chunk) - 1
        in_frame = result.spots.frame == frame
        spots = Spots(*(getattr(result.spots, column.name)[in_frame] for column in fields(Spots)))
        return Preview(frame, pixels, spots, result.localizations[result.localizations["frame"] == frame])


class ReconstructionUpdater:
    """Applies a reconstruction's pending updates on its own thread.

    The collector then blocks neither on a viewer that holds the reconstruction's lock nor on page faults.
    """

    def __init__(self, reconstruction: Reconstruction) -> None:
        self._reconstruction = reconstruction
        self._executor = ThreadPoolExecutor(1, "streamloc-reconstruction")
        self._pending: deque[Future[None]] = deque()

    def schedule_update(self) -> None:
        self._pending.append(self._executor.submit(self._apply_update))
        if len(self._pending) > MAX_PENDING_UPDATES:
            self._pending.popleft().result()

    def close(self) -> None:
        self._executor.shutdown()
        for future in self._pending:
            future.result()

    def _apply_update(self) -> None:
        self._reconstruction.apply_pending_updates()

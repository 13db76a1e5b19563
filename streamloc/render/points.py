"""A packed store of localizations, at 12 bytes each or 16 with z, with a spatial index for rectangle queries."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamloc.core.localizations import Localizations
from streamloc.render import kernels
from streamloc.render.colour_planes import encode_azimuths
from streamloc.render.kernels import Floats
from streamloc.render.raster import ShiftFunction
from streamloc.render.view_options import CODE_COUNT, SCALES, ViewOptions
from streamloc.render.z_distribution import ZDistribution

Ints = NDArray[np.int64]

BLOCK_ROWS = 1 << 16
SLAB_BLOCKS = 64  # blocks per array, so that one kernel call processes many blocks
GRID_SIZE = 64  # buckets per side
# Larger precisions are clipped for drawing, which bounds the work per point and the query margin.
MAX_PRECISION_NM = {"precision_nm": 50.0, "z_precision_nm": 100.0}
DEFAULT_PRECISION_NM = {"precision_nm": 10.0, "z_precision_nm": 25.0}
SCALE_BYTE_OFFSETS = (8, 9, 10, 11, 14)  # within a packed row, for each of SCALES
Z_STEPS = 1 << 16  # z is quantized in steps of 1 nm
UNPACK_CHUNK_ROWS = 4 * BLOCK_ROWS

PRECISION_BY_CODE = np.array(
    [
        np.r_[DEFAULT_PRECISION_NM[name], SCALES[name].to_value(np.arange(1, CODE_COUNT) + 0.5)].clip(0, max_nm)
        for name, max_nm in MAX_PRECISION_NM.items()
    ],
    np.float32,
)
FIRST_FRAME, LAST_FRAME, DROPPED_BITS, ROW_COUNT = range(4)  # columns of `PointStore.blocks`


class PointStore:
    """Packed rows in blocks of BLOCK_ROWS. A full block is sorted into a grid of buckets; the tail block is unsorted.

    A row has three 32-bit words. The first two hold x and y in their upper 24 bits, and in their lower 8 bits the
    frame offset within the block; the lowest bit of x marks a fiducial. The third holds one code for each of the first
    four SCALES. If the first rows have z, a fourth word holds z in 16 bits, the code of its precision, and the azimuth.
    Rows are append-only, so another thread may read the result of `take_snapshot`.
    """

    def __init__(self, width_nm: float, height_nm: float) -> None:
        self.code_counts = np.zeros((2, len(SCALES), CODE_COUNT), np.int64)  # of molecules, and of fiducials
        self.has_fiducials = False
        self._size_nm = np.array([width_nm, height_nm])
        self.margin_nm = max(width_nm, height_nm) / 2  # rows farther outside the field are dropped
        self.unit_nm = 4 * self.margin_nm / 2**24
        self.slabs: list[NDArray[np.uint32]] = []
        self.bucket_starts: list[NDArray[np.int32]] = []  # per slab: the first row of each bucket of each block
        self.blocks = np.empty((0, 4), np.int64)  # one metadata row per full block
        self._words, self._frames = np.empty((BLOCK_ROWS, 3), np.uint32), np.empty(BLOCK_ROWS, np.int64)
        self._tail_row_count = 0
        self.z_distribution, self.z_origin_nm = ZDistribution(), 0.0  # of all rows
        self.molecule_z_distribution = ZDistribution()

    def __len__(self) -> int:
        return len(self.blocks) * BLOCK_ROWS + self._tail_row_count

    @property
    def has_z(self) -> bool:
        return bool(self._words.shape[1] > 3)

    def add(self, table: Localizations) -> None:
        x, y = ((table[name] + np.float64(self.margin_nm)) / self.unit_nm + 0.5 for name in ("x_nm", "y_nm"))
        inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < 2**24)
        if "z_nm" in table and (inside := inside & np.isfinite(table["z_nm"])).any():
            if not len(self):
                self._words = np.empty((BLOCK_ROWS, 4), np.uint32)
                self.z_origin_nm = round(float(np.median(table["z_nm"][inside]))) - Z_STEPS / 2
            inside &= abs(table["z_nm"] - (self.z_origin_nm + Z_STEPS / 2)) < Z_STEPS / 2 - 1
        if not inside.all():
            table, x, y = table[inside], x[inside], y[inside]
        if not len(table):
            return
        words = np.zeros((len(table), self._words.shape[1]), np.uint32)
        words[:, 0], words[:, 1] = x.astype(np.uint32) >> 1 << 9, y.astype(np.uint32) << 8
        fiducial_rows = np.flatnonzero(table.is_fiducial)
        words[fiducial_rows, 0] |= kernels.FIDUCIAL_BIT
        self.has_fiducials |= len(fiducial_rows) > 0
        if self.has_z:
            words[:, 3] = table["z_nm"] + np.float64(0.5 - self.z_origin_nm)
            self.z_distribution = self.z_distribution.merge_table(table)
            self.molecule_z_distribution = self.molecule_z_distribution.merge_table(table.select_molecules())
            if "azimuth_deg" in table:
                words.view(np.uint8)[:, 15] = encode_azimuths(table["azimuth_deg"])
        for byte_offset, counts, (name, scale) in zip(
            SCALE_BYTE_OFFSETS, self.code_counts.swapaxes(0, 1), SCALES.items(), strict=True
        ):
            if name in table and byte_offset < 4 * words.shape[1]:
                codes = words.view(np.uint8)[:, byte_offset] = scale.encode(table[name])
                fiducial_counts = np.bincount(codes[fiducial_rows], minlength=CODE_COUNT)
                counts += np.bincount(codes, minlength=CODE_COUNT) - fiducial_counts, fiducial_counts
        copied_count = 0
        while count := min(len(table) - copied_count, BLOCK_ROWS - self._tail_row_count):
            destination = slice(self._tail_row_count, self._tail_row_count + count)
            source = slice(copied_count, copied_count + count)
            self._words[destination], self._frames[destination] = words[source], table["frame"][source]
            copied_count, self._tail_row_count = source.stop, destination.stop
            if self._tail_row_count == BLOCK_ROWS:
                self._seal_block()

    def take_snapshot(self) -> Self:
        return copy.copy(self)

    def pack_tail(self) -> tuple[NDArray[np.uint32], Ints]:
        """Return the packed rows of the tail block, and its metadata row in the format of `blocks`."""
        words, frames = self._words[: self._tail_row_count].copy(), self._frames[: self._tail_row_count]
        first, last = (int(frames.min()), int(frames.max())) if self._tail_row_count else (0, 0)
        dropped_bits = max((last - first).bit_length() - 16, 0)
        offsets = ((frames - first) >> dropped_bits).astype(np.uint32)
        words[:, 0] |= offsets >> 8
        words[:, 1] |= offsets & 255
        return words, np.array([first, last, dropped_bits, self._tail_row_count])

    def compute_frame_span(self) -> tuple[int, int]:
        """Return the first and the last frame of all rows, or (0, 0) if there are none."""
        frames = np.r_[self.blocks[:, [FIRST_FRAME, LAST_FRAME]].ravel(), self._frames[: self._tail_row_count]]
        return (int(frames.min()), int(frames.max())) if len(frames) else (0, 0)

    def compute_rms_precisions_nm(self) -> NDArray[np.float64]:
        """Return the RMS lateral precision and the RMS z precision."""
        counts = self.code_counts[:, -2:].sum(axis=0)
        return np.asarray(np.sqrt((counts * PRECISION_BY_CODE**2).sum(axis=1) / counts.sum(axis=1).clip(1)))

    def to_bucket(self, xy_nm: NDArray[Any]) -> Ints:
        return np.asarray((xy_nm * (GRID_SIZE / self._size_nm)).clip(0, GRID_SIZE - 1), np.int64)

    def _seal_block(self) -> None:
        words, metadata = self.pack_tail()
        column, row = (
            ((words[:, axis] >> 8) * (self.unit_nm * buckets_per_nm) - self.margin_nm * buckets_per_nm)
            .clip(0, GRID_SIZE - 1)
            .astype("u2")
            for axis, buckets_per_nm in enumerate(GRID_SIZE / self._size_nm)
        )
        buckets = row * GRID_SIZE + column  # NumPy uses radix sort for 16-bit keys
        if not (index := len(self.blocks) % SLAB_BLOCKS):  # the OS commits a slab's pages on first write
            self.slabs = [*self.slabs, np.empty((SLAB_BLOCKS * BLOCK_ROWS, words.shape[1]), np.uint32)]
            self.bucket_starts = [*self.bucket_starts, np.empty((SLAB_BLOCKS, GRID_SIZE**2 + 1), np.int32)]
        self.slabs[-1][index * BLOCK_ROWS :][:BLOCK_ROWS] = words.take(buckets.argsort(kind="stable"), axis=0)
        self.bucket_starts[-1][index] = (
            index * BLOCK_ROWS + np.r_[0, np.bincount(buckets, minlength=GRID_SIZE**2).cumsum()]
        )
        self.blocks = np.vstack([self.blocks, metadata])
        self._words, self._frames, self._tail_row_count = np.empty_like(self._words), np.empty_like(self._frames), 0


class RegionQuery:
    """The rows of a snapshot whose drift-corrected position may lie between the two (x, y) `corners_nm`.

    `row_counts` has the number of such rows in each block, with the tail block last. `shifts_nm` has the drift at
    each block's first and last frame.
    """

    def __init__(
        self, points: PointStore, corners_nm: NDArray[Any], shift: ShiftFunction, view_options: ViewOptions
    ) -> None:
        self._points = points
        self._code_mask = view_options.build_code_mask()
        self._z_range = view_options.get_z_range()
        self.has_z = points.has_z
        self.has_fiducials = points.has_fiducials and not view_options.remove_fiducials
        self._tail, metadata = points.pack_tail()
        blocks = self._blocks = np.vstack([points.blocks, metadata])
        self.frame_span = points.compute_frame_span()
        self._frame_bits = max(self.frame_span[1].bit_length() - 16, 0)
        shifts = shift(np.arange((self.frame_span[1] >> self._frame_bits) + 2) << self._frame_bits)
        shifts = np.pad(shifts, ((0, 0), (0, 3 - shifts.shape[1])))
        self._origins = np.ascontiguousarray((-points.margin_nm, -points.margin_nm, points.z_origin_nm) - shifts, "f4")
        end_indices = blocks[:, [FIRST_FRAME, LAST_FRAME]] >> self._frame_bits
        self.shifts_nm = shifts[end_indices]
        boundaries = np.ravel(np.add(end_indices, (0, 1)))
        min_shifts, max_shifts = (extreme.reduceat(shifts[:, :2], boundaries)[::2] for extreme in (np.fmin, np.fmax))
        left, top = points.to_bucket(corners_nm[0] + min_shifts).T
        right, bottom = points.to_bucket(corners_nm[1] + max_shifts).T
        rows = np.arange(top.min(), bottom.max() + 1)
        self._row_ranges = np.zeros((len(blocks), len(rows), 2), np.int64)  # (start, stop) per row of buckets
        for slab, starts in enumerate(points.bucket_starts):
            indices = np.arange(slab * SLAB_BLOCKS, min((slab + 1) * SLAB_BLOCKS, len(points.blocks)))[:, None]
            cells = rows[:, None] * GRID_SIZE + np.stack([left[indices], right[indices] + 1], axis=-1)
            selected = (top[indices] <= rows) & (rows <= bottom[indices])
            self._row_ranges[indices[:, 0]] = starts[indices[..., None] % SLAB_BLOCKS, cells] * selected[..., None]
        self._row_ranges[-1, 0] = 0, len(self._tail)
        self.row_counts = (self._row_ranges[..., 1] - self._row_ranges[..., 0]).sum(axis=1)

    def sample_blocks(self, candidates: Ints, max_rows: float) -> Ints:
        """Return an evenly spread subset of `candidates` with at most `max_rows` rows, but at least one block."""
        candidates = candidates[np.argsort(candidates * 0.6180339887498949 % 1)]
        return np.sort(
            candidates[: max(int(np.searchsorted(self.row_counts[candidates].cumsum(), max_rows, "right")), 1)]
        )

    def iter_points(self, blocks: Ints) -> Iterator[tuple[Floats, Floats]]:
        """Yield the (points, attributes) of `blocks` in chunks. Each chunk overwrites the buffers of the previous one.

        `points` has rows (x, y, precision). `attributes` may have more columns than there are points.
        """
        capacity = min(int(self.row_counts[blocks].sum()), UNPACK_CHUNK_ROWS + BLOCK_ROWS)
        points, slabs = np.empty((capacity, 3), np.float32), self._points.slabs
        attributes = np.empty((5 if self.has_z else 2, capacity), np.float32)
        slab_indices = np.where(blocks == len(self._points.blocks), len(slabs), blocks // SLAB_BLOCKS)
        chunk_indices = slab_indices + self.row_counts[blocks].cumsum() // UNPACK_CHUNK_ROWS
        for _, start, count in zip(*np.unique(chunk_indices, return_index=True, return_counts=True), strict=True):
            chunk_blocks = blocks[start : start + count]
            spans = np.empty((*self._row_ranges[chunk_blocks].shape[:2], 4), np.int64)
            spans[..., :2] = self._row_ranges[chunk_blocks]
            spans[..., 2:] = self._blocks[chunk_blocks][:, None, [FIRST_FRAME, DROPPED_BITS]]
            words = [*slabs, self._tail][slab_indices[start]]
            arguments = (
                self._code_mask,
                PRECISION_BY_CODE,
                self._origins,
                self._frame_bits,
                self._points.unit_nm,
                self._z_range,
                self.has_fiducials,
            )
            row_count = kernels.unpack_points(words, spans.reshape(-1, 4), *arguments, points, attributes)
            yield points[:row_count], attributes

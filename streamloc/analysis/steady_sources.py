"""Find the point sources that have a row in most frames of a block of a table."""

import numpy as np
from numpy.typing import NDArray

from streamloc.core.neighbours import Points, find_pairs, to_points

BLOCK_FRAMES = 32
MIN_PRESENT_FRACTION, MIN_PRESENT_FRAMES = 0.75, 12  # of a block's frames
SOURCE_RADIUS_NM = 60.0  # covers the scatter of a dim source, and a drift of 4 nm per frame
CELL_NM = 128.0  # any disc of SOURCE_RADIUS_NM lies within 2 × 2 cells
MAX_ROWS_PER_FRAME = 3  # in 2 × 2 cells; more are a dense structure, not one source
BLOCK_SPACING_NM = float(1 << 32)  # added to x for each block, so that one search covers many blocks
HASH_ROW_STRIDE, HASH_BLOCK_STRIDE = 40_503, 2_654_435_761


def offset_by_block(points: Points, blocks: NDArray[np.int64]) -> Points:
    """Return `points` translated so that only those of the same block can be neighbours."""
    return np.asarray(points + BLOCK_SPACING_NM * blocks, np.complex128)


def find_steady_sources(
    frames: NDArray[np.int64],
    x_nm: NDArray[np.float32],
    y_nm: NDArray[np.float32],
    is_marked: NDArray[np.bool_],
    block_length: int,
) -> tuple[NDArray[np.int64], Points]:
    """Return the block index, ascending, and the position of each steady source.

    `frames` are sorted, and count from the start of block 0. `block_length` is under BLOCK_FRAMES only for the last
    block of a table. A row that `is_marked` was steady in the images, so it is a source however few frames have a row.
    """
    min_frame_count = max(MIN_PRESENT_FRACTION * block_length, MIN_PRESENT_FRAMES)
    blocks = frames // BLOCK_FRAMES
    cells, neighbour_counts = _count_neighbours(blocks, x_nm, y_nm)
    is_candidate = (neighbour_counts >= min_frame_count) & (neighbour_counts <= MAX_ROWS_PER_FRAME * block_length)
    rows = np.flatnonzero(is_candidate | is_marked)
    if not len(rows):
        return blocks[:0], np.empty(0, np.complex128)
    frames, blocks, is_marked = frames[rows], blocks[rows], is_marked[rows]
    points = offset_by_block(to_points(x_nm[rows], y_nm[rows]), blocks - blocks[0])

    # Mean shift, from one row of each occupied cell.
    seeds = np.sort(np.unique(cells[rows], return_index=True)[1])
    centres = points[seeds]
    for _ in range(2):
        members, sources = find_pairs(points, centres, SOURCE_RADIUS_NM)
        np.add.at(offsets := np.zeros_like(centres), sources, points[members] - centres[sources])
        centres = centres + offsets / np.bincount(sources, minlength=len(centres)).clip(1)
    members, sources = find_pairs(points, centres, SOURCE_RADIUS_NM)
    is_present = np.zeros((len(centres), BLOCK_FRAMES), bool)
    is_present[sources, frames[members] % BLOCK_FRAMES] = True
    is_steady = is_present.sum(axis=1) >= min_frame_count
    is_steady[sources[is_marked[members]]] = True

    centres, source_blocks = centres[is_steady], blocks[seeds[is_steady]]
    first, second = find_pairs(centres, centres, 2 * SOURCE_RADIUS_NM)
    duplicates = second[first < second]
    centres = offset_by_block(centres, blocks[0] - source_blocks)
    return np.delete(source_blocks, duplicates), np.delete(centres, duplicates)


def _count_neighbours(
    blocks: NDArray[np.int64], x_nm: NDArray[np.float32], y_nm: NDArray[np.float32]
) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return each row's cell key, and an upper bound on its block's rows in the 2 × 2 cells that are nearest to it."""
    half_x, half_y = (np.floor(nm * np.float32(2 / CELL_NM)).astype(np.int64) for nm in (x_nm, y_nm))
    block_keys, mask = blocks * HASH_BLOCK_STRIDE, (2 << len(blocks).bit_length()) - 1
    cells = block_keys + (half_y >> 1) * HASH_ROW_STRIDE + (half_x >> 1)
    counts = np.bincount(cells & mask, minlength=mask + 1).astype(np.int32)
    counts += np.roll(counts, -1)
    counts += np.roll(counts, -HASH_ROW_STRIDE)
    corners = block_keys + (half_y - 1 >> 1) * HASH_ROW_STRIDE + (half_x - 1 >> 1)
    return cells, counts[corners & mask]

"""A uniform grid for finding the emitters near a position."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import FIT_STATE, FRAME, Emitters
from streamloc.psf.model import X, Y
from streamloc.simd import inlined

# Values of the FIT_STATE column. The first three keep the result of the single-emitter fit. An EXCLUDED emitter is not
# modelled as a neighbour, a FIXED one is never refitted, and a SINGLE_FIT one is refitted if a neighbour changes.
# A REMOVED row is about to be dropped from the array.
EXCLUDED, FIXED, SINGLE_FIT, JOINT_CONVERGED, NEEDS_REFIT, REMOVED = range(6)


class NeighbourGrid(NamedTuple):
    """The emitters sorted by frame and square cell. Each frame has a border of empty cells."""

    cell_size: float
    row_count: int  # of cells in a frame
    column_count: int
    cell_starts: NDArray[np.int32]  # indices into `emitter_rows` and `positions`, for each cell in row-major order
    emitter_rows: NDArray[np.int32]
    positions: NDArray[np.float32]  # x and y, copied so that a search reads consecutive memory
    query_buffer: NDArray[np.int32]  # preallocated output of `find_neighbours`

    @classmethod
    def allocate(cls, cell_size: float, shape: tuple[int, ...], emitter_count: int) -> NeighbourGrid:
        row_count, column_count = (int(size / cell_size) + 3 for size in shape[1:])
        cell_starts = np.zeros(shape[0] * row_count * column_count + 1, np.int32)
        emitter_rows = np.empty(emitter_count, np.int32)
        positions = np.empty((emitter_count, 2), np.float32)
        return cls(cell_size, row_count, column_count, cell_starts, emitter_rows, positions, np.empty(64, np.int32))


@inlined
def _get_cell_index(grid: NeighbourGrid, frame: int, x: float, y: float) -> int:
    row = 1 + min(max(int(y * (1 / grid.cell_size)), 0), grid.row_count - 3)
    column = 1 + min(max(int(x * (1 / grid.cell_size)), 0), grid.column_count - 3)
    return (frame * grid.row_count + row) * grid.column_count + column


@inlined
def fill_grid(grid: NeighbourGrid, emitters: Emitters) -> None:
    """Sort the `emitters` that are not `EXCLUDED` into the new `grid`, by counting."""
    starts, total = grid.cell_starts, 0
    for emitter in emitters:
        if emitter[FIT_STATE] != EXCLUDED:
            starts[np.uintp(_get_cell_index(grid, int(emitter[FRAME]), emitter[X], emitter[Y]))] += 1
    for cell_index in range(len(starts)):
        total += starts[cell_index]
        starts[cell_index] = total
    for index, emitter in enumerate(emitters):
        if emitter[FIT_STATE] != EXCLUDED:
            cell = np.uintp(_get_cell_index(grid, int(emitter[FRAME]), emitter[X], emitter[Y]))
            starts[cell] -= 1
            entry = np.uintp(starts[cell])
            grid.emitter_rows[entry], grid.positions[entry, 0], grid.positions[entry, 1] = index, emitter[X], emitter[Y]


@inlined
def find_neighbours(
    grid: NeighbourGrid, frame: int, x: float, y: float, radius: float, output: NDArray[np.int32]
) -> int:
    """Write the rows of the emitters within `radius` of (`x`, `y`) along both axes into `output`; return their count.

    `radius` must not exceed `grid.cell_size`. The search stops when `output` is full.
    """
    centre, count = _get_cell_index(grid, frame, x, y), 0
    for cell in (centre - grid.column_count, centre, centre + grid.column_count):
        for entry in range(grid.cell_starts[np.uintp(cell - 1)], grid.cell_starts[np.uintp(cell + 2)]):
            if count < len(output):
                position = grid.positions[np.uintp(entry)]
                output[np.uintp(count)] = grid.emitter_rows[np.uintp(entry)]
                count += max(abs(position[0] - x), abs(position[1] - y)) < radius
    return count


@inlined
def compute_distance(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    """Return the lateral distance between two parameter rows."""
    return float(np.sqrt((a[X] - b[X]) ** 2 + (a[Y] - b[Y]) ** 2))

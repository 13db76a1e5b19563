"""Remove duplicates in 3D, where one emitter can cause several peaks and one peak can have two initial estimates."""

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import DEPTH_COLUMNS, FRAME, STATUS, Emitters
from streamloc.backends.cpu.joint_fit import CONVERGED, COST, Fits
from streamloc.core.spots import SpotStatus
from streamloc.localization.multi_emitter.model_selection import record_emitter
from streamloc.localization.multi_emitter.neighbour_grid import NeighbourGrid, fill_grid, find_neighbours
from streamloc.psf.model import X, Y
from streamloc.simd import kernel

CELL_SIZE_PX = 16.0  # upper limit of the search radius


def find_local_maxima(
    emitters: Emitters, scores: NDArray[np.float32], shape: tuple[int, ...], radius: float, fraction: float
) -> NDArray[np.bool_]:
    """Return a mask of the emitters that survive non-maximum suppression.

    An emitter is suppressed if its score is below `fraction` times that of another within `radius` pixels along both
    axes. Of two that tie, the earlier row survives.
    """
    is_maximum = np.ones(len(emitters), np.bool_)
    grid = NeighbourGrid.allocate(CELL_SIZE_PX, shape, len(emitters))
    _suppress_non_maxima(emitters, np.ascontiguousarray(scores), grid, radius, fraction, is_maximum)
    return is_maximum


@kernel
def _suppress_non_maxima(
    emitters: Emitters,
    scores: NDArray[np.float32],
    grid: NeighbourGrid,
    radius: float,
    fraction: float,
    is_maximum: NDArray[np.bool_],
) -> None:
    fill_grid(grid, emitters)
    for index, emitter in enumerate(emitters):
        neighbour_count = find_neighbours(grid, int(emitter[FRAME]), emitter[X], emitter[Y], radius, grid.query_buffer)
        for other in grid.query_buffer[:neighbour_count]:
            threshold = fraction * scores[other]
            if other != index and (threshold > scores[index] or (threshold == scores[index] and other < index)):
                is_maximum[index] = False


@kernel
def record_best_fits(
    fits: Fits, rows: NDArray[np.intp], box_centres: NDArray[np.int32], box_size: int, emitters: Emitters
) -> None:
    """Write single-emitter `fits` into `rows` of `emitters`. Of two consecutive fits of a row, the lower cost wins."""
    for index, fit in enumerate(fits):
        if index == 0 or rows[index] != rows[index - 1] or fit[COST] < fits[index - 1, COST]:
            emitter = emitters[rows[index]]
            record_emitter(fit, 0, box_centres[index], box_size, DEPTH_COLUMNS, emitter)
            emitter[STATUS] = SpotStatus.ACCEPTED.value if fit[CONVERGED] else SpotStatus.UNSETTLED.value

"""Find fits of the outer light of a much brighter molecule, which an engineered PSF spreads over micrometres."""

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import FIT_STATE, FRAME, Emitters
from streamloc.localization.multi_emitter.model_selection import RING_FRACTION
from streamloc.localization.multi_emitter.neighbour_grid import (
    EXCLUDED,
    NeighbourGrid,
    compute_distance,
    fill_grid,
    find_neighbours,
)
from streamloc.psf.model import PHOTONS, X, Y
from streamloc.simd import kernel


def find_side_lobes(emitters: Emitters, shape: tuple[int, ...], envelope: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return a mask of the emitters that are no brighter than a neighbour's PSF at their position.

    `envelope` is the PSF's maximum at or beyond each distance in pixels, relative to its peak. An emitter with over
    `RING_FRACTION` of the neighbour's photons is never a side lobe, since the joint fit models that much light.
    """
    is_side_lobe = np.zeros(len(emitters), np.bool_)
    grid = NeighbourGrid.allocate(float(len(envelope)), shape, len(emitters))
    _mark_side_lobes(emitters, grid, np.minimum(envelope, RING_FRACTION, dtype=np.float32), is_side_lobe)
    return is_side_lobe


@kernel
def _mark_side_lobes(
    emitters: Emitters, grid: NeighbourGrid, max_fractions: NDArray[np.float32], is_side_lobe: NDArray[np.bool_]
) -> None:
    fill_grid(grid, emitters)
    for emitter in emitters:
        if emitter[FIT_STATE] == EXCLUDED:
            continue
        neighbour_count = find_neighbours(
            grid, int(emitter[FRAME]), emitter[X], emitter[Y], grid.cell_size, grid.query_buffer
        )
        for other in grid.query_buffer[:neighbour_count]:
            distance = int(compute_distance(emitter, emitters[other]))
            if distance < len(max_fractions) and emitters[other, PHOTONS] < max_fractions[distance] * emitter[PHOTONS]:
                is_side_lobe[other] = True

"""Find the edge of a field stop. Like the frame's border, it cuts off part of a spot, which shifts the fit."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import Map
from streamloc.noise.poisson import AduNoise
from streamloc.simd import RUN_LENGTH

CELL_SIZE = 2  # pixels
# In standard deviations of the dark noise: the background behind a stop, and the least background beside it.
# Scattered light keeps the outside of a cell brighter than a stop.
MAX_DARK_SIGMAS, MIN_LIT_SIGMAS = 1.0, 20.0
# In PSF widths: the minimum size of the dark and lit areas, the width of the edge, and the excluded margin.
AREA_SIZE, EDGE_WIDTH, MARGIN = 4.0, 6.0, 3.0


class FieldStop(NamedTuple):
    is_blocked: NDArray[np.bool_]  # per cell of `CELL_SIZE` pixels

    def covers(self, x: NDArray[np.float32], y: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return a mask of the positions, in pixels, that are behind the stop's edge or within `MARGIN` of it."""
        cells = tuple(np.nan_to_num(axis / CELL_SIZE).clip(0, 1 << 20).astype(np.intp) for axis in (y, x))
        return np.asarray(self.is_blocked.flat[np.ravel_multi_index(cells, self.is_blocked.shape, mode="clip")])


def find_field_stop(background: Map, noise: AduNoise, sigma: float, offset: float) -> FieldStop | None:
    """Return the field stop in `background`, or None if no unlit area borders on a bright one."""
    cells, dark_std = background[::CELL_SIZE, :-RUN_LENGTH:CELL_SIZE], math.sqrt(2 * noise.floor)
    if cells.min() > offset + MAX_DARK_SIGMAS * dark_std or cells.max() < offset + MIN_LIT_SIGMAS * dark_std:
        return None
    light, (area, edge, margin) = cells - offset, (size * sigma / CELL_SIZE for size in (AREA_SIZE, EDGE_WIDTH, MARGIN))
    area_radius = round(area / 2)
    lit = _dilate(-_dilate(-light, area_radius), 2 * area_radius + round(edge))
    is_dark = (_dilate(abs(light), area_radius) < MAX_DARK_SIGMAS * dark_std) & (lit > MIN_LIT_SIGMAS * dark_std)
    return FieldStop(_dilate(is_dark, area_radius + round(margin))) if is_dark.any() else None


def _dilate[Value: np.generic](image: NDArray[Value], radius: int) -> NDArray[Value]:
    return np.asarray(scipy.ndimage.maximum_filter(image, 2 * radius + 1))

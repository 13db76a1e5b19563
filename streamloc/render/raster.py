"""Geometry of views and rasters in sample coordinates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamloc.core.model import Model

MAX_VIEW_SIZE = 2048

# Maps frame indices to the drift (x, y) or (x, y, z) in nm.
ShiftFunction = Callable[[NDArray[Any]], NDArray[np.float64]]


def get_zero_shift(frames: NDArray[Any]) -> NDArray[np.float64]:
    return np.zeros((len(frames), 2))


class View(Model):
    """The rectangle of the sample and the pixel size that a viewer requests."""

    left_nm: float = Field(ge=-1e9, le=1e9)
    top_nm: float = Field(ge=-1e9, le=1e9)
    pixel_nm: float = Field(ge=0.01, le=1e6)
    width: int = Field(ge=1, le=MAX_VIEW_SIZE)
    height: int = Field(ge=1, le=MAX_VIEW_SIZE)

    def find_visible_cells(self, cell_nm: float, width_nm: float, height_nm: float) -> tuple[range, range]:
        """Return the visible rows and columns of a grid of `cell_nm` cells over a `width_nm` × `height_nm` field.

        The grid is anchored at the field's origin, so that the image does not flicker during panning.
        """

        def find_cell_range(start_nm: float, pixel_count: int, field_nm: float) -> range:
            stop_nm = min(start_nm + pixel_count * self.pixel_nm, field_nm)
            return range(math.floor(max(start_nm, 0) / cell_nm), max(math.ceil(stop_nm / cell_nm), 0))

        return find_cell_range(self.top_nm, self.height, height_nm), find_cell_range(self.left_nm, self.width, width_nm)


@dataclass(frozen=True)
class Raster:
    """Values on a square grid. `left_nm` and `top_nm` are the outer corner of the first pixel."""

    left_nm: float
    top_nm: float
    pixel_nm: float
    values: NDArray[np.float32]

    @property
    def right_nm(self) -> float:
        return self.left_nm + int(self.values.shape[1]) * self.pixel_nm

    @property
    def bottom_nm(self) -> float:
        return self.top_nm + len(self.values) * self.pixel_nm

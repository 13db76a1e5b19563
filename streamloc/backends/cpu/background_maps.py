"""The background of each frame in ADU, in the form in which kernels read it.

It is a fixed map, plus the change of its structure since that was estimated. A five-point stencil for each frame
expresses that change: a gain, and a shift of up to about a pixel.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.simd import RUN_LENGTH, Lanes, inlined, load_run

Map = NDArray[np.float32]  # rows with `RUN_LENGTH` values of padding; a single row stands for all rows
CENTRE, LEFT, RIGHT, ABOVE, BELOW, STENCIL_SIZE = range(6)


class BackgroundMaps(NamedTuple):
    level: Map
    structure: Map  # the part of `level` that changes, from `pad_structure`; it has no rows if nothing does
    stencils: NDArray[np.float32]  # shape (frames, STENCIL_SIZE)
    noise_level: Map  # `level` averaged with the detection filter's squared weights, which gives that filter's noise

    @classmethod
    def from_level(cls, level: Map) -> BackgroundMaps:
        """Return a background that is `level` in every frame."""
        return cls(level, level[:0], np.zeros((0, STENCIL_SIZE), np.float32), level)


class BackgroundRow(NamedTuple):
    maps: BackgroundMaps
    level: NDArray[np.float32]
    frame: int
    y: int


def make_zero_map(width: int) -> Map:
    return np.zeros((1, width + RUN_LENGTH), np.float32)


def pad_structure(structure: Map) -> Map:
    """Return `structure` with its border repeated once, so that pixel (x, y) is at [y + 1, x + 1]."""
    width = structure.shape[1] - RUN_LENGTH
    padded = np.empty(np.add(structure.shape, 2), np.float32)  # np.pad takes five times as long on small maps
    padded[1:-1, 1 : width + 1] = structure[:, :width]
    padded[1:-1, :1], padded[1:-1, width + 1 :] = structure[:, :1], structure[:, width - 1 : width]
    padded[0], padded[-1] = padded[1], padded[-2]
    return padded


@inlined
def get_background_row(maps: BackgroundMaps, frame: int, y: int) -> BackgroundRow:
    return BackgroundRow(maps, maps.level[min(y, len(maps.level) - 1)], frame, y)


@inlined
def load_background_run(row: BackgroundRow, x: int) -> Lanes:
    level, structure, y = load_run(row.level, x), row.maps.structure, row.y
    if not len(structure):
        return level
    stencil, middle = row.maps.stencils[row.frame], structure[y + 1]
    level += load_run(middle, x + 1) * stencil[CENTRE] + load_run(middle, x) * stencil[LEFT]
    level += load_run(middle, x + 2) * stencil[RIGHT] + load_run(structure[y], x + 1) * stencil[ABOVE]
    return level + load_run(structure[y + 2], x + 1) * stencil[BELOW]


@inlined
def get_background_value(row: BackgroundRow, x: int) -> np.float32:
    level, structure, y = row.level[x], row.maps.structure, row.y
    if not len(structure):
        return np.float32(level)
    stencil, middle = row.maps.stencils[row.frame], structure[y + 1]
    level += middle[x + 1] * stencil[CENTRE] + middle[x] * stencil[LEFT] + middle[x + 2] * stencil[RIGHT]
    return np.float32(level + structure[y, x + 1] * stencil[ABOVE] + structure[y + 2, x + 1] * stencil[BELOW])


@inlined
def get_gain(maps: BackgroundMaps, frame: int) -> float:
    """Return the brightness of the background in `frame` ÷ that of the maps."""
    return 1.0 + float(maps.stencils[frame].sum()) if len(maps.structure) else 1.0

"""Join the slices of a stepped z-stack into one volume."""

import warnings
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike, as_localizations

CELL_NM = 200.0  # side of the squares in which the z of two slices is compared
MIN_CELL_COUNT, MIN_SIGMAS = 10, 4.0
MAX_POSITION_NM = 1e8


def join_slices(tables: Sequence[TableLike], stage_nm: Sequence[float], *, focal_shift: float = 1.0) -> Localizations:
    """Return the 3D `tables`, recorded at the focus positions `stage_nm`, as one table with the first slice's z.

    `focal_shift` is the depth per nm of focus travel, as in the PSF calibration. The result has the column `slice`,
    and each slice's frame numbers continue after those of the previous one.

    Whether z increases or decreases with the stage position depends on the microscope and on the calibration, so it
    is measured from structures that consecutive slices share. Without any, warn and assume that it increases.
    """
    slices = [as_localizations(table, required=("frame", "x_nm", "y_nm", "z_nm")) for table in tables]
    if not slices or len(stage_nm) != len(slices) or not all(abs(position) < MAX_POSITION_NM for position in stage_nm):
        raise InputError(f"stage_nm must have a finite position in nm for each of the {len(slices)} tables")
    offsets_nm = focal_shift * (np.asarray(stage_nm, float) - stage_nm[0])
    if not (direction := _measure_direction(slices, offsets_nm)) and offsets_nm.any():
        warnings.warn(
            "the slices share too little structure to show the stage's direction, so z is assumed to increase with "
            "its position: if the slices are in the wrong order, negate the positions or --z-step",
            stacklevel=2,
        )
    parts, first_frame = [], 0
    for index, (table, offset_nm) in enumerate(zip(slices, (direction or 1) * offsets_nm, strict=True)):
        columns = {"z_nm": table["z_nm"] + offset_nm, "slice": np.full(len(table), index, np.int32)}
        parts.append(Localizations(table.columns | columns).translate(0, 0, first_frame))
        first_frame += int(table["frame"].max(initial=-1)) + 1
    return Localizations.concatenate(parts)


def _measure_direction(slices: list[Localizations], offsets_nm: NDArray[np.float64]) -> int:
    """Return the sign of `offsets_nm` that aligns the slices, or 0 if a sign test over their cells is inconclusive."""
    order, vote_sum, cell_count = np.argsort(offsets_nm), 0.0, 0
    for (lower_cells, lower_z), (upper_cells, upper_z) in pairwise(
        _average_z_by_cell(slices[index]) for index in order
    ):
        _, lower_indices, upper_indices = np.intersect1d(lower_cells, upper_cells, True, return_indices=True)
        vote_sum += np.sign(lower_z[lower_indices] - upper_z[upper_indices]).sum()
        cell_count += len(lower_indices)
    is_significant = cell_count >= MIN_CELL_COUNT and abs(vote_sum) > MIN_SIGMAS * cell_count**0.5
    return int(np.sign(vote_sum)) if is_significant else 0


def _average_z_by_cell(table: Localizations) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the sorted keys of the occupied cells, and the mean z in each."""
    rows, columns = (np.floor(table[axis] / CELL_NM).astype(np.int64) for axis in ("y_nm", "x_nm"))
    cells, indices, counts = np.unique((rows << 32) + columns, return_inverse=True, return_counts=True)
    return cells, np.bincount(indices, table["z_nm"], len(cells)) / counts

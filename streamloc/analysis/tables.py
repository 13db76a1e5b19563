"""Column selection, validation and chunking shared by the analyses."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike, as_localizations

AXES = ("x_nm", "y_nm", "z_nm")
POSITION_COLUMNS = ("frame", "x_nm", "y_nm", "precision_nm")
Z_COLUMNS = ("z_nm", "z_precision_nm")
DEFAULT_PRECISION_NM = {"precision_nm": 10.0, "z_precision_nm": 25.0}  # for rows without a positive precision
PRECISION_RANGE_NM = (0.05, 1000.0)
CHUNK_ROWS = 1 << 18


def select_position_columns(table: TableLike, *extra_columns: str) -> Localizations:
    """Return the frame, position and precision columns of `table`, and any `extra_columns` that it has."""
    table = as_localizations(table)
    return Localizations(
        {name: table[name] for name in (*POSITION_COLUMNS, *Z_COLUMNS, *extra_columns) if name in table}
    )


def is_merged(table: Localizations) -> bool:
    """Return whether the rows of `table` are merged blinks."""
    return "detections" in table and bool((table["detections"] > 1).any())


def compute_variance(table: Localizations, column_name: str = "precision_nm") -> NDArray[np.float64]:
    """Return the square of the column `column_name` in nm², clipped, with a default for missing values."""
    default_nm = DEFAULT_PRECISION_NM[column_name]
    if column_name not in table:
        return np.full(len(table), default_nm**2)
    precision_nm = table[column_name]
    return np.asarray(np.where(precision_nm > 0, precision_nm, default_nm).clip(*PRECISION_RANGE_NM) ** 2, float)


def sort_by_frame(table: Localizations, after: int = -1) -> Localizations:
    """Return `table` sorted by frame, with a default `precision_nm` column if it has none.

    Raise `InputError` if a position is not finite, or if a frame index is not greater than `after`.
    """
    if (table["frame"][1:] < table["frame"][:-1]).any():
        table = table[np.argsort(table["frame"], kind="stable")]
    if not (is_finite := np.all([abs(table[name]) < 1e9 for name in AXES if name in table], axis=0)).all():
        raise InputError(f"a row of frame {table['frame'][is_finite.argmin()]} has no finite position: drop such rows")
    if len(table) and table["frame"][0] <= after:
        raise InputError(f"frame {table['frame'][0]} is out of order: count frames from 0, and add tables in order")
    if "precision_nm" not in table:
        return Localizations(table.columns | {"precision_nm": np.sqrt(compute_variance(table))})
    return table


def iter_frame_chunks(table: TableLike, row_count: int = CHUNK_ROWS) -> Iterator[Localizations]:
    """Yield the position columns in frame order, as chunks of complete frames with about `row_count` rows each.

    This keeps an analysis's working memory independent of the table's size.
    """
    return split_by_frame(sort_by_frame(select_position_columns(table)), row_count)


def split_by_frame(table: Localizations, row_count: int = CHUNK_ROWS) -> Iterator[Localizations]:
    """Yield `table`, which is sorted by frame, as chunks of complete frames with about `row_count` rows each."""
    starts = np.unique(np.searchsorted(table["frame"], table["frame"][::row_count]))
    for start, stop in zip(starts, [*starts[1:], len(table)], strict=False):
        yield table[start:stop]

"""Columns that streamloc does not define, such as `channel`. Readers keep the numeric ones, and writers write them."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.localizations import COLUMNS, OPTIONAL_COLUMNS
from streamloc.io.tables.info import TableContents

MAX_COLUMNS = 200  # the row type of an HDF5 table must fit in 64 kB
MAX_NAME_LENGTH = 80
RENAME_PREFIX = "source_"


def add_extra_column(contents: TableContents, name: str, column: NDArray[Any] | None) -> None:
    """Add `column` to `contents` under a unique name, or a warning why it is left out. None means not numeric."""
    if column is None or column.dtype.kind not in "biuf":
        contents.warning_messages.append(f'"{name}" is not numeric, and is left out')
    elif not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        contents.warning_messages.append(f"a column without a usable name ({name[:MAX_NAME_LENGTH]!r}) is left out")
    elif len(contents.columns) >= MAX_COLUMNS:
        contents.warning_messages.append(f'"{name}" is beyond the limit of {MAX_COLUMNS} columns, and is left out')
    else:
        dtype = column.dtype.newbyteorder("=")
        is_unusual_float = dtype.kind == "f" and dtype.itemsize not in (4, 8)
        contents.columns[make_unique_name(name, contents.columns)] = column.astype(float if is_unusual_float else dtype)


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    while name in used_names:
        name = RENAME_PREFIX + name
    return name


def list_extra_names(names: Iterable[str], mapped_names: Collection[str]) -> list[str]:
    """Return the `names` that neither streamloc nor a format, which has its own names for `mapped_names`, defines."""
    return [name for name in names if name not in (*COLUMNS, *OPTIONAL_COLUMNS, *mapped_names)]


def narrow_to_integers(column: NDArray[np.float64]) -> NDArray[Any]:
    """Return `column` as int64 if every value is an integer, so that merging blinks does not average labels."""
    return column.astype(np.int64) if ((abs(column) < 2**53) & (column == np.floor(column))).all() else column


def validate_blink_columns(contents: TableContents) -> None:
    """Rename `detections` and `last_frame` unless their values can have the meaning that they have in merged blinks."""
    columns = contents.columns
    for name, minimum in (("detections", 1), ("last_frame", columns["frame"])):
        if name not in columns:
            continue
        column = narrow_to_integers(columns[name].astype(float))
        if column.dtype.kind == "i" and ((minimum <= column) & (column < 2**31)).all():
            columns[name] = column.astype(np.int32) if name == "detections" else column
        else:
            new_name = make_unique_name(name, columns)
            columns[new_name] = columns.pop(name)
            contents.warning_messages.append(f'"{name}" does not describe merged blinks, and is kept as "{new_name}"')

"""DECODE's HDF5 and CSV. Its x runs along rows, the first pixel's centre is at 0, and frames count from 0."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.tables.column_mapping import ColumnSource
from streamloc.io.tables.conventions import parse_pixel_sizes, shift_origin
from streamloc.io.tables.extra_columns import add_extra_column
from streamloc.io.tables.hdf5 import open_member, read_arrays
from streamloc.io.tables.header import Header, iter_first_lines
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.mapped_text import read_sources

_UNSCALED_COLUMNS = {"frame_ix": "frame", "phot": "photons", "bg": "background", "z": "z_nm", "z_sig": "z_precision_nm"}
_AXES = {"y": "x", "x": "y"}  # DECODE's -> streamloc's
_REQUIRED_HEADINGS = ("x", "y", "phot", "frame_ix")


def is_decode_header(headings: list[str]) -> bool:
    return set(_REQUIRED_HEADINGS) <= {heading.strip().lower() for heading in headings}


def read_decode_text(path: Path, header: Header, pixel_size_nm: float | None) -> TableContents:
    lines = (text for text, offset in iter_first_lines(path) if offset < header.data_offset and "xy_unit" in text)
    text = next(lines, "{}").replace('"', "")  # a spreadsheet splits the JSON into cells, and quotes some of them
    unit, sizes = re.search(r"xy_unit: *(\w+)", text), re.search(r"px_size: *\[([^\]]{1,80})\]", text)
    metadata = {"xy_unit": unit and unit[1], "px_size": sizes and re.findall(r"\d[\d.]*", sizes[1])}
    names = [heading.strip().lower() for heading in header.names]
    names = [name for name in names if name in (*_UNSCALED_COLUMNS, *_AXES, "x_sig", "y_sig")]
    source, _ = read_sources(path, header, {name: ColumnSource(name, "") for name in names}, None)
    contents = _convert_columns(dict(source.columns), metadata, pixel_size_nm)
    contents.warning_messages += source.warning_messages
    return contents


def read_decode_hdf5(path: Path, file: h5py.File, pixel_size_nm: float | None) -> TableContents:
    data, metadata = open_member(file, "data"), open_member(file, "meta")
    arrays = read_arrays(path, data) if isinstance(data, h5py.Group) else {}
    if (positions := arrays.get("xyz")) is None or positions.shape[1:] != (3,) or metadata is None:
        raise InputError("it has no /data/xyz with three columns, or no /meta: pass emitters that DECODE saved")
    columns: dict[str, NDArray[Any] | None] = {}
    for name, array in arrays.items():
        if array is not None and name.startswith("xyz") and array.shape == positions.shape:
            columns |= {axis + name[3:]: array[:, index] for index, axis in enumerate("xyz")}
        elif array is None or array.shape == positions.shape[:1]:
            columns[name] = array
        else:
            raise InputError(f"its /data/{name} has the shape {array.shape} for {len(positions):,} rows: save it again")
    return _convert_columns(columns, metadata.attrs, pixel_size_nm)


def _convert_columns(
    source: dict[str, NDArray[Any] | None], metadata: Mapping[str, Any], pixel_size_nm: float | None
) -> TableContents:
    if (unit := str(metadata.get("xy_unit"))) not in ("px", "nm"):
        raise InputError('its metadata has no xy_unit of "px" or "nm": save it with DECODE, or give a column mapping')
    sizes_nm = (pixel_size_nm, pixel_size_nm) if pixel_size_nm else parse_pixel_sizes(metadata.get("px_size"))
    if unit == "px" and sizes_nm is None:
        raise InputError("its positions are in pixels, and it has no px_size: give the pixel size in nm")
    contents = TableContents({})
    for index, axis in enumerate("xy"):
        scale = sizes_nm[index] if sizes_nm and unit == "px" else 1.0
        for suffix, name in (("", f"{_AXES[axis]}_nm"), ("_sig", f"{_AXES[axis]}_precision_nm")):
            if (column := source.pop(axis + suffix, None)) is not None and not (suffix and np.isnan(column).all()):
                contents.columns[name] = column.astype(float) * scale
    for name, column in sorted(source.items(), key=lambda item: item[0] not in _UNSCALED_COLUMNS):
        is_placeholder = column is not None and (np.isnan(column) | (name == "id") & (column == -1)).all()
        if not is_placeholder:
            add_extra_column(contents, _UNSCALED_COLUMNS.get(name, name), column)
    shift_origin(contents, 0, "DECODE", sizes_nm and sizes_nm[::-1])
    return contents

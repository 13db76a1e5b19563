"""Prepare a table, from a file or from memory, for the exporter and for import as a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streamloc.analysis.tables import sort_by_frame
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.localizations import COLUMNS, Localizations, TableLike, as_localizations
from streamloc.export.provenance import decode_file_name
from streamloc.io.tables import TableInfo, read_contents
from streamloc.io.tables.column_mapping import ColumnMapping, ColumnMappingLike
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.record import get_sidecar_path, read_record

NOMINAL_PIXEL_NM = 100.0  # most tables are in nm and have no pixel size
MAX_FIELD_NM, MAX_DRIFT_NM = 1e7, 5000.0


@dataclass(frozen=True)
class TableSource:
    table: Localizations  # sorted by frame, with all standard columns
    info: TableInfo
    shift_nm: tuple[float, float]  # added to x and y, to move negative coordinates into the field
    warning_messages: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # that it was read from


def build_nominal_camera(pixel_size_nm: float | None) -> Camera:
    return Camera(pixel_size_nm=pixel_size_nm or NOMINAL_PIXEL_NM, offset=0, electrons_per_adu=1)


def complete_columns(table: TableLike) -> Localizations:
    """Return `table` with NaN for each standard column that it lacks, or 0 for `frame`, as `read_table` does."""
    table = as_localizations(table, required=("x_nm", "y_nm"))
    if names := [name for name, column in table.columns.items() if column.dtype.kind not in "biuf"]:
        raise InputError(f"the columns {', '.join(names)} are not numeric: drop them, or replace their text by numbers")
    missing = {
        name: np.full(len(table), 0 if name == "frame" else np.nan, COLUMNS[name])
        for name in COLUMNS
        if name not in table
    }
    return Localizations(table.columns | missing)


def fit_field(
    table: Localizations, pixel_nm: float, stated_shape: tuple[int, int] | None = None
) -> tuple[tuple[float, float], tuple[int, int]]:
    """Return the shift in nm that moves negative coordinates into the field, and the field's (height, width) in pixels.

    The field covers all rows of `table`, and `stated_shape` if that is plausible.
    """
    min_nm, max_nm = (
        np.array([reduce(table[axis], initial=0) for axis in ("x_nm", "y_nm")], float) for reduce in (np.min, np.max)
    )
    shift_nm = np.where(min_nm < -10 * pixel_nm, -np.floor(min_nm), 0)
    if (max_nm + shift_nm).max() > MAX_FIELD_NM:
        raise InputError("the table extends past 10 mm: check its units, and delete outlying rows")
    shape = stated_shape if stated_shape and max(stated_shape) <= MAX_FIELD_NM / pixel_nm else (1, 1)
    width, height = (
        max(math.floor(nm / pixel_nm) + 1, px) for nm, px in zip(max_nm + shift_nm, shape[::-1], strict=True)
    )
    return (float(shift_nm[0]), float(shift_nm[1])), (height, width)


def prepare_table(
    table: TableLike, camera: Camera, source: dict[str, Any], stated_shape: tuple[int, int] | None = None
) -> TableSource:
    """Return `table` with a field that covers it. `source` describes its origin in each output's record."""
    table = sort_by_frame(complete_columns(table))
    shift_nm, (height, width) = fit_field(table, camera.pixel_size_nm, stated_shape)
    frame_count = int(table["frame"].max(initial=-1)) + 1
    info = TableInfo(source=source, width=width, height=height, frames=frame_count, camera=camera, settings={})
    return TableSource(table.translate(*shift_nm), info, shift_nm)


def read_source_contents(path: Path, pixel_size_nm: float | None, columns: ColumnMappingLike | None) -> TableContents:
    """Like `read_contents`. If streamloc wrote the table, its recorded field and pixel size are the defaults."""
    contents = read_contents(path, pixel_size_nm, ColumnMapping(**columns) if isinstance(columns, Mapping) else columns)
    if (record := read_record(path)) and pixel_size_nm is None:
        contents.pixel_size_nm, contents.shape = record.camera.pixel_size_nm, (record.height, record.width)
    return contents


def load_table(path: Path, pixel_size_nm: float | None = None, columns: ColumnMappingLike | None = None) -> TableSource:
    """Read the table at `path`. If streamloc wrote it, its field, camera and settings are kept."""
    files, source = tuple(list_source_files(path)), {"table": decode_file_name(path)}
    contents = read_source_contents(path, pixel_size_nm, columns)
    camera = build_nominal_camera(pixel_size_nm or contents.pixel_size_nm)
    result = prepare_table(contents.columns, camera, source, contents.shape)
    info, record = result.info, read_record(path)
    if record and pixel_size_nm in (None, record.camera.pixel_size_nm) and _is_field_consistent(record, result):
        history = {"table_source": record.source, "table_drift": record.drift}
        info = record.model_copy(update={"streamloc": info.streamloc, "source": source | history})
    messages = tuple(f"{path}: {message}" for message in contents.warning_messages)
    return TableSource(result.table, info, result.shift_nm, messages, files)


def _is_field_consistent(record: TableInfo, source: TableSource) -> bool:
    """Return whether the field in `record` is plausible, and covers the rows except for what drift may move out."""
    pixel_nm, table = record.camera.pixel_size_nm, source.table
    sizes_px = {"x_nm": record.width, "y_nm": record.height}
    return (
        not any(source.shift_nm)
        and all(0 <= value <= MAX_FIELD_NM / pixel_nm for value in (record.width, record.height, *(record.roi or ())))
        and all(table[axis].max(initial=0) <= size * pixel_nm + MAX_DRIFT_NM for axis, size in sizes_px.items())
    )


def list_source_files(path: Path) -> list[Path]:
    """Return the files that hold the rows and the metadata of the table or run at `path`."""
    if not path.exists():
        raise InputError(f"{path} does not exist: pass a table, or a run's directory")
    files = [*sorted(path.glob("*.arrows")), path / "run.json"] if path.is_dir() else [path, get_sidecar_path(path)]
    return [file for file in files if file.is_file()]

"""The Python functions that filter, write, render and export tables."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from streamloc.analysis.tables import is_merged, split_by_frame
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike, as_localizations
from streamloc.export.exporter import ExportResult, export_localizations, export_run
from streamloc.export.images import IMAGE_SUFFIXES, compute_output_grid, write_image
from streamloc.export.options import ExportOptions
from streamloc.export.table_source import TableSource, build_nominal_camera, complete_columns, load_table, prepare_table
from streamloc.io import tables
from streamloc.io.output import check_output
from streamloc.io.runs.reader import StoredRun, open_run
from streamloc.io.tables.column_mapping import ColumnMappingLike
from streamloc.render import image
from streamloc.render.kernels import Floats
from streamloc.render.palettes import ColourOptions
from streamloc.render.view_options import ViewOptions

type FilePath = str | os.PathLike[str]

_LIMIT_NAMES = tuple(name for name in ViewOptions.model_fields if name.endswith(("_min", "_max")))
_IMAGE_OPTION_NAMES = ("image_pixel_nm", "z_slice_nm", "scale_bar", "overwrite", *ColourOptions.model_fields)


def filter_table(table: TableLike, **limits: Any) -> Localizations:
    """Return the rows of `table` within the inclusive `limits`, such as `photons_min=500` or `precision_nm_max=20`."""
    _check_keywords(limits, _LIMIT_NAMES)
    view_options = ViewOptions(**limits)
    return view_options.filter_table(as_localizations(table, required=view_options.get_filter_ranges()))


def write_table(table: TableLike, path: FilePath, *, camera: Camera | None = None, overwrite: bool = False) -> None:
    """Write the rows of `table`, unchanged and in their order, in the format that the suffix of `path` selects.

    `camera` is recorded, and gives the pixel size of Picasso's and SMAP's formats. The default has pixels of 100 nm.
    """
    rows = complete_columns(table)
    tables.write_table(Path(path), [rows], _prepare_table(rows, camera).info, overwrite=overwrite)


@overload
def render_image(table: TableLike, path: None = None, *, size_nm: Sequence[float] = (), **options: Any) -> Floats: ...
@overload
def render_image(table: TableLike, path: FilePath, *, size_nm: Sequence[float] = (), **options: Any) -> None: ...
def render_image(
    table: TableLike, path: FilePath | None = None, *, size_nm: Sequence[float] = (), **options: Any
) -> Floats | None:
    """Return `table` as an array of localizations per pixel, or write it to `path`: a PNG or one of the TIFF kinds.

    The image starts at x = y = 0, and has the (width, height) `size_nm`. By default it covers all rows, and starts at
    the lowest coordinate if that is below −1 µm. `options` are `image_pixel_nm` and, for a file, `z_slice_nm`,
    `scale_bar`, `overwrite` and the fields of `ColourOptions`.
    """
    _check_keywords(options, _IMAGE_OPTION_NAMES if path else _IMAGE_OPTION_NAMES[:1])
    export_options = ExportOptions(**options)
    source = _prepare_table(table, None)
    rows, info = source.table, source.info
    if len(size_nm):
        if len(size_nm) != 2 or not all(5 <= size <= 1e7 for size in size_nm):
            raise InputError(f"size_nm must be a width and a height from 5 nm to 10 mm, not {size_nm}")
        rows = rows.translate(-source.shift_nm[0], -source.shift_nm[1])
        width, height = (round(size / 5) for size in size_nm)  # in the smallest pixels that a camera can have
        info = info.model_copy(update={"width": width, "height": height, "camera": build_nominal_camera(5)})
    if path is None:
        return image.render_image(split_by_frame(rows), *compute_output_grid(None, info, export_options))
    check_output(Path(path), overwrite=export_options.overwrite, suffixes=IMAGE_SUFFIXES)
    write_image(Path(path), lambda: split_by_frame(rows), info, export_options)
    return None


def export_table(
    source: TableLike | StoredRun | FilePath,
    outputs: FilePath | Sequence[FilePath],
    *,
    pixel_size_nm: float | None = None,
    columns: ColumnMappingLike | None = None,
    camera: Camera | None = None,
    **options: Any,
) -> ExportResult:
    """Correct the drift of `source`, merge and filter its rows, and write `outputs`, as `streamloc export` does.

    `source` is a table, a table's file, or a run or its directory. `options` are the fields of `ExportOptions`.
    For a file, `pixel_size_nm` and `columns` are as in `read_table`. For a table, `camera` is as in `write_table`.
    """
    export_options, paths = ExportOptions(**options), list_paths(outputs)
    if isinstance(source, str | os.PathLike):
        source = open_run(source) if Path(source).is_dir() else load_table(Path(source), pixel_size_nm, columns)
    elif not isinstance(source, StoredRun):
        source = _prepare_table(source, camera or build_nominal_camera(pixel_size_nm))
    if isinstance(source, StoredRun):
        return export_run(source, paths, export_options)
    return _export_rows(source, paths, export_options)


def list_paths(paths: FilePath | Sequence[FilePath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def _export_rows(source: TableSource, outputs: Sequence[Path], options: ExportOptions) -> ExportResult:
    for message in source.warning_messages:
        warnings.warn(message, stacklevel=2)
    return export_localizations(
        split_by_frame(source.table) if len(source.table) else [source.table],
        source.info,
        outputs,
        options,
        has_final_marks=is_merged(source.table),
        inputs=source.files,
        table_offset_nm=source.shift_nm,
    )


def _prepare_table(table: TableLike, camera: Camera | None) -> TableSource:
    return prepare_table(table, camera or build_nominal_camera(None), {"table": "a table in Python"})


def _check_keywords(keywords: dict[str, Any], allowed_names: Sequence[str]) -> None:
    if unknown := keywords.keys() - set(allowed_names):
        raise InputError(f"{min(unknown)!r} is not one of {', '.join(allowed_names)}")

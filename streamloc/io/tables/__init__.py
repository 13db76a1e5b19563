"""Read and write localization tables. To add a format, put a `Writer` in a new module and list it in `FORMATS`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import COLUMNS, OPTIONAL_COLUMNS, Localizations
from streamloc.io.output import create_files_atomically
from streamloc.io.reading import translate_read_errors
from streamloc.io.tables.column_mapping import ColumnMapping, ColumnMappingLike
from streamloc.io.tables.conventions import combine_axes
from streamloc.io.tables.extra_columns import validate_blink_columns
from streamloc.io.tables.info import TableContents, TableInfo

__all__ = ["FORMATS", "TableInfo", "iter_blocks", "list_table_files", "read_contents", "read_table", "write_table"]

# Arguments: the table's file followed by the sidecar's, if any; at least one block of rows; the metadata.
# It may return a warning.
Writer = Callable[[Sequence[BinaryIO], Iterator[Localizations], TableInfo], str | None]


class TableFormat(NamedTuple):
    writer: str  # "module:function", so that the format's library is imported lazily
    sidecar: str = ""


# Keyed by file name suffix, the most specific first.
FORMATS = {
    ".smap.csv": TableFormat("text:write_smap", "{name}.json"),
    ".csv": TableFormat("text:write_thunderstorm", "{name}.json"),
    ".hdf5": TableFormat("picasso:write_picasso", "{stem}.yaml"),
    ".parquet": TableFormat("parquet:write_parquet"),
}
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".xls")  # ThunderSTORM's .xls is text
READERS = {
    **dict.fromkeys(TEXT_SUFFIXES, "text_reader:read_text_table"),
    **dict.fromkeys((".hdf5", ".h5"), "hdf5_reader:read_hdf5_table"),
    ".mat": "smap:read_smap",
    ".parquet": "parquet:read_parquet",
}
BLOCK_ROWS = 1 << 16


def list_table_files(path: Path) -> list[Path]:
    """Return `path`, followed by its sidecar's path if the format has one."""
    sidecar = _get_format(path).sidecar
    if sidecar.endswith(".yaml") and (movie := path.with_suffix(".raw")).exists():
        raise InputError(f"{path} would replace the .yaml that {movie.name} needs: name it {path.stem}_locs.hdf5")
    return [path, path.with_name(sidecar.format(name=path.name, stem=path.stem))] if sidecar else [path]


def write_table(
    path: Path,
    batches: Iterable[Localizations],
    info: TableInfo,
    *,
    overwrite: bool = False,
    warn: Callable[[str], None] = warnings.warn,
) -> None:
    """Stream `batches`, which must all have the same columns, to `path`. Its suffix selects the format."""
    write: Writer = resolve_name(f"{__name__}.{_get_format(path).writer}")
    with create_files_atomically(list_table_files(path), overwrite=overwrite) as files:
        warning = write(files, iter_blocks(batches), info)
    if warning:
        warn(warning)


def _get_format(path: Path) -> TableFormat:
    for suffix, table_format in FORMATS.items():
        if path.name.lower().endswith(suffix):
            return table_format
    raise InputError(f"{path} has an unsupported table format: end its name in {', '.join(FORMATS)}")


def iter_blocks(batches: Iterable[Localizations]) -> Iterator[Localizations]:
    """Regroup `batches` into blocks of about `BLOCK_ROWS` rows. Yield at least one block, even if it is empty."""
    pending: list[Localizations] = []
    row_count = block_count = 0
    for batch in batches:
        for start in range(0, len(batch) or not pending, BLOCK_ROWS):  # keep a leading empty batch for its columns
            pending.append(batch[start : start + BLOCK_ROWS])
            if (row_count := row_count + len(pending[-1])) >= BLOCK_ROWS:
                yield Localizations.concatenate(pending)
                pending, row_count, block_count = [], 0, block_count + 1
    if row_count or not block_count:
        yield Localizations.concatenate(pending)


def read_table(
    path: str | os.PathLike[str], *, pixel_size_nm: float | None = None, columns: ColumnMappingLike | None = None
) -> Localizations:
    """Read a table of streamloc or another localization program, into streamloc's units, origin and frame numbers.

    A standard column that the file lacks is NaN, and other numeric columns keep their names.
    `pixel_size_nm` is for a table in pixels, and overrides its metadata.
    `columns` gives the headings and units of any other delimited table, as in {"x": "pos_x:um", "y": "pos_y:um"}.
    """
    mapping = ColumnMapping(**columns) if isinstance(columns, Mapping) else columns
    contents = read_contents(Path(path), pixel_size_nm, mapping)
    for message in contents.warning_messages:
        warnings.warn(f"{path}: {message}", stacklevel=2)
    return Localizations(contents.columns)


def read_contents(path: Path, pixel_size_nm: float | None, mapping: ColumnMapping | None = None) -> TableContents:
    """Like `read_table`, but also return the file's camera metadata, and return warnings instead of issuing them."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} has an unsupported table format: pass one of {', '.join(READERS)}")
    if pixel_size_nm is not None and not 5 <= pixel_size_nm <= 2000:
        raise InputError(f"a pixel size of {pixel_size_nm} is outside 5 to 2000 nm: it is typically 80 to 160")
    if mapping and path.suffix.lower() not in TEXT_SUFFIXES:
        raise InputError(f"{path} is not delimited text, so a column mapping does not apply: leave it out")
    # A value that overflows becomes infinite, and its row is left out below if that is its position.
    with translate_read_errors(path), np.errstate(over="ignore", invalid="ignore"):
        read = resolve_name(f"{__name__}.{READERS[path.suffix.lower()]}")
        contents: TableContents = read(path, pixel_size_nm, mapping) if mapping else read(path, pixel_size_nm)
        combine_axes(contents.columns)
        columns = contents.columns = _drop_empty_columns(contents.columns)
        row_count = len(columns["x_nm"])
        frames = columns.setdefault("frame", np.zeros(row_count, np.int64))
        if not (is_valid := (frames >= 0) & (frames < 2**53) & (frames == np.floor(frames))).all():
            raise InputError(f"row {is_valid.argmin() + 1:,} has an invalid frame number: correct or delete it")
        validate_blink_columns(contents)
        if "fiducial" in columns:
            columns["fiducial"] = columns["fiducial"] > 0  # an empty cell is NaN, which a cast would make True
        table = Localizations({name: np.full(row_count, np.nan, np.float32) for name in COLUMNS} | columns)
    finite_masks = [np.isfinite(table[name]) for name in ("x_nm", "y_nm", "z_nm") if name in table]
    has_position: NDArray[np.bool_] = np.all(finite_masks, axis=0)
    if not has_position.all():
        contents.warning_messages.append(
            f"left out {row_count - has_position.sum():,} rows without a position, "
            f"from row {has_position.argmin() + 1:,}"
        )
        table = table[has_position]
    contents.columns = table.columns
    return contents


def _drop_empty_columns(columns: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Drop optional columns that are all NaN, and z if it is all zero, as in other programs' 2D tables."""
    empty_names = {name for name in columns if name in OPTIONAL_COLUMNS and np.isnan(columns[name]).all()}
    if "z_nm" not in columns or not np.nan_to_num(columns["z_nm"]).any():
        empty_names |= {"z_nm", "z_precision_nm"}
    return {name: column for name, column in columns.items() if name not in empty_names}

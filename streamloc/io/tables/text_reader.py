"""Identify the program that wrote a text table, and read those of ThunderSTORM and SMAP."""

import json
from pathlib import Path

import numpy as np

from streamloc.core.errors import InputError
from streamloc.core.localizations import Columns
from streamloc.io.reading import translate_read_errors
from streamloc.io.sidecars import Sidecar, read_text
from streamloc.io.tables.column_mapping import ColumnMapping, ColumnSource
from streamloc.io.tables.conventions import drop_generated_ids, shift_frames, shift_origin, split_smap_widths
from streamloc.io.tables.decode import is_decode_header, read_decode_text
from streamloc.io.tables.header import Header, find_header, infer_header
from streamloc.io.tables.headings import SMAP_FIRST_CENTRE_PX, identify_column, parse_heading
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.mapped_text import DEGREES_PER_UNIT, build_mapping_error, read_sources, read_with_mapping
from streamloc.io.tables.rapidstorm import find_rapidstorm_header, read_rapidstorm
from streamloc.io.tables.vendor_text import TextReader, find_vendor_reader

_PHOTON_COLUMNS = ("photons", "background", "background_noise")


def read_text_table(path: Path, pixel_size_nm: float | None, mapping: ColumnMapping | None = None) -> TableContents:
    if mapping:
        return read_with_mapping(path, pixel_size_nm, mapping)
    if (xml_header := find_rapidstorm_header(path)) is not None:
        return read_rapidstorm(path, xml_header, pixel_size_nm)
    header = find_header(path, lambda headings: _find_reader(headings) is not None)
    if header and (read := _find_reader(header.names)):
        return read(path, header, pixel_size_nm)
    raise build_mapping_error(infer_header(path), "it has no header that streamloc recognizes")


def _find_reader(headings: list[str]) -> TextReader | None:
    if is_decode_header(headings):
        return read_decode_text
    has_positions = {"x_nm", "y_nm"} <= set(map(identify_column, headings))
    return find_vendor_reader(headings) or (_read_thunderstorm_or_smap if has_positions else None)


def _read_thunderstorm_or_smap(path: Path, header: Header, pixel_size_nm: float | None) -> TableContents:
    sources, warning_messages = _identify_sources(header)
    contents, _ = read_sources(path, header, sources, pixel_size_nm)
    contents.warning_messages[:0] = warning_messages
    columns = contents.columns
    for heading in [name for name in columns if name not in sources and parse_heading(name)[0] == "uncertainty"]:
        if np.array_equal(columns[heading], columns["precision_nm"], equal_nan=True):
            del columns[heading]
    if _is_from_picasso(columns):
        del columns["id"], columns["background_noise"]
        shift_origin(contents, 0, "Picasso")
        return contents
    drop_generated_ids(columns)
    shift_frames(columns, None)
    if parse_heading(sources["x_nm"].heading)[0] == "xnm":
        contents.pixel_size_nm = pixel_size_nm or _read_sidecar_pixel_size(path)
        shift_origin(contents, SMAP_FIRST_CENTRE_PX, "SMAP")
        split_smap_widths(columns)
    return contents


def _identify_sources(header: Header) -> tuple[dict[str, ColumnSource], list[str]]:
    """Return the source of each standard column in `header`, and a warning for each whose unit is not convertible."""
    sources: dict[str, ColumnSource] = {}
    warning_messages = []
    has_new_precision = any(parse_heading(heading)[0] == "uncertainty_xy" for heading in header.names)
    for heading in header.names:
        (name, unit), column_name = parse_heading(heading), identify_column(heading)
        if column_name is None or (name == "uncertainty" and has_new_precision):
            continue
        if column_name in _PHOTON_COLUMNS and unit not in ("", "photon", "photons"):
            warning_messages.append(f'"{heading}" is not in photons: it is kept for downloads, but not shown')
        elif column_name.endswith("_deg") and not name.endswith("deg") and unit not in DEGREES_PER_UNIT:
            warning_messages.append(f'"{heading}" is not in [deg] or [rad]: it is kept for downloads, but not shown')
        elif column_name in sources:
            raise InputError(f'both "{sources[column_name].heading}" and "{heading}" are in its header: keep one')
        else:
            sources[column_name] = ColumnSource(heading, "nm" if name.endswith(("nm", "nano")) else unit)
    return sources, warning_messages


def _is_from_picasso(columns: Columns) -> bool:
    """Picasso exports its own origin and frame numbers under ThunderSTORM's headings, with ids from 0 and no bkgstd."""
    if not {"id", "background_noise"} <= columns.keys():
        return False
    return bool((columns["id"] == 0).any() and not columns["background_noise"].any())


def _read_sidecar_pixel_size(path: Path) -> float:
    sidecar = path.with_name(f"{path.name}.json")
    if not sidecar.is_file():
        raise InputError("SMAP's origin is half a pixel from streamloc's: give the pixel size in nm")
    text = read_text(sidecar)
    with translate_read_errors(sidecar.name):
        return Sidecar("it", json.loads(text)["camera"].items()).get_pixel_size_nm("pixel_size_nm")

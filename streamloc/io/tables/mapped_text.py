"""Read a delimited table, given the heading and unit of each of streamloc's columns."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from streamloc.core.errors import InputError
from streamloc.io.reading import NM_PER_UNIT
from streamloc.io.tables.column_mapping import PIXEL_CENTRES, ColumnMapping, ColumnSource
from streamloc.io.tables.conventions import shift_frames
from streamloc.io.tables.delimited import LabelColumn, read_numbers
from streamloc.io.tables.extra_columns import add_extra_column, narrow_to_integers
from streamloc.io.tables.header import Header, find_header, infer_header
from streamloc.io.tables.headings import parse_heading
from streamloc.io.tables.info import TableContents

DEGREES_PER_UNIT = {"deg": 1, "rad": 180 / math.pi}
_PIXEL_UNITS = ("pix", "pixel", "pixels", *PIXEL_CENTRES)
_MAX_LISTED_COLUMNS = 60
# Field of `ColumnMapping` -> a pattern for its likely headings, and the unit to suggest.
_SUGGESTIONS = {
    **{axis: (rf"(^|[^a-z]|pos|position|centre|center){axis}($|[^a-z]|pos|coord)", ":UNIT") for axis in "xyz"},
    "frame": ("frame|^t$|slice", ""),
    "photons": ("phot", ""),
    "precision": ("prec|uncert", ":UNIT"),
}


def normalize_heading(heading: str) -> str:
    """Return `heading` without the differences that do not matter: case, spacing, and the kind of brackets."""
    return " ".join(parse_heading(heading)).strip()


def read_with_mapping(path: Path, pixel_size_nm: float | None, mapping: ColumnMapping) -> TableContents:
    sources = mapping.get_sources()
    required = {normalize_heading(sources[name].heading) for name in ("x_nm", "y_nm")}
    header = find_header(path, lambda names: required <= set(map(normalize_heading, names))) or infer_header(path)
    if header is None:
        raise build_mapping_error(None, "")
    contents, _ = read_sources(path, header, sources, pixel_size_nm)
    first_frame = sources["frame"].unit if "frame" in sources else ""
    shift_frames(contents.columns, int(first_frame) if first_frame else None)
    return contents


def read_sources(
    path: Path, header: Header, sources: Mapping[str, ColumnSource], pixel_size_nm: float | None
) -> tuple[TableContents, list[str]]:
    """Return the columns of `sources` in nm and degrees with the other numeric ones, and the channels' names.

    The names are indexed by `channel`. There are none if the file numbers its channels.
    """
    indices = {name: _find_column(header, source.heading) for name, source in sources.items()}
    labels = LabelColumn(indices.pop("channel"), sources["channel"].heading) if "channel" in sources else None
    conversions = {name: _get_conversion(header, name, sources[name], pixel_size_nm) for name in indices}
    distinct_indices = list(dict.fromkeys(indices.values()))
    values, extra_columns = read_numbers(path, header, distinct_indices, labels)
    contents = TableContents({}, pixel_size_nm=pixel_size_nm)
    for name, (scale, shift) in conversions.items():
        column = values[distinct_indices.index(indices[name])]
        contents.columns[name] = column if (scale, shift) == (1, 0) else column * scale + shift
    channel_names = _add_channels(contents, labels) if labels else []
    for index in list(extra_columns):
        extra_column = extra_columns.pop(index)
        extra_column = None if extra_column is None else narrow_to_integers(extra_column)
        add_extra_column(contents, header.names[index].strip(), extra_column)
    return contents, channel_names


def _find_column(header: Header, heading: str) -> int:
    """Return the index of `heading`. An exact match takes precedence, since "x" and "X" can be different columns."""
    for normalize in (str.strip, normalize_heading):
        expected = normalize(heading)
        indices = [index for index, name in enumerate(header.names) if normalize(name) == expected]
        if len(indices) > 1:
            raise InputError(f'"{heading}" is in its header {len(indices)} times: keep one')
        if indices:
            return indices[0]
    raise build_mapping_error(header, f'it has no column "{heading}"')


def _get_conversion(
    header: Header, name: str, source: ColumnSource, pixel_size_nm: float | None
) -> tuple[float, float]:
    """Return the factor and the offset that convert `source` to the unit and origin of streamloc's column `name`."""
    unit = source.unit or parse_heading(source.heading)[1]
    if not name.endswith("_nm"):
        return DEGREES_PER_UNIT.get(unit, 1) if name.endswith("_deg") else 1, 0
    if unit in _PIXEL_UNITS:
        if pixel_size_nm is None:
            raise InputError(f'"{source.heading}" is in pixels: give the pixel size in nm')
        return pixel_size_nm, (0.5 - PIXEL_CENTRES.get(unit, 0.5)) * pixel_size_nm
    if unit not in NM_PER_UNIT:
        raise build_mapping_error(header, f'"{source.heading}" has no unit of length')
    return NM_PER_UNIT[unit], 0


def _add_channels(contents: TableContents, labels: LabelColumn) -> list[str]:
    """Add `channel`: the file's numbers, or if it has names, their index in sorted order. Return those names."""
    texts, codes = labels.get_labels()
    matches = [re.fullmatch(r"(-?\d{1,9})([.,]0*)?", text) for text in texts]
    names = [] if all(matches) else sorted(texts)
    numbers = [names.index(text) for text in texts] if names else [int(match[1]) for match in matches if match]
    contents.columns["channel"] = np.array(numbers, np.int64)[codes]
    if len(names) > 1:
        legend = ", ".join(f"{index} for {name[:80]!r}" for index, name in enumerate(names))
        contents.warning_messages.append(f"channel is {legend}")
    return names


def build_mapping_error(header: Header | None, reason: str) -> InputError:
    """Return an error that gives `reason`, lists the columns of `header`, and shows a mapping for them."""
    if header is None:
        return InputError("it has no header with rows of numbers below it: export it as CSV, in UTF-8")
    names = [name.strip()[:80] for name in header.names[:_MAX_LISTED_COLUMNS]]
    listed_names = ", ".join(f'"{name}"' for name in names) + " and more" * (len(header.names) > len(names))
    suggestion = _suggest_mapping(names)
    assignments = ", ".join(f"{field}={source}" for field, source in suggestion.items())
    return InputError(
        f"{reason}. Its columns are {listed_names}. Give a column mapping such as {assignments}, "
        f"where UNIT is nm, um or px. In a command, put --column before each; in Python, pass columns={suggestion}"
    )


def _suggest_mapping(headings: list[str]) -> dict[str, str]:
    suggestion = {"x": "HEADING:UNIT", "y": "HEADING:UNIT"}
    for field, (pattern, unit) in _SUGGESTIONS.items():
        if matching := [heading for heading in headings if re.search(pattern, heading.lower())]:
            suggestion[field] = min(matching, key=len) + unit
    return suggestion

"""rapidSTORM's text: an XML comment that describes the fields, then numbers between spaces.

Frames count from 0, and the first pixel's centre is at 0. The pixel size is not recorded.
"""

import math
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.reading import NM_PER_UNIT
from streamloc.io.tables.conventions import shift_origin
from streamloc.io.tables.extra_columns import add_extra_column, narrow_to_integers
from streamloc.io.tables.header import iter_first_lines
from streamloc.io.tables.info import TableContents

_SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))
# Identifier -> column, and a factor besides that of its unit.
_LENGTH_FIELDS = {
    **{f"Position-{index}-0": (f"{axis}_nm", 1.0) for index, axis in enumerate("xyz")},
    **{f"Position-{index}-0-uncertainty": (f"{axis}_precision_nm", 1.0) for index, axis in enumerate("xyz")},
    **{f"PSFWidth-{index}-0": (f"sigma{index + 1}_nm", _SIGMA_PER_FWHM) for index in (0, 1)},
}
_OTHER_FIELDS = {"ImageNumber-0-0": "frame", "Amplitude-0-0": "intensity [ADU]", "LocalBackground-0-0": "offset [ADU]"}


def find_rapidstorm_header(path: Path) -> ElementTree.Element | None:
    """Return the XML in the first line, or None. It starts at its root element, so it cannot define entities."""
    text = next(iter_first_lines(path), ("", 0))[0].removeprefix("#").strip()
    return ElementTree.fromstring(text) if text.startswith("<localizations") else None


def read_rapidstorm(path: Path, header: ElementTree.Element, pixel_size_nm: float | None) -> TableContents:
    """A table of tracks gives one row per track, with its number of `detections`."""
    fields = [(field.get("identifier", ""), field.get("unit", "")) for field in header.findall("field")]
    if not {"Position-0-0", "Position-1-0"} <= dict(fields).keys():
        raise InputError("its header has no fields Position-0-0 and Position-1-0: save it with rapidSTORM 3")
    has_tracks = header.find("localizations") is not None
    fields += [("detections", "")] * has_tracks
    contents = TableContents({}, pixel_size_nm=pixel_size_nm)
    for (identifier, unit), column in zip(fields, _read_rows(path, len(fields), has_tracks).T, strict=True):
        if identifier not in _LENGTH_FIELDS:
            add_extra_column(contents, _OTHER_FIELDS.get(identifier, identifier), narrow_to_integers(column))
        elif unit in NM_PER_UNIT:
            name, factor = _LENGTH_FIELDS[identifier]
            contents.columns[name] = column * (factor * NM_PER_UNIT[unit])
        else:
            raise InputError(f'its field {identifier} is in "{unit}", not a unit of length: save it with rapidSTORM 3')
    if "intensity [ADU]" in contents.columns:
        contents.warning_messages.append('"intensity [ADU]" is not in photons: it is kept for downloads, but not shown')
    shift_origin(contents, 0, "rapidSTORM")
    return contents


def _read_rows(path: Path, field_count: int, has_tracks: bool) -> NDArray[np.float64]:
    """Return the first `field_count` numbers of each row. Only a track may have more, for its localizations."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_row = next((line for line in file if line.strip()[:1] not in "#<"), None)
        if first_row is None:
            return np.empty((0, field_count))
        try:
            rows = np.loadtxt(chain([first_row], file), usecols=range(field_count) if has_tracks else None, ndmin=2)
        except ValueError as error:
            reason = str(error).partition(";")[0][:200]
            raise InputError(f"a row does not match the header ({reason}): correct or delete it") from None
    if rows.shape[1] != field_count:
        raise InputError(f"its header has {field_count} fields, but its rows have {rows.shape[1]}: copy it again")
    return rows

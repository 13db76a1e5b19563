"""The mapping from streamloc's columns to the headings and units of any delimited table."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.io.reading import NM_PER_UNIT

LENGTH_UNITS = (*NM_PER_UNIT, "px")
# Unit -> the coordinate of the first pixel's centre.
PIXEL_CENTRES = {"px": 0.5, "px0": 0.0, "px1": 1.0}
FIRST_FRAMES = ("0", "1")

# Field of `ColumnMapping` -> streamloc's column, and the units that may follow the heading.
_TARGETS = {
    **{axis: (f"{axis}_nm", (*LENGTH_UNITS, "px0", "px1")) for axis in "xy"},
    **{name: (f"{name}_nm", LENGTH_UNITS) for name in ("z", "sigma", "precision", "z_precision")},
    **{name: (name, ()) for name in ("photons", "background", "channel")},
    "frame": ("frame", FIRST_FRAMES),
}


class ColumnSource(NamedTuple):
    heading: str
    unit: str  # empty if none was given


class ColumnMapping(Model):
    """Each field is "HEADING" or "HEADING:UNIT". The unit of `frame` is the number of the first frame."""

    x: str
    y: str
    z: str | None = None
    frame: str | None = None
    photons: str | None = None
    background: str | None = None
    sigma: str | None = None
    precision: str | None = None
    z_precision: str | None = None
    channel: str | None = None

    @classmethod
    def parse_assignments(cls, assignments: Iterable[str]) -> Self | None:
        """Return the mapping for strings such as "x=pos_x:um", or None if there are none."""
        fields: dict[str, str] = {}
        for assignment in assignments:
            name, _, source = (part.strip() for part in assignment.partition("="))
            if not source:
                raise InputError(f'the column mapping "{assignment}" has no heading: write it as in x=HEADING:nm')
            if name in fields:
                raise InputError(f"the column mapping gives {name} twice: keep one")
            fields[name] = source
        return cls(**fields) if fields else None

    def get_sources(self) -> dict[str, ColumnSource]:
        """Return the source of each mapped column, by streamloc's column name. A heading may contain colons."""
        sources = {}
        for field_name, text in self.model_dump(exclude_none=True).items():
            column_name, units = _TARGETS[field_name]
            heading, colon, unit = (part.strip() for part in text.rpartition(":"))
            sources[column_name] = ColumnSource(heading, unit) if colon and unit in units else ColumnSource(text, "")
        return sources


ColumnMappingLike = ColumnMapping | Mapping[str, str]

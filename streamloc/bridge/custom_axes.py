"""Find which of an acquisition's custom axes count time points. pycromanager and useq allow axes of any name."""

import logging
import re
from collections.abc import Sequence

from streamloc.bridge.metadata import Tags

LOOKAHEAD_FRAMES = 32  # frames whose axes are compared

_STANDARD_AXES = {"channel", "z", "position", "tile", "row", "column"}
_TIME_AXIS_PATTERN = re.compile(r"t|(time|frame)[ _-]?(s|points?|index|number)?", re.IGNORECASE)

log = logging.getLogger(__name__)


def list_unclassified_axes(axes: Tags) -> list[str]:
    """Return the names in `axes` that may or may not count time points. An axis with text values never does."""
    return [
        name
        for name, value in axes.items()
        if name not in _STANDARD_AXES and not isinstance(value, str) and not is_time_axis_name(name)
    ]


def is_time_axis_name(name: str) -> bool:
    return _TIME_AXIS_PATTERN.fullmatch(str(name)) is not None


def find_time_axes(frame_axes: Sequence[Tags]) -> set[str]:
    """Return the unclassified axes that count time points, given the axes of an acquisition's first frames.

    They are those whose values correspond one to one with the time axis. If no axis is named as time, the
    unclassified one with the most values is the time axis.
    """
    values = {name: [str(axes.get(name)) for axes in frame_axes] for first in frame_axes for name in first}
    candidates = list(dict.fromkeys(name for axes in frame_axes for name in list_unclassified_axes(axes)))
    named_axes = list(filter(is_time_axis_name, values))
    time_axis = max(named_axes or candidates, key=lambda name: len(set(values[name])))
    if not named_axes and len(candidates) > 1:
        log.warning("no axis is named 'time', so %r of the axes %s is read as time", time_axis, candidates)
    time_values = values[time_axis]
    return {
        name
        for name in candidates
        if name == time_axis
        or 1 < len(set(time_values)) == len(set(values[name])) == len(set(zip(time_values, values[name], strict=True)))
    }

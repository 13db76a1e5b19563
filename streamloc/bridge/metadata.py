"""Parse Micro-Manager's frame metadata, whose tag names differ between versions, engines and bindings."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from streamloc.core.placement import Placement

Tags = Mapping[str, Any]

UNKNOWN_AGE_S = 60.0  # for a frame of unknown age, so that feedback ignores it
PLANNED_FRAMES_TAG = "PlannedFrames"  # added by the bridges: the acquisition's planned number of time points

_NON_POSITION_AXES = ("time", "z", "channel")  # any other axis selects a different field of view
_TIME_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d) (\d\d)(:\d\d:\d\d)(\.\d+)?(?: ([+-]\d{4}))?")


@dataclass(frozen=True)
class FrameInfo:
    """A frame's metadata. A field is None if its tag is absent or a placeholder, such as an uncalibrated pixel size."""

    camera: str = ""
    channel: str = ""
    position: str = ""
    slice: str = ""
    z_um: float | None = None  # of the focus stage
    planned_frame_count: int | None = None  # per run
    number: int | None = None  # counted per camera; restarts with each sequence
    elapsed_ms: float | None = None
    pixel_size_nm: float | None = None  # includes binning
    exposure_ms: float | None = None
    binning: str | None = None
    corner: tuple[int, int] | None = None  # (x, y) of the ROI on the chip, in binned pixels
    rgb: bool = False

    @classmethod
    def from_tags(cls, tags: Tags, frame_width: int | None = None) -> Self:
        camera = str(tags.get("Camera") or tags.get("Core-Camera") or "")
        axes = get_axes(tags)
        slice_index = axes.get("z", tags.get("SliceIndex"))
        number = _parse_number(tags, "ImageNumber")
        pixel_size_um = _parse_number(tags, "PixelSizeUm", "PixelSize_um")
        return cls(
            camera=camera,
            channel=str(axes.get("channel", _build_label(tags, "Channel", "ChannelIndex"))),
            position=_build_position_label(tags, axes),
            slice="" if slice_index is None else str(slice_index)[:100],
            z_um=_parse_number(tags, "ZPositionUm", "ZPosition_um_Intended", minimum=-1e9),
            planned_frame_count=int(_parse_number(tags, PLANNED_FRAMES_TAG) or 0) or None,
            number=None if number is None else int(number),
            elapsed_ms=_parse_number(tags, "ElapsedTime-ms"),
            pixel_size_nm=round(1000 * pixel_size_um, 6) if pixel_size_um else None,
            exposure_ms=_parse_number(tags, "Exposure-ms", "Exposure", f"{camera}-Exposure") or None,
            binning=str(tags["Binning"]) if tags.get("Binning") else None,
            corner=Placement.from_tags(tags, frame_width).corner,
            rgb=str(tags.get("PixelType")).startswith("RGB"),
        )

    @property
    def labels(self) -> tuple[str, str, str]:
        """The position, channel and slice as they appear in a run's name. Those of a plain time series are empty."""
        return self.position, self.channel, "" if self.slice in ("", "0") else f"slice {self.slice}"

    def to_source_metadata(self) -> dict[str, str | int | float]:
        """Return the known fields as a run's `source` metadata."""
        x, y = self.corner or (None, None)
        entries = {
            "camera": self.camera,
            "channel": self.channel,
            "position": self.position,
            "slice": self.slice,
            "z_um": self.z_um,
            "pixel_size_nm": self.pixel_size_nm,
            "exposure_ms": self.exposure_ms,
            "binning": self.binning,
            "roi_x": x,
            "roi_y": y,
        }
        return {name: value for name, value in entries.items() if value is not None and value != ""}


def get_axes(tags: Tags) -> Tags:
    return axes if isinstance(axes := tags.get("Axes"), Mapping) else {}


def apply_summary(tags: Tags, summary: Tags) -> Tags:
    """Return a frame's `tags`, completed with the values that a file's `summary` records only once."""
    added: dict[str, Any] = {PLANNED_FRAMES_TAG: summary.get("Frames")}
    if not _parse_number(tags, "PixelSizeUm", "PixelSize_um"):
        added["PixelSizeUm"] = summary.get("PixelSize_um")
    names, index = summary.get("ChNames"), int(_parse_number(tags, "ChannelIndex") or 0)
    if not tags.get("Channel") and isinstance(names, list) and index < len(names):
        added["Channel"] = names[index]
    if summary.get("z-step_um") == 0 and (_parse_number(summary, "Slices") or 0) > 1:  # slices in one plane are time
        added |= {"SliceIndex": None, PLANNED_FRAMES_TAG: None}
    return {**tags, **added}


def parse_acquisition_time(tags: Tags) -> float | None:
    """Return the Unix time at which Micro-Manager received the frame, rounded up, or None if it is not recorded."""
    user_data = tags["UserData"] if isinstance(tags.get("UserData"), Mapping) else {}
    # The GUI moves the core's tag into UserData, as {"type": ..., "scalar": ...}.
    for value in (tags.get("ReceivedTime"), (user_data or tags).get("TimeReceivedByCore"), tags.get("Time")):
        if match := _TIME_PATTERN.search(str(value)):
            date, hour, minute_and_second, fraction, utc_offset = match.groups("")
            with suppress(ValueError, OverflowError, OSError):  # AcqEngJ counts hours from 1 to 24
                moment = datetime.fromisoformat(f"{date} {int(hour) % 24:02}{minute_and_second}{fraction}{utc_offset}")
                return moment.timestamp() + (not fraction)
    return None


def _parse_number(tags: Tags, *names: str, minimum: float = 0) -> float | None:
    """Return the first finite value of the tags `names` from `minimum` up, or None. The core's values are strings."""
    for name in names:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if minimum <= (value := float(tags[name])) < math.inf:
                return value
    return None


def _build_label(tags: Tags, name_tag: str, index_tag: str) -> str:
    """Return the value of `name_tag`, plus the 1-based index unless it is 1, since names can repeat or be absent."""
    label = "" if tags.get(name_tag) in (None, "Default") else str(tags[name_tag])
    index = _parse_number(tags, index_tag)
    return f"{label} #{index + 1:.0f}".lstrip() if index else label


def _build_position_label(tags: Tags, axes: Tags) -> str:
    labels = [f"{axis} {axes[axis]}" for axis in sorted(axes) if axis not in _NON_POSITION_AXES]
    if "position" not in axes:
        labels.insert(0, _build_label(tags, "PositionName", "PositionIndex"))
    return ", ".join(filter(None, labels))

"""The position and binning of a frame on the camera's sensor."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self


class Placement(NamedTuple):
    """A field is None if it was not recorded."""

    corner: tuple[int, int] | None = None  # x and y of the frame's first pixel, in binned pixels
    binning: int | None = None

    @classmethod
    def from_tags(cls, tags: Mapping[str, Any], frame_width: int | None = None) -> Self:
        """Parse `tags`: Micro-Manager's metadata of a frame, or a run's `source`."""
        corner = None
        if region := re.fullmatch(r"(\d{1,6})-(\d{1,6})-[1-9]\d*-[1-9]\d*", str(tags.get("ROI"))):
            corner = int(region[1]), int(region[2])
        # The Basler, Spinnaker, Daheng, Aravis and FLI adapters put the frame's size in ROI-X-start and ROI-Y-start.
        for names, invalid_x in ((("ROI-X-start", "ROI-Y-start"), frame_width), (("roi_x", "roi_y"), None)):
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                x, y = (int(float(tags[name])) for name in names)
                corner = corner or ((x, y) if min(x, y) >= 0 and x != invalid_x else None)
        binning = re.match(r"[1-9]\d?", str(tags.get("Binning") or tags.get("binning")))  # "2", or "2x2"
        return cls(corner, int(binning[0]) if binning else None)

"""Combine the user's camera settings with Micro-Manager's metadata."""

import logging
import math
from typing import Any

from streamloc.bridge.metadata import FrameInfo
from streamloc.calibration.camera.profile import read_profile
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.placement import Placement

log = logging.getLogger(__name__)


class CameraResolver:
    """Builds each run's `Camera` from `camera` (a `Camera` or a profile name) and the overriding `fields`.

    Only the pixel size may be omitted: Micro-Manager records neither gain nor offset. `corner` overrides the ROI origin
    in Micro-Manager's metadata.
    """

    def __init__(
        self, camera: Camera | str | None = None, corner: tuple[int, int] | None = None, **fields: Any
    ) -> None:
        self.corner_override = {"roi_x": corner[0], "roi_y": corner[1]} if corner else {}
        if not isinstance(camera, Camera | str | None):
            raise InputError(f"camera must be a streamloc.Camera or a profile name, not {type(camera).__name__}")
        self._field_overrides = {name: value for name, value in fields.items() if value is not None}
        self._profile = read_profile(camera) if isinstance(camera, str) else None
        self._fields = dict(camera) if isinstance(camera, Camera) else {}
        self.provisional_camera = Camera.from_partial_fields(self._get_fields(None))

    def _get_fields(self, binning: int | None) -> dict[str, Any]:
        return (self._profile.get_fields(binning) if self._profile else self._fields) | self._field_overrides

    def resolve_camera(self, info: FrameInfo) -> Camera:
        """Return the camera for frames with the metadata `info`. Raise `InputError` if there is no valid pixel size.

        The user's pixel size overrides Micro-Manager's, since configurations often hold a placeholder.
        """
        fields = self._get_fields(Placement.from_tags(info.to_source_metadata()).binning)
        specified_nm, recorded_nm = fields.get("pixel_size_nm"), info.pixel_size_nm
        if specified_nm:
            if recorded_nm and not math.isclose(specified_nm, recorded_nm, rel_tol=0.01):
                log.warning(
                    "using the specified pixel size of %g nm, but Micro-Manager records %g nm",
                    specified_nm,
                    recorded_nm,
                )
            return Camera(**fields)
        advice = "give it in nm with --pixel-size, or pixel_size_nm= in Python"
        if not recorded_nm:
            raise InputError(f"Micro-Manager's pixel size is not calibrated: {advice}")
        try:
            return Camera(**fields, pixel_size_nm=recorded_nm)
        except InputError:
            raise InputError(f"Micro-Manager's pixel size of {recorded_nm:g} nm is out of range: {advice}") from None

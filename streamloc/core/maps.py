"""Per-pixel offset, variance and response maps of an sCMOS sensor."""

import hashlib
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeInt, model_validator

from streamloc.core.errors import InputError
from streamloc.core.frames import MAX_FRAME_SIZE
from streamloc.core.model import Model
from streamloc.core.placement import Placement

# Plane indices. Each plane is relative to the `Camera`: OFFSET is in ADU above its offset, VARIANCE is in ADU² above
# its read-noise variance, and RESPONSE is a factor on its ADU per photon.
OFFSET, VARIANCE, RESPONSE, PLANE_COUNT = range(4)
STORAGE_DTYPE = np.dtype("<f4")
RESPONSE_RANGE = (0.1, 10)


class PixelMaps(Model):
    """The maps and their metadata. Runs and tables store the metadata and the checksum, but not `data`."""

    name: str = Field(max_length=200)
    height: int = Field(ge=1, le=MAX_FRAME_SIZE)
    width: int = Field(ge=1, le=MAX_FRAME_SIZE)
    corner: tuple[NonNegativeInt, NonNegativeInt] | None = None  # as in `Placement`
    binning: int = Field(default=1, ge=1, le=99)
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    data: bytes = Field(default=b"", exclude=True, repr=False)

    @classmethod
    def from_planes(cls, planes: ArrayLike, **fields: Any) -> Self:
        """Build maps from `planes` of shape (3, height, width). `fields` holds `name`, `corner` and `binning`."""
        stack = np.asarray(planes, STORAGE_DTYPE)
        if stack.ndim != 3 or len(stack) != PLANE_COUNT:
            raise InputError(f"pixel maps need the shape (3, height, width), not {stack.shape}")
        data, (height, width) = stack.tobytes(), stack.shape[1:]
        return cls(**fields | {"height": height, "width": width, "sha256": _compute_checksum(data), "data": data})

    @model_validator(mode="after")
    def _validate_data(self) -> Self:
        if not self.data:
            return self
        if (
            len(self.data) != PLANE_COUNT * self.height * self.width * STORAGE_DTYPE.itemsize
            or _compute_checksum(self.data) != self.sha256
        ):
            raise ValueError("the maps' data does not match their height, width and sha256")
        if not np.isfinite(self.planes).all() or self.planes[VARIANCE].min() < 0:
            raise ValueError("the maps must be finite, with no negative variance")
        if not RESPONSE_RANGE[0] <= self.planes[RESPONSE].min() <= self.planes[RESPONSE].max() <= RESPONSE_RANGE[1]:
            raise ValueError(f"each pixel's response must be from {RESPONSE_RANGE[0]} to {RESPONSE_RANGE[1]}")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PixelMaps) and self.sha256 == other.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    @property
    def planes(self) -> NDArray[np.float32]:
        if not self.data:
            raise InputError(f"the maps of camera {self.name} hold metadata but no data: load that profile again")
        return np.frombuffer(self.data, STORAGE_DTYPE).reshape(PLANE_COUNT, self.height, self.width)

    def crop_to_frames(self, shape: tuple[int, ...], placement: Placement) -> Self:
        """Return the maps for frames of `shape` at `placement`. Raise `InputError` if they do not cover the frames."""
        (height, width), corner = shape, placement.corner
        prefix = f"camera {self.name} was calibrated on {self.width} x {self.height} pixels"
        if placement.binning not in (None, self.binning):
            raise InputError(
                f"{prefix} at binning {self.binning}, but these frames have binning {placement.binning}: "
                "calibrate it at that binning too, under the same name"
            )
        if (height, width) == (self.height, self.width) and (not corner or self.corner in (None, corner)):
            return self
        if corner is None:
            raise InputError(
                f"{prefix}, and these frames of {width} x {height} do not record their position on the chip: "
                "pass --corner X Y, or corner= in Python"
            )
        if self.corner is None:
            raise InputError(
                f"{prefix} whose position on the chip was not recorded, so its maps cannot be cropped to "
                f"{width} x {height}: calibrate it again with --corner X Y, which is 0 0 for the whole chip"
            )
        left, top = corner[0] - self.corner[0], corner[1] - self.corner[1]
        if not (0 <= left <= self.width - width and 0 <= top <= self.height - height):
            raise InputError(
                f"{prefix} at {self.corner}, which do not cover these frames of {width} x {height} at {corner}: "
                "calibrate this region, or the whole chip"
            )
        cropped = self.planes[:, top : top + height, left : left + width]
        return self.from_planes(cropped, name=self.name, corner=corner, binning=self.binning)


def _compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

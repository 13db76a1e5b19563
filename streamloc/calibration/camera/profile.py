"""Camera profiles: a directory with one NumPy archive per binning, each holding a JSON header and the pixel maps."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from platformdirs import user_data_path

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.maps import PixelMaps
from streamloc.core.placement import Placement

FORMAT_VERSION = 1
CameraFields = dict[str, Any]  # keywords of `Camera`; `pixel_size_nm` may be missing


def get_profiles_root() -> Path:
    return Path(os.environ.get("STREAMLOC_CAMERAS") or user_data_path("streamloc", appauthor=False) / "cameras")


def get_profile_directory(name: str | os.PathLike[str]) -> Path:
    """Return the directory of profile `name`. A path object, or a string with a slash, is the directory itself."""
    if not isinstance(name, str) or "/" in name or os.sep in name:
        return Path(name)
    if not re.fullmatch(r"\w([\w .+-]{0,80}\w)?", name):
        raise InputError(f"{name!r} is not a valid camera name: use letters, digits and dashes, such as prime95b-12bit")
    return get_profiles_root() / name


def get_profile_path(name: str | os.PathLike[str], binning: int) -> Path:
    return get_profile_directory(name) / f"binning-{binning}.npz"


@dataclass(frozen=True)
class CameraProfile:
    name: str
    fields_by_binning: dict[int, CameraFields]

    def get_fields(self, binning: int | None) -> CameraFields:
        """Return the fields at `binning`, or at the lowest calibrated binning if it is None.

        One binning is never derived from another, because its effect on offset and gain varies by manufacturer.
        """
        if binning is not None and binning not in self.fields_by_binning:
            raise InputError(
                f"camera {self.name} was calibrated at binning {', '.join(map(str, sorted(self.fields_by_binning)))}, "
                f"but these frames have binning {binning}: calibrate it at that binning too, under the same name"
            )
        return self.fields_by_binning[binning or min(self.fields_by_binning)]


def read_profile(name: str | os.PathLike[str]) -> CameraProfile:
    directory = get_profile_directory(name)
    files = [file for file in directory.glob("binning-*.npz") if re.fullmatch(r"binning-[1-9]\d?", file.stem)]
    if not files:
        existing_names = sorted({file.parent.name for file in get_profiles_root().glob("*/binning-*.npz")})
        suggestion = f"choose from {', '.join(existing_names)}, or " if existing_names else ""
        raise InputError(
            f"there is no camera profile in {directory}: {suggestion}make it with `streamloc calibrate camera`"
        )
    return CameraProfile(
        directory.name, {int(file.stem.removeprefix("binning-")): _read_profile_file(file) for file in files}
    )


def _read_profile_file(path: Path) -> CameraFields:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            header = json.loads(archive["header"].item())
            if header["format"] == FORMAT_VERSION:
                fields: CameraFields = dict(header["camera"])
                if map_metadata := fields.get("maps"):
                    fields["maps"] = PixelMaps.from_planes(archive["maps"], **map_metadata | {"name": path.parent.name})
                Camera.from_partial_fields(fields)
                return fields
    except Exception as error:  # zipfile, zlib, NumPy and json raise many exception types on corrupt data
        raise InputError(f"{path} is damaged ({error!s:.200}): restore it from a copy, or calibrate again") from None
    raise InputError(
        f"{path} has profile format {header['format']}, but this streamloc reads {FORMAT_VERSION}: update it"
    )


def write_profile(file: BinaryIO, fields: CameraFields, provenance: dict[str, Any]) -> None:
    camera = Camera.from_partial_fields(fields)
    header = json.dumps({"format": FORMAT_VERSION, "camera": camera.model_dump(include=set(fields)), **provenance})
    maps: dict[str, Any] = {"maps": camera.maps.planes} if camera.maps else {}
    np.savez(file, header=header, **maps)


def load_camera(
    profile: str | os.PathLike[str],
    *,
    binning: int | None = None,
    shape: tuple[int, int] | None = None,
    corner: tuple[int, int] | None = None,
    **fields: Any,
) -> Camera:
    """Load the camera that `streamloc calibrate camera` saved as `profile`, a name or a directory.

    `fields` override the stored values, and `binning` defaults to the lowest calibrated one. The pixel maps are cropped
    to each movie whose metadata records its region. For other movies, pass the frames' `shape` as (height, width) and
    their `corner` on the chip as (x, y).
    """
    fields = read_profile(profile).get_fields(binning) | fields
    if "pixel_size_nm" not in fields:
        raise InputError(f"camera {profile} has no pixel size: pass pixel_size_nm=, typically 80 to 160")
    if corner and not shape:
        raise InputError("corner= needs the frames' shape=, as (height, width)")
    camera = Camera(**fields)
    return camera.crop_maps(shape, Placement(corner, binning)) if shape else camera

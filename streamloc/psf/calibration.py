"""The calibration of a 3D PSF, and its file format: a NumPy archive of a JSON header and the images."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamloc.core.errors import InputError
from streamloc.core.model import Model

FORMAT_VERSION = 1
MAX_PLANES, MAX_IMAGE_SIZE = 256, 63
MAX_BYTES = 1 << 25  # of the uncompressed archive

PsfKind = Literal["astigmatic", "spline", "biplane", "double-helix", "dipole"]
CHANNEL_COUNTS = {"biplane": 2, "dipole": 6}


class BiplaneLayout(Model):
    """The division of a biplane frame into two halves. The first half is the left or the top one."""

    shape: tuple[int, int] = Field(description="Height and width of the whole frame")
    stacked: bool = Field(description="Whether the halves are one above the other; the split is at size // 2")
    transform: tuple[tuple[float, float, float], tuple[float, float, float]] = Field(
        description="Maps (x, y, 1) in the first half to (x, y) in the second, in pixels from the frame's corner"
    )


class PsfHeader(Model):
    model: PsfKind
    pixel_size_nm: float = Field(gt=0)
    first_z_nm: float = Field(description="z of the first plane")
    z_step_nm: float = Field(gt=0)
    z_range_nm: tuple[float, float] = Field(description="The range of valid z. The planes should extend beyond it")
    halves: BiplaneLayout | None = None
    about: dict[str, Any] = Field(default_factory=dict, description="Provenance; a biplane PSF's `corner` is checked")


@dataclass(frozen=True, eq=False)
class PsfCalibration:
    """A PSF sampled in planes of z.

    `images` has shape (channels, planes, size, size). Each value is that pixel's fraction of the photons of an emitter
    at the centre of the central pixel. The images have no background or noise, and sum to about 1 in focus.

    - A biplane PSF has a channel for each half, in that half's own pixel grid. Together they sum to 1.
    - The image of a dipole along the unit vector (x, y, z) is x²·[0] + y²·[1] + z²·[2] + xy·[3] + xz·[4] + yz·[5], and
      channel 0 sums to 1. Negating both defocus and tilt gives nearly the same image, so the z range lies on one side
      of focus.
    """

    header: PsfHeader
    images: NDArray[np.float32]

    def __post_init__(self) -> None:
        header, shape = self.header, self.images.shape
        channels = CHANNEL_COUNTS.get(header.model, 1)
        if len(shape) != 4 or shape[0] != channels or shape[2] != shape[3] or shape[2] % 2 == 0:
            raise InputError(
                f"a {header.model} PSF needs images of shape ({channels}, planes, size, size) with an odd size, "
                f"not {shape}"
            )
        if not (4 <= shape[1] <= MAX_PLANES and 7 <= shape[2] <= MAX_IMAGE_SIZE):
            raise InputError(
                f"a PSF needs 4 to {MAX_PLANES} planes of 7 to {MAX_IMAGE_SIZE} pixels per axis, "
                f"not {shape[1]} planes of {shape[2]}"
            )
        if self.images.dtype != np.float32 or not np.isfinite(self.images).all() or not self.images[0].sum() > 0:
            raise InputError("a PSF's images must be finite float32, with a positive sum in channel 0")
        if not self.z_nm[0] - 1e-3 <= header.z_range_nm[0] < header.z_range_nm[1] <= self.z_nm[-1] + 1e-3:
            raise InputError(f"a PSF's z_range_nm, {header.z_range_nm}, must be increasing and lie within its planes")
        if (header.halves is not None) != (header.model == "biplane"):
            raise InputError(
                f"a PSF's header must have halves if and only if its model is biplane: it is {header.model}"
            )

    @property
    def z_nm(self) -> NDArray[np.float64]:
        """The z of each plane."""
        return self.header.first_z_nm + self.header.z_step_nm * np.arange(self.images.shape[1], dtype=float)

    @property
    def z_range_planes(self) -> tuple[float, float]:
        """`z_range_nm` as fractional plane indices."""
        low, high = ((z - self.header.first_z_nm) / self.header.z_step_nm for z in self.header.z_range_nm)
        return low, high

    @property
    def usable_planes(self) -> slice:
        return slice(round(self.z_range_planes[0]), round(self.z_range_planes[1]) + 1)


def read_psf(path: str | PathLike[str]) -> PsfCalibration:
    """Read a `.psf` file. Raise `InputError` if it is unreadable, corrupt or of another format version."""
    path = Path(path)
    try:
        with path.open("rb") as file, np.load(file) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"the archive exceeds {MAX_BYTES} bytes")
            header = json.loads(archive["header"].item())
            if (version := header.pop("format")) == FORMAT_VERSION:
                return PsfCalibration(PsfHeader(**header), archive["images"])
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except Exception:  # zipfile, zlib, NumPy and json raise many exception types on corrupt data
        raise InputError(f"{path} is damaged, or is not a file that `streamloc calibrate psf` made") from None
    raise InputError(f"{path} has PSF format {version}, but this streamloc reads {FORMAT_VERSION}: update it")


def write_psf(file: BinaryIO, calibration: PsfCalibration) -> None:
    """Write `calibration` to `file` in the `.psf` format."""
    header = json.dumps({"format": FORMAT_VERSION, **calibration.header.model_dump(mode="json")})
    np.savez(file, header=header, images=calibration.images)

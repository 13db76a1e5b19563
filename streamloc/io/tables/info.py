"""The metadata written with every table and image, and the result type of the table readers."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from numpy.typing import NDArray
from pydantic import Field

from streamloc.core.camera import Camera
from streamloc.core.model import Model
from streamloc.io.runs.info import PsfRecord


class TableInfo(Model):
    format: int = 1
    streamloc: str = Field(default_factory=lambda: version("streamloc"))
    source: dict[str, Any]  # the movie or run
    width: int = Field(ge=1)  # camera pixels
    height: int = Field(ge=1)
    roi: tuple[int, int, int, int] | None = None  # x, y, width and height of the analyzed pixels; None: all
    frames: int = Field(ge=0)
    camera: Camera
    settings: dict[str, Any]
    psf: PsfRecord | None = None  # the calibration of a 3D analysis
    drift: str = "not corrected"
    fiducials: str = "not searched for"
    warnings: tuple[str, ...] = ()  # each reason why a run lacks frames


@dataclass
class TableContents:
    columns: dict[str, NDArray[Any]]
    warning_messages: list[str] = field(default_factory=list)
    pixel_size_nm: float | None = None
    shape: tuple[int, int] | None = None  # of the camera's frames

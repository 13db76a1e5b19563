"""`run.json`: a run's identity, analysis settings and state."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, Field

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.io.output import retry_while_locked
from streamloc.io.sync import sync_directory, sync_file

FORMAT_VERSION = 2
INFO_FILE = "run.json"
RESUME_FIELDS = frozenset({"preview_end_frame", "sender_digest"})  # left out of summaries and exports

RunKind = Literal["acquisition", "table"]
RunState = Literal["running", "finished", "interrupted", "failed"]


class SettingsChange(Model):
    frame: int  # the first frame that `settings` apply to
    settings: dict[str, Any]


class PsfRecord(Model):
    file: str  # base name
    sha256: str
    model: str
    pixel_size_nm: float
    z_range_nm: tuple[float, float]
    field: tuple[int, int] | None = None  # biplane only: (height, width) of the half that positions refer to


class RunInfo(Model):
    """The content of `run.json`. While `state` is "running", as after a crash, the counts lag behind the streams."""

    format: int = FORMAT_VERSION
    streamloc: str = Field(default_factory=lambda: version("streamloc"))
    id: str
    name: str
    kind: RunKind = "acquisition"  # "table" if it was imported, and so has no frames
    microscope: str | None = None  # the name of the sender's key
    started: AwareDatetime
    width: int = Field(ge=1)
    height: int = Field(ge=1)
    camera: Camera
    settings: dict[str, Any]
    changes: tuple[SettingsChange, ...] = ()
    psf: PsfRecord | None = None  # the calibration in `settings`; the run directory has a copy
    source: dict[str, Any] = Field(default_factory=dict)
    state: RunState = "running"
    error: str | None = None
    stopped: bool = False  # finished by stopping the analyzer, so the sender may still resume it
    frames_offered: int = 0
    frames_analyzed: int = 0
    frames_previewed: int = 0
    localizations: int = 0
    preview_end_frame: int = 0  # the frame after the last previewed one
    sender_digest: str | None = None  # see `compute_sender_digest`

    @property
    def frames_dropped(self) -> int:
        return self.frames_offered - self.frames_analyzed - self.frames_previewed

    @property
    def latest_settings(self) -> dict[str, Any]:
        return self.changes[-1].settings if self.changes else self.settings

    @property
    def is_ended_by_sender(self) -> bool:
        """Whether the run is complete. Otherwise, its sender may resume it."""
        return self.state == "finished" and not self.stopped

    @property
    def is_preview_only(self) -> bool:
        return self.frames_previewed > 0 and not self.frames_analyzed

    @property
    def field_shape(self) -> tuple[int, int]:
        """The (height, width) in pixels of the field of view: the first half for biplane, else the full frame."""
        return (self.psf and self.psf.field) or (self.height, self.width)

    @property
    def import_shift_nm(self) -> tuple[float, float]:
        """What was added to the x and y of an imported table to move its negative coordinates into the field."""
        match self.source.get("moved_nm") if self.kind == "table" else None:
            case [float(x_nm), float(y_nm)]:
                return x_nm, y_nm
        return 0, 0

    @property
    def size_nm(self) -> tuple[float, float]:
        return self.width * self.camera.pixel_size_nm, self.height * self.camera.pixel_size_nm


def write_info(run_directory: Path, info: RunInfo) -> None:
    """Replace `run.json` atomically, so that a crash leaves either the old or the new content."""
    temporary_path = run_directory / f"{INFO_FILE}.tmp"
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(info.model_dump_json(indent=2) + "\n")
            sync_file(file)
        retry_while_locked(temporary_path.replace, run_directory / INFO_FILE)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(run_directory)


def read_info(run_directory: Path) -> RunInfo:
    path = run_directory / INFO_FILE
    if not path.is_file():
        raise InputError(f"{run_directory} is not a run: pass a subdirectory of --runs that contains a {INFO_FILE}")
    try:
        fields = json.loads(retry_while_locked(path.read_bytes))
        if fields["format"] == 1:
            return _migrate_version_1(RunInfo(**fields))
        if fields["format"] == FORMAT_VERSION:
            return RunInfo(**fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}): restore it from a copy") from None
    raise InputError(
        f"{path} has run format {fields['format']}, and this streamloc reads up to {FORMAT_VERSION}: update streamloc"
    )


def _migrate_version_1(info: RunInfo) -> RunInfo:
    """Return `info` with the `kind` that version 1 lacks.

    A sender can put "table" in `source` too, so an import is also recognized by its placeholder camera.
    """
    has_placeholder_camera = (info.camera.offset, info.camera.electrons_per_adu) == (0, 1)
    kind = "table" if "table" in info.source and has_placeholder_camera else "acquisition"
    return info.model_copy(update={"format": FORMAT_VERSION, "kind": kind})

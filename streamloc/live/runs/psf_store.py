"""The PSF calibrations that a viewer can select by name, and the copy that each run stores."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamloc.core.errors import InputError
from streamloc.export.provenance import describe_psf
from streamloc.io.output import create_file_atomically, translate_write_errors
from streamloc.io.runs.info import PsfRecord
from streamloc.io.runs.writer import sanitize_name
from streamloc.localization.settings import Settings

CALIBRATIONS_DIRECTORY = "calibrations"
MAX_UPLOADS = 100  # per microscope


def copy_psf(path: Path, directory: Path) -> Path:
    """Copy `path` into `directory` and return the copy. Its name has a checksum suffix, so names do not collide."""
    suffix = f"-{describe_psf(path).sha256[:8]}"
    copy = directory / f"{sanitize_name(path.stem.removesuffix(suffix)) or 'psf'}{suffix}.psf"
    if not copy.exists():
        with path.open("rb") as original, create_file_atomically(copy, overwrite=False) as file:
            shutil.copyfileobj(original, file)
    return copy


def serialize_run_settings(settings: Settings, directory: Path) -> tuple[dict[str, Any], PsfRecord | None]:
    """Copy the calibration, if any, into the run's `directory`. Return settings that name the copy, and its record."""
    if not settings.psf:
        return settings.model_dump(mode="json"), None
    copy = copy_psf(original := Path(settings.psf), directory)
    record = describe_psf(copy).model_copy(update={"file": original.name})
    return settings.model_dump(mode="json") | {"psf": copy.name}, record


def deserialize_run_settings(recorded: dict[str, Any], directory: Path) -> Settings:
    """Return the `Settings` for `recorded`, with the calibration's name resolved in the run's `directory`."""
    return Settings(**recorded | ({"psf": directory / Path(recorded["psf"]).name} if recorded.get("psf") else {}))


class PsfStore:
    """Lists the `--psf` file, the files in `calibrations/` and those in a microscope's subdirectory of it."""

    def __init__(self, runs_directory: Path, command_line_psf: str | None) -> None:
        self._directory = runs_directory / CALIBRATIONS_DIRECTORY
        self._command_line_paths = [Path(command_line_psf)] if command_line_psf else []

    def list_records(self, microscope: str | None) -> list[PsfRecord]:
        records = []
        for path in self._list_paths(microscope).values():
            with suppress(InputError):  # selecting the file reports the error
                records.append(describe_psf(path))
        return records

    def find_path(self, name: object, microscope: str | None) -> Path:
        """Return the path for `name`. It is untrusted, so it is looked up and never joined to a path."""
        if not isinstance(name, str) or name not in (paths := self._list_paths(microscope)):
            raise InputError(f"{name!r} is not one of this server's PSF calibrations: upload it, and choose it by name")
        return paths[name]

    def add(self, path: Path, microscope: str | None) -> Path:
        directory = self._directory / (microscope or "")
        if len(list(directory.glob("*.psf"))) >= MAX_UPLOADS:
            raise InputError(f"{MAX_UPLOADS} PSF calibrations are the limit: delete old ones from {directory}")
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            return copy_psf(path, directory)

    def _list_paths(self, microscope: str | None) -> dict[str, Path]:
        directories = {self._directory, self._directory / (microscope or "")}
        paths = [path for directory in sorted(directories) for path in sorted(directory.glob("*.psf"))]
        return {path.name: path for path in (*paths, *self._command_line_paths)}

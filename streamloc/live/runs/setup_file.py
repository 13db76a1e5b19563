"""`setup.json` in the runs directory: every microscope's set-up. docs/runs.md describes the format."""

import json
from pathlib import Path
from typing import Any

from pydantic import field_validator

from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.io.output import create_file_atomically, retry_while_locked
from streamloc.io.sync import sync_directory
from streamloc.live.runs.presets import PRESETS
from streamloc.wire.goal import Goal

FORMAT_VERSION = 1
SETUP_FILE = "setup.json"


class PreviewRecord(Model):
    run_ids: tuple[str, ...]  # empty if it waits for a new run
    expires_s: float  # Unix time at which it stops waiting for a new run


class MicroscopeRecord(Model):
    name: str | None  # None for local senders, and for microscopes that have no record
    settings: dict[str, Any]
    preset: str | None
    goal: Goal
    region_field: tuple[int, int, float] | None
    preview: PreviewRecord | None

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, preset: str | None) -> str | None:
        if preset not in (None, *PRESETS):
            raise ValueError(f"{preset!r} is not one of {', '.join(PRESETS)}")
        return preset


class SetupRecord(Model):
    format: int = FORMAT_VERSION
    launch_settings: dict[str, Any]  # only those that were given on the command line
    microscopes: tuple[MicroscopeRecord, ...]


def write_setup(path: Path, record: SetupRecord) -> None:
    with create_file_atomically(path, overwrite=True) as file:
        file.write(f"{record.model_dump_json(indent=2)}\n".encode())
    sync_directory(path.parent)


def read_setup(path: Path) -> SetupRecord | None:
    """Return None if `path` does not exist. Raise `InputError` if it is unreadable or of a later format."""
    try:
        fields = json.loads(retry_while_locked(path.read_bytes))
        if fields["format"] == FORMAT_VERSION:
            return SetupRecord(**fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read ({type(error).__name__}: {error}): restore it from a copy, "
            "or delete it and set the microscope up again in the dashboard"
        ) from None
    raise InputError(
        f"{path} has format {fields['format']}, and this streamloc reads up to {FORMAT_VERSION}: update streamloc"
    )

"""Hold every microscope's set-up, store it after each change, and restore it at launch."""

import logging
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamloc.core.errors import InputError, StreamlocError
from streamloc.live.runs.microscope_state import PREVIEW_START_TIMEOUT_S, MicroscopeState, PreviewPeriod
from streamloc.live.runs.setup_file import (
    SETUP_FILE,
    MicroscopeRecord,
    PreviewRecord,
    SetupRecord,
    read_setup,
    write_setup,
)
from streamloc.localization.settings import Settings

log = logging.getLogger(__name__)


def _restore_preview(record: PreviewRecord, resumable_run_ids: Collection[str]) -> PreviewPeriod | None:
    if not record.run_ids:
        return PreviewPeriod((), timeout_s=min(record.expires_s - time.time(), PREVIEW_START_TIMEOUT_S))
    run_ids = [run_id for run_id in record.run_ids if run_id in resumable_run_ids]
    return PreviewPeriod((), run_ids) if run_ids else None


def _serialize_preview(preview: PreviewPeriod) -> PreviewRecord:
    run_ids = sorted({run.id for run in preview.runs} | preview.suspended_run_ids)
    return PreviewRecord(run_ids=run_ids, expires_s=time.time() + preview.remaining_s)


class SetupStore:
    """`microscope` is the name of a sender's key. None is a local sender, whose state a new microscope starts from."""

    def __init__(self, runs_directory: Path, launch_settings: Settings) -> None:
        self.path = runs_directory / SETUP_FILE
        self.save_error: str | None = None  # of the latest `save`
        self._states: dict[str | None, MicroscopeState] = {None: MicroscopeState(launch_settings)}
        self._launch_fields = self._serialize_psf_path(launch_settings.model_dump(exclude_unset=True))
        self._lock = threading.Lock()
        self._file_lock = threading.Lock()

    def get_state(self, microscope: str | None) -> MicroscopeState:
        with self._lock:
            return self._states.setdefault(microscope, replace(self._states[None]))

    def select_states(self, microscope: str | None) -> dict[str | None, MicroscopeState]:
        """Return, by name, the states that a change for `microscope` applies to. None selects all."""
        if microscope:
            return {microscope: self.get_state(microscope)}
        with self._lock:
            return self._states.copy()

    def restore(self, resumable_run_ids: Collection[str]) -> None:
        """Load the file, if any. A launch setting that was added, changed or removed since overrides the stored one.

        Raise `InputError` if the file is unusable, since the defaults could record a 3D microscope in 2D.
        """
        if (record := read_setup(self.path)) is None:
            return
        launch_values = self._serialize_psf_path(self._states[None].settings.model_dump())
        before, now = record.launch_settings, self._launch_fields
        changed_names = (before.keys() ^ now.keys()) | {name for name in now if now[name] != before.get(name)}
        overrides = {name: value for name, value in launch_values.items() if name in changed_names}
        previews = {
            stored.preview: _restore_preview(stored.preview, resumable_run_ids)
            for stored in record.microscopes
            if stored.preview
        }
        for stored in record.microscopes:
            self._states[stored.name] = MicroscopeState(
                self._restore_settings(stored, overrides),
                stored.preset,
                stored.goal,
                stored.region_field,
                previews[stored.preview] if stored.preview else None,
            )
        log.info("restored the set-up in %s", self.path)
        if changed_names:
            self.save()

    def save(self) -> None:
        """Write every state to the disk. A failure sets `save_error`, and the states stay in use."""
        with self._file_lock:
            states = self.select_states(None)
            previews = {name: state.preview for name, state in states.items()}
            # One record for each object, so that a shared preview is restored as one.
            preview_records = {each: _serialize_preview(each) for each in previews.values() if each and each.is_active}
            microscopes = [
                MicroscopeRecord(
                    name=name,
                    settings=self._serialize_psf_path(state.settings.model_dump()),
                    preset=state.preset,
                    goal=state.goal,
                    region_field=state.region_field,
                    preview=preview_records.get(preview) if (preview := previews[name]) else None,
                )
                for name, state in states.items()
            ]
            try:
                write_setup(self.path, SetupRecord(launch_settings=self._launch_fields, microscopes=microscopes))
                self.save_error = None
            except (StreamlocError, OSError) as error:
                log.error("cannot store the set-up: %s", error)
                self.save_error = str(error)

    def _restore_settings(self, stored: MicroscopeRecord, overrides: dict[str, Any]) -> Settings:
        try:
            settings = Settings(**stored.settings | overrides)
        except InputError as error:
            raise InputError(
                f"the settings of {stored.name or 'this microscope'} in {self.path} are invalid"
                f"{' with the new flags' if overrides else ''} ({error}): "
                "pass flags that correct them, or delete that file and set the microscope up again in the dashboard"
            ) from None
        return settings.model_copy(update={"psf": settings.psf and str(self.path.parent / settings.psf)})

    def _serialize_psf_path(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` with `psf` relative to the runs directory if it is inside, so that the directory can move."""
        if not fields.get("psf"):
            return fields
        path, directory = Path(fields["psf"]).absolute(), self.path.parent
        return fields | {"psf": (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()}

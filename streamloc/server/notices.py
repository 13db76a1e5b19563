"""The status's `notices`: events outside the displayed run that a viewer must know of."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.registry import RunRegistry
from streamloc.live.runs.run import Run


class Notice(NamedTuple):
    kind: Literal["laser", "refusal", "restart", "setup"]
    message: str
    time_s: float | None = None  # Unix time of the event; None for a lasting condition
    run: str | None = None


def list_notices(registry: RunRegistry, microscope: str | None) -> list[Notice]:
    """Return the notices for a viewer of `microscope`, most urgent first. None selects all microscopes."""
    generators = (_iter_laser_notices, _iter_refusal_notices, _iter_setup_notices, _iter_restart_notices)
    return [notice for iter_notices in generators for notice in iter_notices(registry, microscope)]


def _iter_laser_notices(registry: RunRegistry, microscope: str | None) -> Iterator[Notice]:
    runs = registry.list_live_runs(microscope)
    latest_runs = {run.info.microscope: run for run in runs}.values()
    for run in runs:
        if (run.info.state == "running" or run in latest_runs) and (fault := run.feedback.get_laser_fault()):
            prefix = f"{run.info.microscope}: " if run.info.microscope else ""
            yield Notice("laser", prefix + fault.message, fault.time_s, run.id)


def _iter_refusal_notices(registry: RunRegistry, microscope: str | None) -> Iterator[Notice]:
    for refusal in registry.refusals.list_sender_refusals(microscope):
        yield Notice("refusal", f"streamloc {refusal.message}.", refusal.first_time_s)


def _iter_setup_notices(registry: RunRegistry, microscope: str | None) -> Iterator[Notice]:
    if error := registry.setups.save_error:
        yield Notice("setup", f"The set-up is in use but not saved, so a restart would lose it: {error}.")
    for name in registry.list_unreadable_psfs(microscope):
        yield Notice(
            "setup",
            f"The PSF calibration {Path(name).name} is missing or damaged, so new runs are refused. "
            "Restore the file, or choose another under Settings.",
        )


def _iter_restart_notices(registry: RunRegistry, microscope: str | None) -> Iterator[Notice]:
    for run in registry.list_suspended_runs(microscope):
        yield Notice("restart", _describe_restart(run), registry.launch_time_s, run.id)


def _describe_restart(run: Run) -> str:
    info = run.info
    name = (f"the run “{info.name}”" if info.name else "a run") + (f" of {info.microscope}" if info.microscope else "")
    message = f"streamloc was restarted during {name}. "
    if isinstance(run, LiveRun):
        message += "The run resumed with the same set-up."
        feedback = run.feedback
        return message + (" Feedback is disarmed." if feedback.has_laser and not feedback.is_armed else "")
    return message + (
        f"{info.frames_analyzed:,} frames and {info.localizations:,} localizations are saved. "
        "It resumes if the acquisition is still running; otherwise check that the activation laser is off."
    )

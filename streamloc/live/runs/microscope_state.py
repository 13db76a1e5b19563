"""The set-up of one microscope. Each has its own, so that one user cannot affect another's sample."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from streamloc.io.runs.info import RunInfo
from streamloc.live.runs.presets import PRESETS
from streamloc.live.runs.run import Run
from streamloc.localization.settings import Settings
from streamloc.wire.goal import Goal
from streamloc.wire.messages import Hello

PREVIEW_START_TIMEOUT_S = 120.0  # a preview that no run has joined ends after this long

type FieldGeometry = tuple[int, int, float]  # width and height in pixels, and the pixel size in nm


def _get_field_geometry(run: Hello | RunInfo) -> FieldGeometry:
    return run.width, run.height, run.camera.pixel_size_nm


class PreviewPeriod:
    """Covers `open_runs`, or the next run if there is none, and ends with them: a later acquisition is recorded.

    A preview that was restored after a restart waits for `suspended_run_ids` to resume, instead of for a new run.
    """

    def __init__(
        self, open_runs: Iterable[Run], suspended_run_ids: Iterable[str] = (), timeout_s: float | None = None
    ) -> None:
        self.runs = list(open_runs)
        self.suspended_run_ids = frozenset(suspended_run_ids)
        self._deadline_s = time.monotonic() + (PREVIEW_START_TIMEOUT_S if timeout_s is None else timeout_s)

    @property
    def remaining_s(self) -> float:
        """The time left for a run to join."""
        return self._deadline_s - time.monotonic()

    @property
    def is_active(self) -> bool:
        is_waiting = bool(self.suspended_run_ids or not self.runs) and self.remaining_s > 0
        return is_waiting or any(run.info.state == "running" for run in self.runs)

    def add_run(self, run: Run, *, is_resumed: bool) -> bool:
        """Add `run` if this preview is waiting for it, and return whether it was added."""
        is_expected = run.id in self.suspended_run_ids if is_resumed else not (self.runs or self.suspended_run_ids)
        if not (is_expected and self.is_active):
            return False
        self.runs.append(run)
        self.suspended_run_ids -= {run.id}
        return True


@dataclass
class MicroscopeState:
    """What a new run starts with. It never includes arming."""

    settings: Settings
    preset: str | None = None
    goal: Goal = field(default_factory=Goal)
    region_field: FieldGeometry | None = None  # of the run in which `goal.region` was drawn
    preview: PreviewPeriod | None = None  # shared by all microscopes if it was turned on for the whole server

    @property
    def previewing(self) -> bool:
        preview = self.preview
        return preview is not None and preview.is_active

    def update_preview(self, opened_run: Run, *, is_resumed: bool) -> None:
        """Add `opened_run` to a preview that waits for it. Otherwise, end this microscope's preview."""
        if self.preview and not self.preview.add_run(opened_run, is_resumed=is_resumed):
            self.preview = None

    def update_settings(self, settings: Settings, preset: str | None) -> None:
        self.settings = settings
        if preset:
            self.preset, self.goal = preset, PRESETS[preset].build_goal(self.goal)

    def update_goal(self, run_goal: Goal, changed_names: Collection[str], info: RunInfo) -> None:
        """Copy the fields in `changed_names` from the goal of the run `info`. The others may be its sender's."""
        names = set(changed_names)
        if names & {"set_point", "unit"}:
            names |= {"set_point", "unit"}
        self.goal = self.goal.model_copy(update={name: getattr(run_goal, name) for name in names})
        if "region" in names:
            self.region_field = _get_field_geometry(info)

    def resolve_goal(self, hello: Hello) -> Goal:
        """Return a new run's goal. The sender's values take precedence, and a region needs an unchanged field."""
        goal = hello.goal if hello.goal.set_point or hello.goal.paint else self.goal
        stored_region = self.goal.region if self.region_field == _get_field_geometry(hello) else None
        return goal.model_copy(update={"region": hello.goal.region or stored_region})

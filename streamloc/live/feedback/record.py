"""`feedback.json`: the final goal and the feedback time series of a closed run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from streamloc.core.errors import InputError
from streamloc.io.runs.extras import FEEDBACK_FILE, read_extra, write_extra
from streamloc.io.runs.laser_log import LaserEvent, read_events
from streamloc.live.feedback.density_tracker import MEAN_SERIES_NAMES, TIME_SERIES_NAME
from streamloc.live.monitoring.history import Series
from streamloc.wire.goal import Goal


@dataclass(frozen=True)
class FeedbackRecord:
    goal: Goal
    series: Series


def write_feedback_record(run_directory: Path, record: FeedbackRecord) -> None:
    write_extra(run_directory, FEEDBACK_FILE, {"goal": record.goal.model_dump(), "series": record.series})


def find_logged_goal(events: Sequence[LaserEvent]) -> Goal | None:
    """Return the last valid goal in a run's laser log, or None if it has none."""
    for event in reversed(events):
        if event.get("event") in ("goal", "armed"):
            with suppress(InputError):
                return Goal(**{name: event[name] for name in Goal.model_fields if name in event})
    return None


def read_feedback_record(run_directory: Path) -> FeedbackRecord:
    """Return the stored record, or the logged goal and empty series if the file is missing or damaged."""
    content = read_extra(run_directory, FEEDBACK_FILE)
    series = content.get("series") or {name: [] for name in (TIME_SERIES_NAME, *MEAN_SERIES_NAMES)}
    goal = Goal(**content["goal"]) if "goal" in content else find_logged_goal(read_events(run_directory))
    return FeedbackRecord(goal or Goal(), series)

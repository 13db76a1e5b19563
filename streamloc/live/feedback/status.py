"""The `feedback` object of a run's summary. docs/http-api.md describes its keys."""

from typing import Literal

from streamloc.io.runs.info import RunInfo
from streamloc.live.feedback.advice import ENDED_MESSAGE, UNKNOWN_LASER_NOTICE
from streamloc.live.feedback.density_tracker import DensityStatus, resolve_set_point
from streamloc.live.feedback.laser_tracker import LaserTracker
from streamloc.wire.goal import Goal


class FeedbackStatus(DensityStatus):
    goal: dict[str, object]
    laser: dict[str, object] | None
    laser_state: Literal["known", "unknown"] | None
    level: float | None
    level_time_s: float | None
    armed: bool
    state: str
    message: str
    notice: str


def has_overlap_fitting(info: RunInfo) -> bool:
    return info.latest_settings["overlaps"] not in ("reject", "keep")


def build_ended_status(goal: Goal, info: RunInfo, lost_laser: LaserTracker) -> FeedbackStatus:
    """Return the status of an archived run, which has a `goal` but no laser or current reading.

    `lost_laser` has the laser reports of a run that was interrupted, and none otherwise.
    """
    return {
        "goal": goal.model_dump(),
        "laser": None,
        "laser_state": "unknown" if lost_laser.last_report else None,
        "level": lost_laser.level,
        "level_time_s": lost_laser.level_time_s,
        "armed": False,
        "state": "ended",
        "message": ENDED_MESSAGE,
        "notice": UNKNOWN_LASER_NOTICE if lost_laser.last_report else "",
        "set_point": resolve_set_point(goal, has_overlap_fitting(info)),
        "set_points": None,
        "density": None,
        "area_um2": None,
        "overlap_share": None,
    }

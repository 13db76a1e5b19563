"""What the analyzer knows about a sender's laser: its last reported level, and whether the sender still reports."""

from collections.abc import Iterable
from contextlib import suppress

from streamloc.core.errors import InputError
from streamloc.io.runs.laser_log import LaserEvent
from streamloc.wire.messages import LaserReport

SILENCE_TIMEOUT_S = 5.0  # without a frame or a report; a failed network or a hung sender closes no connection


class LaserTracker:
    def __init__(self) -> None:
        self.level: float | None = None  # the last one that was reported
        self.level_time_s: float | None = None  # Unix time of that report
        self.last_report: LaserReport | None = None
        self.last_contact_s: float | None = None
        self.is_sender_connected = True

    @property
    def has_level(self) -> bool:
        """Whether the last report has a level. It has none after a failure of the device."""
        return self.last_report is not None and self.last_report.level is not None

    def is_sender_silent(self, now: float) -> bool:
        return self.last_contact_s is not None and now - self.last_contact_s > SILENCE_TIMEOUT_S

    def is_repeat(self, report: LaserReport) -> bool:
        """Return whether `report` only shows that the sender is alive."""
        last = self.last_report
        return (
            last is not None
            and report.cause == "read"
            and (report.level, report.next_turn) == (last.level, last.next_turn)
        )

    def add_report(self, report: LaserReport, now: float) -> None:
        self.last_report, self.last_contact_s = report, now
        if report.level is not None:
            self.level, self.level_time_s = report.level, report.time_s


def replay_laser_log(events: Iterable[LaserEvent]) -> LaserTracker:
    """Return a tracker that has received the valid reports among `events`."""
    tracker = LaserTracker()
    for fields in map(dict, events):
        if fields.pop("event", None) == "laser":
            with suppress(InputError):
                report = LaserReport(**{name: value for name, value in fields.items() if name != "fraction"})
                tracker.add_report(report, report.time_s)
    return tracker

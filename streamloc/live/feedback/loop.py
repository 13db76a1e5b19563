"""One run's feedback state: its goal, whether it is armed, and the laser commands to send."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from streamloc.core.errors import InputError
from streamloc.io.runs.info import RunInfo
from streamloc.live.feedback.advice import (
    DEPLETED_MESSAGE,
    ENDED_MESSAGE,
    HOLD_MESSAGES,
    UNKNOWN_LASER_NOTICE,
    format_advice,
)
from streamloc.live.feedback.controller import Controller
from streamloc.live.feedback.density_tracker import DensityTracker
from streamloc.live.feedback.laser_tracker import LaserTracker
from streamloc.live.feedback.meter import Reading
from streamloc.live.feedback.reading_validator import MAX_FRAME_AGE_S, HoldReason, ReadingValidator
from streamloc.live.feedback.status import FeedbackStatus, has_overlap_fitting
from streamloc.wire.goal import Goal
from streamloc.wire.laser import MAX_COMMAND_LIFETIME_S
from streamloc.wire.messages import Feedback, Hello, LaserReport

COMMAND_RENEWAL_S = 0.2  # interval at which an unchanged command is resent
HOLD_TIMEOUT_S = 15.0  # the laser bleaches the sample during a hold too
OFF_CONFIRMATION_TIMEOUT_S = 3.0
MAX_SEARCH_FRACTION = 0.1  # of the laser's range: the highest level while no molecule is detected
LOW_DENSITY_RATIO, DEPLETED_RATIO, NO_SIGNAL_RATIO = 0.5, 0.1, 0.02  # density / set point
MIN_REGION_SIZE_NM = 1000  # minimum width and height
DISARM_LABELS = {
    "manual": "Disarmed",
    "lapsed": "Laser off",
    "error": "Disarmed",
    "end": "Laser off",
    "off": "Laser off",
}


class LaserFault(NamedTuple):
    message: str
    time_s: float


def check_region(goal: Goal, hello: Hello) -> None:
    """Raise `InputError` if the goal's region overlaps the field by less than `MIN_REGION_SIZE_NM` on either axis."""
    if region := goal.region:
        width, height = (size * hello.camera.pixel_size_nm for size in (hello.width, hello.height))
        if min(region.width_nm, region.height_nm, width - region.left_nm, height - region.top_nm) < MIN_REGION_SIZE_NM:
            raise InputError(f"the region must cover at least {MIN_REGION_SIZE_NM:,} nm of the field in x and in y")


class FeedbackLoop:
    """Thread-safe. `record_event` receives each event for the laser log. `clock` must match the frames' timestamps."""

    def __init__(self, hello: Hello, info: RunInfo, clock: Callable[[], float] = time.time) -> None:
        self.goal = hello.goal
        self.record_event: Callable[[dict[str, object]], None] = lambda event: None
        fits_overlaps = has_overlap_fitting(info)
        self.density_tracker = DensityTracker(info.started.timestamp(), fits_overlaps)
        self._hello = hello
        self._limits, self._clock = hello.laser, clock
        self._validator = ReadingValidator(fits_overlaps)
        self._lock = threading.RLock()
        self._armed = self._closed = False
        self._controller: Controller | None = None  # created at the first fresh reading after arming
        self._turn = self._next_turn = 0
        self._off_pending = False  # True until the sender confirms the safe level
        self._laser = LaserTracker()
        self._last_command: Feedback | None = None
        self._last_command_s = self._response_time_s = 0.0
        self._command_times_s: dict[int, float] = {}  # send times of recent commands, by frame
        self._last_reading_s = self._hold_started_s = clock()
        self._hold_reason: HoldReason | None = "bright"
        self._notice = ""  # why the loop was disarmed
        self._off_reason = ""  # the `reason` of the last `turn_off`
        self._off_time_s = 0.0  # of the last `turn_off`
        self._device_fault: LaserFault | None = None  # until the device reports a level again

    @property
    def has_laser(self) -> bool:
        return self._limits is not None and not self._closed

    @property
    def is_armed(self) -> bool:
        return self._armed

    @property
    def is_crowded(self) -> bool:
        return self._hold_reason in ("bright", "dense")

    def set_goal(self, goal: Goal) -> None:
        with self._lock:
            check_region(goal, self._hello)
            if goal.paint and self._armed:
                self.turn_off()
            if goal.region != self.goal.region:
                self._validator = ReadingValidator(self.density_tracker.fits_overlaps)
            self.goal = goal
            self._log_event("goal", **goal.model_dump())

    def set_overlap_mode(self, fits_overlaps: bool) -> None:
        """Update the default set point and the overlap limit after the `overlaps` setting has changed."""
        with self._lock:
            if fits_overlaps != self.density_tracker.fits_overlaps:
                self.density_tracker.fits_overlaps, self._validator = fits_overlaps, ReadingValidator(fits_overlaps)

    def arm(self) -> None:
        with self._lock:
            self._check_laser()
            if self.goal.paint:
                raise InputError(
                    "DNA-PAINT has no activation laser to control: adjust the imager concentration instead"
                )
            if not self._armed:
                self._armed, self._off_pending, self._controller, self._notice = True, False, None, ""
                self._turn, self._next_turn, self._hold_started_s = self._next_turn, self._next_turn + 1, self._clock()
                self._log_event("armed", **self.goal.model_dump())

    def turn_off(self, reason: str = "") -> None:
        """Disarm, and request the safe level even if the level was set manually."""
        with self._lock:
            self._check_laser()
            self._turn, self._next_turn = self._next_turn, self._next_turn + 1
            self._armed, self._off_pending, self._notice = False, True, reason
            self._off_reason, self._off_time_s = reason, self._clock()
            self._log_event("off", note=reason)

    def turn_off_if_armed(self, reason: str) -> None:
        with self._lock:
            if self._armed:
                self.turn_off(reason)

    def close(self, reason: str) -> None:
        with self._lock:
            self.turn_off_if_armed(reason)
            self._closed = True

    def set_sender_connected(self, is_connected: bool) -> None:
        with self._lock:
            self._laser.is_sender_connected = is_connected

    def handle_laser_report(self, report: LaserReport) -> None:
        with self._lock:
            if not self._laser.is_repeat(report):
                limits, level = self._limits, report.level
                fraction = (level - limits.safe) / limits.span if limits and level is not None else None
                self.record_event({"event": "laser", **report.model_dump(), "fraction": fraction})
            self._laser.add_report(report, self._clock())
            if report.level is not None:
                self._device_fault = None
            elif report.cause == "error" and report.note:
                self._device_fault = LaserFault(report.note, self._clock())
            if report.frame in self._command_times_s:
                self._response_time_s = self._clock() - self._command_times_s[report.frame]
            self._next_turn = max(self._next_turn, min(report.next_turn, 2**47))
            if self._off_pending and report.next_turn > self._turn and report.cause != "error":
                self._off_pending, self._notice = False, self._off_reason and f"Laser off. {self._off_reason}"
            if report.next_turn > self._turn and self._armed:
                label = DISARM_LABELS.get(report.cause, "Disarmed")
                self._armed, self._notice = False, f"{label}: {report.note or 'ended'}."
            elif report.cause == "error" and report.note:
                self._notice = f"Check the laser: {report.note}."

    def handle_reading(self, reading: Reading) -> None:
        """Validate and record `reading`, and update the controller if the loop is armed."""
        with self._lock:
            now = self._last_reading_s = self._laser.last_contact_s = self._clock()
            set_point = self.density_tracker.get_set_point_per_frame(self.goal, reading)
            age_s = max(now - reading.time_s, 0)
            activation = max((self._laser.level or 0) - self._limits.safe, 0) if self._limits else 0
            self._hold_reason = self._validator.find_hold_reason(reading, age_s, set_point, activation)
            self.density_tracker.add(reading, set_point, self._laser.level)
            if self._armed and self._limits and (self._controller or age_s <= MAX_FRAME_AGE_S):
                self._controller = self._controller or Controller(self._limits, self._laser.level)
                # A blink lasts a few frames, so the density lags the laser by about that many.
                delay_s = age_s + reading.duration_s + self._response_time_s + 3 * reading.frame_interval_s
                time_constant_s = Controller.compute_time_constant_s(delay_s, set_point / reading.frame_interval_s)
                step = reading.duration_s / time_constant_s
                if self._update_controller(self._controller, reading.emitters_per_frame / set_point, step):
                    # Advance gradually, so that a single valid reading does not reset the hold timeout.
                    self._hold_started_s = min(self._hold_started_s + 3 * reading.duration_s, now)

    def poll_command(self) -> Feedback | None:
        """Return the command to send now, or None. Call many times a second, even while no frames arrive."""
        with self._lock:
            now = self._clock()
            if self._armed and abs(now - self._hold_started_s) > HOLD_TIMEOUT_S:
                self.turn_off(HOLD_MESSAGES[reason] if (reason := self._get_hold_reason()) else DEPLETED_MESSAGE)
            if not self._off_pending and not (self._armed and self._controller):
                return None
            level = self._controller.level if self._armed and self._controller else None
            frame = self.density_tracker.latest_reading.frame if self.density_tracker.latest_reading else 0
            command = Feedback(turn=self._turn, level=level, frame=frame, lifetime_s=MAX_COMMAND_LIFETIME_S)
            if not self._last_command or (self._last_command.turn, self._last_command.level) != (self._turn, level):
                self._log_event("command", level=level, frame=frame, state=self._get_state())
                self._command_times_s = {**dict(list(self._command_times_s.items())[-50:]), frame: now}
            elif abs(now - self._last_command_s) < COMMAND_RENEWAL_S:
                return None
            self._last_command, self._last_command_s = command, now
            return command

    def get_status(self) -> FeedbackStatus:
        with self._lock:
            is_lost = self._is_sender_lost()
            is_known = self._laser.has_level and not is_lost
            return {
                "goal": self.goal.model_dump(),
                "laser": self._limits.model_dump() if self._limits else None,
                "laser_state": ("known" if is_known else "unknown") if self._limits else None,
                "level": self._laser.level,
                "level_time_s": self._laser.level_time_s,
                "armed": self._armed,
                "state": self._get_state(),
                "message": "" if is_lost and not self._closed else self._format_message(),
                "notice": UNKNOWN_LASER_NOTICE if is_lost else self._notice,
                **self.density_tracker.get_status(self.goal),
            }

    def get_laser_fault(self) -> LaserFault | None:
        """Return a failure of the device, or of a request for the safe level. In both cases the laser may be on."""
        with self._lock:
            fault, advice = self._device_fault, "Switch it off at the microscope."
            if self._off_pending and fault:
                return LaserFault(f"Laser off failed: {fault.message}. {advice}", self._off_time_s)
            if self._off_pending and self._clock() - self._off_time_s > OFF_CONFIRMATION_TIMEOUT_S:
                return LaserFault(f"Laser off is not confirmed. {advice}", self._off_time_s)
            return fault and LaserFault(f"Check the laser at the microscope: {fault.message}.", fault.time_s)

    def _is_sender_lost(self) -> bool:
        """Return whether a sender with a laser is out of reach, or has left without confirming the safe level."""
        if not self._limits:
            return False
        if self._closed:
            return self._off_pending or not self._laser.is_sender_connected
        return not self._laser.is_sender_connected or self._laser.is_sender_silent(self._clock())

    def _update_controller(self, controller: Controller, ratio: float, step: float) -> bool:
        """Update the level. Return False if this reading counts towards `HOLD_TIMEOUT_S`."""
        if (
            not self._hold_reason
            and self.density_tracker.ratio < NO_SIGNAL_RATIO
            and MAX_SEARCH_FRACTION <= controller.range_fraction < 1
        ):
            self._hold_reason = "blind"
        if self._hold_reason == "dense":
            controller.reduce_level(step)
        elif not self._hold_reason or (self._hold_reason == "bright" and ratio > 1):
            controller.update_level(ratio, step)
        is_depleted = controller.range_fraction == 1 and self.density_tracker.ratio < DEPLETED_RATIO
        return self._hold_reason in (None, "dense", "bright") and not is_depleted

    def _get_hold_reason(self) -> HoldReason | None:
        reading = self.density_tracker.latest_reading
        frame_interval_s = reading.frame_interval_s if reading else 0
        is_stale = abs(self._clock() - self._last_reading_s) > max(MAX_FRAME_AGE_S / 2, 3 * frame_interval_s)
        return "stale" if is_stale else self._hold_reason

    def _get_state(self) -> str:
        if self._closed:
            return "ended"
        if reason := self._get_hold_reason():
            return reason
        if (
            self._armed
            and self._controller
            and self._controller.range_fraction == 1
            and self.density_tracker.ratio < LOW_DENSITY_RATIO
        ):
            return "used-up"
        return "steering" if self._armed else "advising"

    def _format_message(self) -> str:
        reason = self._get_hold_reason()
        if self._off_pending and not self._closed:
            return "Turning the laser off…"
        if self._closed:
            return ENDED_MESSAGE
        if not self._armed:
            return format_advice(reason, self.density_tracker.ratio, self.goal.paint, self._laser.level)
        if reason:
            return f"{HOLD_MESSAGES[reason]} {'Lowering' if reason == 'dense' else 'Holding'} the laser."
        if self._controller and self._controller.is_at_minimum:
            return "Above the set point without activation: wait for bleaching, or raise the imaging laser."
        return DEPLETED_MESSAGE if self._get_state() == "used-up" else "Regulating the laser to the set point."

    def _check_laser(self) -> None:
        if self._closed:
            raise InputError("the run is over, so its laser cannot be armed or turned off: start a new run")
        if not self._limits:
            raise InputError("this run's sender has no laser: configure one, with a ceiling, and start a new run")

    def _log_event(self, event: str, **fields: object) -> None:
        self.record_event({"event": event, "time_s": self._clock(), **fields})

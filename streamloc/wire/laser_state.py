"""The guard's state machine. It has no thread, clock or device: it takes events, and returns the calls to make.

A turn is one armed period of feedback. Commands for a turn that has ended are ignored. docs/architecture.md lists the
transitions. Every `now` and deadline is a monotonic time in seconds.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from streamloc.wire.laser_readback import Origin, ReadbackClassifier
from streamloc.wire.messages import MAX_NAME_LENGTH, Feedback, LaserLimits, LaserReport, ReportCause

READ_INTERVAL_S = 0.1
RETRY_INTERVAL_S = 0.25  # between attempts to set the safe level
CALL_TIMEOUT_S = 3.0  # a `get` or `set` that takes longer has failed
READ_PREEMPTION_S = 0.5  # the safe level waits this long for a running `get`, and is then set concurrently
MAX_CONCURRENT_CALLS = 8  # each call that never returns occupies a thread
VERIFICATION_S = 3.0  # the longest duration of VERIFYING and OVERRIDDEN
RESTORE_WINDOW_S = 3.0  # after the run, in which the acquisition engine may restore the initial level
MAX_RETRY_COUNT = 240  # attempts to set the safe level after the run; during the run there is no limit

log = logging.getLogger(__name__)


class State(Enum):
    IDLE = auto()  # the laser is only read
    STEERING = auto()  # a turn is active
    OVERRIDDEN = auto()  # a manual change has just ended a turn; the readback may still disprove it
    SECURING = auto()  # the safe level must be set
    VERIFYING = auto()  # the safe level was set, and the readback has not confirmed it
    UNCONFIRMED = auto()  # the readback stayed above the safe level
    CLOSED = auto()  # the run has ended
    FAILED = auto()  # the run has ended, and the laser did not reach the safe level


@dataclass(eq=False)
class DeviceCall:
    """A call of `Laser.set` with `level`, or of `Laser.get` if `level` is None."""

    level: float | None
    start_time: float
    is_stale: bool = False  # the level may have changed since it took effect, so its result proves nothing


class LaserStateMachine:
    """Call `poll` after each event and at least every `READ_INTERVAL_S`. Reports are passed to `send_report`."""

    def __init__(self, limits: LaserLimits, send_report: Callable[[LaserReport], None]) -> None:
        self.state = State.IDLE
        self.has_successor = False  # whether a later run has the same laser, whose level must then be left to it
        self._limits, self._send_report = limits, send_report
        self._classifier = ReadbackClassifier(limits)
        self._calls: list[DeviceCall] = []  # that have not returned, oldest first
        self._deadline = 0.0  # of STEERING, OVERRIDDEN and VERIFYING
        self._next_turn = 0  # while STEERING, this is the active turn
        self._next_read_time = self._next_retry_time = -math.inf
        self._target_level, self._target_frame = limits.safe, 0  # from the newest command
        self._commanded_level: float | None = None  # the last level set in the active turn
        self._max_reading = limits.ceiling  # in the active turn, which may start from a higher manual level
        self._unreported_frame: int | None = None  # of a command whose report awaits the readback
        self._safe_reason: tuple[ReportCause, str] = ("end", "")
        self._level: float | None = None  # for reports: the last reading or level set, or None after a failure
        self._reading: float | None = None  # None if there is none since the last `set` or failure
        self._initial_reading: float | None = None  # the first reading, unless a `set` preceded it
        self._is_reading_fresh = False  # whether a `get` has ended since the last `set` and the last new command
        self._has_read = self._has_set = False
        self._stop_time: float | None = None
        self._has_set_without_readback = False
        self._has_retried = False  # in the current VERIFYING state
        self._retry_count = 0  # after the run
        self._last_error = ""

    @property
    def has_ended(self) -> bool:
        return self.state in (State.CLOSED, State.FAILED)

    @property
    def may_be_raised(self) -> bool:
        """Whether the laser may be at a level that feedback set, now or when a running `set` returns."""
        unsafe_states = State.STEERING, State.SECURING, State.UNCONFIRMED, State.FAILED
        return self.state in unsafe_states or self._has_running_command

    def handle_command(self, command: Feedback, deadline: float) -> None:
        if command.turn < self._next_turn or self._stop_time is not None:
            return
        if command.level is None:
            self._secure_laser("off")
            self._next_turn = command.turn + 1
        elif self.state is not State.SECURING:  # the analyzer repeats its command
            if self.state is not State.STEERING or command.turn != self._next_turn:
                self._commanded_level = None
            self.state, self._next_turn, self._deadline = State.STEERING, command.turn, deadline
            self._target_level, self._target_frame = self._limits.clamp_level(command.level), command.frame
            if self._target_level != self._commanded_level:  # check for a manual change before overwriting it
                self._is_reading_fresh, self._next_read_time = False, -math.inf

    def interrupt_turn(self, note: str) -> None:
        """End the active turn, or the one whose first command is in transit. Feedback can be armed again."""
        if self.state in (State.STEERING, State.UNCONFIRMED):
            self._secure_laser("end", note)
        elif self.state is not State.SECURING and not self.has_ended:
            self._next_turn += 1
            self._report("read", note=note)

    def stop(self, cause: ReportCause, note: str, now: float) -> None:
        """End the run. `has_ended` becomes True once the laser needs no further call."""
        if self._stop_time is None:
            self._stop_time = now
            if self.state in (State.STEERING, State.UNCONFIRMED):
                self._secure_laser(cause, note)

    def complete_call(self, call: DeviceCall, result: float | BaseException | None, now: float) -> None:
        """Handle the return of `call`. `result` is its exception, or the level that `get` returned."""
        self._calls.remove(call)
        if call.level is not None:
            self._complete_set(call, call.level, result if isinstance(result, BaseException) else None, now)
        elif not call.is_stale:
            self._next_read_time = now + READ_INTERVAL_S
            if isinstance(result, BaseException):
                self._handle_failure(str(result) or repr(result))
            elif result is not None and not math.isfinite(result):
                self._handle_failure(f"it reads {result}")
            else:
                self._handle_reading(result, now)

    def poll(self, now: float) -> DeviceCall | None:
        """Apply the timeouts, and return the call to start now, if any."""
        self._apply_timeouts(now)
        if self._stop_time is not None:
            self._advance_shutdown(now - self._stop_time, now)
        if call := self._select_call(now):
            for running_call in self._calls:
                running_call.is_stale |= running_call.level is None
            self._is_reading_fresh &= call.level is None
            self._calls.append(call)
        return call

    def build_report(
        self, cause: ReportCause, commanded_level: float | None = None, frame: int | None = None, note: str = ""
    ) -> LaserReport:
        return LaserReport(
            time_s=time.time(),
            cause=cause,
            level=self._level,
            wanted=commanded_level,
            frame=frame,
            next_turn=self._next_turn,
            note=note[:MAX_NAME_LENGTH].encode(errors="replace").decode(),
        )

    @property
    def _has_running_command(self) -> bool:
        return any(call.level not in (None, self._limits.safe) for call in self._calls)

    def _is_above_safe(self, reading: float | None) -> bool:
        return reading is not None and reading > self._limits.safe + self._classifier.jitter

    def _is_device_busy(self, now: float) -> bool:
        """Return whether a running call is recent enough to wait for."""
        return any(
            now - call.start_time < (READ_PREEMPTION_S if call.level is None else CALL_TIMEOUT_S)
            for call in self._calls
        )

    def _select_call(self, now: float) -> DeviceCall | None:
        """Only the safe level is ever set while another call is running."""
        if self.state is State.SECURING:
            is_blocked = self._is_device_busy(now) or len(self._calls) >= MAX_CONCURRENT_CALLS
            return None if is_blocked or now < self._next_retry_time else DeviceCall(self._limits.safe, now)
        if self._calls or self.has_ended:
            return None
        if self.state is State.STEERING and self._target_level != self._commanded_level and self._is_reading_fresh:
            if self._commanded_level is None:
                self._classifier.restart_settling_timeout(now)
                self._max_reading = max(self._limits.ceiling, self._reading or 0)
            self._commanded_level, self._unreported_frame = self._target_level, self._target_frame
            return DeviceCall(self._target_level, now)
        if self.state is State.VERIFYING and self._is_above_safe(self._reading) and now >= self._next_retry_time:
            self._has_retried = True
            return DeviceCall(self._limits.safe, now)
        return DeviceCall(None, now) if now >= self._next_read_time else None

    def _apply_timeouts(self, now: float) -> None:
        if self._calls and now - (call := self._calls[0]).start_time > CALL_TIMEOUT_S:
            call.is_stale |= call.level is None
            self._handle_failure(f"{'get' if call.level is None else 'set'} took over {CALL_TIMEOUT_S:g} s")
        if now <= self._deadline:
            return
        if self.state is State.STEERING:
            self._secure_laser("lapsed", "no command came from the analyzer in time")
        elif self.state is State.VERIFYING and self._is_reading_fresh:
            if not self._is_above_safe(self._reading):
                self.state = State.IDLE
            elif self._has_retried:
                self.state, self._level = State.UNCONFIRMED, self._reading
                self._report_error(f"it reads {self._reading:g} after being set to {self._limits.safe:g}")

    def _advance_shutdown(self, elapsed_s: float, now: float) -> None:
        """Undo a restore of the initial level, and end when no call is needed any more."""
        initial, reading = self._initial_reading, self._reading
        may_be_restored = (
            self._has_set
            and self._has_read
            and not self.has_successor
            and (initial is None or self._is_above_safe(initial))
        )
        if self._has_running_command:
            return
        if self.state is State.SECURING and self._retry_count > MAX_RETRY_COUNT:
            self.state = State.FAILED
        elif self.state is State.VERIFYING and self.has_successor:
            self.state = State.IDLE
        elif self.state in (State.IDLE, State.OVERRIDDEN) and may_be_restored and self._is_initial_level(reading):
            self._secure_laser("end", f"it was restored to {reading:g}, its level from before the run")
        elif self.state in (State.IDLE, State.UNCONFIRMED) and not self._is_device_busy(now):
            if may_be_restored and (elapsed_s < RESTORE_WINDOW_S or (self._calls and reading is not None)):
                return
            if may_be_restored and reading is None and not self._has_set_without_readback:
                self._has_set_without_readback = True
                self._secure_laser("end")
            else:
                self.state = State.CLOSED if self.state is State.IDLE else State.FAILED

    def _is_initial_level(self, reading: float | None) -> bool:
        """Return whether `reading` is above the safe level and near the initial level, which may be unknown."""
        if reading is None or not self._is_above_safe(reading):
            return False
        initial = self._initial_reading  # writing it back to the device may round it again
        return initial is None or abs(reading - initial) <= self._classifier.noise + self._classifier.jitter

    def _complete_set(self, call: DeviceCall, level: float, error: BaseException | None, now: float) -> None:
        self._classifier.record_command(level, now)  # a `set` that raises may still have changed the level
        self._has_set, self._reading, self._is_reading_fresh, self._next_read_time = True, None, False, -math.inf
        if level == self._limits.safe and self.state is not State.STEERING:
            self._next_retry_time = -math.inf if call.is_stale else now + RETRY_INTERVAL_S
            self._retry_count += self._stop_time is not None
            if error and self.state is State.VERIFYING:
                self.state = State.SECURING
        elif self.state is not State.STEERING:
            # The command returned after its turn, and may have undone the safe level.
            self._secure_laser(*self._safe_reason)
            for running_call in self._calls:
                running_call.is_stale = True
        if error:
            self._handle_failure(str(error) or repr(error))
        elif self.state is State.STEERING:
            self._level = level
        elif self.state is State.SECURING and level == self._limits.safe and not call.is_stale:
            self.state, self._deadline, self._level = State.VERIFYING, now + VERIFICATION_S, level
            (cause, note), self._has_retried = self._safe_reason, False
            if note:
                log.warning("set the laser to its safe level: %s", note)
            self._report(cause, commanded_level=level, note=note)

    def _handle_reading(self, reading: float | None, now: float) -> None:
        """Handle a result of `get`, which is None if the device does not know its level."""
        self._reading, self._is_reading_fresh = reading, True
        if reading is None:
            self._report_command()
            if self.state is State.VERIFYING and not self._has_read:
                self.state = State.IDLE
            elif self.state is State.OVERRIDDEN and now > self._deadline:
                self._secure_laser("error", "the laser's level is unknown")
            return
        if not (self._has_read or self._has_set):
            self._initial_reading = reading
        self._has_read = True
        origin = self._classifier.classify_reading(reading, now)
        has_returned = self._differs_from_level(reading) and self._classifier.is_near_last_command(reading)
        if self.state is State.STEERING and self._commanded_level is not None:
            self._check_response(reading, self._commanded_level, origin, now)
        elif self.state is State.OVERRIDDEN and has_returned:
            self._secure_laser("error", f"the laser returned to {reading:g}, the level that feedback set")
        elif self.state in (State.VERIFYING, State.UNCONFIRMED) and origin is not Origin.EXTERNAL:
            may_be_late = self.state is State.VERIFYING and not self._classifier.is_confirmed
            if not self._is_above_safe(reading) and not may_be_late:
                self._enter_idle(reading)
        elif self.state in (State.STEERING, State.OVERRIDDEN) and now <= self._deadline:
            self._update_level(reading, "read")
        elif self.state not in (State.STEERING, State.SECURING):
            self._enter_idle(reading)

    def _check_response(self, reading: float, commanded: float, origin: Origin, now: float) -> None:
        """Handle a reading of the active turn, after its first `set`."""
        response = f"it reads {reading:g} after being set to {commanded:g}"
        if origin is Origin.EXTERNAL:
            self._level = reading
            self._end_turn(State.OVERRIDDEN)
            self._deadline = now + VERIFICATION_S
            self._report("manual", note=f"the laser was set to {reading:g} by hand")
        elif reading > self._max_reading + self._classifier.jitter:
            self._handle_failure(f"{response}, which is over the ceiling")
        elif origin is Origin.AMBIGUOUS:
            self._secure_laser("error", f"{response}, which may be the device's rounding or a manual change")
        elif self._classifier.has_stalled(now):
            self._handle_failure(response)
        elif self._unreported_frame is not None:
            self._level = reading
            self._report_command()
        else:
            self._update_level(reading, "command")

    def _differs_from_level(self, reading: float) -> bool:
        return self._level is None or abs(reading - self._level) > self._classifier.jitter

    def _update_level(self, reading: float, cause: ReportCause) -> None:
        if self._differs_from_level(reading):
            self._level = reading
            self._report(cause)

    def _enter_idle(self, reading: float) -> None:
        self.state = State.IDLE
        self._update_level(reading, "read")

    def _end_turn(self, next_state: State) -> None:
        """Enter `next_state`, and end the turn if one is active."""
        if self.state is State.STEERING:
            self._report_command()
            self._next_turn += 1
        self.state = next_state

    def _secure_laser(self, cause: ReportCause, note: str = "") -> None:
        self._end_turn(State.SECURING)
        self._safe_reason, self._next_retry_time = (cause, note), -math.inf

    def _handle_failure(self, description: str) -> None:
        """Mark the level as unknown, and require the safe level if feedback may have set the current one."""
        is_new = self._level is not None
        self._level, self._reading, self._is_reading_fresh = None, None, True
        if self.state in (State.STEERING, State.OVERRIDDEN):
            self._secure_laser("error", f"the laser failed: {description}")
            is_new = True
        if is_new or description != self._last_error:
            self._report_error(description)

    def _report_error(self, description: str) -> None:
        if description != self._last_error:
            log.error("the laser failed: %s", description)
        self._last_error = description
        self._report("error", note=f"the laser failed: {description}")

    def _report_command(self) -> None:
        """Report the last `set` of the active turn, unless it has been reported."""
        frame, self._unreported_frame = self._unreported_frame, None
        if frame is not None:
            self._report("command", commanded_level=self._commanded_level, frame=frame)

    def _report(
        self, cause: ReportCause, commanded_level: float | None = None, frame: int | None = None, note: str = ""
    ) -> None:
        self._send_report(self.build_report(cause, commanded_level, frame, note))

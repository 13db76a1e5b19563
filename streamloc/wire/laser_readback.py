"""Decide whether a laser's readback results from the guard's own commands, which a device may round or report late."""

from collections import deque
from enum import Enum, auto

from streamloc.wire.messages import LaserLimits

COMMAND_HISTORY_S = 5.0  # how long a command may still be reported after the next one has replaced it
SETTLING_TIMEOUT_S = 2.0  # time allowed for the readback to respond to a command
# Fractions of the laser's range:
JITTER_TOLERANCE = 1e-4  # readings that differ by less are equal
NOISE_TOLERANCE = 0.02  # a reading this close to a recent command is never attributed to the user
MAX_STEP_FRACTION = 0.25  # the device's assumed step size until its readback has changed


class Origin(Enum):
    """What caused a reading."""

    COMMAND = auto()  # the guard's commands, or the reading has not changed
    AMBIGUOUS = auto()  # either the device or the user
    EXTERNAL = auto()  # the user or another program


class ReadbackClassifier:
    """Tracks the commands that the readback has not confirmed, and the device's step size. Times are monotonic."""

    def __init__(self, limits: LaserLimits) -> None:
        self.jitter = JITTER_TOLERANCE * limits.span
        self._safe_level = limits.safe
        self.noise = NOISE_TOLERANCE * limits.span
        self._max_step = max(1, MAX_STEP_FRACTION * limits.span)
        self._min_change: float | None = None  # of the readback after commands: an upper bound on the step size
        self._unconfirmed: deque[tuple[float, float]] = deque()  # (time, level), oldest first
        self._last_command: tuple[float, float] | None = None
        self._previous: float | None = None
        self._last_response_time = 0.0

    @property
    def is_confirmed(self) -> bool:
        """Whether the readback has reached the last command, and no earlier command can still be reported."""
        return not self._unconfirmed

    def record_command(self, level: float, now: float) -> None:
        if not self._unconfirmed or self._unconfirmed[-1][1] != level:
            self._unconfirmed.append((now, level))
        self._last_command = now, level
        self._expire_commands(now)

    def restart_settling_timeout(self, now: float) -> None:
        self._last_response_time = now

    def has_stalled(self, now: float) -> bool:
        """Return whether the readback has stayed constant, over a step from the last command, for too long."""
        return now - self._last_response_time > SETTLING_TIMEOUT_S

    def is_near_last_command(self, reading: float) -> bool:
        """Return whether `reading` may be the last command with noise or rounding."""
        if not self._last_command:
            return False
        distance = abs(reading - self._last_command[1])
        return (
            distance < self.noise
            or (distance < 1 and reading.is_integer())
            or (not self.is_confirmed and distance < min(self._step, self._max_step))
        )

    def classify_reading(self, reading: float, now: float) -> Origin:
        """Record `reading`, which must be finite, and return its origin."""
        self._expire_commands(now)
        previous = reading if self._previous is None else self._previous
        change = abs(reading - previous)
        has_changed = change > self.jitter
        origin = self._classify_change(previous, reading, now) if has_changed else Origin.COMMAND
        if origin is Origin.COMMAND:
            if has_changed:
                self._min_change = min(change, self._min_change or change)
            # With several unconfirmed commands, a match could be a late report of an earlier one.
            if len(self._unconfirmed) == 1:
                low, high = sorted((previous, reading))
                if low - self.jitter <= self._unconfirmed[0][1] <= high + self.jitter:
                    self._unconfirmed.clear()
        if has_changed or self.is_confirmed or self.is_near_last_command(reading):
            self._last_response_time = now
        if has_changed or self._previous is None:  # so that changes under `jitter` accumulate
            self._previous = reading
        return origin

    @property
    def _step(self) -> float:
        return (self._min_change or self._max_step) + self.jitter

    def _expire_commands(self, now: float) -> None:
        while len(self._unconfirmed) > 1 and now - self._unconfirmed[1][0] > COMMAND_HISTORY_S:
            self._unconfirmed.popleft()

    def _classify_change(self, previous: float, reading: float, now: float) -> Origin:
        # A device moves towards an unconfirmed command, and rounding takes it less than one step beyond.
        direction = 1 if reading > previous else -1
        overshoots = [
            direction * (reading - level) for _, level in self._unconfirmed if direction * (level - previous) > 0
        ]
        if overshoots and min(overshoots) < self._step:
            return Origin.COMMAND
        if overshoots and (self._min_change is None or previous <= self._safe_level + self.jitter):
            # The first response, or the first rise from off: the device may scale commands, or have a minimum level.
            return Origin.AMBIGUOUS
        is_recent = self._last_command is not None and now - self._last_command[0] < COMMAND_HISTORY_S
        return Origin.AMBIGUOUS if is_recent and self.is_near_last_command(reading) else Origin.EXTERNAL

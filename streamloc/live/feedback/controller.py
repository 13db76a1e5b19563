"""The control law. Density is proportional to level × remaining molecules, so the plant's gain in log space is 1."""

import math

from streamloc.wire.messages import LaserLimits

MIN_TIME_CONSTANT_S = 1.2  # also keeps the loop stable with 1 s of undeclared delay
DELAYS_PER_TIME_CONSTANT = 3.0  # an integrator does not overshoot if this exceeds e
EMITTERS_PER_TIME_CONSTANT = 150  # limits the effect of counting noise on the level
MAX_LOG_INCREASE, MAX_LOG_DECREASE = math.log(2), math.log(4)  # per time constant
MAX_ERROR_FOR_TREND = 0.3  # the trend is updated only while the absolute error is below this
MAX_TREND = 0.3  # per time constant
MIN_RANGE_FRACTION, INITIAL_RANGE_FRACTION = 1e-4, 1e-3  # of the laser's range


class Controller:
    """Integrates the error into the log of the level. A second integrator, the trend, compensates for bleaching."""

    def __init__(self, limits: LaserLimits, level: float | None) -> None:
        self._limits = limits
        self._min_activation = 0.05 if limits.whole_numbers else MIN_RANGE_FRACTION * limits.span
        default_activation = max(INITIAL_RANGE_FRACTION * limits.span, 0.5 * limits.whole_numbers)
        activation = (level or 0) - limits.safe
        # The activation is the level minus the safe level.
        self._activation = min(activation if activation >= self._min_activation else default_activation, limits.span)
        self._trend = 0.0
        self._error = 0.0  # smoothed
        self._rounding_residual = 0.0
        self.level = limits.clamp_level(limits.safe + self._activation)

    @property
    def range_fraction(self) -> float:
        """The activation as a fraction of the laser's range."""
        return self._activation / self._limits.span

    @property
    def is_at_minimum(self) -> bool:
        return self._activation <= self._min_activation

    @staticmethod
    def compute_time_constant_s(delay_s: float, set_point_per_s: float) -> float:
        return max(
            MIN_TIME_CONSTANT_S, DELAYS_PER_TIME_CONSTANT * delay_s, EMITTERS_PER_TIME_CONSTANT / set_point_per_s
        )

    def update_level(self, ratio: float, step: float) -> None:
        """Integrate one reading. `ratio` is density / set point, and `step` its duration in time constants."""
        step = min(step, 0.5)
        # The error is linear in the count, since the mean of a logarithm is biased for small counts.
        self._error += min(8 * step, 1) * (1 - ratio - self._error)
        if abs(self._error) < MAX_ERROR_FOR_TREND and self._min_activation < self._activation < self._limits.span:
            self._trend = min(max(self._trend + self._error * step / 4, -MAX_TREND), MAX_TREND)
        elif self._error * self._trend < 0:
            self._trend *= 1 - step
        self._apply_log_change(min(max(self._error + self._trend, -MAX_LOG_DECREASE), MAX_LOG_INCREASE) * step)

    def reduce_level(self, step: float) -> None:
        """Halve the activation per time constant, without a density reading. `step` is in time constants."""
        self._trend = self._error = 0
        self._apply_log_change(-MAX_LOG_INCREASE * min(step, 0.5))

    def _apply_log_change(self, change: float) -> None:
        limits = self._limits
        # Clamping the integrator's state prevents windup.
        self._activation = min(max(self._activation * math.exp(change), self._min_activation), limits.span)
        # Carry the rounding error forward, so that an integer level dithers around the exact one.
        exact_level = limits.safe + (0 if self.is_at_minimum else self._activation) + self._rounding_residual
        self.level = limits.clamp_level(exact_level)
        self._rounding_residual = exact_level - self.level

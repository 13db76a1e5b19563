"""Tell a bleached sample from a lowered laser, by the laser's reported level and by steps in the spot rate."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

STEP_RATIO = 0.75  # a rate that departs from its trend by this factor, or its inverse, has stepped
FIRST_STEP_RATIO = 0.4  # the same while no trend is known
# Significance that a step needs. A knob is turned down over several blocks, whose later ones have few spots. A false
# rise would make a lowered laser look like bleaching.
FALL_SIGMAS, CONTINUED_FALL_SIGMAS, RISE_SIGMAS = 3.0, 1.0, 5.0
TREND_WEIGHT = 0.15  # of the latest block in the moving average of the decay
LEVEL_CHANGE_RATIO = 0.8  # a reported level that falls by this factor explains a step
MIN_LEVEL = 1e-6


@dataclass(frozen=True)
class ActivationHistory:
    """Immutable. A level is the laser's fraction of its range, from safe to ceiling, or NaN if it is not reported."""

    spot_count: float = 0  # this and the next two are of the latest block
    frame_count: int = 0
    dispersion: float = 1  # variance of `spot_count` ÷ its mean
    is_falling: bool = False  # whether the latest block stepped down
    recent_levels: tuple[float, ...] = ()  # of the latest three blocks
    decay_per_frame: float | None = None  # of the logarithm of the rate, without its steps
    step_factor: float = 1.0  # the product of the steps that no reported level explains, at most 1

    def add_block(self, spot_counts: NDArray[Any], level: float, mean_rate: float) -> Self:
        """Return the history with a block of `spot_counts` per frame. `mean_rate` is their mean over the run."""
        spot_count, frame_count = int(spot_counts.sum()), len(spot_counts)
        count = spot_count + 1  # keeps the logarithm finite
        # Each blink changes the count twice, which gives the mean on-time. Long blinks make a block's sum noisier.
        on_frames = 2 * spot_count / (float(np.square(np.diff(spot_counts)).sum()) + 1)
        updated = replace(
            self,
            spot_count=count,
            frame_count=frame_count,
            dispersion=min(max(2 * on_frames - 1, 1), frame_count),
            recent_levels=(*self.recent_levels[-2:], level),
        )
        if not self.frame_count:
            return updated
        decay = math.log(self.spot_count / self.frame_count * frame_count / count) / frame_count
        log_step = (max(self.decay_per_frame or 0, 0) - decay) * frame_count
        expected_count = count / math.exp(log_step)
        is_step = abs(log_step) > -math.log(FIRST_STEP_RATIO if self.decay_per_frame is None else STEP_RATIO)
        min_sigmas = RISE_SIGMAS if log_step > 0 else CONTINUED_FALL_SIGMAS if self.is_falling else FALL_SIGMAS
        is_step &= abs(count - expected_count) > min_sigmas * math.sqrt(self.dispersion * (count + expected_count))
        step_factor, trend = self.step_factor, self.decay_per_frame
        if log_step < 0 and any(level < LEVEL_CHANGE_RATIO * earlier for earlier in self.recent_levels):
            pass  # the reported level explains the fall, which is neither a step nor bleaching
        elif is_step:
            step_factor *= math.exp(log_step)
        else:
            trend = decay if trend is None else trend + TREND_WEIGHT * (decay - trend)
        recovered_factor = spot_count / frame_count / mean_rate if mean_rate else 1
        step_factor = min(max(step_factor, recovered_factor), 1)
        return replace(updated, is_falling=is_step and log_step < 0, decay_per_frame=trend, step_factor=step_factor)

    @property
    def level(self) -> float:
        """The lowest recent level, since the rate lags a rise of the laser; 1 if none is reported."""
        levels = [level for level in self.recent_levels[-2:] if not math.isnan(level)]
        return min(max(min(levels, default=1), MIN_LEVEL), 1)

    def predict_rate(self, level: float) -> float:
        """Return the spots per frame at the laser's `level`, if the unexplained steps were undone."""
        return self.spot_count / self.frame_count * level / self.level / self.step_factor

"""Detect invalid density readings. A count that is low for any reason but bleaching would drive the laser up."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from streamloc.live.feedback.meter import Reading

HoldReason = Literal["stale", "dropped", "saturated", "bright", "dense", "blind"]

MAX_FRAME_AGE_S = 3.0
MAX_DROPPED_FRACTION = 0.25
MAX_SATURATED_FRACTION = 0.01  # of the pixels; more than a few bright beads can saturate
MIN_SPOT_COUNT = 30  # sample size for the following fractions of the spots
MAX_OVERLAP_FRACTION, MAX_OVERLAP_FRACTION_FITTED = 0.45, 0.8
MAX_UNRESOLVED_FRACTION, MAX_BLURRED_FRACTION = 0.25, 0.4
MAX_COVERED_FRACTION = 0.6
MIN_BRIGHT_DECAY_PER_S = 0.05  # slower than fluorophores switch off, faster than the background bleaches
BRIGHTNESS_JUMP_FACTOR = 3.0  # starts a bright phase, as when the imaging laser is turned on
DARK_FRAME_PHOTONS = 0.5
REFOCUS_S = 0.5  # time in focus that ends a hold for blurred spots
COUNT_DROP_RATIO = 0.4  # of the baseline count; bleaching is never this sudden
BASELINE_TIME_CONSTANT_S = 2.0
BASELINE_RESET_S = 8.0  # after a drop this long, a count above MIN_REMAINING_RATIO becomes the new baseline
MIN_REMAINING_RATIO = 0.15  # of the baseline count; a defocused sample still gives a few false spots


class ReadingValidator:
    def __init__(self, fits_overlaps: bool) -> None:
        self._max_overlap_fraction = MAX_OVERLAP_FRACTION_FITTED if fits_overlaps else MAX_OVERLAP_FRACTION
        self._recent_readings: deque[Reading] = deque(maxlen=50)
        self._bright_readings: deque[Reading] | None = deque(maxlen=50)  # None outside a bright phase
        self._baseline_count = 0.0  # emitters per frame
        self._baseline_level = 0.0  # the laser's level at that count
        # The second is weighted by the ratio of the count to the expected count.
        self._drop_duration_s = self._weighted_drop_duration_s = 0.0
        self._in_focus_s = math.inf

    def find_hold_reason(
        self, reading: Reading, age_s: float, set_point_per_frame: float, level: float
    ) -> HoldReason | None:
        """Return why the laser must not follow `reading`, or None. `level` is the laser's level minus the safe one."""
        self._recent_readings.append(reading)
        is_bright = self._is_bright_phase(reading)
        if age_s > MAX_FRAME_AGE_S:
            return "stale"
        if reading.dropped_fraction > MAX_DROPPED_FRACTION:
            return "dropped"
        if reading.saturated_fraction > MAX_SATURATED_FRACTION:
            return "saturated"
        latest = self._select_latest_readings(MIN_SPOT_COUNT, lambda each: each.spot_count)
        spot_count = max(sum(each.spot_count for each in latest), MIN_SPOT_COUNT)
        self._in_focus_s += reading.duration_s
        if sum(each.blurred_count for each in latest) > MAX_BLURRED_FRACTION * spot_count:
            self._in_focus_s = 0
        if self._in_focus_s < REFOCUS_S:
            return "blind"
        max_overlap_count = self._max_overlap_fraction * spot_count + math.sqrt(spot_count)
        is_crowded = sum(each.overlap_count for each in latest) > max_overlap_count
        is_crowded |= sum(each.covered_fraction for each in latest) > MAX_COVERED_FRACTION * len(latest)
        if is_crowded or sum(each.unresolved_count for each in latest) > MAX_UNRESOLVED_FRACTION * spot_count:
            return "dense"
        if reading.brightness < DARK_FRAME_PHOTONS and not any(each.spot_count for each in latest):
            return "blind"
        if is_bright:
            return "bright"
        return "blind" if self._has_count_dropped(reading, set_point_per_frame, level) else None

    def _select_latest_readings(self, min_total: float, get_amount: Callable[[Reading], float]) -> list[Reading]:
        """Return the newest readings, newest first, until the sum of `get_amount` reaches `min_total`."""
        latest, total = [], 0.0
        for reading in reversed(self._recent_readings):
            latest.append(reading)
            if (total := total + get_amount(reading)) >= min_total:
                break
        return latest

    def _is_bright_phase(self, reading: Reading) -> bool:
        """Return True from the start of the run or a jump in brightness until the brightness stops decaying.

        dSTORM starts with every fluorophore on.
        """
        earlier_reading = self._recent_readings[max(-4, -len(self._recent_readings))]
        if reading.brightness > BRIGHTNESS_JUMP_FACTOR * max(earlier_reading.brightness, DARK_FRAME_PHOTONS):
            self._bright_readings = deque(maxlen=50)
        if self._bright_readings is not None:
            self._bright_readings.append(reading)
            latest = [
                each for each in self._bright_readings if reading.time_s - each.time_s <= max(2, 4 * reading.duration_s)
            ]
            early, late = latest[: len(latest) // 2], latest[len(latest) // 2 :]
            interval_s = late[0].time_s - latest[0].time_s
            if interval_s >= 0.5:
                min_brightness = _compute_mean_brightness(early) * math.exp(-MIN_BRIGHT_DECAY_PER_S * interval_s)
                if _compute_mean_brightness(late) >= min_brightness:
                    self._bright_readings = None
        return self._bright_readings is not None

    def _has_count_dropped(self, reading: Reading, set_point_per_frame: float, level: float) -> bool:
        """Return True if the count is far below the baseline, scaled to `level`. Otherwise update the baseline."""
        level_ratio = min(level / self._baseline_level, 1) if self._baseline_level else 1
        expected_per_frame = min(self._baseline_count * level_ratio, set_point_per_frame)
        latest = self._select_latest_readings(MIN_SPOT_COUNT, lambda each: each.frame_count * expected_per_frame)
        expected_count = expected_per_frame * sum(each.frame_count for each in latest)
        actual_count = sum(each.emitter_count for each in latest)
        if expected_count >= MIN_SPOT_COUNT and actual_count < COUNT_DROP_RATIO * expected_count:
            self._drop_duration_s += reading.duration_s
            self._weighted_drop_duration_s += reading.duration_s * reading.emitters_per_frame / expected_per_frame
            if (
                self._drop_duration_s < BASELINE_RESET_S
                or self._weighted_drop_duration_s < MIN_REMAINING_RATIO * self._drop_duration_s
            ):
                return True
            self._baseline_count *= self._weighted_drop_duration_s / self._drop_duration_s
        self._drop_duration_s = self._weighted_drop_duration_s = 0
        weight = 1 - math.exp(-reading.duration_s / BASELINE_TIME_CONSTANT_S)
        self._baseline_count += weight * (reading.emitters_per_frame - self._baseline_count)
        self._baseline_level += weight * (level - self._baseline_level)
        return False


def _compute_mean_brightness(readings: Sequence[Reading]) -> float:
    return max(sum(each.brightness for each in readings) / len(readings), DARK_FRAME_PHOTONS)

"""Density readings for display: smoothed, converted to each unit, and as a time series."""

import math
from typing import TypedDict

import numpy as np

from streamloc.live.feedback.meter import Reading
from streamloc.live.monitoring.history import CumulativeSeries, Series
from streamloc.wire.goal import Goal

# Probability of a neighbour within 3 σ. It can be higher when overlaps are fitted, since most are then resolved.
DEFAULT_SET_POINT, DEFAULT_SET_POINT_FITTED = 0.1, 0.35
SMOOTHING_TIME_S = 1.0
TIME_SERIES_NAME = "feedback_time_s"
MEAN_SERIES_NAMES = ("structure_per_um2", "set_point_per_um2", "level")


class DensityStatus(TypedDict):
    set_point: float  # in the goal's unit
    set_points: dict[str, float] | None  # by unit
    density: dict[str, float] | None  # by unit
    area_um2: float | None
    overlap_share: float | None


def resolve_set_point(goal: Goal, fits_overlaps: bool) -> float:
    """Return the set point of `goal`, or the default if it has none."""
    return goal.set_point or (DEFAULT_SET_POINT_FITTED if fits_overlaps else DEFAULT_SET_POINT)


def _convert_to_all_units(per_frame: float, reading: Reading) -> dict[str, float]:
    per_um2 = per_frame / reading.area_um2
    return {"overlap": -math.expm1(-per_um2 * reading.overlap_um2), "per_um2": per_um2, "per_frame": per_frame}


class DensityTracker:
    def __init__(self, started_s: float, fits_overlaps: bool) -> None:
        self.fits_overlaps = fits_overlaps
        self.latest_reading: Reading | None = None
        self._started_s = started_s
        self._smoothed_counts = np.zeros(5)  # frames, emitters, set-point emitters, spots, overlaps
        self._sums = np.zeros(4)  # readings, density, set point, level
        self._samples = CumulativeSeries(len(self._sums))

    @property
    def ratio(self) -> float:
        """The smoothed density divided by its set point."""
        return float(self._smoothed_counts[1] / (self._smoothed_counts[2] or 1))

    def get_set_point_per_frame(self, goal: Goal, reading: Reading) -> float:
        """Return the set point of `goal` in emitters per frame."""
        value = resolve_set_point(goal, self.fits_overlaps)
        if goal.unit == "overlap":
            value = -math.log1p(-value) / reading.overlap_um2
        return value if goal.unit == "per_frame" else value * reading.area_um2

    def add(self, reading: Reading, set_point_per_frame: float, level: float | None) -> None:
        self.latest_reading = reading
        counts = (
            reading.frame_count,
            reading.emitter_count,
            set_point_per_frame * reading.frame_count,
            reading.spot_count,
            reading.overlap_count,
        )
        self._smoothed_counts = self._smoothed_counts * math.exp(-reading.duration_s / SMOOTHING_TIME_S) + counts
        self._sums += (
            1,
            reading.emitters_per_frame / reading.area_um2,
            set_point_per_frame / reading.area_um2,
            level or 0,
        )
        self._samples.record(reading.time_s - self._started_s, self._sums.tolist())

    def get_status(self, goal: Goal) -> DensityStatus:
        frame_count, emitter_count, _, spot_count, overlap_count = self._smoothed_counts.tolist()
        reading = self.latest_reading
        return {
            "set_point": resolve_set_point(goal, self.fits_overlaps),
            "set_points": _convert_to_all_units(self.get_set_point_per_frame(goal, reading), reading)
            if reading
            else None,
            "density": _convert_to_all_units(emitter_count / frame_count, reading) if reading else None,
            "area_um2": reading.area_um2 if reading else None,
            "overlap_share": overlap_count / spot_count if spot_count else None,
        }

    def get_series(self, max_points: int) -> Series:
        samples = self._samples.resample(max_points)
        _, reading_counts, *sums = np.diff(samples, axis=0).T
        means = {name: (total / reading_counts).tolist() for name, total in zip(MEAN_SERIES_NAMES, sums, strict=True)}
        return {TIME_SERIES_NAME: samples[1:, 0].tolist(), **means}

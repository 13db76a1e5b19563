"""A run's cumulative totals, and their time series in bounded memory."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamloc.core.localizations import Columns
from streamloc.io.runs.batch import MEAN_COLUMNS, STATUS_COLUMNS, count_frames

type Series = dict[str, list[float]]  # time series by name

CHART_POINTS = 300
MAX_SAMPLES = 1024
INITIAL_SPACING_S = 0.2


@dataclass(frozen=True)
class Totals:
    """Sums over the frames analyzed so far."""

    frame_count: int = 0
    next_frame: int = 0
    status_counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUS_COLUMNS, 0))
    localization_count: int = 0
    fiducial_row_count: int = 0  # this is included in `localization_count`, and the next in `status_counts`
    fiducial_spot_count: int = 0
    lag_s: float = 0
    time_s: float = 0  # this and the next three fields are the values of the latest analyzed frame
    latest_lag_s: float = 0
    psf_sigma_nm: float | None = None
    box_size: int | None = None
    column_sums: tuple[float, ...] = (0,) * len(MEAN_COLUMNS)  # sums of MEAN_COLUMNS over the molecules' rows

    def add_frames(self, frames: Columns, localization_count: int) -> Self:
        """Return new totals that include the per-frame table `frames`."""
        molecule_counts = frames["accepted"] - frames["fiducial_localizations"]
        return type(self)(
            frame_count=self.frame_count + count_frames(frames),
            next_frame=int(frames["frame"][-1]) + 1,
            status_counts={name: count + int(frames[name].sum()) for name, count in self.status_counts.items()},
            localization_count=self.localization_count + localization_count,
            fiducial_row_count=self.fiducial_row_count + int(frames["fiducial_localizations"].sum()),
            fiducial_spot_count=self.fiducial_spot_count + int(frames["fiducial_detections"].sum()),
            lag_s=self.lag_s + float((frames["analyzed_s"] - frames["sent_s"]).sum()),
            time_s=float(frames["analyzed_s"][-1]),
            latest_lag_s=float(frames["analyzed_s"][-1] - frames["sent_s"][-1]),
            psf_sigma_nm=float(frames["psf_sigma_nm"][-1]) or None,  # 0 in an imported table, as is `box`
            box_size=int(frames["box"][-1]) or None,
            column_sums=tuple(
                np.add(self.column_sums, [frames[name] @ molecule_counts for name in MEAN_COLUMNS]).tolist()
            ),
        )


class CumulativeSeries:
    """Cumulative sums over time. Means are differences between samples, so they stay exact after decimation."""

    def __init__(self, column_count: int) -> None:
        self._samples = np.zeros((MAX_SAMPLES + 1, 1 + column_count))
        self._latest_index = 0  # this row is overwritten until it is `_spacing_s` later than the previous one
        self._spacing_s = INITIAL_SPACING_S
        self._lock = threading.Lock()

    def record(self, time_s: float, sums: Sequence[float]) -> None:
        with self._lock:
            last_s = self._samples[self._latest_index, 0]
            if not self._latest_index or last_s - self._samples[self._latest_index - 1, 0] >= self._spacing_s:
                if self._latest_index == MAX_SAMPLES:
                    self._latest_index //= 2
                    self._samples[: self._latest_index + 1] = self._samples[::2]
                    self._spacing_s *= 2
                self._latest_index += 1
            # Keep the times strictly increasing: the clock may be coarse, or be set back.
            self._samples[self._latest_index] = (max(time_s, last_s + 1e-6), *sums)

    def resample(self, max_intervals: int) -> NDArray[np.float64]:
        """Return rows of (time, *sums) at the boundaries of up to `max_intervals` intervals that cover the run."""
        with self._lock:
            samples = self._samples[: self._latest_index + 1].copy()
            if len(samples) > 2 and samples[-1, 0] - samples[-2, 0] < self._spacing_s:
                samples = np.delete(samples, -2, axis=0)  # the last interval is too short for a stable rate
        interval_count = min(max(max_intervals, 0), len(samples) - 1)
        return samples.take(np.linspace(0, len(samples) - 1, interval_count + 1).round().astype(int), axis=0)


class History:
    def __init__(self, started_s: float, area_um2: float) -> None:
        self._started_s = started_s
        self._area_um2 = area_um2
        self._samples = CumulativeSeries(5 + len(MEAN_COLUMNS))

    def record(self, totals: Totals) -> None:
        sums = (
            totals.next_frame - 1,
            totals.frame_count,
            sum(totals.status_counts.values()) - totals.fiducial_spot_count,
            totals.localization_count - totals.fiducial_row_count,
            totals.lag_s,
        )
        self._samples.record(totals.time_s - self._started_s, (*sums, *totals.column_sums))

    def get_series(self, max_points: int) -> Series:
        """Return means over up to `max_points` intervals that cover the run, with each one's final time and frame."""
        samples = self._samples.resample(max_points)
        duration_s, _, frames, detections, localizations, lag_s, *sums = np.diff(samples, axis=0).T
        series = {
            "time_s": samples[1:, 0],
            "frame": samples[1:, 1],
            "density_per_um2": detections / frames / self._area_um2,
            "fps": frames / duration_s,
            "localizations_per_s": localizations / duration_s,
            "lag_ms": 1000 * lag_s / frames,
        }
        divisor = np.where(localizations > 0, localizations, np.nan)
        series |= {name: total / divisor for name, total in zip(MEAN_COLUMNS, sums, strict=True)}
        return {name: values.tolist() for name, values in series.items()}

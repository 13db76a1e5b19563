import json

import numpy as np
import pytest

from streamloc.live.monitoring.history import MAX_SAMPLES, History, Totals


def build_constant_history(times_s, frames_per_step=10):
    """Return a history with 5 detections, 3 localizations and 20 ms of lag per frame, on 10 µm²."""
    history = History(1000, area_um2=10)
    for step, time_s in enumerate(times_s, 1):
        frame_count = frames_per_step * step
        status_counts = {"accepted": 3 * frame_count, "overlap": 2 * frame_count}
        history.record(
            Totals(
                frame_count, frame_count, status_counts, 3 * frame_count, lag_s=0.02 * frame_count, time_s=1000 + time_s
            )
        )
    return history


@pytest.mark.parametrize(("step_count", "step_s"), [(1, 0.1), (7, 3.0), (500, 0.001), (20_000, 0.1)])
@pytest.mark.parametrize("max_points", [1, 50, 10**6])
def test_rates_are_exact_over_the_whole_run_at_any_resolution(step_count, step_s, max_points):
    series = build_constant_history(step_s * np.arange(1, step_count + 1)).get_series(max_points)
    assert 1 <= len(series["time_s"]) <= min(max_points, MAX_SAMPLES)
    assert (series["time_s"][-1], series["frame"][-1]) == pytest.approx((step_count * step_s, 10 * step_count - 1))
    expected = {"fps": 10 / step_s, "localizations_per_s": 30 / step_s, "density_per_um2": 0.5, "lag_ms": 20}
    for name, value in expected.items():
        assert series[name] == pytest.approx([value] * len(series["time_s"]))


def test_a_long_run_is_sampled_evenly():
    gaps = np.diff(build_constant_history(0.1 * np.arange(1, 20_001)).get_series(100)["time_s"])
    assert gaps.max() < 2 * gaps.min()


def test_an_empty_history_has_empty_series():
    assert not any(build_constant_history([]).get_series(100).values())


def test_non_monotonic_clock_gives_finite_sorted_series():
    series = build_constant_history([0, 0, 1, -5, 2]).get_series(100)
    assert json.loads(json.dumps(series, allow_nan=False))["time_s"] == sorted(series["time_s"])

"""Each measurement either reports too little data, or states an interval that holds the simulated truth."""

import numpy as np
import pytest

from streamloc import Localizations
from streamloc.analysis import NenaTracker, frc
from streamloc.analysis.forecast import compute_precision_limit_nm, forecast_resolution

FPS, SIGMA_NM, SITE_COUNT = 100, 8.0, 3000


def simulate_sites(seed, frame_count, blinks_per_frame, field_nm=30_000):
    """Return single-frame blinks of random sites. Their FRC is S / (S + 1), S = blinks per site / 2 × exp(−(2πσq)²)."""
    rng = np.random.default_rng(seed)
    row_count = round(frame_count * blinks_per_frame)
    positions = rng.uniform(0, field_nm, (SITE_COUNT, 2))[rng.integers(SITE_COUNT, size=row_count)]
    x, y = rng.normal(positions, SIGMA_NM).T
    frame = np.sort(rng.integers(frame_count, size=row_count))
    return Localizations({"frame": frame, "x_nm": x, "y_nm": y, "precision_nm": np.full(row_count, SIGMA_NM)})


@pytest.mark.parametrize("frame_count", [1600, 6400])
def test_frc_interval_holds_the_theoretical_resolution(frame_count):
    expected_nm = 2 * np.pi * SIGMA_NM / np.sqrt(np.log(3 * frame_count * 2 / SITE_COUNT))
    low, high = np.transpose([frc(simulate_sites(seed, frame_count, 2)).resolution_range_nm for seed in range(6)])
    assert np.sum((low < expected_nm) & (expected_nm < high)) >= 5
    assert (high / low).max() < 1.3


def test_frc_has_no_resolution_from_too_few_blinks_or_unequal_halves():
    for seed in range(4):
        assert frc(simulate_sites(seed, 200, 1)).resolution_nm is None
    assert frc(simulate_sites(0, 55, 200)).resolution_nm is None


@pytest.mark.parametrize("seconds", [15, 30])
def test_finished_run_confirms_the_forecast(seconds):
    for seed in range(3):
        table = simulate_sites(seed, 4 * seconds * FPS + 100, 2)
        times_s = np.linspace(0, seconds, 20)
        counts = np.searchsorted(table["frame"], FPS * times_s)
        (forecast,) = forecast_resolution(frc(table[: counts[-1]]), times_s, counts, limit_nm=0)
        final_nm = frc(table[table["frame"] < FPS * (seconds + 60 * forecast.minutes)]).resolution_nm
        assert forecast.range_nm[0] < final_nm < forecast.range_nm[1] < 2 * forecast.range_nm[0]


def test_forecast_is_limited_by_the_precision_and_its_gain_ignores_a_lowered_laser():
    result, limit_nm = frc(simulate_sites(0, 3000, 2)), compute_precision_limit_nm(None, 14.0)
    assert limit_nm == pytest.approx(33, abs=0.1)
    (steady,) = forecast_resolution(result, [0, 30], [0, 6000], limit_nm)
    assert result.forecast(12_000) < limit_nm == steady.resolution_nm
    assert 0.9 * limit_nm < steady.range_nm[0] < limit_nm < steady.range_nm[1]  # the limit is an estimate too
    (lowered,) = forecast_resolution(result, [0, 10, 30], [0, 5990, 6000], 0)
    assert lowered.resolution_nm == pytest.approx(result.resolution_nm, rel=0.01)
    assert lowered.gain == pytest.approx(steady.gain, rel=0.01) and steady.gain > 0.1


@pytest.mark.parametrize(("frame_count", "expected_count"), [(5, 0), (30, 20), (500, 20)])
def test_nena_interval_holds_the_true_error(make_static_table, frame_count, expected_count):
    is_covered = []
    for seed in range(20):
        table, tracker = make_static_table("uniform", frames=frame_count, seed=seed), NenaTracker()
        tracker.add(Localizations(table.columns | {"precision_nm": table["precision_nm"] / 1.3}))
        if result := tracker.result():
            low, high = result.precision_range_nm
            is_covered.append(low < 6 * np.exp(0.3**2) < high)  # the RMS of the simulator's log-normal errors
    assert len(is_covered) == expected_count and sum(is_covered) >= 0.9 * expected_count

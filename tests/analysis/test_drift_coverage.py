"""A still sample is never moved, and the stated error covers the true error, online and refined."""

import numpy as np
import pytest
from drift_coverage import SAMPLES, compute_error_ratio, estimate_drifts, simulate_table

from streamloc import Localizations

RUNS = [(100, 0), (400, 1), (400, 2), (1500, 3)]  # frame count, seed


@pytest.mark.parametrize("sample", SAMPLES)
def test_still_sample_is_not_moved_and_has_no_jumps_or_lost_frames(sample):
    for frame_count, seed in RUNS:
        for drift in estimate_drifts(simulate_table(sample, "still", frame_count, seed)[0]):
            assert (drift.applied, drift.jumps, drift.lost) == (False, (), ()), (frame_count, seed)


@pytest.mark.parametrize("sample", SAMPLES)
def test_stated_error_covers_true_error(sample):
    for path_name in ("creep", "walk"):
        for frame_count, seed in RUNS:
            table, path = simulate_table(sample, path_name, frame_count, seed)
            for drift in estimate_drifts(table):
                assert not compute_error_ratio(drift, path) > 2, (path_name, frame_count, seed)


@pytest.mark.parametrize("seed", range(3))
def test_drift_over_several_periods_of_a_lattice_is_corrected(seed):
    table, path = simulate_table("lattice", "creep", 4000, seed)
    drift = estimate_drifts(table)[1]
    assert np.std(drift.at(np.arange(4000)) @ (1, 1j) - path) < 1
    assert (drift.jumps, drift.lost) == ((), ())


@pytest.mark.parametrize("seed", range(2))
def test_oscillation_of_a_weak_sample_is_corrected(seed):
    table, _ = simulate_table("cell, bursts", "still", 4000, seed)
    path = 40 * np.sin(np.arange(4000) / 160)
    drift = estimate_drifts(Localizations(table.columns | {"x_nm": table["x_nm"] + path[table["frame"]]}))[1]
    assert np.std(drift.at(np.arange(4000)) @ (1, 1j) - path) < 0.3 * path.std()

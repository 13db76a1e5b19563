"""Analyses of 3D tables."""

import numpy as np
import pytest
from drift_z import FRAMES, SAMPLES, Z_PRECISION_NM, make_drift_free_table, make_drift_paths

from streamloc import Localizations
from streamloc.analysis import DriftTracker, diagnose, estimate_drift, merge_blinks, nena
from streamloc.analysis.health import STATISTICS
from streamloc.simulation import SCMOS

PATHS = make_drift_paths(np.random.default_rng(0))
FRAME_INDICES = np.arange(FRAMES)


def simulate_table(name, path="still"):
    table = make_drift_free_table(np.random.default_rng(3), *SAMPLES[name])
    return Localizations(table.columns | {"z_nm": table["z_nm"] + PATHS[path][table["frame"]]})


def compute_z_residual(drift, path):
    return drift.at(FRAME_INDICES)[:, 2] - PATHS[path]


@pytest.mark.parametrize(
    ("name", "path"), [("filaments", "creep"), ("pores", "swing"), ("flat, uniform", "fast"), ("cloud, 1 bead", "fast")]
)
def test_z_drift_is_corrected(name, path):
    drift = estimate_drift(table := simulate_table(name, path))
    assert compute_z_residual(drift, path).std() < min(2, 4 * drift.z_error_nm)
    assert abs(drift.apply(table)["z_nm"] - simulate_table(name)["z_nm"]).mean() < 8
    assert "in z, corrected" in str(drift)


def test_z_is_unchanged_by_purely_lateral_drift():
    drift = estimate_drift(table := simulate_table("filaments"))
    assert drift.at(FRAMES)[:2] == pytest.approx([200, 150], abs=5)
    np.testing.assert_array_equal(drift.apply(table)["z_nm"], table["z_nm"])


def test_z_dependent_bleaching_is_not_reported_as_drift():
    table = simulate_table("cloud")
    table = table[table["z_nm"] > 400 * table["frame"] / FRAMES - 350]
    drift = estimate_drift(table)
    assert (drift.applied, drift.z_error_nm) == (False, None)


def test_z_jump_is_tracked_online_and_its_frame_is_reported(split_into_chunks):
    table, tracker = simulate_table("filaments", "jump"), DriftTracker()
    for chunk in split_into_chunks(table, 37):
        tracker.add(chunk)
    assert abs(compute_z_residual(tracker.current(), "jump")).max() < 15
    drift = tracker.refined()
    assert drift.jumps == (0.6 * FRAMES,)
    np.testing.assert_allclose(drift.at(FRAME_INDICES), estimate_drift(table).at(FRAME_INDICES), atol=0.5)


def test_nena_recovers_underreported_z_precision():
    table = simulate_table("filaments")
    result = nena(Localizations(table.columns | {"z_precision_nm": table["z_precision_nm"] / 1.5}))
    assert result.z_ratio == pytest.approx(1.5, rel=0.06)
    assert result.z_precision_nm == pytest.approx(Z_PRECISION_NM * np.exp(0.3**2), rel=0.06)


def test_merging_weights_by_z_precision_and_separates_distant_z():
    columns = {
        "frame": [0, 1, 2],
        "x_nm": [0] * 3,
        "y_nm": [0] * 3,
        "z_nm": [0, 50, 600],
        "z_precision_nm": [10, 20, 20],
    }
    angles = {"angle_deg": [88, -86, 0], "polar_deg": [88, 86, 0], "azimuth_deg": [358, 182, 0]}
    blinks = merge_blinks(Localizations(columns | angles))
    assert list(blinks["detections"]) == [2, 1]
    first = [blinks[name][0] for name in ("z_nm", "z_precision_nm", "angle_deg", "polar_deg", "azimuth_deg")]
    assert first == pytest.approx([10, 80**0.5, -89, 89, 180], abs=0.01)


@pytest.mark.parametrize(
    ("sigma_nm", "out_of_range", "kinds"),
    [((140, 220), (2, 2), []), ((160, 160), (12, 12), ["out_of_range"]), ((160, 160), (2, 20), ["focus_lost"])],
)
def test_3d_focus_check_uses_out_of_range_fraction_instead_of_width(sigma_nm, out_of_range, kinds):
    rows = {name: np.zeros(400) for name in STATISTICS} | {"frame": np.arange(400), "detections": np.full(400, 30)}
    rows |= {"sigma_nm": np.repeat(sigma_nm, 200), "out_of_range": np.repeat(out_of_range, 200)}
    rows |= {"localizations": 30 - rows["out_of_range"], "z_precision_nm": np.full(400, 20)}
    assert [finding.kind for finding in diagnose(rows, SCMOS, (128, 128))] == kinds

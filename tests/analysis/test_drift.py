import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile

import streamloc
from streamloc import InputError, Localizations
from streamloc.analysis import DriftTracker, estimate_drift
from streamloc.simulation import SCMOS, simulate

FRAMES = np.arange(2000)
T = FRAMES / 2000
CREEP = 150 * T + 100j * np.expm1(-3 * T)


def add_drift(table, path):
    shift = path[table["frame"]]
    return Localizations(table.columns | {"x_nm": table["x_nm"] + shift.real, "y_nm": table["y_nm"] + shift.imag})


def compute_residual(drift, path):
    return drift.at(FRAMES) @ (1, 1j) - path


@pytest.mark.parametrize(
    "path", [CREEP, 30 * np.sin(12 * T) + 0j, 700 * T * (1 + 1j * T)], ids=["creep", "swing", "fast"]
)
@pytest.mark.parametrize(
    ("structure", "beads", "tolerance_nm"), [("filaments", 0, 1.5), ("pores", 0, 0.6), ("uniform", 2, 0.4)]
)
def test_drift_is_estimated_relative_to_the_first_frame(make_static_table, structure, beads, tolerance_nm, path):
    drift = estimate_drift(add_drift(make_static_table(structure, beads=beads), path))
    assert compute_residual(drift, path).std() < min(tolerance_nm, 3 * drift.error_nm)
    assert abs(compute_residual(drift, path).mean()) < 3 * tolerance_nm
    assert not drift.at(0).any()
    assert (drift.beads, drift.jumps, drift.lost) == (beads, (), ())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "sample",
    [
        {"structure": "filaments"},
        {"structure": "cell", "rate": 0.7},
        {"structure": "pores", "frames": 60},
        {"structure": "uniform"},
        {"structure": "uniform", "on_frames": 15, "rate": 1},
        {"structure": "uniform", "beads": 1, "rate": 1},
    ],
    ids=str,
)
def test_drift_free_table_is_unchanged(make_static_table, sample, seed):
    table = make_static_table(**sample, seed=seed)
    assert estimate_drift(table).apply(table) == table


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("structure", "rate", "frames"), [("filaments", 0.3, 6000), ("cell", 1, 1000)])
def test_sparse_drift_free_table_has_no_drift_jumps_or_lost_frames(make_static_table, structure, rate, frames, seed):
    drift = estimate_drift(make_static_table(structure, frames, rate, seed=seed))
    assert (drift.applied, drift.jumps, drift.lost) == (False, (), ())


@pytest.mark.parametrize("seed", range(2))
def test_looped_movie_has_no_drift(make_static_table, seed):
    single_loop = make_static_table("uniform", frames=300, seed=seed)
    loops = [Localizations(single_loop.columns | {"frame": single_loop["frame"] + 300 * loop}) for loop in range(6)]
    assert not estimate_drift(Localizations.concatenate(loops)).applied


def test_featureless_sample_reports_unmeasurable_drift(make_static_table):
    drift = estimate_drift(add_drift(make_static_table("uniform"), CREEP))
    assert not drift.applied and drift.error_nm is None
    assert str(drift).startswith("not corrected")
    with pytest.warns(UserWarning, match="not corrected: too few localizations or too little structure"):
        streamloc.correct_drift(make_static_table("uniform", frames=300))


@pytest.mark.parametrize("row_count", [0, 1, 40])
def test_tiny_tables_are_unchanged(make_static_table, row_count):
    table = make_static_table("pores", frames=20)[:row_count]
    with pytest.warns(UserWarning, match="not corrected"):
        assert streamloc.correct_drift(table) == table


def test_drift_is_interpolated_across_empty_frames(make_static_table):
    table = add_drift(make_static_table("pores"), CREEP)
    drift = estimate_drift(table[(table["frame"] < 900) | (table["frame"] >= 1200)])
    assert compute_residual(drift, CREEP).std() < 1
    assert not drift.lost


@pytest.mark.parametrize(("structure", "beads"), [("filaments", 0), ("pores", 0), ("uniform", 1)])
@pytest.mark.parametrize(("frame", "jump_nm"), [(777, 150j), (1201, 2400 - 1800j)])
def test_jump_is_corrected_and_its_frame_is_reported(make_static_table, structure, beads, frame, jump_nm):
    path = 0.3 * CREEP + jump_nm * (frame <= FRAMES)
    drift = estimate_drift(add_drift(make_static_table(structure, beads=beads), path))
    assert drift.jumps == (frame,)
    assert abs(compute_residual(drift, path)).max() < 6
    assert "jumped at frame" in str(drift) and not drift.lost


@pytest.mark.parametrize("frame", range(200, 330, 13))
def test_jump_is_detected_at_any_offset_in_a_segment(make_static_table, frame):
    drift = estimate_drift(add_drift(make_static_table("pores", frames=420), 200 * (frame <= FRAMES)))
    assert drift.jumps == (frame,) and not drift.lost


@pytest.mark.parametrize("frame", [300, 1000, 1900])
def test_jump_beyond_the_search_radius_is_reported_as_lost_frames(make_static_table, frame):
    table = add_drift(make_static_table("pores"), 9000 * (frame <= FRAMES))
    with pytest.warns(UserWarning, match="match nothing before them"):
        streamloc.correct_drift(table)
    ((first, last),) = estimate_drift(table).lost
    assert first <= frame <= last


def test_detached_bead_does_not_cause_drift_correction(make_static_table):
    table = make_static_table("pores", beads=1)
    detached = Localizations(table.columns | {"x_nm": table["x_nm"] + (table["blink"] < 0) * table["frame"] / 50})
    assert not estimate_drift(detached).applied


def test_tracker_estimates_online_and_its_refinement_equals_the_batch_result(make_static_table, split_into_chunks):
    table, tracker, online_errors = add_drift(make_static_table("filaments"), CREEP), DriftTracker(), []
    for k, chunk in enumerate(split_into_chunks(table, 10)):
        tracker.add(chunk)
        online_errors.append(abs(tracker.current().at(10 * k) @ (1, 1j) - CREEP[10 * k]))
        if k == 100:
            assert tracker.refined().applied
    assert np.median(online_errors) < 20  # at the newest frame, so this includes the lag of one or two segments
    np.testing.assert_allclose(tracker.refined().at(FRAMES), estimate_drift(table).at(FRAMES), atol=0.3)


def test_online_estimate_is_within_twice_its_reported_error(make_static_table):
    tracker = DriftTracker()
    tracker.add(add_drift(make_static_table("filaments"), CREEP))
    drift = tracker.current()
    residual = compute_residual(drift, CREEP)[drift.frames.astype(int)]
    assert np.sqrt(np.mean(abs(residual) ** 2)) < 2 * drift.error_nm


def test_drift_is_accurate_with_subsampled_blinks(make_static_table, monkeypatch):
    monkeypatch.setattr("streamloc.analysis.drift.tracker.MAX_SAMPLED_BLINKS", 5000)
    assert compute_residual(estimate_drift(add_drift(make_static_table("pores", rate=20), CREEP)), CREEP).std() < 1


def test_shuffled_table_without_precision_column_is_accepted(make_static_table):
    table = add_drift(make_static_table("pores"), CREEP)
    table = Localizations({name: table[name] for name in ("frame", "x_nm", "y_nm")})
    assert compute_residual(estimate_drift(table[np.random.default_rng(0).permutation(len(table))]), CREEP).std() < 1
    table["x_nm"][5] = np.nan
    with pytest.raises(InputError, match="no finite position"):
        estimate_drift(table)


def test_localize_command_corrects_drift_by_default(tmp_path):
    frames = simulate(400, shape=(48, 48), structure="pores", density_per_um2=0.3, beads=1)[0]
    frames[250:] = np.roll(frames[250:], 2, axis=2)
    tifffile.imwrite(tmp_path / "movie.tif", frames)
    raw = streamloc.localize(frames, SCMOS)
    camera_flags = ["--pixel-size", "100", "--offset", "100", "--electrons-per-adu", "0.5"]
    command = [sys.executable, "-m", "streamloc", "localize", "movie.tif", "-o", "t.csv", "--overwrite", *camera_flags]
    for flags, message, expected in (
        ([], "jumped at frame 250", 200),
        (["--drift-source", "fiducials"], "from 1 bead", 200),
        (["--no-drift"], "as asked", 0),
    ):
        result = subprocess.run(
            [*command, *flags], cwd=tmp_path, capture_output=True, encoding="utf-8", errors="replace"
        )
        assert message in result.stdout
        correction = raw["x_nm"] - pd.read_csv(tmp_path / "t.csv")["x [nm]"]
        np.testing.assert_allclose(correction, expected * (raw["frame"] >= 250), atol=2)
    assert {path.name for path in tmp_path.iterdir()} == {"movie.tif", "t.csv", "t.csv.json"}

import numpy as np
import pytest
from scipy.spatial import KDTree

import streamloc
from streamloc import InputError, Localizations
from streamloc.analysis import BlinkMerger, FrcTracker, NenaTracker, frc, merge_blinks, nena
from streamloc.simulation import EMCCD, SCMOS, simulate


def test_merging_recovers_the_blinks(make_static_table):
    table = make_static_table("uniform", frames=500)
    merged = merge_blinks(table)
    assert len(merged) == pytest.approx(len(np.unique(table["blink"])), rel=0.005)
    assert np.mean(merged["detections"] == np.bincount(table["blink"])[merged["blink"]]) > 0.99
    assert merged["photons"].sum() == pytest.approx(table["photons"].sum(), rel=1e-5)
    assert (np.diff(merged["frame"]) >= 0).all()


def test_merged_row_is_precision_weighted_and_spans_a_gap():
    table = Localizations({"frame": [3, 5, 5], "x_nm": [0, 10, 900], "y_nm": [0, 0, 0], "precision_nm": [3, 4, 5]})
    first = {name: column[0] for name, column in merge_blinks(table).columns.items()}
    assert first == pytest.approx(
        {"frame": 3, "last_frame": 5, "detections": 2, "x_nm": 3.6, "y_nm": 0, "precision_nm": 2.4}
    )
    assert len(merge_blinks(table, gap=0)) == 3
    assert not len(merge_blinks(Localizations.empty()))


def test_merging_is_independent_of_chunk_size(make_static_table, split_into_chunks):
    table, merger = make_static_table("filaments", frames=300, beads=1), BlinkMerger()
    chunked = Localizations.concatenate([*map(merger.add, split_into_chunks(table, 1)), merger.unfinished()])
    chunked, expected = (rows[np.lexsort((rows["frame"], rows["blink"]))] for rows in (chunked, merge_blinks(table)))
    for name, column in expected.columns.items():
        np.testing.assert_allclose(chunked[name], column, rtol=1e-4)
    with pytest.raises(InputError, match="out of order"):
        merger.add(table)


@pytest.mark.parametrize("reported_ratio", [0.5, 1, 1.5])
@pytest.mark.parametrize("structure", ["uniform", "filaments", "pores"])
def test_nena_recovers_true_error_for_any_reported_precision(make_static_table, structure, reported_ratio):
    table = make_static_table(structure, frames=300, rate=30, spread=0.4)
    expected_nm = np.sqrt(np.mean(table["precision_nm"] ** 2))
    result = nena(Localizations(table.columns | {"precision_nm": reported_ratio * table["precision_nm"]}))
    assert result.precision_nm == pytest.approx(expected_nm, rel=0.05)
    assert result.ratio == pytest.approx(1 / reported_ratio, rel=0.05)


@pytest.mark.parametrize("density", [0.08, 0.3])
@pytest.mark.parametrize(("camera", "photons"), [(SCMOS, 2500), (EMCCD, 1200)])
def test_nena_is_within_10_percent_of_true_error_in_a_movie(camera, photons, density):
    scene = {"shape": (64, 64), "on_frames": 4, "photon_spread": 0.3, "psf": "airy", "density_per_um2": density}
    frames, truth = simulate(1000, camera=camera, photons=photons, **scene)
    table = streamloc.localize(frames, camera)
    found_points, true_points = (np.c_[1e4 * rows["frame"], rows["x_nm"], rows["y_nm"]] for rows in (table, truth))
    distance = KDTree(true_points).query(found_points)[0]
    is_matched = distance < 150  # a false positive has no true position to measure an error from
    assert is_matched.mean() > 0.995
    result, expected_nm = nena(table), np.sqrt(np.mean(distance[is_matched] ** 2) / 2)
    assert result.precision_nm == pytest.approx(expected_nm, rel=0.1)
    assert result.precision_range_nm[0] < expected_nm < result.precision_range_nm[1]


def test_incremental_nena_equals_batch_nena(make_static_table, split_into_chunks):
    table, tracker = make_static_table("cell", frames=100), NenaTracker()
    assert tracker.result() is None
    for chunk in split_into_chunks(table, 1):
        tracker.add(chunk)
    assert tracker.result().precision_nm == pytest.approx(nena(table).precision_nm)


def test_nena_raises_for_single_frame_blinks(make_static_table):
    with pytest.raises(InputError, match="two consecutive frames"):
        nena(make_static_table("filaments", frames=300, rate=30, on_frames=1))


def simulate_repeated_sites(repeats, sigma, site_count=3000, frame_count=4000):
    """Return random sites, each localized a Poisson number of times with mean `repeats`.

    Their FRC is S / (S + 1), with S = repeats / 2 × exp(−(2πσq)²).
    """
    rng = np.random.default_rng(0)
    positions = rng.uniform(0, 30_000, (site_count, 2))[rng.integers(site_count, size=repeats * site_count)]
    x, y = (positions + rng.normal(0, sigma, positions.shape)).T
    frame = np.sort(rng.integers(frame_count, size=len(x)))
    return Localizations({"frame": frame, "x_nm": x, "y_nm": y, "precision_nm": np.full(len(x), sigma)})


def compute_expected_resolution(repeats, sigma):
    return 2 * np.pi * sigma / np.sqrt(np.log(3 * repeats))


@pytest.mark.parametrize(("repeats", "sigma"), [(4, 5), (8, 15)])
def test_frc_resolution_history_and_forecast_match_theory(repeats, sigma):
    result = frc(simulate_repeated_sites(repeats, sigma))
    assert result.resolution_nm == pytest.approx(compute_expected_resolution(repeats, sigma), rel=0.05)
    assert result.forecast(result.blinks) == pytest.approx(compute_expected_resolution(2 * repeats, sigma), rel=0.07)
    assert len(result.course) > 3
    for frame, _, resolution in result.course:
        assert resolution == pytest.approx(compute_expected_resolution(repeats * frame / 4000, sigma), rel=0.1)


def test_long_blinks_do_not_produce_spurious_frc_resolution(make_static_table, split_into_chunks):
    tracker = FrcTracker()
    for chunk in split_into_chunks(make_static_table("uniform", frames=1000, rate=1.5, on_frames=10), 100):
        tracker.add(chunk)
    assert tracker.result().resolution_nm is None
    assert frc(Localizations.empty()).resolution_nm is None

"""The choice between beads and the image as the source of the drift."""

import numpy as np
import pytest

from streamloc import InputError, Localizations, correct_drift
from streamloc.analysis import DriftTracker, estimate_drift

FRAMES = np.arange(2000)
CREEP = 0.08 * FRAMES + 60j * np.expm1(-FRAMES / 600)


def displace(table, path, is_selected=True):
    shift = path[table["frame"]] * is_selected
    return Localizations(table.columns | {"x_nm": table["x_nm"] + shift.real, "y_nm": table["y_nm"] + shift.imag})


def compute_error(drift, path):
    return np.std(drift.at(FRAMES)[:, :2] @ (1, 1j) - path)


@pytest.fixture(scope="module")
def table(make_static_table):
    return make_static_table("pores", rate=3, beads=3)


@pytest.mark.parametrize("offset_nm", [30, 150])
def test_offset_between_two_targets_survives_beside_still_beads(table, offset_nm):
    table = displace(table, offset_nm * (FRAMES >= 1000), table["blink"] >= 0)
    tracker = DriftTracker()
    tracker.add(table)
    for drift in tracker.current(), tracker.refined():
        assert (drift.applied, drift.source, drift.beads, drift.jumps) == (False, "fiducials", 3, ())
    assert drift.disagreement_nm == pytest.approx(offset_nm, abs=5)
    assert "from 3 beads (the image differs by" in str(drift)
    forced = estimate_drift(table, "image")
    assert (forced.source, forced.beads, forced.disagreement_nm) == ("image", 0, drift.disagreement_nm)
    assert forced.at(1800)[0] - forced.at(200)[0] == pytest.approx(offset_nm, abs=3)


@pytest.mark.parametrize("slide_nm", [12, 400])
def test_sliding_bead_is_outvoted(table, slide_nm):
    drift = estimate_drift(displace(displace(table, CREEP), slide_nm * FRAMES / 2000, table["blink"] == -1))
    assert (drift.source, drift.beads) == ("fiducials", 2)
    assert compute_error(drift, CREEP) < 0.4


def test_two_beads_that_disagree_are_not_used(table):
    table = table[table["blink"] != -3]
    table = displace(displace(table, CREEP), FRAMES / 20, table["blink"] == -1)
    drift = estimate_drift(table)
    assert drift.source == "image" and compute_error(drift, CREEP) < 1.5
    with pytest.warns(UserWarning, match="no beads that stay on and agree"):
        assert correct_drift(table, "fiducials") == table


def test_lone_bead_overrides_the_image_only_on_request(table):
    table = table[table["blink"] >= -1]
    table = displace(table, CREEP, table["blink"] < 0)
    assert not estimate_drift(table).applied
    assert compute_error(estimate_drift(table, "fiducials"), CREEP) < 0.5


def test_image_takes_over_when_the_beads_bleach(table):
    table = displace(table, CREEP)
    table = table[(table["blink"] >= 0) | (table["frame"] < 1400)]
    drift = estimate_drift(table)
    assert (drift.source, drift.lost) == ("fiducials", ()) and compute_error(drift, CREEP) < 1
    with pytest.warns(UserWarning, match=r"frames 1,3\d\d to 1,999 have no bead"):
        correct_drift(table, "fiducials")


@pytest.mark.parametrize("jump_nm", [90, 7000j])
def test_beads_are_followed_across_a_pause_with_a_jump(table, jump_nm):
    path = CREEP + jump_nm * (FRAMES >= 1100)
    table = displace(table, path)
    table = table[(table["frame"] < 900) | (table["frame"] >= 1100)]
    drift = estimate_drift(table)
    assert (drift.source, drift.jumps, drift.lost) == ("fiducials", (1100,), ())
    assert abs(drift.at(table["frame"]) @ (1, 1j) - path[table["frame"]]).max() < 4


def test_beads_outrank_the_image_in_z(table):
    rng = np.random.default_rng(0)
    z_nm = 0.05 * table["frame"] + 80 * ((table["blink"] >= 0) & (table["frame"] >= 1000))
    z_precision_nm = 2.5 * table["precision_nm"]
    columns = {"z_nm": rng.normal(z_nm, z_precision_nm), "z_precision_nm": z_precision_nm}
    drift = estimate_drift(Localizations(table.columns | columns))
    assert drift.z_source == "fiducials" and drift.z_disagreement_nm == pytest.approx(80, abs=10)
    assert np.std(drift.at(FRAMES)[:, 2] - 0.05 * FRAMES) < 0.5


def test_bead_storage_is_bounded(table, split_into_chunks, monkeypatch):
    monkeypatch.setattr("streamloc.analysis.drift.bead_tracks.MAX_STORED_BLINKS", 200)
    tracker = DriftTracker()
    for chunk in split_into_chunks(displace(table, CREEP), 50):
        tracker.add(chunk)
    assert tracker.refined().beads == 3 and compute_error(tracker.refined(), CREEP) < 1


def test_table_of_beads_alone_is_corrected(table):
    assert compute_error(estimate_drift(displace(table[table["blink"] < 0], CREEP)), CREEP) < 0.4


def test_unknown_source_is_refused(table):
    with pytest.raises(InputError, match="auto, fiducials, image, not 'beads'"):
        estimate_drift(table, "beads")

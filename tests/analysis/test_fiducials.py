"""Fiducials in tables with known ground truth, which have no marks unless a test adds them."""

import numpy as np
import pytest

from streamloc import Localizations, remove_fiducials
from streamloc.analysis import FiducialTracker, FrcTracker, NenaTracker, frc, mark_fiducials, merge_blinks, nena
from streamloc.core.neighbours import find_pairs
from streamloc.core.source_tracks import SourceTracks

UPDATE_FRAMES = (16, 32, 64, 128, 256, *range(512, 8192, 512))
SOURCE_NM = -3000 + 5000j  # outside the simulated structure


def add_source(table, frames, path_nm=SOURCE_NM, is_marked=None):
    """Return `table` with a row at `path_nm` in each of `frames`, whose `blink` is −1."""
    rng, row_count = np.random.default_rng(1), len(frames)
    positions = path_nm + 3 * (rng.normal(size=row_count) + 1j * rng.normal(size=row_count))
    columns = {"frame": frames, "x_nm": positions.real, "y_nm": positions.imag}
    columns |= {
        name: np.full(row_count, value) for name, value in (("precision_nm", 3), ("blink", -1), ("photons", 9e3))
    }
    columns |= {} if is_marked is None else {"fiducial": np.broadcast_to(is_marked, row_count)}
    table = Localizations.concatenate([table, Localizations(columns)])
    return table[np.argsort(table["frame"], kind="stable")]


@pytest.fixture(scope="module")
def molecules(make_static_table):
    return make_static_table("filaments", frames=4000, rate=4)


def test_find_pairs_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    points, targets = (rng.uniform(-500, 500, (count, 2)) @ (1, 1j) for count in (400, 300))
    expected = np.argwhere(abs(points[:, None] - targets) <= 40)
    assert sorted(np.column_stack(find_pairs(points, targets, 40)).tolist()) == expected.tolist()
    assert not len(find_pairs(points, targets[:0], 40)[0]) + len(find_pairs(points[:0], targets, 40)[0])


FRAMES = np.arange(4000)
BEADS = {
    "still": (FRAMES, SOURCE_NM),
    "fast drift": (FRAMES, SOURCE_NM - 2j * FRAMES),
    "oscillation": (FRAMES, SOURCE_NM + 300 * np.sin(FRAMES / 200)),
    "jump": (FRAMES, SOURCE_NM - 2000 * (FRAMES >= 3205)),
    "small jumps": (FRAMES, SOURCE_NM - 100 * (FRAMES // 500)),
    "drifts into view": (FRAMES[3301:], SOURCE_NM),
    "bleaches": (FRAMES[:700], SOURCE_NM),
    "passes through the field": (FRAMES[1003:2500], SOURCE_NM - 0.5 * FRAMES[1003:2500]),
    "missed for a while": (np.r_[:1500, 2100:2200, 2800:4000], SOURCE_NM),
    "missed in some frames": (FRAMES[np.random.default_rng(0).random(4000) < 0.85], SOURCE_NM),
}


@pytest.mark.parametrize("name", BEADS)
def test_every_row_of_a_bead_is_marked_and_no_other(name, molecules):
    table = mark_fiducials(add_source(molecules, *BEADS[name]))
    assert np.array_equal(table["fiducial"], table["blink"] < 0)


@pytest.mark.parametrize("frames", [FRAMES[:300], FRAMES[1500:2300], FRAMES[-300:], FRAMES[FRAMES % 400 < 150]])
def test_long_events_are_unmarked(frames, molecules):
    assert not mark_fiducials(add_source(molecules, frames, is_marked=frames < 256))["fiducial"].any()


@pytest.mark.parametrize("structure", ["filaments", "pores", "uniform"])
@pytest.mark.parametrize(("rate", "on_frames"), [(40, 2), (0.5, 50), (1, 100)])
def test_dense_or_slowly_blinking_sample_has_no_fiducial(structure, rate, on_frames, make_static_table):
    table = make_static_table(structure, rate=rate, on_frames=on_frames)
    durations = np.bincount(table["blink"])[table["blink"]]  # an event of 512 frames can be a fiducial by definition
    assert not mark_fiducials(table[durations < 400])["fiducial"].any()


def test_marks_from_the_images_identify_a_bead_with_few_rows(molecules):
    table = mark_fiducials(add_source(molecules, FRAMES[::5], is_marked=FRAMES[::5] >= 16))
    assert np.array_equal(table["fiducial"], table["blink"] < 0)


def test_marks_do_not_depend_on_chunks_or_row_order(make_static_table, split_into_chunks):
    table = make_static_table("pores", frames=6000, rate=0.5, on_frames=40, beads=3)
    expected, tracker = mark_fiducials(table), FiducialTracker()
    for index, chunk in enumerate(split_into_chunks(table, 7)):
        tracker.add(chunk)
        if index == 100:
            tracker.find_fiducials()
    assert (fiducials := tracker.find_fiducials()).count == 3
    assert fiducials.mark_rows(table) == expected
    order = np.random.default_rng(0).permutation(len(table))
    assert mark_fiducials(table[order]) == expected[order]


def test_empty_frameless_and_merged_tables(molecules):
    assert not len(remove_fiducials(Localizations.empty()))
    frameless = Localizations(molecules.columns | {"frame": 0 * molecules["frame"]})
    assert len(remove_fiducials(frameless)) == len(molecules)
    blinks = merge_blinks(mark_fiducials(add_source(molecules, FRAMES)))
    assert len(remove_fiducials(blinks)) == len(merge_blinks(molecules))


def test_beads_leave_frc_and_nena_unchanged(molecules):
    table = molecules
    for index in range(4):  # a bead that is sometimes missed is merged into many blinks
        table = add_source(table, FRAMES[FRAMES % (19 + index) > 1], SOURCE_NM + 1234j * index)
    expected = frc(molecules).resolution_nm, nena(molecules).precision_nm
    assert (frc(table).resolution_nm, nena(table).precision_nm) == expected

    def measure_incrementally(rows):
        frc_tracker, nena_tracker = FrcTracker(), NenaTracker()
        frc_tracker.add(rows)
        nena_tracker.add(rows)
        return frc_tracker.result().resolution_nm, nena_tracker.result().precision_nm

    assert measure_incrementally(mark_fiducials(table)) == pytest.approx(expected)
    assert np.all(np.divide(measure_incrementally(table), expected) < 0.9)


def find_causally_marked_frames(frames, path_nm):
    """Return the `frames` of a source that the localizer marks, if each update finds it when it spans the epoch."""
    path_nm, tracks, marked = np.broadcast_to(path_nm, len(frames)), SourceTracks(), []
    for start, update, stop in zip((0, *UPDATE_FRAMES), UPDATE_FRAMES, UPDATE_FRAMES[1:], strict=False):
        observed, epoch = (start <= frames) & (frames < update), (update <= frames) & (frames < stop)
        sources = [path_nm[observed].mean()] if observed.sum() >= 0.75 * (update - start) else []
        tracks = tracks.link_sources(np.array(sources, complex), range(update))
        marked.append(
            frames[epoch][tracks.find_fiducial_spots(frames[epoch], path_nm[epoch].real, path_nm[epoch].imag)]
        )
    return np.concatenate(marked)


@pytest.mark.parametrize(
    ("frames", "path_nm", "expected_frames"),
    [
        (FRAMES, SOURCE_NM + 1.5 * FRAMES, FRAMES[16:]),
        (np.r_[:1500, 2800:4000], SOURCE_NM + 0.3j * np.r_[:1500, 2800:4000], np.r_[16:1500, 2800:4000]),
        (FRAMES[1500:], SOURCE_NM, FRAMES[2560:]),
        (FRAMES[1400:2300], SOURCE_NM, []),
        (np.r_[:40, 300:340], SOURCE_NM, FRAMES[16:40]),
    ],
    ids=["drifts", "missed for a while", "drifts into view", "long event", "event at the start"],
)
def test_localizer_marks_from_earlier_frames(frames, path_nm, expected_frames):
    assert np.array_equal(find_causally_marked_frames(frames, path_nm), expected_frames)

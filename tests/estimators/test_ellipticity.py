import numpy as np
import pytest

from streamloc.simulation import EMCCD, SCMOS


@pytest.mark.parametrize("camera", [SCMOS, EMCCD])
@pytest.mark.parametrize(("photons", "background"), [(600, 10), (3000, 100), (50_000, 20)])
def test_single_emitters_are_accepted_at_any_brightness(make_trial, photons, background, camera):
    trial = make_trial(photons, background, camera, spot_count=2000)
    assert len(trial.localize(overlaps="reject")) > 0.997 * trial.spot_count


def test_bright_spots_are_accepted_with_slight_astigmatism(make_trial):
    trial = make_trial(50_000, spot_count=300)
    assert len(trial.localize(trial.render_gaussian(x_scale=1.1), overlaps="reject")) == trial.spot_count


@pytest.mark.parametrize(("dx", "dy"), [(1.25, 0), (0, 1.25), (0.88, 0.88), (0.88, -0.88)])
def test_pairs_are_rejected_at_any_angle_unless_overlaps_is_keep(make_trial, dx, dy):
    trial = make_trial(2000, spot_count=1000)
    images, is_pair = trial.mix_with_singles(trial.render_gaussian(dx, dy) + trial.render_gaussian(-dx, -dy))
    assert is_pair[trial.localize(images, overlaps="reject")["frame"]].sum() < 0.02 * is_pair.sum()
    assert is_pair[trial.localize(images, overlaps="keep")["frame"]].sum() > 0.95 * is_pair.sum()


WIDE_FIRST_PSF = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="a 250 nm pair among the few spots of the first block sets the PSF estimate, and is not rejected",
)


@pytest.fixture(scope="module", params=[("reject", 0), ("fit", 2)], ids=["reject", "fit"])
def rows_per_frame(make_trial, request):
    """The actual and the expected row count of each frame, in a movie whose first spot is a pair 250 nm apart."""
    overlaps, rows_per_pair = request.param
    trial = make_trial(2000, spot_count=300)
    pairs = trial.render_gaussian(1.25) + trial.render_gaussian(-1.25)
    images, is_pair = trial.mix_with_singles(pairs)
    images[0], is_pair[0] = pairs[0], True
    table = trial.localize(images, overlaps=overlaps)
    return np.bincount(table["frame"], minlength=trial.spot_count), np.where(is_pair, rows_per_pair, 1)


def test_pair_in_frame_0_does_not_affect_later_frames(rows_per_frame):
    actual, expected = rows_per_frame
    assert np.mean(actual[1:] == expected[1:]) > 0.99


@pytest.mark.parametrize(
    "rows_per_frame", [pytest.param(("reject", 0), marks=WIDE_FIRST_PSF), ("fit", 2)], indirect=True
)
def test_pair_in_frame_0_is_rejected_or_resolved(rows_per_frame):
    actual, expected = rows_per_frame
    assert actual[0] == expected[0]

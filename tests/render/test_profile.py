"""The FWHM of line and z profiles, against simulated structures of a known width."""

import numpy as np
import pytest

from streamloc import Localizations
from streamloc.render.profile import compute_line_profile
from streamloc.render.raster import get_zero_shift
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.section import Line, Section
from streamloc.render.view_options import ViewOptions

LINE = Line(x0_nm=0, y0_nm=500, x1_nm=1000, y1_nm=500)
SECTION = Section(**LINE.model_dump(), z_bottom_nm=0, z_top_nm=1000)


def measure_profile(rng, positions_nm, line=LINE, on_frames=3):
    """Return the profile of one blink at each of `positions_nm`, which are both x and z, with 3 nm precision."""
    frame = (rng.integers(30_000, size=(len(positions_nm), 1)) + np.arange(on_frames)).ravel()
    x, z = rng.normal(np.repeat(positions_nm, on_frames), 3, (2, len(frame)))
    reconstruction = Reconstruction(1000, 1000)
    reconstruction.add(Localizations({"frame": frame, "x_nm": x, "y_nm": np.full(len(x), 500.0), "z_nm": z}))
    return compute_line_profile(reconstruction, line, ViewOptions(), get_zero_shift)


@pytest.mark.parametrize("line", [LINE, SECTION], ids=["line", "z"])
@pytest.mark.parametrize(("blink_count", "min_answer_count"), [(1, 0), (15, 0), (60, 0), (400, 10)])
def test_fwhm_of_a_120_nm_structure_is_within_its_interval_or_not_given(line, blink_count, min_answer_count):
    is_covered = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        positions_nm = rng.uniform(440, 560, blink_count) if seed % 2 else rng.normal(500, 120 / 2.355, blink_count)
        profile = measure_profile(rng, positions_nm, line)
        if profile["fwhm_nm"] is None:
            assert (profile["status"], profile["fwhm_range_nm"]) == ("not enough data yet", None)
        else:
            assert 60 < profile["fwhm_nm"] < 180
            is_covered.append(profile["fwhm_range_nm"][0] < 120 < profile["fwhm_range_nm"][1])
    assert len(is_covered) >= min_answer_count and is_covered.count(False) <= 1


def test_a_few_long_blinks_give_no_fwhm():
    rng = np.random.default_rng(0)
    assert measure_profile(rng, rng.uniform(440, 560, 8), on_frames=60)["status"] == "not enough data yet"


@pytest.mark.parametrize("blink_count", [40, 200, 5000])
def test_uniform_labelling_gives_no_fwhm(blink_count):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        assert measure_profile(rng, rng.uniform(0, 1000, blink_count))["fwhm_nm"] is None


@pytest.mark.parametrize(
    "other_nm",
    [np.linspace(0, 1000, 1500), np.repeat(np.arange(380, 640, 30), 200)],
    ids=["on a background", "in a grating"],
)
def test_narrow_peak_is_measured_among_other_structure(other_nm):
    profile = measure_profile(np.random.default_rng(0), np.r_[np.full(300, 500), other_nm])
    assert profile["fwhm_nm"] == pytest.approx(2.355 * 3, rel=0.2)

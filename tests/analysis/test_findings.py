import numpy as np
import pytest

from streamloc import Camera, Settings
from streamloc.analysis import HealthMonitor, diagnose
from streamloc.analysis.health import STATISTICS
from streamloc.execution.frame_statistics import compute_frame_statistics
from streamloc.execution.movie import analyze_movie
from streamloc.io.movies import open_movie
from streamloc.simulation import CELL, EMCCD, SCMOS, simulate

SHAPE = (64, 64)


def simulate_movie(frame_count=200, **overrides):
    return simulate(frame_count, **{"shape": SHAPE, "density_per_um2": 0.15, "photon_spread": 0.3} | overrides)[0]


def compute_statistics(frames, camera=SCMOS):
    with open_movie(frames) as movie:
        parts = [compute_frame_statistics(result, camera) for result in analyze_movie(movie, camera, Settings(), 1)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def diagnose_frames(*parts, camera=SCMOS):
    frames = np.concatenate(parts)
    return {finding.kind: finding for finding in diagnose(compute_statistics(frames, camera), camera, frames.shape[1:])}


@pytest.fixture(scope="module")
def healthy_frames():
    return simulate_movie(seed=1)


def test_healthy_movies_have_no_findings(healthy_frames):
    assert not diagnose_frames(healthy_frames, simulate_movie())
    assert not diagnose_frames(healthy_frames[:1])
    assert not diagnose_frames(simulate_movie(camera=EMCCD, photons=600), camera=EMCCD)
    assert not diagnose_frames(simulate_movie(background=0.5))
    assert not diagnose_frames(simulate(400, CELL, shape=(128, 128))[0])


def test_subtracted_background_does_not_trigger_camera_mismatch(healthy_frames):
    assert not diagnose_frames(healthy_frames - np.float32(40))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("focus_lost", {"psf_sigma_nm": 200}),
        ("focus_lost", {"psf_sigma_nm": 330}),
        ("focus_lost", {"psf_sigma_nm": 900}),
        ("saturated", {"photons": 300_000}),
        ("too_dense", {"density_per_um2": 3}),
        ("rising_background", {"background": 45}),
    ],
)
def test_finding_reports_kind_and_first_frame_of_a_change(healthy_frames, kind, change):
    findings = diagnose_frames(healthy_frames, simulate_movie(**change))
    assert list(findings) == [kind]
    assert findings[kind].first_frame == 200
    assert findings[kind].action in str(findings[kind])


def test_saturation_is_detected_at_12_bits():
    assert "4,095 ADU" in diagnose_frames(simulate_movie(photons=20_000).clip(0, 4095))["saturated"].message


def test_sparse_movie_is_reported_as_too_sparse():
    assert list(diagnose_frames(simulate_movie(density_per_um2=0.002))) == ["too_sparse"]


def test_bleaching_is_reported_as_used_up_instead_of_focus_lost():
    assert list(diagnose_frames(simulate_movie(900, molecules=2500, blinks=1, density_per_um2=0.3))) == ["used_up"]


@pytest.mark.parametrize(("true_camera", "electrons_per_adu"), [(SCMOS, 2.0), (SCMOS, 0.2), (EMCCD, 4.0)])
def test_camera_mismatch_finding_suggests_true_electrons_per_adu(true_camera, electrons_per_adu):
    findings = diagnose_frames(
        simulate_movie(camera=true_camera),
        camera=true_camera.model_copy(update={"electrons_per_adu": electrons_per_adu}),
    )
    suggested = float(findings["camera_mismatch"].message.split("suggests ")[1].split()[0])
    assert suggested == pytest.approx(true_camera.electrons_per_adu, rel=0.15)
    assert ("inverse" in findings["camera_mismatch"].action) == (electrons_per_adu == 2.0)


def test_camera_mismatch_finding_names_an_em_gain_that_is_folded_into_the_conversion_factor():
    camera = Camera(pixel_size_nm=100, offset=EMCCD.offset, electrons_per_adu=EMCCD.photons_per_adu)
    findings = diagnose_frames(simulate_movie(camera=EMCCD), camera=camera)
    assert list(findings) == ["camera_mismatch"] and "An EMCCD doubles" in findings["camera_mismatch"].action


def test_repeated_frames_are_reported_as_such_instead_of_saturated(healthy_frames):
    assert list(diagnose_frames(healthy_frames[[0] * 100], healthy_frames)) == ["repeated_frames"]
    assert list(diagnose_frames(healthy_frames.repeat(2, axis=0))) == ["repeated_frames"]
    assert "saturated" not in diagnose_frames(*[healthy_frames[:8]] * 25)


def test_finding_is_raised_and_cleared_independently_of_chunk_size(healthy_frames):
    rows = compute_statistics(np.concatenate([healthy_frames, healthy_frames]))
    rows["lag_s"] = np.where((rows["frame"] >= 100) & (rows["frame"] < 300), 6.0, 0.05)
    rows["laser_fraction"] = np.full(400, np.nan)
    assert rows.keys() == STATISTICS.keys()
    monitor, current_kinds = HealthMonitor(SCMOS, SHAPE), []
    for start in range(0, 400, 7):
        monitor.add({name: column[start : start + 7] for name, column in rows.items()})
        current_kinds.append([finding.kind for finding in monitor.current()])
    assert (current_kinds[20], current_kinds[35], current_kinds[-1]) == ([], ["falling_behind"], [])
    assert monitor.overall() == diagnose(rows, SCMOS, SHAPE)
    assert "6 s behind the camera (frames 100 to 299)" in str(monitor.overall()[0])


def simulate_statistics(rates, laser_fractions, on_frames, seed):
    """Return statistics of in-focus frames with `rates` spots each on average, in blinks of `on_frames` on average."""
    rng, counts = np.random.default_rng(seed), np.zeros(len(rates), int)
    count = rng.poisson(rates[0])
    for frame, rate in enumerate(rates):
        count = counts[frame] = rng.binomial(count, 1 - 1 / on_frames) + rng.poisson(rate / on_frames)
    constants = dict.fromkeys(STATISTICS, 0) | {"photons": 2000, "sigma_nm": 130, "level_adu": 140}
    constants["laser_fraction"] = laser_fractions
    rows = {name: np.broadcast_to(value, len(rates)) for name, value in constants.items()}
    return rows | {"frame": np.arange(len(rates)), "detections": counts, "localizations": counts}


FRAMES = np.arange(4000)
BLEACHING = np.exp(-FRAMES / 700)


def ramp_down(final_ratio, frame_count):
    return final_ratio ** np.clip((FRAMES - 1250) / frame_count, 0, 1)


@pytest.mark.parametrize(
    ("relative_rates", "laser_fractions", "expected"),
    [
        pytest.param(ramp_down(0.05, 1), 0.8 * ramp_down(0.05, 1), set(), id="laser lowered"),
        pytest.param(ramp_down(0.05, 1500), ramp_down(0.05, 1500), set(), id="set point lowered, and followed slowly"),
        pytest.param(ramp_down(1e-9, 1), 0.5 * (FRAMES <= 1250), {"too_sparse"}, id="laser off"),
        pytest.param(ramp_down(0.05, 1), np.nan, {"rate_dropped"}, id="unreported laser lowered"),
        pytest.param(ramp_down(0.05, 400), np.nan, {"rate_dropped"}, id="unreported laser lowered by a knob"),
        pytest.param(ramp_down(0.05, 1), 1.0, {"rate_dropped"}, id="another laser lowered"),
        pytest.param(BLEACHING, 1.0, {"used_up"}, id="bleached at the ceiling"),
        pytest.param(BLEACHING, np.nan, {"used_up"}, id="bleached, unreported laser"),
        pytest.param(BLEACHING, 0.01, {"low_activation"}, id="bleaching with laser power in reserve"),
        pytest.param(
            BLEACHING * np.where(abs(FRAMES - 700) < 200, 0.02, 1), np.nan, {"used_up", "rate_dropped"}, id="paused"
        ),
    ],
)
@pytest.mark.parametrize("on_frames", [2, 8])
def test_low_rate_finding_depends_on_the_laser(relative_rates, laser_fractions, expected, on_frames):
    for seed in range(10):
        findings = diagnose(simulate_statistics(30 * relative_rates, laser_fractions, on_frames, seed), SCMOS, SHAPE)
        assert {finding.kind for finding in findings} == expected, seed


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"density_per_um2": 0.01}, ["rate_dropped"]),
        ({"photons": 500, "background": 4}, []),
        ({"density_per_um2": 0.8, "structure": "filaments"}, []),
    ],
)
def test_changed_laser_power_in_a_movie_is_neither_focus_lost_nor_used_up(healthy_frames, change, expected):
    assert [
        kind for kind in diagnose_frames(healthy_frames, simulate_movie(**change)) if kind != "too_dense"
    ] == expected

"""Compare the measured PSF with the simulated PSF that rendered the beads."""

import numpy as np
import pytest
from bead_bias import compute_bias

from streamloc import calibrate_psf
from streamloc.calibration.psf.bead_screening import BeadRejection
from streamloc.simulation import EMCCD, SCMOS, bead_stack, crlb, with_pixel_maps

pytestmark = pytest.mark.filterwarnings("error")


def build_pixel_size_fields(pixel_size_nm):
    return {"camera": SCMOS.model_copy(update={"pixel_size_nm": pixel_size_nm}), "beads": 4}


@pytest.mark.parametrize(
    ("model", "changes", "planes", "step"),
    [
        ("astigmatic", {}, 81, 20),
        ("astigmatic", {"astigmatism_angle_deg": 40, **build_pixel_size_fields(65)}, 41, 40),
        ("spline", {"shape": (80, 80), **build_pixel_size_fields(160)}, 41, 40),
        ("spline", {"camera": EMCCD}, 17, 100),
        ("spline", {"psf": "double-helix"}, 21, 30),
        ("double-helix", {"psf": "double-helix"}, 51, 40),
    ],
)
def test_measured_psf_localizes_molecules_without_bias(astigmatic_scene, model, changes, planes, step):
    scene = astigmatic_scene.replace_fields(**changes)
    frames, _ = bead_stack(scene, planes, step, heights_nm=[-70, 15, 30, 25])
    report = calibrate_psf(frames, scene.camera, z_step_nm=step, model=model)
    x, y, z, photons = compute_bias(report.calibration, scene)
    assert [bead.z_nm for bead in sorted(report.beads, key=lambda bead: bead.z_nm)] == pytest.approx(
        [-30, -25, -15, 70], abs=4
    )
    assert max(abs(x.mean()), abs(y.mean())) < 1 and abs(z).max() < 8 and z.std() < 4
    assert np.sqrt(np.mean(np.square([x, y]))) < 1  # the mean alone would hide a bias that changes sign with z
    assert photons.min() > 0.8 and np.ptp(photons) < 0.06  # the farthest tails are subtracted as background
    assert np.ptp(report.calibration.header.z_range_nm) > 0.6 * (planes - 1) * step


def test_reported_precision_matches_crlb_for_noisy_stack(astigmatic_scene):
    frames, _ = bead_stack(astigmatic_scene, 81, 20, bead_photons=6000)
    report = calibrate_psf(frames, SCMOS, z_step_nm=20, photons=2000, background=10)
    for z_nm in -400, 0, 280:
        # 7% of the photons fall outside the image.
        bound = crlb(astigmatic_scene, z_nm=z_nm, photons=2000 / 0.93, background=10, box=31)
        reported = [np.interp(z_nm, report.calibration.z_nm, column) for column in report.precision.T]
        assert reported == pytest.approx([bound["x_nm"], bound["y_nm"], bound["z_nm"]], rel=0.1)


def test_invalid_beads_are_rejected_with_reason(astigmatic_scene):
    beads = [  # (x in pixels, y in pixels, brightness, height in nm, expected rejection)
        *[(x, y, 1, 0, None) for x, y in [(20, 20), (60, 21), (100, 19), (20, 60), (38, 62), (140, 60)]],
        (140, 20, 40, 0, BeadRejection.SATURATED),
        (100, 60, 2.2, 0, BeadRejection.AGGREGATE),
        (3, 100, 1, 0, BeadRejection.BORDER),
        *[(x, 100, 1, 0, BeadRejection.CROWDED) for x in (36, 45)],
        *[(x, 100, 0.6, 0, BeadRejection.SHAPE_OUTLIER) for x in (78.7, 81.3)],
        (120, 100, 0.1, 0, BeadRejection.FAINT),
        (160, 100, 1, 1200, BeadRejection.FAINT),  # out of focus in every plane
    ]
    x, y, brightness, heights, _ = zip(*beads, strict=True)
    scene = astigmatic_scene.replace_fields(shape=(120, 180), hot_pixels=20, unevenness=0.2)
    frames, _ = bead_stack(scene, 41, 40, places_nm=100 * np.c_[x, y], brightness=brightness, heights_nm=heights)
    frames[12, 22, 24] = 9000  # a cosmic ray
    report = calibrate_psf(frames, SCMOS, z_step_nm=40)
    for *position, _, _, rejection in beads:
        nearest = min(report.beads, key=lambda bead: np.hypot(*(bead.xy[0] - position)))
        assert nearest.rejection is rejection, position
    assert "saturated: 1" in str(report) and str(report).startswith("Beads:       6 of")
    assert abs(compute_bias(report.calibration, astigmatic_scene)[:3]).max() < 5


def test_stacks_of_different_length_and_focus_are_pooled(astigmatic_scene):
    stacks = [
        bead_stack(astigmatic_scene, n, 40, heights_nm=z, shape=(48, 48), seed=n)[0] for n, z in [(41, 210), (36, -210)]
    ]
    with pytest.warns(UserWarning, match="stack 3 shows no beads"):
        report = calibrate_psf([*stacks, np.full((9, 40, 40), 140)], SCMOS, z_step_nm=40)
    assert len(report.beads) == 2 and abs(compute_bias(report.calibration, astigmatic_scene)[2]).max() < 8


def test_flip_z_focal_shift_z_range_and_frames_per_step_are_applied(bead_frames):
    default = calibrate_psf(bead_frames, SCMOS, z_step_nm=40).calibration
    transformed = calibrate_psf(
        bead_frames, SCMOS, z_step_nm=40, flip_z=True, focal_shift=0.75, z_range_nm=(-300, 200)
    ).calibration
    assert transformed.z_nm == pytest.approx(-0.75 * default.z_nm[::-1]) and transformed.header.z_range_nm == (
        -300,
        200,
    )
    assert np.array_equal(transformed.images, default.images[:, ::-1])
    repeated = calibrate_psf(np.repeat(bead_frames, 2, axis=0), SCMOS, z_step_nm=40, frames_per_step=2).calibration
    assert repeated.images == pytest.approx(default.images, abs=1e-5)


def test_bleaching_and_flicker_are_corrected_but_defocus_loss_is_not(astigmatic_scene, bead_frames):
    intensity = np.exp(-np.linspace(0, 0.5, 41)) * np.random.default_rng(0).normal(1, 0.02, 41)
    report = calibrate_psf(100 + (bead_frames - 100.0) * intensity[:, None, None], SCMOS, z_step_nm=40)
    _, _, z, photons = compute_bias(report.calibration, astigmatic_scene)
    assert report.measurement.bleached_fraction == pytest.approx(0.39, abs=0.03)
    assert np.ptp(photons) < 0.08 and abs(z).max() < 5
    assert calibrate_psf(bead_frames[:27], SCMOS, z_step_nm=40).measurement.bleached_fraction == 0


@pytest.mark.parametrize(("plane", "replacement"), [(0, 6), (40, 20), (17, None)])
def test_outlier_plane_is_excluded_with_warning(astigmatic_scene, bead_frames, plane, replacement):
    frames = bead_frames.copy()
    frames[plane] = 100 if replacement is None else bead_frames[replacement]
    with pytest.warns(UserWarning, match=f"plane {plane}, counted from 0"):
        report = calibrate_psf(frames, SCMOS, z_step_nm=40)
    assert abs(compute_bias(report.calibration, astigmatic_scene)[2]).max() < 5


def test_fixed_pattern_noise_does_not_bias_psf(astigmatic_scene):
    scene = astigmatic_scene.replace_fields(camera=with_pixel_maps(SCMOS, astigmatic_scene.shape))
    report = calibrate_psf(bead_stack(scene, 41, 40)[0], scene.camera, z_step_nm=40)
    assert abs(compute_bias(report.calibration, astigmatic_scene)[:3]).max() < 5

"""Compare the biplane registration and the computed dipole PSF with the simulator's."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from streamloc import Client, InputError, Settings, StreamlocError, calibrate_psf, localize, open_movie
from streamloc.core.placement import Placement
from streamloc.live.analyzer import Analyzer
from streamloc.localization.scene_estimation import check_psf_placement
from streamloc.simulation import SCMOS, Biplane, Scene, bead_stack, expected

pytestmark = pytest.mark.filterwarnings("error")
POSITIONS_NM = [(2010, 1830), (5270, 2540), (8150, 2120), (2760, 5490), (6640, 6080), (3920, 8270), (8330, 8360)]
DIPOLE_SETTINGS = {"model": "dipole", "na": 1.4, "wavelength_nm": 670}


@pytest.mark.parametrize(
    "biplane",
    [
        Biplane(shift_nm=(730, -410), split=0.7),
        Biplane(mirror=True, rotation_deg=2, scale=1.02),
        Biplane(layout="stacked", mirror=True, rotation_deg=-3, shift_nm=(-230, 140), split=0.4),
    ],
)
def test_biplane_layout_and_transform_are_recovered(astigmatic_scene, biplane, tmp_path):
    scene = astigmatic_scene.replace_fields(
        psf="richards-wolf", biplane=biplane, shape=(104, 208) if biplane.axis else (208, 104)
    )
    report = calibrate_psf(bead_stack(scene, 21, 60, places_nm=POSITIONS_NM)[0], SCMOS, z_step_nm=60, model="biplane")
    header, images = report.calibration.header, report.calibration.images
    assert header.halves.stacked == (biplane.layout == "stacked") and header.halves.shape == scene.shape
    assert images[0].sum() / images.sum() == pytest.approx(biplane.split, abs=0.01)
    assert header.z_range_nm[0] < -500 and header.z_range_nm[1] > 500
    assert report.calibration.z_nm[images.max(axis=(2, 3)).argmax(axis=1)] == pytest.approx([-200, 200], abs=30)
    for x, y in (25.3, 80.1), (70.6, 30.2):
        weights = expected(scene.replace_fields(background=0), 100 * x, 100 * y)[0] ** 2
        weights[(np.s_[:104], np.s_[:, :104])[biplane.axis]] = 0
        centroid = [(weights * (indices + 0.5)).sum() / weights.sum() for indices in np.indices(weights.shape)[::-1]]
        assert np.dot(header.halves.transform, (x, y, 1)) == pytest.approx(centroid, abs=0.025)
    report.save(tmp_path / "two.psf")


def test_biplane_calibration_is_rejected_for_another_region_of_the_same_size(astigmatic_scene, tmp_path):
    scene = astigmatic_scene.replace_fields(psf="richards-wolf", biplane=Biplane(), shape=(104, 208))
    movie = open_movie(bead_stack(scene, 15, 80, places_nm=POSITIONS_NM)[0])
    movie.placement = Placement((100, 200))
    calibrate_psf(movie, SCMOS, z_step_nm=80, model="biplane").save(path := tmp_path / "two.psf")
    for placement in (movie.placement, Placement()):
        check_psf_placement(placement, Settings(psf=path))

    movie.placement, message = Placement((104, 200)), r"corner at \[100, 200\].*\[104, 200\]"
    with pytest.raises(InputError, match=message):
        localize(movie, SCMOS, psf=path)
    with (
        Analyzer("tcp://127.0.0.1:0", tmp_path / "runs", Settings(psf=path), 1) as analyzer,
        pytest.raises(StreamlocError, match=message),
        Client(analyzer.address, SCMOS, source={"roi_x": 104, "roi_y": 200}) as client,
    ):
        client.send(movie.read(0, 1).pixels[0])


def test_symmetric_bead_pattern_is_rejected_until_second_stack_resolves_mirroring(astigmatic_scene):
    scene = astigmatic_scene.replace_fields(psf="richards-wolf", biplane=Biplane(mirror=True), shape=(104, 208))
    collinear = bead_stack(scene, 15, 80, places_nm=[(2000, 3000), (5200, 3000), (8400, 3000)])[0]
    with pytest.raises(InputError, match="pattern is ambiguous"):
        calibrate_psf(collinear, SCMOS, z_step_nm=80, model="biplane")
    extra = bead_stack(scene, 15, 80, places_nm=[(3000, 7000)])[0]
    assert "side by side, mirrored in x;" in str(
        calibrate_psf([collinear, extra], SCMOS, z_step_nm=80, model="biplane")
    )


@pytest.mark.parametrize("sample_index", [1.33, 1.518])
def test_dipole_images_match_independent_simulator(sample_index):
    calibration = calibrate_psf(None, SCMOS, **DIPOLE_SETTINGS, sample_index=sample_index).calibration
    scene = Scene(psf="dipole", sample_index=sample_index, shape=(31, 31), background=0)
    assert 0.85 < calibration.images[0, 1].sum() < 1  # the rest falls outside the image
    for polar, azimuth, plane in (45, 30, 10), (90, 120, 5), (10, 250, 18), (60, 200, 20):
        truth = expected(scene, 1550, 1550, z_nm=calibration.z_nm[plane], polar_deg=polar, azimuth_deg=azimuth)[0]
        theta, phi = np.radians([polar, azimuth])
        x, y, z = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)
        image = np.tensordot([x * x, y * y, z * z, x * y, x * z, y * z], calibration.images[:, plane], 1)
        assert np.linalg.norm(image * truth.sum() / image.sum() - truth) < 0.015 * np.linalg.norm(truth)


def test_blur_is_measured_from_beads_and_mismatched_optics_warn(astigmatic_scene, bead_frames):
    unblurred = bead_stack(astigmatic_scene, 21, 50, psf="dipole", sample_index=1.33, heights_nm=80)[0]
    report = calibrate_psf(gaussian_filter(unblurred * 1.0, (0, 0.7, 0.7)), SCMOS, z_step_nm=50, **DIPOLE_SETTINGS)
    blur_nm = report.calibration.header.about["settings"]["blur_nm"]
    assert blur_nm == pytest.approx(70, abs=4)
    assert np.array_equal(
        report.calibration.images, calibrate_psf(None, SCMOS, **DIPOLE_SETTINGS, blur_nm=blur_nm).calibration.images
    )
    with pytest.warns(UserWarning, match="differ from the computed PSF"):
        calibrate_psf(bead_frames, SCMOS, z_step_nm=40, **DIPOLE_SETTINGS)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"na": 1.6}, "immersion-index"), ({"z_range_nm": (-300, 300)}, "one side"), ({"flip_z": True}, "do not apply")],
)
def test_invalid_dipole_settings_are_rejected(settings, reason):
    with pytest.raises(InputError, match=reason):
        calibrate_psf(None, SCMOS, **DIPOLE_SETTINGS | settings)

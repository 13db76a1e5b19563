"""Compare the simulator's PSFs and Cramér-Rao bound with analytical results."""

import numpy as np
import pytest
from scipy.special import j1, jv

from streamloc import InputError
from streamloc.simulation import CELL_3D, EMCCD, IDEAL, Biplane, Scene, bead_stack, crlb, draw, expected, simulate
from streamloc.simulation.scene import PSFS

UNIT_SCENE = Scene(shape=(61, 61), background=0, photons=1)
CENTER_NM = 3050


def render_spot(z_nm=0, **changes):
    return expected(UNIT_SCENE.replace_fields(**changes), CENTER_NM, CENTER_NM, z_nm=z_nm)[0]


def compute_offsets_nm(image):
    y, x = np.indices(image.shape) - 30
    return 100 * (x + 1j * y)


def compute_long_axis_deg(image):
    core = np.maximum(image - image.max() / 3, 0)
    return np.degrees(np.angle((core * compute_offsets_nm(image) ** 2).sum())) / 2


@pytest.mark.parametrize("psf", PSFS)
@pytest.mark.parametrize("pixel_nm", [45, 100, 160])
def test_spot_conserves_photons_and_is_centred_on_emitter(psf, pixel_nm):
    angles = {"polar_deg": 90, "azimuth_deg": 20} if psf == "dipole" else {}
    scene = UNIT_SCENE.replace_fields(
        psf=psf, shape=(121, 121), camera=IDEAL.model_copy(update={"pixel_size_nm": pixel_nm})
    )
    image = expected(scene, 60.8 * pixel_nm, 60.1 * pixel_nm, z_nm=110, **angles)[0]
    y, x = np.indices(image.shape) + 0.5
    windowed = image * np.exp(-((x - 60.8) ** 2 + (y - 60.1) ** 2) * pixel_nm**2 / (2 * 500**2))
    assert (np.average(x, weights=windowed), np.average(y, weights=windowed)) == pytest.approx((60.8, 60.1), abs=1e-3)
    assert 0.85 < image.sum() <= 1


def test_paraxial_pupil_matches_airy_pattern():
    samples = (np.arange(-10.5 * 15, 10.5 * 15) + 0.5) / 15
    k = 2 * np.pi * 0.21 / 1.3
    v = k * np.hypot(samples - 0.3, samples[:, None]) + 1e-9
    airy = (k**2 / np.pi * (j1(v) / v) ** 2).reshape(21, 15, 21, 15).mean(axis=(1, 3))
    rendered = expected(UNIT_SCENE.replace_fields(psf="airy"), CENTER_NM + 30, CENTER_NM, z_nm=0)[0, 20:41, 20:41]
    np.testing.assert_allclose(rendered, airy, atol=0.003 * airy.max())


@pytest.mark.parametrize("z_nm", [0, 313])
def test_vectorial_psf_matches_richards_wolf_integrals(z_nm):
    k, theta = 2 * np.pi * 1.518 / 670, (np.arange(400) + 0.5) / 400 * np.arcsin(1.4 / 1.518)
    cos, sin = np.cos(theta), np.sin(theta)
    radii = np.linspace(0, 1600, 800)
    common = np.sqrt(cos) * sin * np.exp(1j * k * z_nm * cos)
    i0, i1, i2 = (jv(n, k * radii[:, None] * sin) @ (common * f) for n, f in enumerate([1 + cos, sin, 1 - cos]))
    samples = (np.arange(21 * 9) - 94) / 9 * 100
    intensity = np.interp(np.hypot(samples, samples[:, None]), radii, abs(i0) ** 2 + 2 * abs(i1) ** 2 + abs(i2) ** 2)
    intensity = intensity.reshape(21, 9, 21, 9).sum(axis=(1, 3))
    rendered = render_spot(z_nm, psf="richards-wolf")[20:41, 20:41]
    np.testing.assert_allclose(rendered / rendered.sum(), intensity / intensity.sum(), atol=0.005 * rendered.max())


def test_index_mismatch_lowers_peak_and_breaks_axial_symmetry():
    def render_through_focus(**changes):
        return [render_spot(z, psf="gibson-lanni", numerical_aperture=1.3, **changes) for z in (-600, 0, 600)]

    matched, mismatched = render_through_focus(sample_index=1.518), render_through_focus(depth_nm=5000)
    assert abs(matched[0] - matched[2]).sum() < 1e-3
    assert mismatched[1].max() < 0.8 * matched[1].max()
    assert abs(mismatched[0] - mismatched[2]).sum() > 0.3


def test_astigmatic_long_axis_follows_angle_and_sign_of_z():
    optics = {"psf": "astigmatic", "astigmatism_angle_deg": 30}
    assert [compute_long_axis_deg(render_spot(z, **optics)) for z in (300, -300)] == pytest.approx([30, -60], abs=2)


def test_double_helix_lobes_are_one_micrometre_apart_and_rotate():
    images = [render_spot(z, psf="double-helix") for z in range(-750, 751, 250)]
    rotations = np.diff([compute_long_axis_deg(image) for image in images])
    assert ((abs(rotations) > 15) & (abs(rotations) < 35) & (rotations * rotations[0] > 0)).all()
    assert all(750 < 2 * abs(compute_offsets_nm(image).flat[image.argmax()]) < 1300 for image in images)


def test_defocused_dipole_centroid_shifts_towards_azimuth():
    image = render_spot(300, psf="dipole", polar_deg=45, azimuth_deg=120)
    assert np.degrees(np.angle((image * compute_offsets_nm(image)).sum())) == pytest.approx(120, abs=1)
    axial = render_spot(psf="dipole", polar_deg=0, azimuth_deg=0)
    assert axial[30, 30] < 0.3 * axial.max()


def test_biplane_applies_split_focus_shift_and_mirror():
    biplane = Biplane(layout="stacked", split=0.6, shift_nm=(200, 100), mirror=True)
    first, second = np.split(
        expected(UNIT_SCENE.replace_fields(shape=(60, 40), biplane=biplane), 1050, 1250, z_nm=-200)[0], 2
    )
    assert (first.sum(), second.sum()) == pytest.approx((0.6, 0.4), abs=1e-3)
    assert first.max() / 0.6 > 1.4 * second.max() / 0.4
    assert [np.unravel_index(half.argmax(), half.shape) for half in (first, second)] == [(12, 10), (29 - 13, 12)]


def test_bead_stack_z_follows_step_and_heights():
    stack, truth = bead_stack(Scene(psf="astigmatic", shape=(40, 80)), 5, 100, beads=2, heights_nm=[0, 30])
    assert stack.shape == (5, 40, 80)
    assert truth["z_nm"].reshape(5, 2).tolist() == [[z, z + 30] for z in range(-200, 201, 100)]


def test_depth_and_drift_do_not_change_which_molecules_blink():
    fields = {"shape": (48, 48), "molecules": 5000, "density_per_um2": 1, "beads": 1}
    truth_2d = simulate(20, CELL_3D, **fields, psf="gaussian", z_range_nm=None)[1]
    truth_3d = simulate(20, CELL_3D, **fields, drift_nm=(1e-2, -2e-2, 3))[1]
    np.testing.assert_allclose(truth_3d["y_nm"] - truth_3d["drift_y_nm"], truth_2d["y_nm"], atol=1e-3)
    np.testing.assert_allclose(truth_3d["drift_z_nm"], 3 * truth_3d["frame"])
    drift_free_z = truth_3d["z_nm"] - truth_3d["drift_z_nm"]
    assert abs(drift_free_z).max() <= 350.001 and drift_free_z.std() > 100


def test_crlb_without_background_is_sigma_over_sqrt_photons():
    bound = crlb(camera=IDEAL, background=0, photons=900)
    assert bound["x_nm"] == pytest.approx(np.sqrt((130**2 + 100**2 / 12) / 900), rel=1e-3)
    assert bound["photons"] == pytest.approx(30, rel=1e-3)


def test_em_gain_raises_crlb_by_sqrt_two_except_in_low_light():
    def compute_crlb_ratio(**scene_fields):
        camera = EMCCD.model_copy(update={"em_gain": 1000, "read_noise_e": 20})
        return crlb(camera=camera, **scene_fields)["x_nm"] / crlb(camera=IDEAL, **scene_fields)["x_nm"]

    assert compute_crlb_ratio(photons=5000, background=100) == pytest.approx(np.sqrt(2), rel=0.01)
    assert 1 < compute_crlb_ratio(photons=5, background=0.01) < 1.25


def test_unidentifiable_parameter_has_infinite_crlb():
    assert crlb(psf="dipole", polar_deg=0, azimuth_deg=0, z_nm=200)["azimuth_deg"] == np.inf
    assert crlb(biplane=Biplane(separation_nm=0))["z_nm"] == np.inf
    assert crlb(biplane=Biplane())["z_nm"] < 40


def test_invalid_optics_are_rejected():
    with pytest.raises(InputError, match="does not apply"):
        Scene(astigmatism_nm=200)
    with pytest.raises(InputError, match="immersion"):
        Scene(psf="richards-wolf", numerical_aperture=1.6)
    with pytest.raises(InputError, match="finite"):
        draw(UNIT_SCENE, np.nan, 0)

import numpy as np
import pytest


def test_fixed_width_is_constant_and_free_width_is_fitted_per_spot(make_trial):
    trial, defocused = make_trial(600, spot_count=1000), make_trial(600, sigma=1.6, spot_count=1000)
    images, mask = trial.mix_with_singles(defocused.render_gaussian())
    fixed, with_prior, free = (
        trial.localize(images, psf_shape=shape, psf_sigma_nm=130) for shape in ("fixed-width", "gaussian", "free-width")
    )
    assert len(fixed) > 0.97 * trial.spot_count and fixed["sigma_nm"] == pytest.approx(130, abs=1e-3)
    widths = [np.median(table["sigma_nm"][mask[table["frame"]]]) for table in (with_prior, free)]
    assert widths[1] == pytest.approx(160, rel=0.06) and widths[0] < widths[1] - 5


@pytest.mark.parametrize(
    ("method", "shape", "degrees"),
    [
        ("mle", "elliptical", 0),
        ("separable-mle", "elliptical", 0),
        *(("mle", "rotated-elliptical", degrees) for degrees in (0, 30, -60)),
    ],
)
def test_ellipse_parameters_are_recovered(make_trial, method, shape, degrees):
    trial = make_trial(5000, spot_count=600)
    table = trial.localize(trial.render_ellipse(1.6, 1.1, degrees), method=method, psf_shape=shape, overlaps="keep")
    assert len(table) > 0.98 * trial.spot_count
    assert [np.median(table[name]) for name in ("sigma1_nm", "sigma2_nm")] == pytest.approx([160, 110], rel=0.02)
    assert np.median(table["angle_deg"]) == pytest.approx(degrees, abs=1)
    assert np.median(table["photons"]) == pytest.approx(5000, rel=0.02)
    assert np.median(table["precision_nm"]) == pytest.approx(trial.compute_errors_nm(table).std(), rel=0.1)


def test_elongated_spots_among_round_ones_are_measured_unless_overlaps_are_rejected(make_trial):
    trial = make_trial(5000, spot_count=500)
    images, mask = trial.mix_with_singles(trial.render_ellipse(1.8, 1.1, 45))
    fitted, filtered = (
        trial.localize(images, psf_shape="rotated-elliptical", overlaps=mode) for mode in ("fit", "reject")
    )
    assert np.median(fitted["sigma1_nm"][mask[fitted["frame"]]]) == pytest.approx(180, rel=0.03)
    assert mask[fitted["frame"]].sum() == pytest.approx(mask.sum(), rel=0.03)
    assert not mask[filtered["frame"]].any() and len(filtered) > 0.99 * (~mask).sum()


def test_neighbours_are_fitted_jointly_as_ellipses(make_trial):
    trial = make_trial(5000, spot_count=400)
    ellipse = trial.render_ellipse(1.5, 1.1, 70)
    images, mask = trial.mix_with_singles(
        np.roll(ellipse, (-1, 2), axis=(1, 2)) + np.roll(ellipse, (1, -2), axis=(1, 2))
    )
    table = trial.localize(images, psf_shape="rotated-elliptical")
    pairs = table[mask[table["frame"]]]
    assert len(pairs) == pytest.approx(2 * mask.sum(), rel=0.05)
    assert np.median(pairs["angle_deg"]) == pytest.approx(70, abs=2)
    assert np.median(abs(trial.compute_errors_nm(pairs)[0])) == pytest.approx(200, abs=2)


def test_airy_fit_estimates_the_width_of_dim_spots(make_trial):
    trial = make_trial(500, spot_count=1000)
    table = trial.localize(trial.render_airy(), psf_shape="airy", overlaps="reject")
    assert np.median(table["sigma_nm"]) == pytest.approx(130, rel=0.04)


@pytest.mark.parametrize(
    ("photons", "sigma", "psf_sigma_nm"),
    [
        (500, 1.3, 130),
        (3000, 0.9, 90),
        (30_000, 1.3, 130),
        (3000, 0.9, None),
        (30_000, 1.3, None),
        pytest.param(
            500,
            1.3,
            None,
            marks=pytest.mark.xfail(
                strict=True,
                raises=AssertionError,
                reason="the PSF width estimated from spots of 500 photons is 2.1% too large, and their photons 3.8%",
            ),
        ),
    ],
)
def test_airy_fit_recovers_total_photons_of_an_airy_spot(make_trial, photons, sigma, psf_sigma_nm):
    trial = make_trial(photons, sigma=sigma, spot_count=1000)
    table = trial.localize(trial.render_airy(), psf_shape="airy", overlaps="reject", psf_sigma_nm=psf_sigma_nm)
    assert np.median(table["sigma_nm"]) == pytest.approx(100 * sigma, rel=0.02)
    assert len(table) > 0.98 * trial.spot_count
    assert np.median(table["photons"]) == pytest.approx(photons, rel=0.02)
    assert np.median(table["background"]) == pytest.approx(20, abs=0.5)
    assert np.median(table["precision_nm"]) == pytest.approx(trial.compute_errors_nm(table).std(), rel=0.1)


@pytest.mark.parametrize("method", ["mle", "separable-mle", "least-squares", "weighted-least-squares"])
@pytest.mark.parametrize("photons", [30_000, 200_000])
def test_gaussian_fit_converges_on_bright_airy_spots(make_trial, method, photons):
    trial = make_trial(photons, spot_count=200)
    assert len(trial.localize(trial.render_airy(), method=method, overlaps="reject")) > 0.97 * trial.spot_count

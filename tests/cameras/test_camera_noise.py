import numpy as np
import pytest
from scipy import stats

import streamloc
from streamloc.core.maps import PixelMaps
from streamloc.core.spots import SpotStatus
from streamloc.execution.movie import analyze_movie
from streamloc.io.movies import open_movie
from streamloc.noise.emccd import Emccd
from streamloc.simulation import SCMOS, simulate

SHAPE, SPOT_COUNT = (17, 17), 3000
LOW_LIGHT_EMCCD = {"electrons_per_adu": 5, "em_gain": 500, "read_noise": 40, "uniform": True}


def measure_errors(chip, spots, x, y, camera, background, max_adu=65535, period=1, **settings):
    """Localize a movie with one of `spots` every `period` frames, and only background between them.

    Return the (x, y) errors in nm of the rows within 300 nm of a spot, those rows, and the count of all other rows.
    """
    movie = np.full((period * len(spots), *spots.shape[1:]), float(background))
    movie[::period] += spots
    table = streamloc.localize(chip.simulate_readout(movie, max_adu), camera, **settings)
    spot_index = table["frame"] // period
    errors = np.array([table["x_nm"] - 100 * x[spot_index], table["y_nm"] - 100 * y[spot_index]])
    matched = (table["frame"] % period == 0) & (np.hypot(*errors) < 300)
    return errors[:, matched], table[matched], np.count_nonzero(~matched)


def compute_crlb_nm(render_spots, x, y, photons, variance):
    derivative = (render_spots(SHAPE, x + 1e-4, y, photons) - render_spots(SHAPE, x - 1e-4, y, photons)) / 2e-4
    return 100 * np.sqrt(
        np.mean(1 / (derivative**2 / (render_spots(SHAPE, x, y, photons) + variance)).sum(axis=(1, 2)))
    )


@pytest.mark.parametrize("period", [1, 4], ids=["constant", "blinking"])
def test_variance_map_keeps_fits_beside_noisy_pixel_unbiased_and_at_crlb(make_chip, render_spots, period):
    chip, x, y = make_chip(SHAPE), np.full(SPOT_COUNT, 7.8), np.full(SPOT_COUNT, 8.6)
    chip.read_noise[8, 9], chip.offset[8, 9] = 20, 130  # 2,000 ADU², like the worst pixels of real chips
    spots, bound = render_spots(SHAPE, x, y, 300), compute_crlb_nm(render_spots, x, y, 300, 5 + chip.read_noise**2)
    camera = chip.build_camera()
    errors, table, false_count = measure_errors(chip, spots, x, y, camera, 5, period=period)
    assert len(table) > 0.99 * SPOT_COUNT and false_count < 0.015 * SPOT_COUNT
    assert np.abs(errors.mean(axis=1)).max() < 0.1 * bound
    assert errors[0].std() == pytest.approx(bound, rel=0.07)
    assert np.sqrt(np.mean(table["precision_nm"] ** 2)) == pytest.approx(errors.std(), rel=0.07)
    assert np.median(table["background"]) == pytest.approx(5, abs=0.4)  # read noise is not counted as background
    # The control has the offset and gain maps too, so it differs only in the variance map.
    maps = PixelMaps.from_planes(camera.maps.planes * np.array([1, 0, 1])[:, None, None], name="no-variance")
    control_camera = camera.model_copy(update={"maps": maps})
    control, control_table, _ = measure_errors(chip, spots, x, y, control_camera, 5, period=period)
    assert np.median(control_table["precision_nm"]) < 0.6 * control[0].std()  # the reported precision is too optimistic
    assert control[0].std() > 1.5 * errors[0].std()


def test_noisy_pixels_are_not_detected_as_spots(make_chip):
    chip = make_chip((64, 64))
    chip.read_noise[4::9, 4::9] = 20
    movie = chip.simulate_flat_field(3.0, 200)
    with_maps, control = (
        np.concatenate(
            [
                result.spots.status
                for result in analyze_movie(open_movie(movie), chip.build_camera(maps), streamloc.Settings())
            ]
        )
        for maps in (True, False)
    )
    assert SpotStatus.ACCEPTED not in with_maps and len(with_maps) <= 30
    # Most candidates are at the mirrored border, which is noisier on any chip.
    assert np.count_nonzero(with_maps != SpotStatus.EDGE) <= 10
    assert np.count_nonzero(control != SpotStatus.EDGE) > 200


@pytest.mark.parametrize("read_noise", [0.03, 0.15, 0.3])
@pytest.mark.parametrize("mean", [0.05, 0.7, 4.0, 60.0])
def test_emccd_likelihood_matches_poisson_gamma_gaussian_model(read_noise, mean):
    step = 0.004
    x, count = np.arange(-750, 40000) * step, np.arange(1, 130)[:, None]
    gamma_pmf = np.diff(stats.gamma.cdf(np.append(x, x[-1] + step) - step / 2, count))
    read_noise_pdf = stats.norm.pdf(np.arange(-700, 701) * step, scale=read_noise)

    def compute_density(mean):
        charge = stats.poisson.pmf(count[:, 0], mean) @ gamma_pmf + np.exp(-mean) * (x == 0)
        return np.maximum(np.convolve(charge, read_noise_pdf, "same"), 1e-300)

    noise = Emccd.from_camera(
        streamloc.Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1, em_gain=1000, read_noise_e=1000 * read_noise)
    )
    probability, true_score = (
        compute_density(mean) * step,
        np.log(compute_density(1.01 * mean) / compute_density(mean / 1.01)) / (mean * (1.01 - 1 / 1.01)),
    )
    pixels = x.astype(np.float32)
    (cost_below, _, _), (_, score, weight), (cost_above, _, _) = (
        noise.compute_pixel_cost(pixels, np.full_like(pixels, mean * factor)) for factor in (1 / 1.01, 1, 1.01)
    )
    information = probability @ true_score**2
    assert probability @ (score - true_score) ** 2 < 0.002 * information
    assert (
        probability @ ((cost_below - cost_above) / (mean * (1.01 - 1 / 1.01)) - true_score) ** 2 < 0.002 * information
    )
    assert weight[0] == pytest.approx(information, rel=0.08)


def test_low_light_emccd_frames_use_exact_likelihood(make_chip, render_spots, monkeypatch):
    chip = make_chip((32, 32), **LOW_LIGHT_EMCCD)
    x, y = 6 + 20 * chip.rng.random((2, SPOT_COUNT))
    spots, camera = render_spots((32, 32), x, y, 60), chip.build_camera(maps=False)
    errors, table, false_count = measure_errors(chip, spots, x, y, camera, 0.1)
    assert len(table) > 0.5 * SPOT_COUNT and false_count < 0.005 * SPOT_COUNT
    monkeypatch.setattr(Emccd, "supports_camera", lambda camera: False)
    control = measure_errors(chip, spots, x, y, camera, 0.1)[0]
    assert errors.std() < 0.95 * control.std() and len(table) >= control.shape[1]
    assert np.sqrt(np.mean(table["precision_nm"] ** 2)) == pytest.approx(errors.std(), rel=0.15)
    assert np.median(table["photons"]) == pytest.approx(60, rel=0.1)  # the dimmest spots are not detected


@pytest.mark.parametrize("period", [1, 4], ids=["constant", "blinking"])
def test_dim_stationary_emitter_is_detected(make_chip, render_spots, period):
    chip = make_chip(SHAPE, **LOW_LIGHT_EMCCD)
    x, y = 8 + chip.rng.random((2, SPOT_COUNT))
    spots, camera = render_spots(SHAPE, x, y, 60), chip.build_camera(maps=False)
    assert len(measure_errors(chip, spots, x, y, camera, 0.1, period=period)[1]) > 0.5 * SPOT_COUNT


@pytest.mark.parametrize(
    ("max_adu", "maps", "method"),
    [
        (255, False, "mle"),
        (4095, True, "mle"),
        (3700, False, "mle"),
        (65535, False, "mle"),
        (4095, False, "least-squares"),
    ],
)
@pytest.mark.parametrize("period", [1, 4], ids=["constant", "blinking"])
def test_saturated_pixels_do_not_bias_fits(make_chip, render_spots, max_adu, maps, method, period):
    chip = make_chip(SHAPE, uniform=not maps)
    x, y = 8 + chip.rng.random((2, 600))
    photons = 2.5 * (max_adu - 100) * chip.electrons_per_adu / 0.097  # the peak is 2.5 times the full scale
    errors, table, false_count = measure_errors(
        chip, render_spots(SHAPE, x, y, photons), x, y, chip.build_camera(maps), 5, max_adu, period, method=method
    )
    assert len(table) > 0.97 * len(x) and false_count <= 6
    assert np.median(table["photons"]) == pytest.approx(photons, rel=0.04)
    assert np.median(table["sigma_nm"]) == pytest.approx(125, rel=0.04)
    assert errors.std() == pytest.approx(np.median(table["precision_nm"]), rel=0.15)


def test_saturation_adu_masks_all_higher_values(make_chip, render_spots):
    chip, position = make_chip(SHAPE, uniform=True), np.full(40, 8.4)
    movie = chip.simulate_readout(render_spots(SHAPE, position, position, 30000) + 5)
    compressed = np.minimum(movie, 3000 + movie // 8)  # soft saturation
    table = streamloc.localize(compressed, chip.build_camera(maps=False).model_copy(update={"saturation_adu": 3400}))
    assert np.median(table["photons"]) == pytest.approx(30000, rel=0.02)


def test_estimator_without_masking_reports_saturated_status(make_chip, render_spots):
    chip, position = make_chip(SHAPE, uniform=True), np.full(8, 8.4)
    movie = open_movie(chip.simulate_readout(render_spots(SHAPE, position, position, 30000) + 5, 4095))
    (result,) = analyze_movie(
        movie, chip.build_camera(maps=False), streamloc.Settings(method="radial", overlaps="reject"), workers=1
    )
    assert list(result.spots.status) == [SpotStatus.SATURATED] * 8


@pytest.mark.parametrize(
    "scene",
    [
        {"camera": SCMOS.model_copy(update={"offset": 10, "electrons_per_adu": 4, "saturation_adu": 255})},
        {"photons": 300},
        {"density_per_um2": 2.0},
    ],
    ids=["8-bit", "dim", "dense"],
)
def test_subpixel_positions_are_uniform_and_sigma_histogram_has_no_gaps(scene):
    scene = {"camera": SCMOS, "density_per_um2": 0.4} | scene
    movie = simulate(400, shape=(64, 64), **scene)[0]
    table = streamloc.localize(movie.astype(np.uint8) if scene["camera"].saturation_adu else movie, scene["camera"])
    assert len(table) > 2000
    for axis in ("x_nm", "y_nm"):
        counts = np.histogram(table[axis] % 100, 10, (0, 100))[0]
        assert stats.chisquare(counts).pvalue > 1e-4, counts
    assert np.histogram(table["sigma_nm"], 20, np.quantile(table["sigma_nm"], (0.1, 0.9)))[0].min() > len(table) / 200

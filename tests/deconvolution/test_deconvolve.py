import json

import numpy as np
import pytest
import tifffile
from scipy.ndimage import binary_dilation, gaussian_filter

import streamloc
from streamloc.analysis.scoring import compute_score
from streamloc.cli import main
from streamloc.deconvolution.methods import METHODS
from streamloc.simulation import EMCCD, SCMOS, simulate
from streamloc.simulation.structures import SITE_DTYPE, STRUCTURES

LINES_NM = (537.5, 662.5)  # y positions, at the centres of cells 21 and 26
FLAGS = ["--pixel-size=100", "--offset=100", "--electrons-per-adu=0.5"]


@pytest.fixture(scope="module")
def line_movie():
    """A movie of two lines along x, 125 nm apart, with 6 emitters per µm of the pair in every frame, and its truth."""

    def generate_line_sites(rng, count, size):
        sites = np.zeros(count, SITE_DTYPE)
        sites["position"] = rng.uniform(0, size[0], count) + 1j * rng.choice(LINES_NM, count)
        return sites

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STRUCTURES, "lines", generate_line_sites)
        sample = {"molecules": 300, "density_per_um2": 5, "on_frames": 2, "photon_spread": 0.3}
        return simulate(96, shape=(12, 24), structure="lines", **sample)


@pytest.fixture(scope="module")
def dense_movie():
    return simulate(20, shape=(24, 48), density_per_um2=3, photon_spread=0.3)


def set_tile_size(monkeypatch, method, tile_size, **overrides):
    monkeypatch.setitem(METHODS, method, METHODS[method]._replace(tile_size=tile_size, **overrides))


def test_lines_are_not_resolved_by_summing_frames_or_rejecting_overlaps(line_movie):
    frames, truth = line_movie
    profile = frames.mean(axis=(0, 2))
    assert (np.diff(profile[2:6]) > 0).all() and (np.diff(profile[6:10]) < 0).all()
    result = compute_score(streamloc.localize(frames, SCMOS, overlaps="reject"), truth, radius_nm=40)
    assert result.recall < 0.1 and result.precision < 0.5  # few spots are accepted, and most are mislocalized


@pytest.mark.parametrize("method", METHODS)
def test_lines_are_resolved_and_continuous_across_tile_borders(line_movie, method, monkeypatch):
    frames, truth = line_movie
    set_tile_size(monkeypatch, method, 12, chain_count=min(METHODS[method].chain_count, 2))
    image = streamloc.deconvolve(frames, SCMOS, method=method).image
    profile = image.sum(axis=1)
    assert profile[23:25].mean() < 0.5 * min(profile[20:23].max(), profile[25:28].max())
    assert profile[19:29].sum() == pytest.approx(truth["photons"].sum(), rel=0.12)
    expected = np.histogram(truth["x_nm"], 96, (0, 2400), weights=truth["photons"])[0]
    ratio = gaussian_filter(image.sum(axis=0), 6) / gaussian_filter(expected, 6)
    np.testing.assert_allclose(ratio[48], np.median(ratio), rtol=0.12)


@pytest.mark.parametrize("method", ["compressed-sensing", "deconstorm"])
def test_tiled_image_matches_untiled_image(dense_movie, method, monkeypatch):
    set_tile_size(monkeypatch, method, 48)
    untiled = streamloc.deconvolve(dense_movie[0], SCMOS, method=method).image
    set_tile_size(monkeypatch, method, 24)
    tiled = streamloc.deconvolve(dense_movie[0], SCMOS, method=method).image
    seam = np.s_[:, 92:100]
    assert tiled[seam].sum() == pytest.approx(untiled[seam].sum(), rel=0.02)
    truth = dense_movie[1]
    extent = [(0, 2400), (0, 4800)]
    expected = np.histogram2d(truth["y_nm"], truth["x_nm"], untiled.shape, extent, weights=truth["photons"])[0]
    correlations = np.corrcoef([gaussian_filter(image, 1)[seam].ravel() for image in (tiled, untiled, expected)])
    assert correlations[0, 1] > 0.98
    assert correlations[0, 2] == pytest.approx(correlations[1, 2], abs=0.02)


def test_emitters_are_extracted_without_duplicates_or_bias(dense_movie):
    frames, truth = dense_movie
    emitters = streamloc.deconvolve(frames, SCMOS).emitters
    result = compute_score(emitters, truth)
    assert result.recall > 0.85 and result.precision > 0.98 and result.rmse_nm < 32
    assert np.abs(result.bias_nm).max() < 2
    assert np.median(emitters["photons"]) == pytest.approx(np.median(truth["photons"]), rel=0.1)
    assert (np.diff(emitters["frame"]) >= 0).all()
    seam_score = compute_score(emitters, truth, within=(2300, 0, 2500, 2400))
    assert seam_score.recall > 0.75 and seam_score.precision > 0.95


@pytest.mark.parametrize("method", METHODS)
def test_result_is_independent_of_worker_count(dense_movie, method, monkeypatch):
    set_tile_size(monkeypatch, method, 3, frame_count=4, chain_count=min(METHODS[method].chain_count, 2))
    serial, parallel = (
        streamloc.deconvolve(dense_movie[0][:8, :2, :6], SCMOS, method=method, workers=n) for n in (1, 3)
    )
    assert serial.image.any() and np.array_equal(serial.image, parallel.image) and serial.emitters == parallel.emitters


def test_region_and_frame_range_preserve_coordinates(dense_movie):
    frames, truth = dense_movie
    density = streamloc.deconvolve(frames, SCMOS, region=(20, 4, 16, 10), frame_range=(5, 15), zoom=5)
    assert (density.image.shape, density.pixel_size_nm, density.origin_nm) == ((50, 80), 20, (2000, 400))
    truth = truth[(truth["frame"] >= 5) & (truth["frame"] < 15)]
    assert compute_score(density.emitters, truth, within=(2000, 400, 3600, 1400)).jaccard > 0.8
    expected = np.histogram2d(truth["y_nm"], truth["x_nm"], (50, 80), [(400, 1400), (2000, 3600)])[0]
    assert np.corrcoef(gaussian_filter(expected, 2).ravel(), gaussian_filter(density.image, 2).ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("sample", "subtracted"),
    [
        ({"camera": EMCCD}, 0),
        ({"psf": "airy", "photons": 6000}, 0),
        ({"hot_pixels": 6, "unevenness": 0.3}, 0),
        ({"background": 100}, 200),
        pytest.param(
            {"camera": EMCCD, "seed": 1},
            0,
            marks=pytest.mark.xfail(
                strict=True,
                raises=AssertionError,
                reason="4% to 8% of the emitters are false positives under EMCCD noise, against under 1% on sCMOS",
            ),
        ),
        ({"hot_pixels": 6}, 0),
    ],
)
def test_camera_psf_and_background_artefacts_cause_few_false_emitters(sample, subtracted):
    frames, truth = simulate(32, shape=(28, 28), density_per_um2=1, **sample)
    result = compute_score(
        streamloc.deconvolve(frames - np.float32(subtracted), sample.get("camera", SCMOS)).emitters, truth
    )
    assert result.precision > 0.95 and result.recall > 0.85


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("frames", [np.zeros((3, 9, 9)), np.full((1, 1), 100), np.full((2, 2, 7), 65535)])
def test_blank_and_tiny_movies_give_an_empty_image(frames, method):
    image = streamloc.deconvolve(frames, SCMOS, method=method).image
    assert image.shape == (4 * frames.shape[-2], 4 * frames.shape[-1])
    assert 0 <= image.sum() < np.sqrt(frames.sum()) + 1  # about the shot noise of the movie


@pytest.mark.parametrize("method", METHODS)
def test_photons_of_sparse_emitters_are_concentrated_at_their_positions(method, monkeypatch):
    set_tile_size(monkeypatch, method, 20, chain_count=1)
    frames, truth = simulate(32, shape=(20, 20), density_per_um2=0.1)
    image = streamloc.deconvolve(frames, SCMOS, method=method).image
    near_emitters = binary_dilation(
        np.histogram2d(truth["y_nm"], truth["x_nm"], 80, [(0, 2000)] * 2)[0], np.ones((3, 3))
    )
    assert image[near_emitters].sum() > 0.85 * image.sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": (60, 0, 8, 8)}, "not within the frame"),
        ({"region": (0, 0, 0, 8)}, "not within the frame"),
        ({"frame_range": (2, 9)}, "not within 0 to 4"),
        ({"method": "3b"}, "--region"),
        ({"method": "magic"}, "deconstorm"),
        ({"psf_sigma_nm": 1.3}, "PSF width"),
        ({"workers": 0}, "workers"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    with pytest.raises(streamloc.InputError, match=message):
        streamloc.deconvolve(np.zeros((4, 64, 64), np.uint16), SCMOS, **options)


def test_command_writes_a_calibrated_image_and_protects_existing_files(dense_movie, tmp_path, capsys):
    movie, image, table = (tmp_path / name for name in ("movie.tif", "image.tif", "emitters.csv"))
    tifffile.imwrite(movie, dense_movie[0])

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["deconvolve", str(movie), *FLAGS, "--region", "8", "4", "12", "10", *map(str, arguments)])
        return exit_info.value.code, capsys.readouterr().err

    assert run_command("-o", image, "--emitters", table)[0] == 0
    expected = streamloc.deconvolve(movie, SCMOS, region=(8, 4, 12, 10))
    with tifffile.TiffFile(image) as file:
        assert np.array_equal(file.asarray(), expected.image)
        assert file.pages[0].resolution == (40, 40)
        assert json.loads(file.imagej_metadata["Info"])["source"]["origin_nm"] == [800, 400]
    assert len(np.loadtxt(table, delimiter=",", skiprows=1)) == len(expected.emitters)

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--overwrite" in run_command("-o", image)[1]
    assert "movie itself" in run_command("-o", movie, "--overwrite")[1]
    assert "only an image" in run_command("-o", image, "--overwrite", "--method=3b", "--emitters", table)[1]
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run_command("-o", image, "--overwrite", "--method=deconstorm")[0] == 0
    assert image.read_bytes() != before[image]

import numpy as np
import pytest
import tifffile

import streamloc
from streamloc import InputError
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.metadata import FrameInfo
from streamloc.calibration.camera.gain_from_blinking import estimate_transfer_from_blinking
from streamloc.cli import main
from streamloc.core.maps import OFFSET, RESPONSE, VARIANCE

SHAPE = (48, 64)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, exit_code=0, **movies):
        for name, movie in movies.items():
            np.save(f"{name}.npy", movie)
        with pytest.raises(SystemExit) as exit_info:
            main(arguments.split())
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == exit_code, output
        return output

    return run_command


@pytest.fixture
def chip(make_chip, run_command):
    """A chip calibrated as profile "lab", with illumination that flickers and has a gradient."""
    chip = make_chip(SHAPE)
    chip.offset[5, 7], chip.response[20, 30] = 400, 0
    illumination = np.linspace(0.8, 1.2, SHAPE[1]) * chip.rng.normal(1, 0.02, (150, 1, 1))
    movies = {
        "dark": chip.simulate_flat_field(0, 400),
        "low": chip.simulate_flat_field(100 * illumination, 150),
        "high": chip.simulate_flat_field(2000 * illumination, 150),
    }
    arguments = "calibrate camera lab --dark dark.npy --lit low.npy --lit high.npy --pixel-size 100 --corner 100 200"
    chip.calibration_output = run_command(arguments, **movies)
    return chip


def write_micro_manager_tiff(path, movie, roi, binning=1):
    tags = f'{{"ROI": "{roi}", "Binning": "{binning}"}}'
    tifffile.imwrite(path, movie, extratags=[(51123, "s", 0, tags, True)])


def test_dark_and_illuminated_movies_give_offset_noise_and_gain_maps(chip, profiles_root):
    camera = streamloc.load_camera("lab")
    planes, responsive = camera.maps.planes, chip.response > 0
    assert camera.electrons_per_adu == pytest.approx(0.45, rel=0.01)
    assert camera.read_noise_e == pytest.approx(1.4, rel=0.1)
    assert np.std((camera.offset + planes[OFFSET] - chip.offset) / chip.read_noise * 0.45) < 0.06  # 1 ÷ √400
    noise = np.sqrt(camera.read_noise_e**2 + planes[VARIANCE] * 0.45**2)
    assert np.std((noise / chip.read_noise)[responsive]) < 0.07
    assert np.std((planes[RESPONSE] - chip.response)[:, 8:-8][responsive[:, 8:-8]]) < 0.004  # border: see below
    assert planes[VARIANCE][20, 30] > 1e6 and "1 hot, 1 dead" in chip.calibration_output
    assert (profiles_root / "lab" / "binning-1.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the flat field's local mean is reflected at the border, so a gradient in the illumination biases the "
    "gain map there: by 2.0% in the outermost column, for a gradient of 0.8% per pixel",
)
def test_gain_map_is_accurate_at_border_under_illumination_gradient(chip):
    errors = streamloc.load_camera("lab").maps.planes[RESPONSE] - chip.response
    assert np.std(errors[chip.response > 0]) < 0.004


def test_em_gain_is_measured_given_electrons_per_adu(make_chip, run_command):
    chip = make_chip(SHAPE, electrons_per_adu=5, em_gain=230, read_noise=45, uniform=True)
    arguments = "calibrate camera ixon --dark dark.npy --lit lit.npy --emccd"
    assert "needs --electrons-per-adu" in run_command(
        arguments, 1, dark=chip.simulate_flat_field(0.005, 50), lit=chip.simulate_flat_field(30, 50)
    )
    assert "indicates an EM gain" in run_command(arguments.removesuffix("--emccd"), 1)
    run_command(f"{arguments} --electrons-per-adu 5")
    camera = streamloc.load_camera("ixon", pixel_size_nm=160)
    assert camera.em_gain == pytest.approx(230, rel=0.03) and camera.maps is None
    assert camera.read_noise_e == pytest.approx(45, rel=0.05) and camera.offset == pytest.approx(400, abs=0.5)


EMCCD = {"electrons_per_adu": 12, "em_gain": 100, "read_noise": 50, "uniform": True}
UNEVEN_BACKGROUND = 40 + 30 * np.outer(np.sin(np.arange(SHAPE[0]) / 7), np.cos(np.arange(SHAPE[1]) / 9))


@pytest.mark.parametrize(
    ("chip_options", "scene"),
    [
        ({}, {"photon_spread": 0}),
        ({}, {"photons": 250, "background": 2}),
        ({}, {"photons": 5000, "sigma": 0.8}),
        ({}, {"photons": 9000, "sigma": 1}),
        ({}, {"background": UNEVEN_BACKGROUND, "sigma": 0.65}),
        ({"electrons_per_adu": 2}, {"spots_per_frame": 30}),
        (EMCCD, {"sigma": 0.7}),
    ],
    ids=["equal-brightness", "dim", "narrow", "saturating", "uneven-background", "dense", "emccd"],
)
def test_blinking_movie_gives_gain_and_offset(make_chip, render_blinking_movie, run_command, chip_options, scene):
    chip, scene = (
        make_chip(SHAPE, **chip_options),
        {"photon_spread": 0.8, "spots_per_frame": 12, "background": 15} | scene,
    )
    movie = chip.simulate_readout(
        render_blinking_movie(SHAPE, 14400 // scene["spots_per_frame"], **scene),
        max_adu=65535 if chip_options is EMCCD else 4095,
    )
    run_command(f"calibrate camera quick --blinking movie.npy --em-gain {chip.em_gain}", movie=movie)
    camera = streamloc.load_camera("quick", pixel_size_nm=100)
    assert camera.electrons_per_adu == pytest.approx(chip.electrons_per_adu, rel=0.06)
    assert abs(camera.offset - chip.offset.mean()) * camera.photons_per_adu < 3 + 0.1 * np.mean(scene["background"])


def test_narrow_equally_bright_spots_are_rejected(make_chip, render_blinking_movie):
    with pytest.raises(InputError, match="so bright and narrow"):
        estimate_transfer_from_blinking(
            streamloc.open_movie(make_chip(SHAPE).simulate_readout(render_blinking_movie(SHAPE, 400, 8000, sigma=0.7)))
        )


@pytest.mark.parametrize("level", [0, 100, 4095])
def test_constant_movie_is_rejected(level):
    with pytest.raises(InputError, match="too little contrast"):
        estimate_transfer_from_blinking(streamloc.open_movie(np.full((12, 13, 14), level, np.uint16)))


def test_movie_without_contrast_is_rejected(make_chip):
    with pytest.raises(InputError, match="too little contrast"):
        estimate_transfer_from_blinking(
            streamloc.open_movie(make_chip(SHAPE, uniform=True).simulate_flat_field(30, 200))
        )


def test_unsuitable_movies_are_rejected_and_profile_is_not_overwritten(chip, run_command):
    assert "--overwrite" in run_command("calibrate camera lab --dark dark.npy --lit low.npy", 1)
    assert "check which is --dark" in run_command("calibrate camera b --dark dark.npy --lit dark.npy", 1)
    assert "shows light" in run_command("calibrate camera b --dark high.npy --lit dark.npy", 1)
    saturated = np.minimum(chip.simulate_flat_field(2000, 20), 4500)
    assert "saturated" in run_command("calibrate camera b --dark dark.npy --lit full.npy", 1, full=saturated)
    assert "differ in region" in run_command(
        "calibrate camera b --dark dark.npy --lit part.npy", 1, part=saturated[:, :20]
    )
    assert "choose from lab" in run_command("localize low.npy -o t.csv --camera lba", 1)


def test_maps_are_cropped_to_movie_region(chip, run_command, render_blinking_movie):
    movie = chip.simulate_readout(render_blinking_movie(SHAPE, 60))
    cropped = movie[:, 8:40, 16:56]
    write_micro_manager_tiff("part.tif", cropped, "116-208-40-32")
    expected = streamloc.localize(cropped, streamloc.load_camera("lab", shape=(32, 40), corner=(116, 208)))
    assert len(expected) > 30 and streamloc.localize("part.tif", streamloc.load_camera("lab")) == expected
    run_command("localize part.tif -o a.parquet --camera lab --no-drift")
    run_command("localize part.npy -o b.parquet --camera lab --corner 116 208 --no-drift", part=cropped)
    for name in ("a.parquet", "b.parquet"):
        np.testing.assert_array_equal(streamloc.read_table(name)["x_nm"], expected["x_nm"])
    run_command("deconvolve part.tif -o image.tif --camera lab --region 8 8 12 12 --frames 0 6")


def test_region_or_binning_mismatch_error_names_camera(chip, run_command, render_blinking_movie):
    movie = chip.simulate_readout(render_blinking_movie(SHAPE, 40))
    write_micro_manager_tiff("outside.tif", movie, "90-200-64-48")
    write_micro_manager_tiff("binned.tif", movie, "100-200-64-48", "2x2")
    movies = {"part": movie[:, :30], "shifted": np.roll(movie, (7, 9), (1, 2))}
    for name, message in [
        ("outside.tif", "do not cover"),
        ("binned.tif", "have binning 2"),
        ("part.npy", "pass --corner"),
        ("shifted.npy", "is not in these frames"),
    ]:
        output = run_command(f"localize {name} -o t.csv --camera lab", 1, **movies)
        assert message in output and "camera lab" in output


def test_each_binning_has_its_own_calibration(chip, run_command):
    run_command("calibrate camera lab --dark dark.npy --electrons-per-adu 1.8 --binning 2")
    resolver = CameraResolver("lab")
    assert resolver.resolve_camera(FrameInfo(binning="2x2", pixel_size_nm=200)).electrons_per_adu == 1.8
    assert resolver.resolve_camera(FrameInfo(binning="1")) == streamloc.load_camera("lab")


def test_bridge_sends_maps_cropped_to_acquisition_region(chip, render_blinking_movie, server):
    cropped = chip.simulate_readout(render_blinking_movie(SHAPE, 20))[:, 8:40, 16:56]
    with streamloc.ImageHook("lab", to=server.analyzer.address) as hook:
        for index, frame in enumerate(cropped):
            hook(frame, {"ROI": "116-208-40-32", "Binning": "1", "ImageNumber": index, "Axes": {"time": index}})
    (run_directory,) = server.runs_directory.iterdir()
    expected = streamloc.localize(cropped, streamloc.load_camera("lab", shape=(32, 40), corner=(116, 208)))
    assert len(expected) and streamloc.open_run(run_directory).localizations() == expected


def test_corrupt_profile_error_names_file(chip, profiles_root):
    file = profiles_root / "lab" / "binning-1.npz"
    content = file.read_bytes()
    for damaged in (b"", content[:5000], content[:9000] + b"XXXX" + content[9004:]):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=r"binning-1\.npz is damaged"):
            streamloc.load_camera("lab")


def test_live_run_with_maps_matches_offline_table(chip, run_command, render_blinking_movie, server):
    cropped = chip.simulate_readout(render_blinking_movie(SHAPE, 60))[:, 8:40, 16:56]
    camera = streamloc.load_camera("lab")
    with streamloc.Client(server.analyzer.address, camera, source={"roi_x": 116, "roi_y": 208}) as client:
        for frame in cropped:
            client.send(frame)
    write_micro_manager_tiff("part.tif", cropped, "116-208-40-32")
    run_command(f"replay part.tif --camera lab --fps 0 --to {server.analyzer.address}")
    runs = [streamloc.open_run(run_directory) for run_directory in server.runs_directory.iterdir()]
    assert len(runs) == 2
    for stored in runs:
        assert stored.localizations() == streamloc.localize("part.tif", camera)
        # The run can be resumed only if the stored camera is equal.
        assert stored.info.camera == streamloc.load_camera("lab", shape=(32, 40), corner=(116, 208))

"""The `simulate`, `crlb` and `evaluate` commands."""

import json

import numpy as np
import pytest

import streamloc
from streamloc import Localizations
from streamloc.cli import main
from streamloc.cli.demo import _calibrate_simulated_psf
from streamloc.psf.calibration import read_psf
from streamloc.simulation import CELL_3D, EMCCD, Biplane, Scene, bead_stack


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, exit_code=0):
        with pytest.raises(SystemExit) as exit_info:
            main(arguments.split())
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == exit_code, output
        return output

    return run_command


def read_movie(path):
    with streamloc.open_movie(path) as movie:
        return np.concatenate([chunk.pixels.copy() for chunk in movie.iter_chunks(100)]), movie.pixel_size_nm


def test_simulate_command_output_matches_python_api(run_command):
    run_command(
        "simulate -o m.tif --frames 6 --shape 40 80 --camera emccd --pixel-size 110 --density-per-um2 1 "
        "--psf dipole --z-range -200 300 --drift 1 -2 0.5 --biplane --biplane-mirror"
    )
    frames, truth = streamloc.simulate(
        6,
        shape=(40, 80),
        camera=EMCCD.model_copy(update={"pixel_size_nm": 110}),
        density_per_um2=1,
        psf="dipole",
        z_range_nm=(-200, 300),
        drift_nm=(1, -2, 0.5),
        biplane=Biplane(mirror=True),
    )
    saved, pixel_nm = read_movie("m.tif")
    np.testing.assert_array_equal(saved, frames)
    assert pixel_nm == pytest.approx(110)
    table = streamloc.read_table("m_truth.csv")
    for name, column in truth.columns.items():
        np.testing.assert_allclose(table[name], column, rtol=1e-6)


def test_simulate_writes_bead_stack_and_camera_profile(run_command):
    run_command("simulate -o b.tif --z-step 50 --frames 5 --shape 32 32 --psf astigmatic --pixel-maps")
    camera = streamloc.load_camera("./b_camera")
    assert camera.maps.planes[0].std() > 1
    stack, _ = bead_stack(Scene(shape=(32, 32), psf="astigmatic", camera=camera), 5, 50)
    np.testing.assert_array_equal(read_movie("b.tif")[0], stack)
    assert "exists" in run_command("simulate -o b.tif", exit_code=1)
    assert "32 x 32" in run_command("simulate -o c.tif --frames 1 --camera ./b_camera")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--psf ariy", "--psf: 'ariy' is not one of gaussian"),
        ("--astigmatism 300", "--astigmatism: does not apply to the gaussian PSF"),
        ("--biplane-split 0.4", "--biplane too"),
        ("--biplane --biplane-split 40", "--biplane-split"),
        ("--camera ccd", "scmos, emccd, ideal"),
        ("--camera emccd --pixel-maps", "sCMOS"),
        ("--z-step 500", "from focus"),
        ("--truth t.xlsx", "end its name in"),
        ("--psf astigmatic --drift 0 0 900 --shape 8 8 --beads 1", "from focus"),
    ],
)
def test_invalid_argument_is_reported_and_writes_no_file(run_command, tmp_path, arguments, message):
    assert message in run_command(f"simulate -o m.tif {arguments}", exit_code=1)
    assert not list(tmp_path.iterdir())


def test_crlb_gives_a_row_for_each_z(run_command):
    rows = json.loads(run_command("crlb --psf astigmatic --photons 5000 --z -200 --z 200 --json"))
    assert rows[1] == {"at_z_nm": 200} | streamloc.crlb(psf="astigmatic", photons=5000, z_nm=200)
    assert rows[0]["x_nm"] == pytest.approx(rows[1]["y_nm"], rel=1e-3)
    assert "unbounded" in run_command("crlb --biplane --biplane-separation 0")


def test_evaluate_reads_smlm_challenge_ground_truth(run_command, tmp_path):
    (tmp_path / "t.csv").write_text(
        "Ground-truth,frame,xnano,ynano,znano,intensity\n"
        "1, 1, 1000, 1000, 10, 900\n2, 1, 3000, 1000, 10, 900\n3, 2, 1000, 1000, 10, 50\n"
    )
    (tmp_path / "f.csv").write_text("frame,x_nm,y_nm,z_nm\n0,1030,1040,70\n0,3000,1000,600\n1,1000,1000,10\n")
    metrics = json.loads(run_command("evaluate f.csv t.csv --min-photons 100 --json"))
    assert [metrics[name] for name in ("recall", "precision", "rmse_nm", "rmse_z_nm")] == [0.5, 0.5, 50, 60]
    assert "Jaccard:    100.0%" in run_command("evaluate f.csv t.csv --no-z")


@pytest.fixture(scope="module")
def truth():
    return streamloc.simulate(60, shape=(64, 64), density_per_um2=0.2, z_range_nm=(-200, 200), drift_nm=(2, 0, 1))[1]


def replace_columns(table, **columns):
    return Localizations(table.columns | columns)


def test_evaluate_detects_whether_table_is_drift_corrected(truth):
    drift_free = replace_columns(truth, x_nm=truth["x_nm"] - 2 * truth["frame"], z_nm=truth["z_nm"] - truth["frame"])
    for table in truth, drift_free:
        result = streamloc.evaluate(table, truth)
        assert (result.efficiency, result.drift_corrected) == (pytest.approx(100, abs=0.01), table is drift_free)


def test_evaluate_warns_about_mismatched_conventions(truth):
    with pytest.warns(match="--frame-shift -1"):
        streamloc.evaluate(replace_columns(truth, frame=truth["frame"] + 1), truth)
    with pytest.warns(match="swapped"):
        streamloc.evaluate(replace_columns(truth, x_nm=truth["y_nm"], y_nm=truth["x_nm"]), truth)
    with pytest.warns(match="units"):
        streamloc.evaluate(replace_columns(truth, x_nm=truth["x_nm"] / 100), truth)
    flipped = replace_columns(truth, z_nm=-truth["z_nm"])
    with pytest.warns(match="pass --flip-z"):
        streamloc.evaluate(flipped, truth)
    assert streamloc.evaluate(flipped, truth, flip_z=True).efficiency == 100


def test_demo_calibration_covers_sample_z_range(tmp_path):
    low, high = read_psf(_calibrate_simulated_psf(CELL_3D, tmp_path / "beads.psf")).header.z_range_nm
    assert low < CELL_3D.z_range_nm[0] - 100 and CELL_3D.z_range_nm[1] + 150 < high

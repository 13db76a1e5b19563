"""Errors and warnings for unsuitable bead stacks, and the `calibrate psf` command."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from streamloc import InputError, calibrate_psf
from streamloc.cli import main
from streamloc.psf.calibration import read_psf
from streamloc.simulation import SCMOS, bead_stack, draw, simulate

CAMERA_FLAGS = "--pixel-size 100 --offset 100 --electrons-per-adu 0.5"


@pytest.fixture(scope="module")
def stacks(astigmatic_scene, bead_frames):
    return {
        "valid": bead_frames,
        "none": None,
        "noise": np.random.default_rng(0).poisson(200, (20, 64, 64)),
        "short": bead_frames[18:23],
        "long": np.zeros((5000, 8, 8)),
        "constant": draw(astigmatic_scene, [3000, 8000], 5000, frame=np.arange(20)[:, None], photons=30_000)[0],
        "symmetric": bead_stack(astigmatic_scene, 41, 40, psf="richards-wolf", bead_photons=1e5)[0],
        "helix": bead_stack(astigmatic_scene, 21, 40, psf="double-helix", shape=(64, 64))[0],
        "unfocused": bead_frames[:13],
        "saturated": np.minimum(bead_frames, 1500),
        "cropped": bead_frames[:, 28:37, 28:37],
        "blinking": simulate(100, shape=(48, 48), density_per_um2=0.2, on_frames=3)[0],
        "dense": simulate(100, shape=(48, 48), density_per_um2=4, on_frames=2)[0],
        "dim": bead_stack(astigmatic_scene, 41, 40, bead_photons=2000, shape=(48, 48))[0],
        "stage-jump": np.delete(bead_frames, range(24, 29), axis=0),
    }


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("none", {}, "pass their z-stack"),
        ("noise", {}, "no beads stand out"),
        ("short", {}, "too few planes: 5"),
        ("long", {}, "5,000 planes"),
        ("constant", {}, "does not change with z: 2"),
        ("symmetric", {"model": "astigmatic"}, "no astigmatism"),
        ("helix", {"model": "astigmatic"}, "lobes or rings"),
        ("valid", {"model": "double-helix"}, "do not show two lobes"),
        ("valid", {"model": "biplane"}, "no two halves"),
        ("unfocused", {}, "focus is outside the stack.*highest"),
        ("saturated", {}, "saturated: 4.*Lower the laser"),
        ("cropped", {}, "at the border"),
        ("blinking", {}, "blinking molecules"),
        ("dense", {}, "blinking molecules"),
        ("valid", {"z_step_nm": None}, "pass --z-step"),
        ("valid", {"z_step_nm": 0.04}, "looks like µm: pass --z-step 40"),
        ("valid", {"z_step_nm": 5}, "faster than diffraction allows"),
        ("valid", {"z_step_nm": 400}, "change too little with z"),
        ("valid", {"frames_per_step": 2}, "not a multiple of --frames-per-step 2"),
        ("valid", {"z_range_nm": (-900, 0)}, "within the stack"),
        ("valid", {"z_range_nm": (300, -300)}, "lowest z and then"),
        ("valid", {"na": 1.4}, "only --model dipole"),
    ],
)
def test_unusable_stack_raises_with_reason(stacks, name, settings, reason):
    with pytest.raises(InputError, match=reason):
        calibrate_psf(stacks[name], SCMOS, **{"z_step_nm": 40} | settings)


@pytest.mark.parametrize(("name", "message"), [("dim", "noise leaves errors"), ("stage-jump", "jump after plane 23")])
def test_noisy_or_discontinuous_stack_warns(stacks, name, message):
    with pytest.warns(UserWarning, match=message):
        calibrate_psf(stacks[name], SCMOS, z_step_nm=40)


def test_symmetric_psf_is_usable_on_one_side_of_focus(stacks):
    with pytest.warns(UserWarning, match="symmetric about focus"):
        low, high = calibrate_psf(stacks["symmetric"], SCMOS, z_step_nm=40).calibration.header.z_range_nm
    assert 0 < low < 150 and high > 600
    with pytest.warns(UserWarning) as caught:
        calibrate_psf(stacks["symmetric"], SCMOS, z_step_nm=40, z_range_nm=(-400, 400))
    assert "depths with nearly identical images" in str(caught[0].message)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, exit_code=0):
        with pytest.raises(SystemExit) as exit_info:
            main(["calibrate", "psf", *arguments.split()])
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == exit_code, output
        return output

    return run_command


def test_command_pools_positions_and_time_points_and_protects_existing_files(run_command, bead_frames):
    positions = bead_frames.reshape(41, 2, 64, 2, 64).transpose(1, 3, 0, 2, 4)
    with tifffile.TiffWriter("beads.ome.tif") as file:
        for time_points in positions:
            file.write(time_points, metadata={"axes": "TZYX"})
    arguments = f"beads.ome.tif --z-step 40 --model astigmatic --corner 8 16 {CAMERA_FLAGS} -o"
    output = run_command(f"{arguments} a$b$.psf")
    assert "4 of 4 used" in output and "Usable z" in output and Image.open("a$b$.psf.png").width > 1000
    header = read_psf("a$b$.psf").header
    assert header.model == "astigmatic" and header.about["corner"] == [8, 16]
    assert "exists" in run_command(f"{arguments} a$b$.psf", 1)
    assert "is the movie itself" in run_command(f"{arguments} beads.ome.tif --overwrite", 1)
    assert "2 of 2 used" in run_command(f"{arguments} a$b$.psf --overwrite --position 1")


def test_dipole_command_needs_no_beads(run_command):
    assert "pass --na and --wavelength" in run_command("-o d.psf --model dipole --pixel-size 100", 1)
    assert "direction" in run_command(
        "-o d.psf --model dipole --pixel-size 100 --na 1.4 --wavelength 670 --z-range -600 -200"
    )
    assert read_psf("d.psf").header.z_range_nm == (-600, -200)

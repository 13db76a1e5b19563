"""3D localization of input that is invalid or outside the calibrated range."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamloc
from streamloc import InputError, Localizations, Settings
from streamloc.core.frames import FrameChunk
from streamloc.core.spots import SpotStatus
from streamloc.execution.pipeline import Pipeline
from streamloc.execution.warm_up import warm_up
from streamloc.simulation import bead_stack, simulate


def run_pipeline(frames, camera, chunk_size, **settings):
    with ThreadPoolExecutor(2) as executor:
        pipeline = Pipeline(camera, Settings(**settings), executor)
        chunks = (FrameChunk(start, frames[start : start + chunk_size]) for start in range(0, len(frames), chunk_size))
        futures = [future for chunk in chunks for future in pipeline.submit(chunk)] + pipeline.flush()
        return [future.result() for future in futures]


@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_emitter_beyond_z_range_is_counted_as_out_of_range(get_setup, tmp_path, model):
    setup, psf_path = get_setup(model), tmp_path / "short.psf"
    beads, camera = bead_stack(setup.scene, 41, 40)[0], setup.scene.camera
    streamloc.calibrate_psf(beads, camera, model=model, z_step_nm=40, z_range_nm=(-300, 300)).save(psf_path)
    frames, _ = setup.draw_isolated(60, z_nm=np.array([100, -400, 450, 650]))
    results = run_pipeline(frames, camera, 60, psf=psf_path)
    table = Localizations.concatenate(result.localizations for result in results)
    counts = sum(result.get_status_counts().sum(axis=0) for result in results)
    assert len(table) == 60 and abs(table["z_nm"] - 100).max() < 60
    assert counts[SpotStatus.OUT_OF_RANGE] >= 0.9 * 180
    with pytest.warns(UserWarning, match=f"{counts[SpotStatus.OUT_OF_RANGE]} of .* spots lie beyond the z range"):
        streamloc.localize(frames, camera, psf=psf_path)
    assert all(np.isfinite(column).all() for column in table.columns.values())


@pytest.mark.parametrize("model", ["astigmatic", "biplane"])
def test_table_is_independent_of_chunk_size(get_setup, model):
    setup = get_setup(model)
    frames, _ = simulate(40, setup.scene, density_per_um2=0.2, z_range_nm=(-500, 500), background=60)
    results = run_pipeline(frames, setup.scene.camera, 3, psf=setup.psf)
    table = Localizations.concatenate(result.localizations for result in results)
    assert len(table) > 1000 and table == setup.localize(frames, workers=1)


@pytest.mark.parametrize("model", ["astigmatic", "spline", "biplane", "double-helix"])
def test_hot_pixels_and_uneven_background_are_rejected_in_first_frames(get_setup, match_to_truth, model):
    setup = get_setup(model)
    frames, truth = simulate(16, setup.scene, z_range_nm=(-400, 400), hot_pixels=15, unevenness=0.3)
    table = setup.localize(frames)
    found, _ = match_to_truth(table, truth)
    assert len(found) > 0.85 * len(truth) and len(table) < 1.04 * len(found)


@pytest.mark.parametrize("shape", [(1, 1), (4, 40), (5, 5), (9, 33), (20, 20)])
def test_tiny_flat_and_saturated_frames_give_finite_rows(get_setup, shape):
    frames = np.random.default_rng(5).integers(100, 300, (20, *shape), np.uint16)
    frames[5], frames[6], frames[7, : shape[0] // 2, :3] = 0, 65535, 65535
    table = get_setup("spline").localize(frames)
    assert "z_nm" in table and all(np.isfinite(column).all() for column in table.columns.values())


def test_calibration_with_other_pixel_size_or_frame_shape_is_rejected(get_setup):
    frames, setup = np.full((2, 64, 64), 100, np.uint16), get_setup("biplane")
    with pytest.raises(InputError, match="frames of 256 × 128 pixels, but these have 64 × 64"):
        setup.localize(frames)
    with pytest.raises(InputError, match="pixels of 100 nm, but these frames have 160 nm"):
        streamloc.localize(frames, setup.scene.camera.model_copy(update={"pixel_size_nm": 160}), psf=setup.psf)
    warm_up(Settings(psf=setup.psf))


def test_invalid_calibration_error_names_the_file(get_setup, tmp_path):
    setup, frame = get_setup("spline"), np.zeros((32, 32), np.uint16)
    for content in (b"", b"x,y\n1,2\n", setup.psf.read_bytes()[:3000]):
        (path := tmp_path / "beads.psf").write_bytes(content)
        with pytest.raises(InputError, match=r"beads\.psf is damaged, or is not"):
            streamloc.localize(frame, setup.scene.camera, psf=path)


def test_spots_at_the_borders_of_both_halves_give_finite_rows(get_setup):
    setup = get_setup("biplane")
    frames, _ = simulate(18, setup.scene, density_per_um2=1, z_range_nm=(-900, 900), hot_pixels=30)
    frames[3], frames[4] = np.random.default_rng(6).integers(65536, size=frames[3].shape), 65535
    table = setup.localize(frames)
    assert len(table) > 1000 and all(np.isfinite(column).all() for column in table.columns.values())


def test_border_spots_pass_numba_bounds_checks():
    test_id = f"{__file__}::test_spots_at_the_borders_of_both_halves_give_finite_rows"
    arguments = [sys.executable, "-m", "pytest", "-q", "--tb=line", test_id]
    process = subprocess.run(arguments, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True)
    assert process.returncode == 0, process.stdout.decode()

"""Measure converged fits per CPU second of each 3D model, on one core: `python benchmarks/depth_fits.py`.

`localize` runs on isolated spots, and its largest solver call is then repeated with the same boxes and initial values.
The time includes copying the boxes. A spot that matches templates at two depths is fitted from both.
"""

import tempfile
import time
import timeit
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import streamloc
from streamloc.analysis.scoring import compute_score
from streamloc.backends.cpu import joint_fit
from streamloc.backends.cpu.task import run_task
from streamloc.execution.pipeline import MIN_EPOCH_FRAMES
from streamloc.simd import LANE_COUNT
from streamloc.simulation import Biplane, Scene, bead_stack, draw, grid

SAMPLE = Scene(shape=(256, 256), density_per_um2=0.1, photons=4000, psf="astigmatic", z_range_nm=(-450, 450))
SCENES = {
    "astigmatic": SAMPLE,
    "spline": SAMPLE,
    "biplane": SAMPLE.replace_fields(psf="richards-wolf", biplane=Biplane(), shape=(256, 512)),
    "double-helix": SAMPLE.replace_fields(psf="double-helix", z_range_nm=(-700, 700)),
    "dipole": SAMPLE.replace_fields(psf="dipole", sample_index=1.33, z_range_nm=(150, 600)),
}
PLANE_COUNT, STEP_NM = 81, 20
FRAME_COUNT = MIN_EPOCH_FRAMES  # so that one solver call contains every spot
SPOTS_PER_FRAME, FIT_COUNT = 64, 1 << 17


@cache
def simulate_beads(scene):
    return bead_stack(scene, PLANE_COUNT, STEP_NM, beads=9, bead_photons=30_000)[0]


@cache
def calibrate_model(model, directory):
    """Calibrate `model` for its scene, save the calibration in `directory`, and return its path."""
    scene, path = SCENES[model], Path(directory, f"{model}.psf")
    if model == "dipole":
        beads, settings = None, {"na": scene.numerical_aperture, "wavelength_nm": scene.wavelength_nm}
    else:
        beads, settings = simulate_beads(scene), {"z_step_nm": STEP_NM}
    streamloc.calibrate_psf(beads, scene.camera, model=model, **settings).save(path)
    return path


def measure_fit_rate(scene, psf):
    x_nm, y_nm = grid(scene, SPOTS_PER_FRAME, FRAME_COUNT)
    z_nm = np.random.default_rng(0).uniform(*scene.z_range_nm, x_nm.shape)
    movie, truth = draw(scene, x_nm, y_nm, z_nm=z_nm, frame=np.arange(FRAME_COUNT)[:, None])
    with patch.object(joint_fit, "run_task", wraps=run_task) as solver:
        score = compute_score(streamloc.localize(movie, scene.camera, psf=psf, overlaps="keep", workers=1), truth)
    task, fit_count, input_slots, result_slots, extract_blocks = max(
        (call.args for call in solver.call_args_list), key=lambda args: args[1]
    )
    blocks = np.empty((fit_count // LANE_COUNT, input_slots, LANE_COUNT), np.float32)
    extract_blocks(0, blocks)

    def fill_blocks(first_spot, target):
        blocks.take(first_spot // LANE_COUNT + np.arange(len(target)), axis=0, out=target, mode="wrap")

    work = partial(run_task, task, FIT_COUNT, input_slots, result_slots, fill_blocks)
    converged = work()[:, joint_fit.CONVERGED].mean()
    rate = converged * FIT_COUNT / min(timeit.repeat(work, timer=time.process_time, number=1, repeat=2))
    speed = f"{task.box_size:3} | {rate:9,.0f} | {converged:9.1%} | {fit_count / len(truth):11.2f}"
    return f"{speed} | {score.recall:6.1%} | {score.rmse_z_nm:8.1f}"


def print_fit_rates(directory):
    print("| Model        | Box |    Fits/s | Converged |   Fits/spot | Recall | z RMS nm |")
    print("|--------------|----:|----------:|----------:|------------:|-------:|---------:|")
    for model, scene in SCENES.items():
        print(f"| {model:12} | {measure_fit_rate(scene, calibrate_model(model, directory))} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_fit_rates(temporary_directory)

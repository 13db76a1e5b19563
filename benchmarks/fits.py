"""Measure 7×7 spots per CPU second, for every estimator and PSF shape: `python benchmarks/fits.py [METHOD ...]`.

The time includes copying the boxes, the initial estimate and the shape test. The first run compiles for 1 to 2 minutes.
"""

import sys
import time
import timeit
from functools import partial

import numpy as np

import streamloc
from streamloc.backends.cpu.background_maps import BackgroundMaps, make_zero_map
from streamloc.backends.cpu.boxes import BoxExtractor, count_box_slots
from streamloc.backends.cpu.measure import CONVERGED, RESULT_SLOTS, MeasureTask
from streamloc.backends.cpu.task import run_task
from streamloc.estimators import METHODS
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import Gaussian
from streamloc.psf.shapes import SHAPES
from streamloc.simd import LANE_COUNT
from streamloc.simulation import SCMOS, simulate

BOX_SIZE, SIGMA = 7, 1.3


def make_blocks(spot_count):
    """Return blocks of `spot_count` isolated spots of 2,000 photons, on a background of 20 per pixel."""
    movie, truth = simulate(16_000, shape=(24, 24), density_per_um2=0.2, psf_sigma_nm=100 * SIGMA)
    is_isolated = np.bincount(truth["frame"])[truth["frame"]] == 1
    peaks = np.c_[truth["frame"], truth["y_nm"] // 100, truth["x_nm"] // 100].astype(np.int32)
    peaks = np.resize(peaks[is_isolated & ((peaks[:, 1:] >= 3) & (peaks[:, 1:] < 21)).all(axis=1)], (spot_count, 3))
    blocks = np.empty((spot_count // LANE_COUNT, count_box_slots(BOX_SIZE), LANE_COUNT), np.float32)
    extractor = BoxExtractor(
        movie, BackgroundMaps.from_level(make_zero_map(24)), BOX_SIZE, SCMOS.offset, SCMOS.photons_per_adu
    )
    extractor.extract_boxes(peaks, blocks)
    return blocks


def measure_cpu_seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def measure_fit_rate(blocks, method, shape="gaussian"):
    """Return the number of converged spots per CPU second."""

    def fill_blocks(first_spot, target):
        target[:] = blocks[first_spot // LANE_COUNT :][: len(target)]

    psf = SHAPES[shape].make_psf(Gaussian(SIGMA, (0.05 * SIGMA) ** -2, 3.0, BOX_SIZE / 2))
    task = MeasureTask(METHODS[method].make_method(psf), Poisson.from_camera(SCMOS), BOX_SIZE)
    work = partial(run_task, task, len(blocks) * LANE_COUNT, count_box_slots(BOX_SIZE), RESULT_SLOTS, fill_blocks)
    return float(work()[:, CONVERGED].sum()) / measure_cpu_seconds(work)


def print_dense_rate():
    movie = simulate(400, shape=(64, 64), density_per_um2=2, photons=2500, photon_spread=0.4, psf="airy")[0]
    work = partial(streamloc.localize, movie, SCMOS, workers=1)
    rate = len(work()) / measure_cpu_seconds(work)
    print(f"whole pipeline at 2 emitters per µm²: {rate:,.0f} localizations/s")


if __name__ == "__main__":
    boxes = make_blocks(1 << 18)
    for name in sys.argv[1:] or METHODS:
        for shape in METHODS[name].shapes:
            print(f"{name:24}{shape:20}{measure_fit_rate(boxes, name, shape) / 1e6:5.1f} M/s", flush=True)
    print_dense_rate()

"""Compare streamloc with Picasso in 3D on a simulated astigmatic movie, then print the table of `depth_fits.py`.

    pip install -e ".[bench]"
    pip install --no-deps picassosr==1.0.0
    python benchmarks/depth.py [--loops 6] [--threads 1]

Each tool calibrates from the same bead stack, which is not timed. It then runs in its own process, first on a few
frames to compile. The movie is in memory, and times are CPU times. The ratio compares localizations per second with
Picasso's for the same model. Rejecting overlaps is the closest equivalent of Picasso's single-emitter fits.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tifffile
from depth_fits import SAMPLE, STEP_NM, calibrate_model, print_fit_rates, simulate_beads
from peer_tools import (
    calibrate_picasso,
    prepare_picasso_astigmatic,
    prepare_picasso_spline,
    prepare_streamloc_library,
    to_table,
)
from peers import configure_threads, measure_peak_megabytes

from streamloc.analysis.scoring import compute_score
from streamloc.simulation import simulate

PICASSO = {"astigmatic": prepare_picasso_astigmatic, "spline": prepare_picasso_spline}
FRAME_COUNT, WARM_UP_FRAMES = 250, 20
MIN_TOTAL_S = 2  # a faster tool is run repeatedly, and its best time is reported


def time_best_run(tool, movie, thread_count, min_total_s):
    work, get_positions = tool(movie, SAMPLE.camera, thread_count)
    seconds = []
    while sum(seconds) <= min_total_s:
        result, start = None, time.process_time()  # free the previous table, so that it does not count as memory
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), get_positions(result)


def measure_tool(tool, movies, thread_count):
    """Return the best time in seconds, the localized rows, and the peak memory in MB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(time_best_run, tool, movies[0], thread_count, 0).result()
        run = process.submit(time_best_run, tool, movies[1], thread_count, MIN_TOTAL_S)
        megabytes = measure_peak_megabytes(run.result, interval_s=0.02)
    return *run.result(), megabytes


def compare_tools(directory, loop_count, thread_count):
    frames, truth = simulate(FRAME_COUNT, SAMPLE)
    movies = Path(directory, "short.tif"), Path(directory, "movie.tif")
    for path, pixels in zip(movies, (frames[:WARM_UP_FRAMES], np.tile(frames, (loop_count, 1, 1))), strict=True):
        tifffile.imwrite(path, pixels, photometric="minisblack")
    calibrations = calibrate_picasso(simulate_beads(SAMPLE), STEP_NM, SAMPLE.camera)
    movie_mb, spot_count = loop_count * frames.nbytes / 1e6, loop_count * len(truth)
    size = f"{SAMPLE.shape[1]} x {SAMPLE.shape[0]}, {movie_mb:.0f} MB, {spot_count:,} spots"
    print(f"\n{loop_count} x {FRAME_COUNT} frames of {size}\n")
    print(
        "| Model      | Tool              | CPU s |  Locs/s | Ratio | Recall |  False | RMS nm | z RMS nm | Peak MB |"
    )
    print(
        "|------------|-------------------|------:|--------:|------:|-------:|-------:|-------:|---------:|--------:|"
    )
    for (model, prepare_picasso), calibration in zip(PICASSO.items(), calibrations, strict=True):
        prepare_streamloc = partial(prepare_streamloc_library, psf=calibrate_model(model, directory))
        tools = {
            "Picasso": partial(prepare_picasso, calibration=calibration),
            "streamloc": prepare_streamloc,
            "streamloc, reject": partial(prepare_streamloc, overlaps="reject"),
        }
        results = {name: measure_tool(tool, movies, thread_count) for name, tool in tools.items()}
        rates = {name: len(rows) / seconds for name, (seconds, rows, _) in results.items()}
        for name, (seconds, rows, megabytes) in results.items():
            score = compute_score(to_table(rows[rows[:, 0] < FRAME_COUNT]), truth)
            speed = f"{seconds:5.2f} | {rates[name]:7,.0f} | {rates[name] / rates['Picasso']:5.1f}"
            fractions = f"{score.recall:6.1%} | {1 - score.precision:6.1%}"
            errors = f"{score.rmse_nm:6.1f} | {score.rmse_z_nm:8.1f}"
            print(f"| {model:10} | {name:17} | {speed} | {fractions} | {errors} | {megabytes:7.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loops", type=int, default=6, help=f"how often the movie repeats its {FRAME_COUNT} frames")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    configure_threads(options.threads, "streamloc", "picassosr")
    with tempfile.TemporaryDirectory() as directory:
        compare_tools(directory, options.loops, options.threads)
        print()
        print_fit_rates(directory)


if __name__ == "__main__":
    main()

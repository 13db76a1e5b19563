"""Compare streamloc with smappy and Picasso, on the same simulated movies and the same number of threads.

    pip install -e ".[bench]"
    pip install --no-deps picassosr==1.0.0
    python benchmarks/peers.py [--megapixels 400] [--repeats 5] [--threads 2]

Each tool runs in its own process: once to compile, once to measure memory, then repeatedly for its best time. Movies
are in memory, except for the CLI command, whose time includes starting Python, reading the TIFF and writing the CSV.
"""

import argparse
import os
import platform
import tempfile
import threading
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import tifffile
from peer_tools import TOOLS, to_table

from streamloc import Localizations
from streamloc.analysis.scoring import compute_score
from streamloc.simulation import SCMOS, simulate

SHAPES = {"small": (128, 128), "full chip": (2048, 2048), "odd": (301, 517)}
SAMPLE = {"camera": SCMOS, "density_per_um2": 0.1, "photons": 2000, "photon_spread": 0.3, "background": 20}
MATCH_RADIUS_NM = 100
BASELINE = "smappy"


def measure_peak_megabytes(work: Callable[[], object], interval_s: float = 0.002) -> float:
    """Return the peak resident memory during `work`: of the child processes, if any, otherwise of this process."""
    current_process, own_rss, children_rss, stop_event = psutil.Process(), [], [0], threading.Event()

    def sample_memory() -> None:
        while not stop_event.is_set():
            own_rss.append(current_process.memory_info().rss)
            with suppress(psutil.NoSuchProcess):
                children_rss.append(sum(child.memory_info().rss for child in current_process.children(recursive=True)))
            stop_event.wait(interval_s)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        work()
    finally:
        stop_event.set()
        sampler.join()
    return (max(children_rss) or max(own_rss)) / 1e6


def measure_tool(tool: str, movie: Path, thread_count: int, repeat_count: int) -> tuple[float, float, Localizations]:
    """Return the best time in seconds, the peak memory in MB, and the table."""
    work, get_positions = TOOLS[tool](movie, SCMOS, thread_count)
    result = work()
    megabytes = measure_peak_megabytes(work)
    return min(timeit.repeat(work, number=1, repeat=repeat_count)), megabytes, to_table(get_positions(result))


def compare_tools(label: str, shape: tuple[int, int], options: argparse.Namespace) -> None:
    frame_count = max(2, round(options.megapixels * 1e6 / np.prod(shape)))
    frames, truth = simulate(frame_count, shape=shape, **SAMPLE)
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        movie = Path(directory, "movie.tif")
        tifffile.imwrite(movie, frames, photometric="minisblack")
        for tool in TOOLS:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results[tool] = process.submit(measure_tool, tool, movie, options.threads, options.repeats).result()
    size = f"{shape[1]} x {shape[0]}, {frames.nbytes / 1e6:.0f} MB"
    print(f"\n{label}: {frame_count:,} frames of {size}, {len(truth):,} spots\n")
    print(f"| {'Tool':18} |  Mpx/s | x {BASELINE} | Recall |  False | RMS nm | Peak MB |")
    print(f"|{'-' * 20}|-------:|---------:|-------:|-------:|-------:|--------:|")
    for tool, (seconds, megabytes, table) in results.items():
        result = compute_score(table, truth, MATCH_RADIUS_NM)
        recall, false_fraction, error_nm = result.recall, 1 - result.precision, result.rmse_nm
        speed = f"{frames.size / seconds / 1e6:6.0f} | {results[BASELINE][0] / seconds:8.2f}"
        print(
            f"| {tool:18} | {speed} | {recall:6.1%} | {false_fraction:6.1%} | {error_nm:6.1f} | {megabytes:7.0f} |",
            flush=True,
        )


def configure_threads(thread_count: int, *packages: str) -> None:
    """Limit the threads of child processes to `thread_count`, and print the versions of `packages`."""
    os.environ["NUMBA_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(thread_count)
    print(", ".join(f"{name} {version(name)}" for name in packages))
    print(f"{thread_count} threads of {os.cpu_count()} on {platform.platform()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megapixels", type=float, default=400, help="size of each movie")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    configure_threads(options.threads, "streamloc", "smappy-smlm", "picassosr")
    for label, shape in SHAPES.items():
        compare_tools(label, shape, options)


if __name__ == "__main__":
    main()

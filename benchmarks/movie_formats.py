"""Measure the speed and the memory of reading a large movie in each vendor's format, from the page cache.

    python benchmarks/movie_formats.py [--gigabytes 1] [--directory DIR]

The tests' writers make one movie at a time, which is then removed. A classic TIFF (LSM, STK, ImageJ) holds under 4 GB.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from streamloc.io.movies import open_movie

SIZE = 512  # pixels along each axis


def measure_reading(path: Path) -> str:
    process, start_time = psutil.Process(), time.perf_counter()
    with open_movie(path) as movie:
        open_time, peak_bytes = time.perf_counter(), 0
        for _ in movie.iter_chunks():
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        rate = len(movie) / (time.perf_counter() - open_time)
    return f"{len(movie):,} | {open_time - start_time:.2f} | {rate:,.0f} | {peak_bytes / 1e6:.0f}"


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "io"))
    import vendor_movies as vendors

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--directory")
    arguments = parser.parse_args()
    frame = np.random.default_rng(0).poisson(200, (SIZE, SIZE)).astype(np.uint16)
    frames = np.broadcast_to(frame, (int(arguments.gigabytes * 1e9 / frame.nbytes), SIZE, SIZE))
    writers = {
        name: partial(getattr(vendors, f"write_{name}"), frames=frames)
        for name in ("dcimg", "czi", "lif", "stk", "fits", "hdf5", "nd2", "imagej_signed")
    } | {
        "sif": partial(vendors.write_sif, frames=frames[::2]),  # float32
        "lsm": partial(vendors.write_lsm, frames=frames[None, :, None, None]),
        "image_files": partial(vendors.write_image_files, frames=frames[None, None]),
        "hdf5, lzf": partial(vendors.write_hdf5, frames=frames, chunks=(100, 64, 64), compression="lzf", shuffle=True),
    }
    print("| Format | Frames | Import and open, s | Frames/s | Peak RSS, MB |\n|---|---|---|---|---|")
    for name, write_movie in writers.items():
        with (
            tempfile.TemporaryDirectory(dir=arguments.directory) as directory,
            ProcessPoolExecutor(1, get_context("spawn")) as executor,
        ):
            print(f"| {name} | {executor.submit(measure_reading, write_movie(Path(directory))).result()} |", flush=True)


if __name__ == "__main__":
    main()

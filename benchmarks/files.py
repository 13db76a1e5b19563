"""Measure the speed and memory of localizing a large TIFF, and the speed of writing tables.

    python benchmarks/files.py [--gigabytes 5] [--rows 10000000] [--folder DIR]

It needs about `--gigabytes` + 2 GB of free space in that directory, and removes its files afterwards.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import tifffile

import streamloc
from streamloc.cli import main as run_cli
from streamloc.execution.movie import analyze_movie
from streamloc.export.exporter import export_localizations
from streamloc.export.options import ExportOptions
from streamloc.io.movies import Movie
from streamloc.io.tables import FORMATS, TableInfo
from streamloc.simulation import SCMOS, simulate

SHAPE, DISTINCT_FRAMES = (512, 512), 256


class LoopedMovie(Movie):
    """Repeats `frames` from memory, to match the contents of the file."""

    def __init__(self, frames: np.ndarray, frame_count: int) -> None:
        super().__init__(frame_count, SHAPE)
        self._doubled_frames = np.concatenate([frames, frames])

    def _read_frames(self, start: int, stop: int) -> np.ndarray:
        return self._doubled_frames[start % DISTINCT_FRAMES :][: stop - start]


@contextmanager
def print_timing(label: str, pixel_count: int = 0) -> Iterator[None]:
    """Print the wall time, CPU time and disk reads of the block. Reads that miss the page cache are disk-bound."""
    wall, cpu, read_bytes = time.perf_counter(), time.process_time(), psutil.disk_io_counters().read_bytes
    yield
    read_bytes = psutil.disk_io_counters().read_bytes - read_bytes
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    rate = f"{pixel_count / wall / 1e6:7.0f} Mpx/s" if pixel_count else ""
    print(f"{label:44}{wall:6.1f} s {cpu:6.1f} CPU s{read_bytes / 1e6:7.0f} MB from the disk{rate}", flush=True)


def run_command(path: Path, pixel_count: int) -> None:
    camera_flags = ["--pixel-size", SCMOS.pixel_size_nm, "--offset", SCMOS.offset]
    camera_flags += ["--electrons-per-adu", SCMOS.electrons_per_adu]
    with print_timing("streamloc localize, with drift and CSV", pixel_count), suppress(SystemExit):
        run_cli([str(argument) for argument in ("localize", path, "-o", path.with_suffix(".csv"), *camera_flags)])
    if (status := Path("/proc/self/status")).exists():
        print("Peak memory:", *status.read_text().partition("VmHWM:")[2].split()[:2], flush=True)


def run_in_new_process(function: Callable[..., None], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(function, *arguments).result()


def benchmark_large_tiff(directory: Path, gigabytes: float) -> None:
    frames = simulate(DISTINCT_FRAMES, shape=SHAPE, density_per_um2=0.05)[0]
    looped = LoopedMovie(frames, round(gigabytes * 1e9 / frames[0].nbytes))
    planes = (frames[index % DISTINCT_FRAMES] for index in range(len(looped)))
    tifffile.imwrite(path := directory / "movie.tif", planes, shape=(len(looped), *SHAPE), dtype="u2", bigtiff=True)
    with path.open("r+b") as file:
        os.fsync(file.fileno())  # so that the timings exclude the write-back
    streamloc.localize(frames, SCMOS)
    pixel_count = len(looped) * frames[0].size
    with streamloc.open_movie(path) as file_movie:
        for label, movie in 2 * (("From memory", looped), (f"From a {gigabytes:g} GB TIFF", file_movie)):
            with print_timing(label, pixel_count):
                for _ in analyze_movie(movie, SCMOS, streamloc.Settings()):
                    pass
    run_in_new_process(run_command, path, pixel_count)


def benchmark_export(directory: Path, row_count: int) -> None:
    """Time the export of `row_count` rows, made by repeating the table of a short movie, to every format."""
    table = streamloc.localize(simulate(DISTINCT_FRAMES, shape=(256, 256), density_per_um2=0.2)[0], SCMOS)
    info = TableInfo(source={}, width=256, height=256, frames=0, camera=SCMOS, settings={})

    def iter_batches() -> Iterator[streamloc.Localizations]:
        for index, offset in enumerate(range(0, row_count, len(table))):
            columns = table.columns | {"frame": table["frame"] + index * DISTINCT_FRAMES}
            yield streamloc.Localizations(columns)[: row_count - offset]

    export_localizations([table], info, [directory / "warm.png"])
    for suffix, drift in [(".csv", True), *((suffix, False) for suffix in (*FORMATS, ".tif", ".png"))]:
        with print_timing(f"{row_count:,} rows to {suffix}{', with drift' * drift}"):
            result = export_localizations(
                iter_batches(), info, [directory / f"table{suffix}"], ExportOptions(drift=drift)
            )
        for file in result.files:
            file.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=5, help="0 skips the movie")
    parser.add_argument("--rows", type=int, default=10_000_000, help="0 skips the tables")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    for run_benchmark, size in ((benchmark_large_tiff, options.gigabytes), (benchmark_export, options.rows)):
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary_directory:
            if size:
                run_benchmark(Path(temporary_directory), size)

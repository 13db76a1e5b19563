"""Measure the lag of `streamloc watch` behind a file's writer: `python benchmarks/follow.py [--seconds 10]`.

The writer, `watch` and `serve` are three processes. A frame's lag is the time from the end of its write to its result.
NDTiff is written by ndstorage, and MMStack by the tests' mock of the Java writer. The script needs the `dev` extra and
an idle machine. Set TMPDIR (TEMP on Windows) to measure another disk.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from live import TILE, format_percentiles, make_movie
from ndstorage import NDTiffDataset

import streamloc
from streamloc.simulation import simulate

sys.path.append(str(Path(__file__).parents[1] / "tests" / "bridge"))
from mock_mmstack import MMStackWriter

CASES = [(512, 100), (128, 1000), (1024, 100)]  # frame size in pixels, frames per second
# Micro-Manager records every device property with each frame.
PROPERTIES = {f"Device-Property{index}": "0.0000" for index in range(250)}


@contextmanager
def run_command(*arguments):
    """Run a `streamloc` command, and yield a function that waits for a pattern in its output."""

    def wait_for_output(pattern):
        return next(match for line in process.stdout if (match := re.search(pattern, line)))

    with subprocess.Popen(
        [sys.executable, "-m", "streamloc", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield wait_for_output
        finally:
            process.terminate()


def open_mmstack_writer(directory):
    writer = MMStackWriter(directory, frames_per_part=900)
    return lambda frame, index: writer.write(frame, **PROPERTIES), writer.close


def open_ndtiff_writer(directory):
    dataset = NDTiffDataset(str(directory.parent), name=directory.name, writable=True)
    dataset.initialize({})
    tags = PROPERTIES | {"PixelSizeUm": 0.1}
    return lambda frame, index: dataset.put_image({"time": index}, frame, tags), dataset.finish


WRITERS = {"mmstack": open_mmstack_writer, "ndtiff": open_ndtiff_writer}


def write_frames(write, close, movie, fps, duration_s):
    """Write frames at `fps` for `duration_s`, and return the time at which each write finished."""
    written_s, start = np.empty(round(fps * duration_s)), time.perf_counter()
    for index in range(len(written_s)):
        time.sleep(max(0, start + index / fps - time.perf_counter()))
        write(movie[index % len(movie)], index)
        written_s[index] = time.time()
    close()
    return written_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="length of each acquisition")
    duration_s = parser.parse_args().seconds
    tile = simulate(200, TILE)[0]
    with (
        tempfile.TemporaryDirectory() as runs_directory,
        run_command("serve", "--listen", "tcp://127.0.0.1:0", "--port", 0, "--runs", runs_directory) as wait_for_server,
    ):
        address = wait_for_server(r"(tcp://\S+)\. ")[1]
        for (size, fps), format_name in ((case, format_name) for case in CASES for format_name in WRITERS):
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as data_directory,
                run_command(
                    "watch", data_directory, "--to", address, "--offset", 100, "--electrons-per-adu", 0.5
                ) as wait_for_watch,
            ):
                wait_for_watch("Watching")
                written_s = write_frames(
                    *WRITERS[format_name](Path(data_directory, "cell")), make_movie(tile, size), fps, duration_s
                )
                analyzed_s = streamloc.open_run(wait_for_watch("localizations in (.*)")[1]).frames()["analyzed_s"]
            lags = analyzed_s - written_s
            print(
                f"{format_name}, {size} px at {fps} fps: {format_percentiles(lags, 0)}; "
                f"at most {1000 * lags[:fps].max():.0f} ms in the first second, {1000 * lags[fps:].max():.0f} ms after"
            )


if __name__ == "__main__":
    main()

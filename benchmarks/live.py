"""Benchmark live analysis, with the analyzer in its own process: `python benchmarks/live.py [--seconds 10]`.

Paced runs measure the duration of `send`, the latency from `send` to the result, and the analyzer's CPU usage.
Unthrottled runs measure the highest rate that the sender and the analyzer sustain together. With `--model`, the movie
is 3D and the analyzer has a PSF calibration, as with `serve --psf`. Run it on an idle machine.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from depth_fits import SCENES, calibrate_model

import streamloc
from streamloc.simulation import Scene, simulate

PACED_CASES = [(512, 100), (128, 5000), (1024, 100), (2048, 100)]  # frame size in pixels, frames per second
UNTHROTTLED_SIZES = [128, 512, 2048]
PACED_CASES_3D, UNTHROTTLED_SIZES_3D = [(512, 200)], [512]
TILE = Scene(shape=(128, 128), density_per_um2=0.1)
MOVIE_BYTES = 128 << 20  # larger than the CPU caches, like a camera's buffer


def run_analyzer(runs_directory, psf, pipe):
    from streamloc.live.analyzer import Analyzer

    with Analyzer("tcp://127.0.0.1:0", Path(runs_directory), streamloc.Settings(psf=psf)) as analyzer:
        pipe.send(analyzer.address)
        while pipe.recv() != "stop":
            pipe.send(time.process_time())


def query_cpu_seconds(pipe):
    """Return the CPU time that the analyzer process has used so far."""
    pipe.send("time")
    return pipe.recv()


def make_movie(tile, frame_size):
    repeat_count = frame_size // TILE.shape[0]
    return np.tile(tile[: MOVIE_BYTES // (2 * frame_size**2)], (1, repeat_count, repeat_count))


def measure_paced(address, movie, fps, duration_s):
    send_times = np.empty(round(fps * duration_s))
    with streamloc.Client(address, TILE.camera) as client:
        start = time.perf_counter()
        for index in range(len(send_times)):
            if (wait_s := start + index / fps - time.perf_counter()) > 0:
                time.sleep(wait_s)
            send_start = time.perf_counter()
            client.send(movie[index % len(movie)])
            send_times[index] = time.perf_counter() - send_start
    frames = streamloc.open_run(client.totals.folder).frames()
    latencies = frames["analyzed_s"] - frames["sent_s"]
    send, latency = format_percentiles(send_times, 3), format_percentiles(latencies, 1)
    return f"send {send}; send to analyzed {latency}; {client.totals.dropped} dropped"


def measure_unthrottled(address, movie, duration_s, share_memory):
    start = time.perf_counter()
    with streamloc.Client(address, TILE.camera, buffer_bytes=512 << 20, share_memory=share_memory) as client:
        while time.perf_counter() - start < duration_s:
            client.send(movie[client.offered % len(movie)], wait=True)
    fps = client.totals.analyzed / (time.perf_counter() - start)
    return f"{fps:,.0f} fps, {fps * movie[0].nbytes / 1e6:,.0f} MB/s"


def format_percentiles(times_s, digits):
    median, p99 = 1000 * np.percentile(times_s, [50, 99])
    return f"median {median:.{digits}f} ms, p99 {p99:.{digits}f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="length of each run")
    parser.add_argument("--model", choices=["astigmatic", "spline", "double-helix", "dipole"], help="localize in 3D")
    options = parser.parse_args()
    duration_s, model = options.seconds, options.model
    tile = simulate(256, SCENES[model].replace_fields(shape=TILE.shape))[0] if model else simulate(1000, TILE)[0]
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    with tempfile.TemporaryDirectory() as runs_directory:
        psf = calibrate_model(model, runs_directory) if model else None
        server = context.Process(target=run_analyzer, args=(runs_directory, psf, child_pipe), daemon=True)
        server.start()
        child_pipe.close()  # so that `recv` raises, instead of blocking, if the server dies
        address = pipe.recv()
        for frame_size, fps in PACED_CASES_3D if model else PACED_CASES:
            movie, start_cpu_s = make_movie(tile, frame_size), query_cpu_seconds(pipe)
            result = measure_paced(address, movie, fps, duration_s)
            cores = (query_cpu_seconds(pipe) - start_cpu_s) / duration_s
            print(f"{frame_size} px at {fps} fps: {result}; {cores:.2f} cores", flush=True)
        for frame_size in UNTHROTTLED_SIZES_3D if model else UNTHROTTLED_SIZES:
            shared_result, socket_result = (
                measure_unthrottled(address, make_movie(tile, frame_size), duration_s, share_memory)
                for share_memory in (True, False)
            )
            print(f"{frame_size} px unthrottled: {shared_result}; through the socket {socket_result}", flush=True)
        pipe.send("stop")
        server.join()


if __name__ == "__main__":
    main()

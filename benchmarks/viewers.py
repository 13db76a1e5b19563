"""Benchmark the dashboard server under load: `python benchmarks/viewers.py [views] [refresh] [viewers]`.

`views` times images of a run of 100 M localizations, and prints the server's memory. `refresh` polls a live image as
the page does. `viewers` compares unthrottled ingest with and without five viewers, one of them stalled.
The server runs in its own process. Use an idle machine. The script needs psutil, and 3.5 GB of disk for `views`.
"""

import argparse
import http.client
import json
import multiprocessing
import socket
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from websockets.sync.client import connect

import streamloc
from streamloc.analysis import Drift
from streamloc.core.frames import FIRST_BLOCK_FRAMES
from streamloc.io.runs.batch import FRAME_COLUMNS, Batch, build_frame_table
from streamloc.io.runs.extras import ANALYSIS_FILE, write_extra
from streamloc.io.runs.info import RunInfo
from streamloc.io.runs.writer import RunWriter, create_run
from streamloc.live.ingest.keyring import Keyring
from streamloc.live.monitoring import reports
from streamloc.server.access import AccessPolicy, Grant
from streamloc.simulation import Scene, simulate

TILE = Scene(shape=(128, 128), density_per_um2=0.1)
FRAME_SIZE, FIELD_NM = 512, 51_200
SCREEN = {"width": 1400, "height": 1000}
BATCH_ROWS, BATCH_FRAMES = 200_000, 200


@cache
def read_token():
    return AccessPolicy(Keyring()).create_token(Grant())


def serve_until_stopped(runs_directory, pipe):
    from streamloc.live.analyzer import Analyzer
    from streamloc.server.dashboard import bind_listener, serve_dashboard

    analyzer = Analyzer("tcp://127.0.0.1:0", runs_directory, streamloc.Settings())
    with bind_listener(0) as listener, analyzer, serve_dashboard(analyzer, listener):
        pipe.send((analyzer.address, listener.getsockname()[1]))
        pipe.recv()


@contextmanager
def run_server(runs_directory):
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    (process := context.Process(target=serve_until_stopped, args=(runs_directory, child_pipe), daemon=True)).start()
    child_pipe.close()  # so that `recv` raises, instead of blocking, if the server dies
    yield *pipe.recv(), psutil.Process(process.pid)
    pipe.send("stop")
    process.join()


def fetch_api(connection, path, **query):
    connection.request("GET", f"/api/{path}?{urlencode(query)}&token={read_token()}")
    return connection.getresponse().read()


def parse_header(body):
    return json.loads(body[4 : 4 + int.from_bytes(body[:4], "little")])


def make_viewport(pixel_nm, shift_nm=0.0):
    left, top = (FIELD_NM / 2 - length * pixel_nm / 2 + shift_nm for length in SCREEN.values())
    return {"left_nm": left, "top_nm": top, "pixel_nm": pixel_nm, **SCREEN}


def write_long_run(runs_directory, row_count, has_z):
    """Write a finished run of `row_count` rows, with a stored analysis of 500 nm of drift."""
    rng, frame_count = np.random.default_rng(0), row_count // BATCH_ROWS * BATCH_FRAMES
    counts = {
        "frames_offered": frame_count,
        "frames_analyzed": frame_count,
        "localizations": row_count,
        "state": "finished",
    }
    fields = {
        "width": FRAME_SIZE,
        "height": FRAME_SIZE,
        "camera": TILE.camera,
        "settings": streamloc.Settings().model_dump(),
    }
    run_directory = create_run(
        runs_directory, RunInfo(id="long", name="", started=datetime.now().astimezone(), **fields, **counts)
    )
    typical = {"photons": 2000, "background": 20, "sigma_nm": 130, "precision_nm": 8}
    typical |= {"z_nm": 300, "z_precision_nm": 20} if has_z else {}
    columns = {name: np.float32(value * rng.lognormal(0, 0.3, BATCH_ROWS)) for name, value in typical.items()}
    with closing(RunWriter(run_directory)) as writer:
        for first_frame in range(0, frame_count, BATCH_FRAMES):
            x, y = FIELD_NM * rng.random((2, BATCH_ROWS), np.float32)
            frame = first_frame + np.arange(BATCH_ROWS) // (BATCH_ROWS // BATCH_FRAMES)
            statistics = dict.fromkeys(FRAME_COLUMNS, 1) | {"frame": first_frame + np.arange(BATCH_FRAMES)}
            table = streamloc.Localizations({"frame": frame, "x_nm": x, "y_nm": y, **columns})
            writer.append(Batch(build_frame_table(BATCH_FRAMES, **statistics), table))
    drift = Drift(np.array([0.0, frame_count]), np.array([[0.0, 0], [400, 300]]), 1.0)
    write_extra(
        run_directory,
        ANALYSIS_FILE,
        {"frames": frame_count, "final": True, "drift": reports.build_drift_report(drift, "auto", refined=True)},
    )


def benchmark_views(runs_directory, row_count, has_z):
    write_long_run(runs_directory, row_count, has_z)
    view_cases = {"plain": {}, "filtered": {"photons_min": 1500, "precision_nm_max": 9}, "by time": {"by": "time"}}
    view_cases |= {"by depth": {"by": "depth"}} if has_z else {}
    with run_server(runs_directory) as (_, port, process):
        connection, started = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
        while parse_header(fetch_api(connection, "runs/long/image", **make_viewport(50)))["complete"] < 1:
            time.sleep(0.1)
        print(f"{row_count:,} localizations reopened and fully rendered in {time.perf_counter() - started:.1f} s")
        for pixel_nm in (50, 16, 4, 2, 1, 0.25):
            max_ms = {}
            for name, view_options in view_cases.items():
                for shift_nm in (0, 700, 1400):  # each shift misses the server's cache
                    started = time.perf_counter()
                    fetch_api(connection, "runs/long/image", **make_viewport(pixel_nm, shift_nm + 1), **view_options)
                    max_ms[name] = max(max_ms.get(name, 0), 1000 * (time.perf_counter() - started))
            print(f"{pixel_nm} nm pixels, slowest:", ", ".join(f"{name} {ms:.0f} ms" for name, ms in max_ms.items()))
        print(f"server memory: {process.memory_info().rss / 1e9:.2f} GB", flush=True)


def poll_run(port, run_id, stop_event, arrivals, size=SCREEN):
    """Request the status, the whole image and the frame at up to 20 Hz, as the page does."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with connect(f"ws://127.0.0.1:{port}/api/status?token={read_token()}", proxy=None, max_size=None) as status:
        while not stop_event.is_set():
            deadline = time.time() + 0.05
            status.send(json.dumps({"run": run_id}))
            status.recv()
            image_header = parse_header(fetch_api(connection, f"runs/{run_id}/image", **make_viewport(50) | size))
            arrivals.append((time.time(), image_header["frames"][1]))
            fetch_api(connection, f"runs/{run_id}/frame", left_nm=0, top_nm=0, pixel_nm=130, width=400, height=400)
            stop_event.wait(deadline - time.time())


def run_stalled_viewer(port, run_id, stop_event):
    """Send 20 image requests, and never read the responses."""
    with socket.create_connection(("127.0.0.1", port), timeout=1) as connection, suppress(TimeoutError):
        path = f"/api/runs/{run_id}/image?{urlencode(make_viewport(50))}&token={read_token()}"
        connection.sendall(20 * f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        stop_event.wait()


@contextmanager
def run_viewers(port, client, movie, active_count, stalled_count=0):
    for frame in movie[:FIRST_BLOCK_FRAMES]:  # no frame is stored before the first block is complete
        client.send(frame)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while not json.loads(fetch_api(connection, f"runs/{client.run_id}")).get("frames_analyzed"):
        time.sleep(0.02)
    stop_event, arrivals, common_arguments = threading.Event(), [], (port, client.run_id)
    sizes = [SCREEN | {"width": SCREEN["width"] - 10 * k} for k in range(active_count)]
    threads = [
        threading.Thread(target=poll_run, args=(*common_arguments, stop_event, arrivals, size)) for size in sizes
    ]
    threads += [
        threading.Thread(target=run_stalled_viewer, args=(*common_arguments, stop_event)) for _ in range(stalled_count)
    ]
    for thread in threads:
        thread.start()
    try:
        yield arrivals
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def benchmark_refresh(address, port, movie, duration_s):
    with streamloc.Client(address, TILE.camera) as client, run_viewers(port, client, movie, 1) as arrivals:
        sent = [time.time()]
        while len(sent) < 100 * duration_s:
            time.sleep(max(sent[0] + len(sent) / 100 - time.time(), 0))
            sent.append(time.time())
            client.send(movie[client.offered % len(movie)])
    times, newest = np.array(arrivals).T
    newest -= FIRST_BLOCK_FRAMES - 1  # `sent` starts at the last frame of the first block
    # From each frame to the first image that contains it, which includes the polling interval.
    delays = times[np.searchsorted(newest, np.arange(newest[-1] + 1))] - sent[: int(newest[-1]) + 1]
    median, p95 = 1000 * np.percentile(delays, [50, 95])
    print(f"{FRAME_SIZE} px at 100 fps: {len(set(newest)) / duration_s:.1f} new images per second,", end=" ")
    print(f"median {median:.0f} ms and p95 {p95:.0f} ms after the frame", flush=True)


def measure_unthrottled(address, port, movie, duration_s, active_count, stalled_count):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    client = streamloc.Client(address, TILE.camera, buffer_bytes=256 << 20)
    with client, run_viewers(port, client, movie, active_count, stalled_count) as arrivals:
        started = time.perf_counter()
        while time.perf_counter() - started < duration_s:
            client.send(movie[client.offered % len(movie)], wait=True)
        analyzed = json.loads(fetch_api(connection, f"runs/{client.run_id}"))["frames_analyzed"]
        rates = analyzed / (time.perf_counter() - started), len(arrivals) / duration_s / max(active_count, 1)
    while not json.loads(fetch_api(connection, f"runs/{client.run_id}/analysis"))["final"]:
        time.sleep(0.2)
    return rates


def benchmark_viewers(address, port, movie, duration_s):
    pairs = [
        [measure_unthrottled(address, port, movie, duration_s, *viewer_counts) for viewer_counts in ((0, 0), (4, 1))]
        for _ in range(3)
    ]
    (baseline_fps, _), (loaded_fps, hz) = np.median(pairs, axis=0)
    print(
        f"{FRAME_SIZE} px unthrottled: {baseline_fps:,.0f} fps without viewers, {loaded_fps:,.0f} with five,", end=" "
    )
    print(f"{100 * (1 - loaded_fps / baseline_fps):.1f}% less; each received {hz:.1f} images per second", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["views", "refresh", "viewers"])
    parser.add_argument("--rows", type=float, default=1e8)
    parser.add_argument("--seconds", type=float, default=5, help="length of each live run")
    parser.add_argument("--deep", action="store_true", help="add z columns to the run of `views`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if "views" in options.parts:
            benchmark_views(Path(directory, "long"), int(options.rows), options.deep)
        live_benchmarks = {"refresh": benchmark_refresh, "viewers": benchmark_viewers}
        if selected := [run_benchmark for name, run_benchmark in live_benchmarks.items() if name in options.parts]:
            movie = np.tile(simulate(250, TILE)[0], (1, FRAME_SIZE // 128, FRAME_SIZE // 128))
            with run_server(Path(directory, "live")) as (address, port, _):
                for run_benchmark in selected:
                    run_benchmark(address, port, movie, options.seconds)


if __name__ == "__main__":
    main()

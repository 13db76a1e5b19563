"""Soak test of a real server: `python benchmarks/soak.py [--minutes 30] [--fps 700]`.

Runs are recorded back to back while viewers connect and disconnect and settings change. After each run, the script
prints the server's memory and latency, and checks that the sender, the API and the run directory have the same frame
and row counts. It exits with 1 on a mismatch, a dropped frame, a failed request or memory growth. It needs psutil and
2 GB of disk.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
from websockets.sync.client import connect

import streamloc
from streamloc.simulation import CELL, simulate

FRAME_SIZE, VIEWER_COUNT, MAX_RUN_S, MIN_RUNS = 128, 3, 90, 12
MAX_MEMORY_GROWTH = 1.15  # ratio of the memory in the last quarter of the runs to that in the second
REJECT = {"overlaps": "reject"}
SETTINGS_CHANGES = [
    {"method": "mle", "overlaps": "fit", "threshold": 5} | change
    for change in ({"threshold": 4.5}, REJECT, REJECT | {"method": "radial"}, {"threshold": 6}, {})
]


class SoakTest:
    def __init__(self, server: psutil.Process, address: str, url: str, token: str) -> None:
        self.server, self.address, self.url = server, address, url
        self.status_url = f"{url.replace('http', 'ws', 1)}/api/status?token={token}"
        self.http = httpx.Client(base_url=f"{url}/api", headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        self.http.timeout = 120
        self.stop_event = threading.Event()
        self.errors: list[str] = []
        self.latencies: list[float] = []  # of image requests, since the last run ended

    def repeat_action(self, action, seed: int) -> None:
        rng = random.Random(seed)
        while not self.stop_event.wait(rng.uniform(0, 4)):
            try:
                action(rng)
            except Exception as error:
                self.errors.append(f"{action.__name__}: {error!r}")

    def view_run(self, rng: random.Random) -> None:
        """Request images at random zoom levels, of the newest run or, in 30% of calls, a random one."""
        runs = self.http.get("/runs").raise_for_status().json()
        run_id = rng.choice(runs)["id"] if runs and rng.random() < 0.3 else None
        with connect(self.status_url, origin=self.url, proxy=None) as status:
            for _ in range(rng.randrange(5, 100)):
                status.send(json.dumps({"run": run_id}))
                if self.stop_event.wait(0.1) or not (run := json.loads(status.recv(120))["run"]):
                    return
                viewport = {
                    "left_nm": rng.uniform(0, 6000),
                    "top_nm": rng.uniform(0, 6000),
                    "pixel_nm": rng.uniform(2, 30),
                }
                kind, started = rng.choice(["image", "image", "frame", "widefield"]), time.perf_counter()
                query = viewport | {"width": 800, "height": 600}
                self.http.get(f"/runs/{run['id']}/{kind}", params=query).raise_for_status()
                self.latencies.append(time.perf_counter() - started)

    def change_settings(self, rng: random.Random) -> None:
        for run in self.http.get("/runs").raise_for_status().json():
            if run["state"] == "running":
                response = self.http.put(f"/runs/{run['id']}/settings", json=rng.choice(SETTINGS_CHANGES))
                if response.is_error and self.http.get(f"/runs/{run['id']}").json()["state"] == "running":
                    response.raise_for_status()

    def record_run(self, movie: np.ndarray, frame_count: int, fps: float) -> tuple[int, str]:
        """Record a run and check its counts. Return the server's memory in MB, and a line of statistics."""
        with streamloc.Client(self.address, CELL.camera) as client:
            start = time.perf_counter()
            for index in range(frame_count):
                time.sleep(max(start + index / fps - time.perf_counter(), 0))
                client.send(movie[index % len(movie)])
        totals, summary = client.totals, self.http.get(f"/runs/{client.run_id}").json()
        stored = streamloc.open_run(totals.folder)
        frame_table, row_count = stored.frames(), sum(len(batch.localizations) for batch in stored.batches())
        counts_by_name = {
            "offered": (frame_count, totals.offered, summary["frames_offered"], totals.analyzed + totals.dropped),
            "analyzed": (
                totals.analyzed,
                summary["frames_analyzed"],
                len(frame_table["frame"]),
                len(set(frame_table["frame"])),
            ),
            "dropped": (0, totals.dropped, summary["frames_dropped"]),
            "rows": (totals.localizations, summary["localizations"], row_count, frame_table["accepted"].sum()),
        }
        self.errors += [
            f"{client.run_id}: {name} {values}" for name, values in counts_by_name.items() if len(set(values)) > 1
        ]
        latencies, self.latencies = self.latencies or [np.nan], []
        percentiles = (
            1000 * np.percentile(times, [50, 99])
            for times in (frame_table["analyzed_s"] - frame_table["sent_s"], latencies)
        )
        memory = self.server.memory_info().rss >> 20
        handles = self.server.num_handles() if psutil.WINDOWS else self.server.num_fds()
        counts = row_count, totals.dropped, len(summary["changes"]), memory, self.server.num_threads(), handles
        return memory, "".join(f"{value:10,.0f}" for value in (*counts, *np.concatenate(list(percentiles))))


@contextmanager
def run_server(runs: Path) -> Iterator[SoakTest]:
    options = ["--listen", "tcp://127.0.0.1:0", "--port", "0", "--runs", runs]
    arguments = [sys.executable, "-um", "streamloc", "serve", *options]
    with (
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server,
        ThreadPoolExecutor(1) as relay,
    ):
        try:
            output = ""
            while "tcp://" not in output or "#token=" not in output:
                output += server.stdout.readline() or sys.exit(f"the server did not start: {output}")
            error_lines = (line for line in server.stdout if re.search("WARNING|ERROR|Error", line))
            relay.submit(sys.stderr.writelines, error_lines)
            address, link = re.search(r"tcp://[\d.]+:\d+", output), re.search(r"(http://\S+)/#token=(\S+)", output)
            yield SoakTest(psutil.Process(server.pid), address[0], *link.groups())
        finally:
            server.terminate()


def main(minutes: float, fps: float) -> list[str]:
    movie = simulate(1000, CELL.model_copy(update={"shape": (FRAME_SIZE, FRAME_SIZE)}))[0]
    run_count = max(round(60 * minutes / MAX_RUN_S), MIN_RUNS)
    frame_count, memory = round(60 * minutes * fps / run_count), []
    with tempfile.TemporaryDirectory() as runs, run_server(Path(runs)) as soak:
        for change in SETTINGS_CHANGES:  # the first use of each setting compiles kernels
            soak.http.put("/settings", json=change).raise_for_status()
        actions = enumerate([soak.change_settings, *itertools.repeat(soak.view_run, VIEWER_COUNT)])
        for thread in (
            threads := [threading.Thread(target=soak.repeat_action, args=(action, seed)) for seed, action in actions]
        ):
            thread.start()
        headers = "minutes", "frames", "rows", "dropped", "changes", "MB", "threads", "files"
        print(*(f"{header:>10}" for header in headers), " frame ms, 50 and 99%; image ms", sep="", flush=True)
        started = time.monotonic()
        try:
            for index in range(1, run_count + 1):
                megabytes, line = soak.record_run(movie, frame_count, fps)
                memory.append(megabytes)
                print(f"{(time.monotonic() - started) / 60:10.1f}{index * frame_count:10,}{line}", flush=True)
        finally:
            soak.stop_event.set()
            for thread in threads:
                thread.join()
    _, early, _, late = (np.median(quarter) for quarter in np.array_split(memory, 4))
    return soak.errors + [f"memory grew from {early:.0f} to {late:.0f} MB"] * int(late > MAX_MEMORY_GROWTH * early)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--fps", type=float, default=700, help="of frames of 128 x 128 pixels")
    errors = main(**vars(parser.parse_args()))
    print("\n".join(errors) or "All frame and row counts match, and memory is stable.")
    sys.exit(bool(errors))

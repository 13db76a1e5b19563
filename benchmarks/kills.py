"""Kill `streamloc serve` at random moments of one run, and check that no frame is lost or stored twice.

python benchmarks/kills.py [KILLS]
"""

import logging
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import streamloc
from streamloc.simulation import SCMOS, simulate

FPS = 100
MAX_LIFETIME_S = 0.7  # after the server's first ack


@contextmanager
def run_server(address, runs_directory):
    arguments = ["serve", "--listen", address, "--port", "0", "--runs", runs_directory, "--workers", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "streamloc", *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            next(line for line in process.stdout if "Dashboard" in line)
            yield
        finally:
            process.kill()


def send_frames(client, movie, stop_event):
    while not stop_event.wait(1 / FPS):
        client.send(movie[client.offered % len(movie)])


def main(kill_count=50):
    logging.disable(logging.WARNING)
    rng, movie = random.Random(0), simulate(97, shape=(40, 56), density_per_um2=0.3)[0]
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
    client, stop_event = streamloc.Client(address, SCMOS, timeout_s=120), threading.Event()
    sender_thread = threading.Thread(target=send_frames, args=(client, movie, stop_event), daemon=True)
    sender_thread.start()
    previous_table, kills_while_storing = streamloc.Localizations.empty(), 0
    with tempfile.TemporaryDirectory() as runs_directory:
        for kill in range(1, kill_count + 1):
            stored = client.stored
            with run_server(address, runs_directory):
                deadline = time.monotonic() + 10
                while client.stored == stored and time.monotonic() < deadline and kill % 5:
                    time.sleep(0.002)  # every fifth kill does not wait for the first ack
                time.sleep(rng.uniform(0, MAX_LIFETIME_S))
            acknowledged = client.stored
            kills_while_storing += acknowledged > stored
            for run_directory in Path(runs_directory).glob("*/"):
                run = streamloc.open_run(run_directory)
                table = run.localizations()
                assert len(run.frames()["frame"]) >= acknowledged, f"kill {kill} lost acknowledged frames"
                assert table[: len(previous_table)] == previous_table, f"kill {kill} changed earlier rows"
                previous_table = table
            print(f"kill {kill}: {acknowledged:,} of {client.offered:,} frames acknowledged", flush=True)
        stop_event.set()
        sender_thread.join()
        with run_server(address, runs_directory):
            totals = client.close()
        run = streamloc.open_run(totals.folder)
        frames, table = run.frames(), run.localizations()
    assert frames["frame"].tolist() == list(range(client.offered)), "frames were lost or repeated"
    assert np.array_equal(np.bincount(table["frame"], minlength=client.offered), frames["accepted"])
    assert len(np.unique(np.c_[table["frame"], table["x_nm"], table["y_nm"]], axis=0)) == len(table)
    print(
        f"{kill_count} kills, {kills_while_storing} of them while frames were being stored: "
        f"{client.offered:,} frames and {len(table):,} localizations, none lost or duplicated"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

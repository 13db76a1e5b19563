"""A Dask scheduler and its workers as processes on loopback, for benchmarks and tests."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class LocalCluster(ExitStack):
    """A context manager that kills the scheduler and all workers on exit."""

    def __init__(self, directory: Path, port: int = 0):
        super().__init__()
        self.directory, self.workers = directory, []
        scheduler_file = directory / f"scheduler-{time.time_ns()}.json"
        self.scheduler = self._start_process("scheduler", "--port", str(port), "--scheduler-file", str(scheduler_file))
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            if self.scheduler.poll() is not None:
                raise RuntimeError(f"the scheduler did not start: see {directory / 'dask.log'}")
            time.sleep(0.05)
        self.address = json.loads(scheduler_file.read_text())["address"]

    def add_workers(self, count: int) -> None:
        """Start `count` single-threaded workers, and wait until all have connected."""
        from distributed import Client

        options = ["--nthreads", "1", "--no-nanny", "--local-directory", str(self.directory)]
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        self.workers += [self._start_process("worker", self.address, *options) for _ in range(count)]
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=120)

    def _start_process(self, *arguments: str) -> subprocess.Popen:
        with (self.directory / "dask.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *LOOPBACK_FLAGS], stdout=log, stderr=log
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process

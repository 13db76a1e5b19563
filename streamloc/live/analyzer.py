"""The live analyzer: listens for senders, and analyzes and stores their runs."""

import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from socket import gethostbyname
from typing import Self

import zmq
from numba.core.event import install_listener
from threadpoolctl import threadpool_limits

from streamloc.analysis import DriftSource
from streamloc.core.errors import InputError, StreamlocError
from streamloc.execution.dask_offload import ClusterMonitor
from streamloc.execution.pipeline import resolve_worker_count
from streamloc.execution.warm_up import warm_up
from streamloc.live.ingest.authentication import require_authentication
from streamloc.live.ingest.keyring import Keyring
from streamloc.live.ingest.listener import IngestListener, create_socket
from streamloc.live.monitoring import analysis_worker
from streamloc.live.monitoring.compile_listener import CompileListener
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.registry import RunRegistry
from streamloc.live.runs.run import Run
from streamloc.localization.settings import Settings
from streamloc.render import reconstruction
from streamloc.wire.address import is_loopback, split_address

STALL_TIMEOUT_S = 10.0

log = logging.getLogger(__name__)


class Analyzer:
    """Context manager that receives, analyzes and stores runs.

    Entering binds `listen`, locks `runs_directory`, restores its set-ups, warms up the kernels and starts the threads.
    Exiting stores every received frame and finishes the open runs; their senders can resume them on a new analyzer.

    With a `keyring`, only its microscopes may send. A non-loopback address always has one, by default the user's.
    With a Dask `scheduler`, expensive fits are offloaded to its workers while the local workers are busy.
    `all_noise_models` warms up the kernels of every noise model, since the camera is unknown until a run starts.
    `drift_source` applies to every run, stored ones included: see `estimate_drift`.
    """

    def __init__(
        self,
        listen: str,
        runs_directory: Path,
        settings: Settings,
        workers: int | None = None,
        *,
        keyring: Keyring | None = None,
        scheduler: str | None = None,
        all_noise_models: bool = False,
        drift_source: DriftSource = "auto",
    ) -> None:
        self._host, self._port = split_address(listen)
        self.keyring = keyring or (None if is_loopback(self._host) else Keyring())
        self.address = f"tcp://{self._host}:{self._port or '*'}"  # has the actual port after `__enter__`
        self._runs_directory = runs_directory.absolute()
        self.cluster_monitor = None if scheduler is None else ClusterMonitor(scheduler)
        self.registry = RunRegistry(
            self._runs_directory, settings, resolve_worker_count(workers), self.cluster_monitor, drift_source
        )
        self.compile_listener = CompileListener()
        self._all_noise_models = all_noise_models
        self._launch_settings = settings

    @property
    def is_listening(self) -> bool:
        """Whether the ingest thread is alive and has polled its sessions within `STALL_TIMEOUT_S`."""
        return self._listener.is_alive() and time.monotonic() - self._listener.last_tick_s < STALL_TIMEOUT_S

    def list_runs(self, microscope: str | None = None) -> list[LiveRun]:
        """Return the runs that this analyzer began or resumed, oldest first. A `microscope` of None selects all."""
        return self.registry.list_live_runs(microscope)

    def get_run(self, run_id: str) -> Run | None:
        """Return a live or archived run. Resuming a run replaces its object, so do not cache the result."""
        return self.registry.runs.get(run_id)

    def remove_run(self, run_id: str) -> None:
        """Remove a closed run from the list, without deleting its directory."""
        if (run := self.get_run(run_id)) and run.info.state == "running":
            raise InputError(f"run {run_id} is still open: end it first")
        self.registry.remove_run(run_id)

    def warm_up(self, settings: Settings) -> None:
        warm_up(settings, all_noise_models=self._all_noise_models)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            socket = stack.enter_context(create_socket(stack.enter_context(zmq.Context())))
            authenticator = None
            if self.keyring:
                authenticator = stack.enter_context(
                    require_authentication(socket, self.keyring, self.registry.refusals)
                )
            self._bind_socket(socket)
            stack.callback(self.registry.directory_lock.release)
            self._acquire_runs_directory()
            stack.enter_context(threadpool_limits(1))  # BLAS matrices here are small; leave the cores to the workers
            stack.enter_context(install_listener("numba:compile", self.compile_listener))
            self.warm_up(self._launch_settings)
            self.registry.restore()
            self._warm_up_restored_settings()
            reconstruction.warm_up()
            analysis_worker.warm_up()
            if self.cluster_monitor:
                self.cluster_monitor.start()
                stack.callback(self.cluster_monitor.stop)
            stack.callback(self.registry.close)
            self._listener = IngestListener(socket, self.registry, authenticator)
            self._listener.start()
            stack.callback(self._listener.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _warm_up_restored_settings(self) -> None:
        """An unreadable calibration stays selected, so that senders are refused and not analyzed in 2D."""
        restored = {state.settings for state in self.registry.setups.select_states(None).values()}
        for settings in restored - {self._launch_settings}:
            try:
                self.warm_up(settings)
            except InputError as error:
                if not settings.psf:
                    raise
                log.error("%s", error)
                self.registry.unreadable_psfs |= {settings.psf}

    def _bind_socket(self, socket: zmq.Socket[bytes]) -> None:
        try:
            host = self._host if self._host == "*" else gethostbyname(self._host)  # libzmq cannot bind a host name
            socket.bind(f"tcp://{host}:{self._port or '*'}")
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            is_in_use = isinstance(error, zmq.ZMQError) and error.errno == zmq.EADDRINUSE
            cause = "the port is in use. Stop the program that has it, or" if is_in_use else f"{error}. Please"
            raise StreamlocError(f"cannot listen on {self.address}: {cause} pass another --listen") from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _acquire_runs_directory(self) -> None:
        """Lock the directory. Raise `StreamlocError` if it is in use or not writable, before any acquisition."""
        try:
            self.registry.directory_lock.acquire()
            tempfile.TemporaryFile(dir=self._runs_directory).close()
        except OSError as error:
            raise StreamlocError(
                f"cannot write runs in {self._runs_directory} ({error.strerror}): pass another directory as --runs"
            ) from None

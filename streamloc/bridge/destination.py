"""Open a bridge's runs on an analyzer, and close them without blocking the camera thread."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.metadata import FrameInfo
from streamloc.core.errors import StreamlocError
from streamloc.wire.address import DEFAULT_ADDRESS
from streamloc.wire.client import INTERRUPT_TIMEOUT_S, Client
from streamloc.wire.goal import Goal
from streamloc.wire.laser import Laser
from streamloc.wire.messages import Ended

CONNECTION_WARNING_DELAY_S = 3
SPOOL_TIMEOUT_S = 5  # after an interrupt, how long spooled runs wait for a connection
MAX_CLOSING_RUNS = 3  # each retains frames, and counts towards the analyzer's limit on open runs

_BLOCKING_CLIENT_OPTIONS: dict[str, Any] = {"timeout_s": math.inf, "buffer_bytes": 256 << 20}

log = logging.getLogger(__name__)


class Run(threading.Thread):
    """A client, and a thread that closes it once `end_event` is set.

    The thread starts immediately, because Python cannot start threads during interpreter shutdown.
    """

    def __init__(self, name: str, client: Client, destination: Destination) -> None:
        super().__init__(name=name, daemon=True)
        self.client = client
        self.end_event = threading.Event()
        self._destination = destination
        self.start()

    def run(self) -> None:
        if not self.end_event.wait(CONNECTION_WARNING_DELAY_S) and not (self.client.connected or self.client.error):
            log.warning("%s: no analyzer answers at %s yet: start `streamloc serve`", self.name, self.client.address)
        self.end_event.wait()
        try:
            totals = self.client.close()
        except StreamlocError as error:
            self._destination.record_error(self.name, error)
            return
        if totals:
            self._destination.totals.append(totals)
            self._destination.log_status(
                f"{self.name}: analyzed {totals.analyzed:,} frames, dropped {totals.dropped:,}; "
                f"{totals.localizations:,} localizations in {totals.folder}"
            )


@dataclass
class Destination:
    """The analyzer's address and the client options for all runs of a bridge.

    Only the camera with the label `device` is analyzed, or else the first one that sends a frame. `armed` arms the
    first run of each acquisition. With `on_disk`, frames come from files, so sending blocks while the analyzer is slow
    or unreachable instead of dropping.
    """

    camera_resolver: CameraResolver
    address: str = DEFAULT_ADDRESS
    device: str | None = None
    laser: Laser | None = None
    goal: Goal | None = None
    armed: bool = False
    key: str | os.PathLike[str] | None = None
    on_disk: bool = False
    log_status: Callable[[str], object] = log.info
    totals: list[Ended] = field(default_factory=list, init=False)  # one per stored run
    errors: list[str] = field(default_factory=list, init=False)  # one per failed run
    first_camera: str = field(default="", init=False)  # without `device`, the only camera that is analyzed
    _runs: list[Run] = field(default_factory=list, init=False)
    _runs_lock: threading.Lock = field(default_factory=threading.Lock, init=False)
    _spools: list[tuple[threading.Thread, threading.Event]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        # Validate the address, laser and goal. A client does not connect until its first frame.
        Client(
            self.address,
            self.camera_resolver.provisional_camera,
            key=self.key,
            laser=self.laser,
            goal=self.goal,
            armed=self.armed,
        ).close()

    def open_run(self, name: str, info: FrameInfo, *, may_arm: bool, has_laser: bool = True, wait: bool = False) -> Run:
        """Return a new run. With `wait` or `on_disk`, first wait until few runs are closing."""
        camera = self.camera_resolver.resolve_camera(info)
        while (self.on_disk or wait) and self.count_closing_runs() > MAX_CLOSING_RUNS:
            time.sleep(0.02)
        client = Client(
            self.address,
            camera,
            name=name,
            key=self.key,
            source=info.to_source_metadata() | self.camera_resolver.corner_override,
            laser=self.laser if has_laser else None,
            goal=self.goal,
            armed=self.armed and may_arm and has_laser,
            **(_BLOCKING_CLIENT_OPTIONS if self.on_disk else {}),
        )
        run = Run(name, client, self)
        with self._runs_lock:
            self._runs = [*filter(Run.is_alive, self._runs), run]
        self.log_status(f"{name}: sending to {client.address}, with {camera.pixel_size_nm:g} nm pixels")
        return run

    def count_closing_runs(self) -> int:
        return sum(run.end_event.is_set() and run.is_alive() for run in self._runs)

    def register_spool(self, thread: threading.Thread, end_event: threading.Event) -> None:
        """Make `close` set `end_event`, and wait for `thread`, which then opens and closes further runs."""
        self._spools = [*(spool for spool in self._spools if spool[0].is_alive()), (thread, end_event)]

    def record_error(self, name: str, error: Exception) -> None:
        self.errors.append(f"{name} was not fully analyzed: {error}")
        log.error("%s", self.errors[-1], exc_info=not isinstance(error, StreamlocError | OSError))

    def close(self, *, wait_for_connection: bool = True) -> None:
        """End every run and wait until it is stored.

        Without `wait_for_connection`, record an error for each disconnected run after a short timeout instead.
        """
        for run in self._runs:
            run.end_event.set()
        for run in self._runs:  # even if the analyzer is unreachable: the caller may unload the device next
            run.client.close_laser()
        self._close_spools(wait_for_connection)
        deadline = time.monotonic() + INTERRUPT_TIMEOUT_S
        for run in self._runs:
            while run.is_alive() and (wait_for_connection or run.client.connected or time.monotonic() < deadline):
                run.join(0.05)
            run.join(INTERRUPT_TIMEOUT_S)
            if run.is_alive():
                self.record_error(run.name, StreamlocError(f"no analyzer answers at {self.address}"))
        self._runs = []

    def _close_spools(self, wait_for_connection: bool) -> None:
        for thread, end_event in self._spools:
            end_event.set()
            connected_time = time.monotonic()
            while thread.is_alive() and (wait_for_connection or time.monotonic() - connected_time < SPOOL_TIMEOUT_S):
                thread.join(0.01)
                if any(run.client.connected for run in self._runs):
                    connected_time = time.monotonic()
            if thread.is_alive():
                self.record_error("a spooled run", StreamlocError(f"no analyzer answers at {self.address}"))
        self._spools = []

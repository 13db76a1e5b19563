"""A Dask cluster as an executor, in place of a local thread pool."""

import math
import re
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Self

from streamloc.core.errors import InputError, StreamlocError
from streamloc.execution.serialization import (
    SerializedValue,
    call_serialized_function,
    get_installed_version,
    serialize_value,
)
from streamloc.wire.address import is_loopback

CONNECT_TIMEOUT_S = 5.0
RESPONSE_TIMEOUT_S = 30.0  # for the scheduler's list of workers
FETCH_TIMEOUT_S = 120.0  # for the transfer of a finished task's result
NO_WORKERS_TIMEOUT_S = 60.0
WORKER_POLL_INTERVAL_S = 1.0
TASKS_PER_THREAD = 2  # one running and one queued, so that no thread idles between tasks


@cache
def _get_event_loop() -> Any:
    """Return one event loop for all clients: a client with its own loop leaks that thread if it fails to connect."""
    runner = import_module("distributed.utils").LoopRunner(loop=None, asynchronous=False)
    runner.start()
    return runner.loop


@dataclass(frozen=True)
class Shared:
    """A task argument that each worker fetches once, and caches until this handle is garbage-collected."""

    future: Any


class Task[Value]:
    """A handle to a function call on the cluster. `worker` is the preferred worker's address."""

    def __init__(self, cluster: Cluster, future: Any, worker: str | None) -> None:
        self.worker = worker
        self.done = threading.Event()
        self.timed_out = False  # if set, `worker` is unavailable until this task is done
        self._cluster, self._future = cluster, future

    def result(self) -> Value:
        """Wait for the result without a timeout. Raise `StreamlocError` if all workers or the scheduler are lost."""
        while True:
            self._cluster.wait_for_workers()
            with suppress(TimeoutError):
                if self.done.wait(WORKER_POLL_INTERVAL_S):
                    return self.fetch_result(FETCH_TIMEOUT_S)

    def fetch_result(self, timeout_s: float) -> Value:
        """Return the result, or raise `TimeoutError` after `timeout_s`."""
        with self._cluster.translate_errors():
            value: Value = self._future.result(timeout_s)
        return value


class Cluster:
    """A context manager that connects to the Dask scheduler at `address`.

    If a worker dies, its tasks are rerun on another, and each result is still returned exactly once.
    """

    def __init__(self, address: str) -> None:
        if not (match := re.fullmatch(r"(?:(tcp|tls)://)?([A-Za-z0-9][A-Za-z0-9._-]*):[0-9]{1,5}", address)):
            raise InputError(f"{address!r} is not a Dask scheduler's address: write tcp://127.0.0.1:8786, or tls://...")
        if match[1] != "tls" and not is_loopback(match[2]):
            raise InputError(
                f"{address} is not a loopback address, and Dask without TLS runs code from any peer: "
                "give the cluster certificates and use tls://, or connect through an SSH tunnel at 127.0.0.1"
            )
        try:
            import distributed
        except ModuleNotFoundError:
            raise InputError('--scheduler requires an optional package: pip install "streamloc[dask]"') from None
        self.address = address
        self.threads_by_worker: dict[str, int] = {}
        self._dask: Any = distributed
        self._running_tasks: set[Task[Any]] = set()
        self._last_refresh_s = -WORKER_POLL_INTERVAL_S

    def __enter__(self) -> Self:
        # Large scenes are deliberately part of the task graph, so that the scheduler can resend them if a worker dies.
        warnings.filterwarnings("ignore", "Sending large graph")
        # Allocate before initializing, so that a client that fails to connect can be closed: it can block exit.
        self._client = self._dask.Client.__new__(self._dask.Client)
        with ExitStack() as cleanup_on_error:
            cleanup_on_error.push(self)
            try:
                self._client.__init__(
                    self.address, loop=_get_event_loop(), timeout=CONNECT_TIMEOUT_S, set_as_default=False
                )
            except Exception as error:  # each connection step raises a different type
                tls_hint = f", check Dask's TLS settings ({error.__cause__ or error})" * self.address.startswith("tls")
                raise StreamlocError(
                    f"no Dask scheduler answers at {self.address}: "
                    f"start `dask scheduler`{tls_hint}, or leave out --scheduler"
                ) from None
            cleanup_on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.threads_by_worker = {}
        with suppress(OSError, AttributeError):  # the scheduler is unresponsive, or `__init__` failed
            self._client.close(CONNECT_TIMEOUT_S)
        self._client.status = "closed"

    @property
    def thread_count(self) -> int:
        return sum(self.threads_by_worker.values())

    def refresh_workers(self) -> None:
        with self.translate_errors(TimeoutError):
            self.threads_by_worker = self._client.nthreads(callback_timeout=RESPONSE_TIMEOUT_S)
        self._last_refresh_s = time.monotonic()

    def wait_for_workers(self) -> None:
        if (started_s := time.monotonic()) > self._last_refresh_s + WORKER_POLL_INTERVAL_S:
            self.refresh_workers()
        while not self.threads_by_worker:
            if time.monotonic() > started_s + NO_WORKERS_TIMEOUT_S:
                raise StreamlocError(
                    f"the scheduler at {self.address} has had no worker for {NO_WORKERS_TIMEOUT_S:g} s: "
                    "start `dask worker`, or leave out --scheduler"
                )
            time.sleep(0.1)
            self.refresh_workers()

    def find_available_worker(self, max_tasks_per_thread: float = TASKS_PER_THREAD) -> str | None:
        """Return the least loaded worker, or None if each has `max_tasks_per_thread` or a timed-out task."""
        running, workers = tuple(self._running_tasks), self.threads_by_worker
        task_counts = Counter(task.worker for task in running)
        stalled = {task.worker for task in running if task.timed_out}
        loads = [
            (task_counts[worker] / threads, worker) for worker, threads in workers.items() if worker not in stalled
        ]
        load, worker = min(loads, default=(max_tasks_per_thread, None))
        return worker if load < max_tasks_per_thread else None

    def share_value(self, value: object) -> Shared:
        """Upload `value` as a task's result: Dask can recompute that, whereas `scatter` data is lost with a worker."""
        with self.translate_errors():
            return Shared(self._client.submit(SerializedValue, serialize_value(value), pure=False))

    def submit[Value](
        self, function: Callable[..., Value], *arguments: object, worker: str | None = None
    ) -> Task[Value]:
        """Run `function(*arguments)`, preferably on `worker` or else on the least loaded one.

        Without a preference, Dask queues tasks on the worker that holds their `Shared` arguments while others idle.
        """
        serialized = [
            value.future if isinstance(value, Shared) else SerializedValue(serialize_value(value))
            for value in (function, *arguments)
        ]
        worker = worker or self.find_available_worker(math.inf)
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with self.translate_errors():
            future = self._client.submit(
                call_serialized_function, get_installed_version(), *serialized, pure=False, **placement
            )
        self._running_tasks.add(task := Task[Value](self, future, worker))

        def mark_done(_: object) -> None:
            self._running_tasks.discard(task)
            task.done.set()

        future.add_done_callback(mark_done)
        return task

    @contextmanager
    def translate_errors(self, *disconnect_errors: type[Exception]) -> Iterator[None]:
        """Convert Dask's exceptions to `StreamlocError`. `disconnect_errors` also count as a lost scheduler."""
        try:
            yield
        except self._dask.KilledWorker:
            raise StreamlocError("one task has killed several of Dask's workers: give them more memory") from None
        except ImportError as error:
            raise StreamlocError(f"install streamloc for Dask's scheduler and every worker ({error})") from None
        except Exception as error:
            is_disconnected = (
                isinstance(error, (CancelledError, *disconnect_errors)) or self._client.status != "running"
            )
            if is_disconnected or (isinstance(error, OSError) and not isinstance(error, TimeoutError)):
                raise StreamlocError(
                    f"lost the Dask scheduler at {self.address}: start it again, or leave out --scheduler"
                ) from None
            raise


def connect_executor(scheduler: str | None, workers: int | None) -> AbstractContextManager[Cluster | int | None]:
    """Return a context manager that yields the cluster at `scheduler`, or `workers` if `scheduler` is None."""
    if scheduler is not None and workers is not None:
        raise InputError("--workers sets the number of local threads, which --scheduler replaces: pass only one")
    return nullcontext(workers) if scheduler is None else Cluster(scheduler)

"""The activation laser, and the guard that validates and applies the analyzer's commands.

The guard runs in the acquisition program and trusts no command, so its limits hold even if the analyzer fails.
"""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from streamloc.core.errors import InputError
from streamloc.wire.laser_state import DeviceCall, LaserStateMachine, State
from streamloc.wire.messages import Feedback, LaserLimits, LaserReport, ReportCause
from streamloc.wire.termination import TerminationMonitor

MAX_COMMAND_LIFETIME_S = 1.5  # caps a command's `lifetime_s`
POLL_INTERVAL_S = 0.025  # of the state machine, between events
REPORT_INTERVAL_S = 1.0  # an unchanged level is reported this often, so that the analyzer detects a lost sender
CLOSE_TIMEOUT_S = 10  # an unresponsive laser must not hang the program
TERMINATION_TIMEOUT_S = 4  # Windows ends a process 5 s after its console was closed

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Laser:
    """An activation laser. Levels are in the device's unit: percent, mW, volts or microseconds.

    `set` and `get` are called one at a time on a dedicated thread, and may be slow. If a call blocks, the safe level is
    set from another thread. `get` returns the device's current level, or None if it is unknown. Without `get`, manual
    changes are not detected.
    """

    set: Callable[[float], object]
    get: Callable[[], float | None] = lambda: None
    ceiling: float
    safe: float = 0.0
    whole_numbers: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.set) and callable(self.get)):
            raise InputError("a Laser's set and get must be functions: set(level), and get() for the level")
        self.get_limits()

    def get_limits(self) -> LaserLimits:
        return LaserLimits(ceiling=self.ceiling, safe=self.safe, whole_numbers=self.whole_numbers)


class _DeviceThread(threading.Thread):
    """Makes the calls in `queue`, until it takes None, and passes each result or exception to `on_return`."""

    def __init__(self, laser: Laser, on_return: Callable[[DeviceCall, float | BaseException | None], None]) -> None:
        super().__init__(name="streamloc-laser-device", daemon=True)
        self.queue: SimpleQueue[DeviceCall | None] = SimpleQueue()
        self.is_busy = False  # set by the guard before it queues a call
        self._laser, self._on_return = laser, on_return
        self.start()

    def run(self) -> None:
        while call := self.queue.get():
            result: float | BaseException | None = None
            try:
                if call.level is not None:
                    self._laser.set(call.level)
                elif (reading := self._laser.get()) is not None:
                    result = float(reading)
            except BaseException as error:  # a driver may even raise `SystemExit`
                result = error
            self.is_busy = False
            self._on_return(call, result)


class LaserGuard(threading.Thread):
    """Runs a `LaserStateMachine`. Other threads call the device, so no fault of it blocks this one."""

    def __init__(self, laser: Laser) -> None:
        super().__init__(name="streamloc-laser", daemon=True)
        self.laser = laser
        self.reports: deque[LaserReport] = deque(maxlen=1000)  # consumed by the connection thread
        self.latest_report = LaserReport(time_s=time.time(), cause="read")
        self.is_stopping = False
        self._machine = LaserStateMachine(laser.get_limits(), self._queue_report)
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._device_threads: list[_DeviceThread] = []
        self._secured_events: list[threading.Event] = []  # set once the laser is not raised
        self._next_report_time = time.monotonic() + REPORT_INTERVAL_S

    def start(self) -> None:
        atexit.register(self.close)  # in case the program exits without closing its client
        _running_guards.append(self)
        _termination_monitor.add_user()
        super().start()

    def submit_command(self, command: Feedback) -> None:
        deadline = time.monotonic() + min(command.lifetime_s, MAX_COMMAND_LIFETIME_S)
        self._events.put(partial(self._machine.handle_command, command, deadline))

    def interrupt_turn(self, note: str) -> threading.Event:
        """Disarm feedback. Return an event that is set once the laser is no longer at a level that feedback set."""
        secured = threading.Event()
        self._events.put(partial(self._machine.interrupt_turn, note))
        self._events.put(partial(self._secured_events.append, secured))
        return secured

    def request_stop(self, cause: ReportCause = "end", note: str = "") -> None:
        """Ask the thread to exit. If a turn is active, it first sets the safe level and reports `cause` and `note`."""
        self.is_stopping = True
        self._events.put(partial(self._machine.stop, cause, note, time.monotonic()))

    def close(self) -> None:
        """Block until the safe level is set and verified. After `CLOSE_TIMEOUT_S`, the thread keeps retrying."""
        self.request_stop()
        self.join(CLOSE_TIMEOUT_S)
        atexit.unregister(self.close)
        if self._machine.may_be_raised:
            self.log_unsafe_level()

    def log_unsafe_level(self) -> None:
        log.error("THE LASER MAY STILL BE ON: it could not be set to %g. Turn it off by hand", self.laser.safe)

    def run(self) -> None:
        machine = self._machine
        try:
            while not machine.has_ended:
                machine.has_successor = self.is_stopping and self._has_successor()
                if call := machine.poll(time.monotonic()):
                    self._start_call(call)
                while self._secured_events and not machine.may_be_raised:
                    self._secured_events.pop().set()
                self._repeat_report()
                self._handle_events()
        except BaseException:  # for example, no thread can be started
            if machine.may_be_raised:
                self.laser.set(self.laser.safe)
            raise
        finally:
            _running_guards.remove(self)
            _termination_monitor.remove_user()
            for thread in self._device_threads:
                thread.queue.put(None)

    def _handle_events(self) -> None:
        """Wait up to `POLL_INTERVAL_S` for an event, then handle all, so that a stall causes no false timeout."""
        with suppress(Empty):
            self._events.get(timeout=POLL_INTERVAL_S)()
            while True:
                self._events.get_nowait()()

    def _has_successor(self) -> bool:
        guards = _running_guards.copy()
        return any(guard.laser == self.laser and not guard.is_stopping for guard in guards[guards.index(self) :])

    def _start_call(self, call: DeviceCall) -> None:
        """Queue `call` on the first free thread: a driver then sees only one thread unless a call blocks."""
        if not (thread := next((thread for thread in self._device_threads if not thread.is_busy), None)):
            self._device_threads.append(thread := _DeviceThread(self.laser, self._queue_result))
        thread.is_busy = True
        thread.queue.put(call)

    def _queue_result(self, call: DeviceCall, result: float | BaseException | None) -> None:
        self._events.put(partial(self._machine.complete_call, call, result, time.monotonic()))

    def _queue_report(self, report: LaserReport) -> None:
        self.latest_report, self._next_report_time = report, time.monotonic() + REPORT_INTERVAL_S
        self.reports.append(report)

    def _repeat_report(self) -> None:
        # Not while SECURING: the analyzer would take the report's `next_turn` as confirmation of the safe level.
        is_due = time.monotonic() > self._next_report_time and not self.reports
        if is_due and self._machine.state is not State.SECURING:
            self._next_report_time = time.monotonic() + REPORT_INTERVAL_S
            self.reports.append(self._machine.build_report("read"))


def _secure_lasers(reason: str) -> None:
    """Disarm every guard, and block until each has set the safe level or `TERMINATION_TIMEOUT_S` has passed."""
    deadline = time.monotonic() + TERMINATION_TIMEOUT_S
    for guard, secured in [(guard, guard.interrupt_turn(reason)) for guard in _running_guards.copy()]:
        while not secured.wait(POLL_INTERVAL_S) and guard.is_alive():
            if time.monotonic() > deadline:
                guard.log_unsafe_level()
                break


_running_guards: list[LaserGuard] = []  # oldest first
_termination_monitor = TerminationMonitor(_secure_lasers)

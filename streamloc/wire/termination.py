"""Run a callback before a request to terminate reaches the host program, whose handlers stay in effect.

`signal.signal` cannot do this: it works only on the main thread, its handler waits until that thread runs Python code
(which it does not in Qt's event loop), and it replaces or is replaced by the host's handler.
"""

import ctypes
import faulthandler
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

POLL_INTERVAL_S = 0.05  # a handler that the host installs is intercepted after at most this long
SIGACTION_BYTES = 256  # at least the size of `struct sigaction`, which is treated as opaque
CTRL_C_EVENT = 0
CONSOLE_REASONS = {
    CTRL_C_EVENT: "Ctrl-C was pressed",
    1: "Ctrl-Break was pressed",
    2: "the acquisition program's console was closed",
    5: "the user logged off",
    6: "the computer is shutting down",
}


def _is_interrupt_fatal() -> bool:
    """Return whether Ctrl-C kills the process instead of raising `KeyboardInterrupt`, as Qt programs often arrange."""
    return signal.getsignal(signal.SIGINT) == signal.SIG_DFL


class SignalInterceptor:
    """Intercepts one POSIX signal, calls `callback`, and then delivers the signal to the host's disposition.

    `faulthandler` supplies the C handler, which any thread can install and which `signal.getsignal` does not see. It
    writes a traceback to a pipe, and only the arrival of that text matters.
    """

    def __init__(self, number: signal.Signals, callback: Callable[[str], None]) -> None:
        self._number, self._callback = number, callback
        self._libc = ctypes.PyDLL(None)
        self._read_descriptor, self._write_descriptor = os.pipe()
        os.set_blocking(self._write_descriptor, False)
        self._own_handler = b""  # the address of faulthandler's C handler, once known
        self._is_installed = False
        os.register_at_fork(after_in_child=self.uninstall)  # a child must not write to its parent's pipe

    def install(self) -> None:
        """Install the handler in front of the host's current one, unless the signal is ignored."""
        is_needed = self._number != signal.SIGINT or _is_interrupt_fatal()
        if not (self._is_installed and is_needed and self._own_handler == self._get_handler()):
            self.uninstall()
            if is_needed and signal.getsignal(self._number) != signal.SIG_IGN:
                # Without `all_threads`, a signal that a native thread receives would write nothing, and be lost.
                faulthandler.register(self._number, self._write_descriptor, all_threads=True)
                self._own_handler, self._is_installed = self._own_handler or self._get_handler(), True

    def uninstall(self) -> None:
        if self._is_installed:
            was_replaced, action = self._own_handler != self._get_handler(), self._get_action()
            faulthandler.unregister(self._number)  # restores the disposition from before `install`
            if was_replaced:
                self._libc.sigaction(self._number, action, None)
            self._is_installed = False

    def dispatch(self) -> None:
        """If the signal has arrived, call the callback and deliver the signal. Call `install` again afterwards."""
        if self._discard_input():
            try:
                self._callback(f"the acquisition program received {self._number.name}")
            finally:
                self.uninstall()
                time.sleep(POLL_INTERVAL_S)  # a traceback takes several writes
                self._discard_input()
                os.kill(os.getpid(), self._number)
                time.sleep(POLL_INTERVAL_S)  # delivery to another thread is asynchronous

    def _discard_input(self) -> bool:
        """Empty the pipe. Return whether it had data."""
        poller = select.poll()
        poller.register(self._read_descriptor, select.POLLIN)
        return bool(poller.poll(0) and os.read(self._read_descriptor, 1 << 16))

    def _get_action(self) -> ctypes.Array[ctypes.c_char]:
        self._libc.sigaction(self._number, None, action := ctypes.create_string_buffer(SIGACTION_BYTES))
        return action

    def _get_handler(self) -> bytes:
        return self._get_action().raw[: ctypes.sizeof(ctypes.c_void_p)]  # the first field


class ConsoleInterceptor:
    """Calls `callback` on a Windows console event, and passes the event on to the host's handlers."""

    def __init__(self, callback: Callable[[str], None], kernel32: Any, function_type: Any) -> None:
        self._callback, self._set_handler = callback, kernel32.SetConsoleCtrlHandler
        # Two entry points, so that one stays installed while the other moves.
        self._handlers = [function_type(ctypes.c_int, ctypes.c_uint)(self._handle_event) for _ in range(2)]
        self._is_installed = False

    def install(self) -> None:
        """Become the newest handler. Windows calls the newest first, and stops at one that returns True."""
        self._set_handler(self._handlers[1], True)
        self.uninstall()
        self._handlers.reverse()
        self._is_installed = True

    def uninstall(self) -> None:
        if self._is_installed:
            self._set_handler(self._handlers[0], False)
            self._is_installed = False

    def dispatch(self) -> None:
        """Do nothing: Windows calls the handler on a thread of its own."""

    def _handle_event(self, event: int) -> bool:
        if event != CTRL_C_EVENT or _is_interrupt_fatal():
            self._callback(CONSOLE_REASONS[event])
        return False


class TerminationMonitor:
    """While it has users, calls `callback` with a description of each request to terminate. Thread-safe."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback
        self._interceptors: list[SignalInterceptor | ConsoleInterceptor] = []
        self._user_count = 0
        self._lock = threading.Lock()
        self._has_users = threading.Event()

    def add_user(self) -> None:
        with self._lock:
            self._user_count += 1
            self._has_users.set()
            if not self._interceptors:
                self._interceptors = self._create_interceptors()
                for interceptor in self._interceptors:
                    interceptor.install()
                threading.Thread(target=self._run, name="streamloc-termination", daemon=True).start()

    def remove_user(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._has_users.clear()

    def _create_interceptors(self) -> list[SignalInterceptor | ConsoleInterceptor]:
        if sys.platform == "win32":
            return [ConsoleInterceptor(self._callback, ctypes.WinDLL("kernel32"), ctypes.WINFUNCTYPE)]
        return [SignalInterceptor(number, self._callback) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)]

    def _run(self) -> None:
        while True:
            while self._has_users.is_set():
                for interceptor in self._interceptors:
                    interceptor.dispatch()
                    interceptor.install()
                time.sleep(POLL_INTERVAL_S)
            for interceptor in self._interceptors:
                interceptor.uninstall()
                interceptor.dispatch()
            self._has_users.wait()

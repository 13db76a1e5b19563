"""Signal handling, so that commands set the laser's safe level, store their runs and remove partial files on exit."""

import math
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from streamloc.cli.console import print_line

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
# SIGHUP: the terminal was closed. SIGBREAK: Ctrl-Break on Windows.
HANGUP_SIGNALS = {getattr(signal, name) for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)}
REPEATED_SIGNAL_INTERVAL_S = (
    2.0  # `timeout` signals both the process and its group, and the second must not stop cleanup
)


@contextmanager
def _install_handler(signal_numbers: Collection[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Within the block, call `handler` on each of `signal_numbers` that the process does not already ignore."""
    previous_handlers = {
        signal_number: previous_handler
        for signal_number in signal_numbers
        if (previous_handler := signal.getsignal(signal_number)) != signal.SIG_IGN
    }
    try:
        for signal_number in previous_handlers:
            signal.signal(signal_number, handler)
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def handle_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `action` on each stop or hangup signal that the process does not already ignore."""

    def handle_signal(*_: object) -> None:
        for signal_number in HANGUP_SIGNALS:  # a closing terminal sends several hangups
            signal.signal(signal_number, signal.SIG_IGN)
        action()

    with _install_handler(STOP_SIGNALS | HANGUP_SIGNALS, handle_signal):
        yield


def raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Unwind the block on SIGTERM or a hangup as on Ctrl-C, which removes partial files. Exit with 128 + its number."""
    received_signal, received_s = 0, -math.inf

    def interrupt_block(signal_number: int, _frame: object) -> None:
        nonlocal received_signal, received_s
        if time.monotonic() - received_s > REPEATED_SIGNAL_INTERVAL_S:
            received_signal, received_s = signal_number, time.monotonic()
            raise_interrupt()

    try:
        with _install_handler({signal.SIGTERM, *HANGUP_SIGNALS}, interrupt_block):
            yield
    finally:
        if received_signal:
            raise SystemExit(128 + received_signal)


@contextmanager
def run_until_stopped() -> Iterator[None]:
    """End the block without an error on the first stop signal. A second signal kills the process."""

    def interrupt_once() -> None:
        # A second exception would close the socket while another thread uses it. Stored runs survive a kill.
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, signal.SIG_DFL)
        raise_interrupt()

    with handle_stop_signals(interrupt_once), suppress(KeyboardInterrupt):
        yield
    print_line("Stopped.")

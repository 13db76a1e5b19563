"""Memory-map parts of a file on Linux, and survive the loss of their pages.

Reading a mapped page of a truncated file or a disconnected drive raises SIGBUS, which ends the process. The handler
here replaces that mapping with zeros and records the fault, so whatever was computed from it must be discarded.
"""

import ctypes
import mmap
import signal
import sys
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError

SA_SIGINFO, MAP_FIXED = 4, 0x10  # Linux's values, which Python does not export
LOST_DATA_MESSAGE = (
    "it became shorter or unreadable during the analysis: "
    "check that its drive is connected and that no program writes to it, then repeat the analysis"
)


class _SignalInfo(ctypes.Structure):
    """The start of `siginfo_t`."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),  # positive for a fault; otherwise a process sent the signal
        ("address", ctypes.c_size_t),
    )


_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", _SignalHandler),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


# An entry keeps its mapping alive, so that no other mapping gets its addresses before it is removed.
_mappings: dict[range, tuple[FileMapper, mmap.mmap]] = {}
_installation_lock = threading.Lock()


class FileMapper:
    """Maps byte ranges of the file at `path`. Call `check_integrity` after the last use of their contents."""

    def __init__(self, path: Path) -> None:
        self.has_fault = False
        self._path, self._mapped_end = path, 0

    def map_array(self, offset: int, size_bytes: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return a read-only array of `size_bytes` at `offset`, which is unmapped once it is unreferenced."""
        assert sys.platform == "linux"
        with _installation_lock:
            _install_handler()
        self._mapped_end = max(self._mapped_end, offset + size_bytes)
        self.check_integrity()
        padding, flags = offset % mmap.ALLOCATIONGRANULARITY, mmap.MAP_SHARED | mmap.MAP_POPULATE
        with self._path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), padding + size_bytes, flags, mmap.PROT_READ, offset=offset - padding)
        array = np.frombuffer(mapping, dtype, offset=padding)  # the base of every derived view
        addresses = range(array.ctypes.data - padding, array.ctypes.data + size_bytes)
        _mappings[addresses] = self, mapping
        weakref.finalize(array, _mappings.pop, addresses).atexit = False
        return array

    def check_integrity(self) -> None:
        """Raise `InputError` if a mapping lost data. The rest of a truncated page reads as zeros, without a fault."""
        if self.has_fault or (self._mapped_end and self._path.stat().st_size < self._mapped_end):
            raise InputError(LOST_DATA_MESSAGE)


@cache
def _install_handler() -> _SignalAction:
    """Install the SIGBUS handler, and return its action, which the cache keeps alive.

    `signal.signal` cannot do this: its handlers run later, on the main thread. Running Python code in this handler is
    safe because the signal is synchronous, and interrupts only a loop over pixels.
    """
    libc, previous_action = ctypes.CDLL(None), _SignalAction()
    libc.mmap.restype = ctypes.c_size_t
    libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)

    def handle_bus_error(number: int, info: Any, _context: int) -> None:
        is_fault = info.contents.code > 0
        for addresses, (mapper, _) in _mappings.copy().items():
            if is_fault and info.contents.address in addresses:
                mapper.has_fault, flags = True, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
                if libc.mmap(addresses.start, len(addresses), mmap.PROT_READ, flags, -1, 0) == addresses.start:
                    return
        libc.sigaction(number, ctypes.byref(previous_action), None)  # a fault recurs after the return
        if not is_fault:
            signal.raise_signal(number)

    action = _SignalAction(handler=_SignalHandler(handle_bus_error), flags=SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(previous_action))
    return action

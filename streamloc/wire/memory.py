"""Pixel buffers, private or shared between the sender and the analyzer.

A socket copies each frame three more times, which takes most of a core for a full chip. An analyzer on the same
computer therefore maps the sender's buffer. The OS frees it when the last process unmaps it, even after a crash.
`multiprocessing.shared_memory` is unsuitable: it starts a helper process, and a small /dev/shm would crash the sender.
"""

import ctypes
import mmap
import os
import secrets
import sys
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streamloc.wire.messages import SharedMemoryHandle

if sys.platform == "linux":
    import fcntl

HEADER_BYTES = 4096  # precedes the pixels, and starts with the segment's name

# Kernel ABI constants from linux/memfd.h and linux/fcntl.h. Python builds that were compiled against an old libc,
# such as conda-forge's, define neither these nor `os.memfd_create`.
MFD_CLOEXEC = 0x1
MFD_ALLOW_SEALING = 0x2
F_ADD_SEALS = 1024 + 9
F_GET_SEALS = 1024 + 10
F_SEAL_SHRINK = 0x2


def allocate_buffer(size: int) -> NDArray[np.uint8]:
    """Return `size` bytes of private memory.

    `np.empty` requests huge pages on Linux, and finding and zeroing those can take several times as long.
    """
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


def create_shared_memory(size: int) -> tuple[SharedMemoryHandle, NDArray[np.uint8]] | None:
    """Return a handle and an array of `size` shared bytes, or None if the OS cannot share memory.

    Other processes of this user can pass the handle to `attach_shared_memory` for as long as the array exists.
    """
    name, descriptor, total_bytes = f"streamloc-{secrets.token_hex(16)}", 0, HEADER_BYTES + size
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, total_bytes, name)
        elif sys.platform == "linux":
            with os.fdopen(_create_memfd(name), "r+b") as file:
                file.truncate(total_bytes)
                fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)
                memory, descriptor = mmap.mmap(file.fileno(), total_bytes), os.dup(file.fileno())
            weakref.finalize(memory, os.close, descriptor).atexit = False  # runs are still sent during exit
        else:
            return None
    except OSError, OverflowError:
        return None
    memory.write(name.encode())
    memory_handle = SharedMemoryHandle(name=name, size=size, process=os.getpid(), handle=descriptor)
    return memory_handle, np.frombuffer(memory, np.uint8)[HEADER_BYTES:]


def attach_shared_memory(memory_handle: SharedMemoryHandle) -> NDArray[np.uint8] | None:
    """Return a read-only array of the sender's shared bytes.

    Return None unless the segment exists on this computer, its header holds the secret `memory_handle.name`, and on
    Linux it is sealed against shrinking.
    """
    name, total_bytes = memory_handle.name, HEADER_BYTES + memory_handle.size
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, total_bytes, name, mmap.ACCESS_READ)  # an unknown name creates a zeroed mapping
        elif sys.platform == "linux":
            path = Path(f"/proc/{memory_handle.process}/fd/{memory_handle.handle}")
            if not str(path.readlink()).startswith(f"/memfd:{name} "):
                return None
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                if not fcntl.fcntl(file, F_GET_SEALS) & F_SEAL_SHRINK:
                    return None  # reading a mapping whose file has shrunk would kill the analyzer with SIGBUS
                memory = mmap.mmap(file.fileno(), total_bytes, access=mmap.ACCESS_READ)
        else:
            return None
    except OSError, ValueError:
        return None
    return np.frombuffer(memory, np.uint8)[HEADER_BYTES:] if memory.read(len(name)) == name.encode() else None


def _create_memfd(name: str) -> int:
    """Return the descriptor of a new, sealable, close-on-exec memfd. Raise `OSError` if Linux cannot create one."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError("libc has no memfd_create")
    descriptor: int = libc.memfd_create(name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor

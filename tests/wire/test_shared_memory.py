import os
import subprocess
import sys

import numpy as np
import pytest

import streamloc
from streamloc.live.analyzer import Analyzer
from streamloc.simulation import SCMOS
from streamloc.wire import memory
from streamloc.wire.memory import HEADER_BYTES, attach_shared_memory, create_shared_memory

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs shared memory")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")

SIZE = 8192


def test_another_process_reads_the_shared_bytes_but_cannot_write_them():
    memory_handle, pixels = create_shared_memory(SIZE)
    pixels[:] = 7
    code = """
import sys
from streamloc.wire.memory import SharedMemoryHandle, attach_shared_memory
pixels = attach_shared_memory(SharedMemoryHandle.model_validate_json(sys.argv[1]))
print(pixels.sum(), pixels.flags.writeable)
"""
    output = subprocess.check_output([sys.executable, "-c", code, memory_handle.model_dump_json()], text=True)
    assert output.split() == [str(7 * SIZE), "False"]


@linux_only
def test_shared_memory_cannot_be_shrunk():
    memory_handle, _pixels = create_shared_memory(SIZE)
    with pytest.raises(PermissionError):
        os.ftruncate(memory_handle.handle, HEADER_BYTES)
    assert os.fstat(memory_handle.handle).st_size == HEADER_BYTES + SIZE


@linux_only
def test_unsealed_memory_is_refused_until_it_is_sealed(monkeypatch):
    import fcntl

    with monkeypatch.context() as patch:
        patch.setattr(memory, "F_SEAL_SHRINK", 0)
        memory_handle, _pixels = create_shared_memory(SIZE)
    assert attach_shared_memory(memory_handle) is None
    fcntl.fcntl(memory_handle.handle, memory.F_ADD_SEALS, memory.F_SEAL_SHRINK)
    assert attach_shared_memory(memory_handle).size == SIZE


@linux_only
def test_descriptors_are_close_on_exec():
    memory_handle, _pixels = create_shared_memory(SIZE)
    assert not os.get_inheritable(memory_handle.handle)
    with os.fdopen(memory._create_memfd("test"), "rb") as file:
        assert not os.get_inheritable(file.fileno())


@linux_only
def test_memfd_failure_disables_sharing_without_raising(monkeypatch):
    monkeypatch.setattr(memory, "MFD_ALLOW_SEALING", 1 << 20)  # an undefined flag gives EINVAL
    assert create_shared_memory(SIZE) is None


@pytest.mark.parametrize(("share_memory", "expected"), [(True, "shared-memory"), (False, "socket")])
def test_client_reports_its_transport(tmp_path, share_memory, expected):
    with (
        Analyzer("tcp://127.0.0.1:0", tmp_path, streamloc.Settings(), 1) as analyzer,
        streamloc.Client(analyzer.address, SCMOS, share_memory=share_memory) as client,
    ):
        assert client.transport is None
        client.send(np.full((32, 32), 100, np.uint16))
    assert (client.transport, client.totals.analyzed) == (expected, 1)
    with pytest.raises(AttributeError):
        client.transport = "socket"

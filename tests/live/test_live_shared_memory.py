"""Frames that the analyzer reads from shared memory."""

import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import streamloc
from streamloc.live.ingest import frame_receiver
from streamloc.wire.memory import create_shared_memory

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="shared memory needs Linux or Windows")


@pytest.mark.parametrize("shared", [True, False])
def test_shared_memory_and_socket_give_the_same_table(analyzer, camera, movie, monkeypatch, shared):
    monkeypatch.delattr(frame_receiver.FrameReceiver, "_assemble_payload" if shared else "_read_shared_memory")
    with streamloc.Client(analyzer.address, camera, buffer_bytes=20 * movie[0].nbytes, share_memory=shared) as client:
        for frame in movie:
            client.send(frame, wait=True)
    assert streamloc.open_run(client.totals.folder).localizations() == streamloc.localize(movie, camera)


def test_large_frame_is_fragmented_over_the_socket(analyzer, camera, movie):
    frames = np.tile(movie[:3], (1, 30, 20))
    with streamloc.Client(analyzer.address, camera, share_memory=False) as client:
        for frame in frames:
            client.send(frame)
    assert streamloc.open_run(client.totals.folder).localizations() == streamloc.localize(frames, camera)


def test_frames_at_invalid_offsets_are_dropped_and_the_run_continues(analyzer, connect_sender, camera, movie):
    handle, memory = create_shared_memory(movie[0].nbytes + 2)
    memory[2:] = movie[0].view(np.uint8).ravel()
    sender = connect_sender(analyzer.address)
    assert sender.send_hello(memory=handle.model_dump())["shared"]
    for frame_index, offset in enumerate([1, 4, 1 << 30]):
        sender.send_message("frames", first=frame_index, at=offset)
        assert "misaligned or outside the shared memory" in sender.receive_message()["message"]
    sender.send_message("frames", first=3, at=2)
    ended = sender.send_end(4)
    assert (ended["analyzed"], ended["dropped"]) == (1, 3)
    assert ended["localizations"] == len(streamloc.localize(movie[:1], camera)) > 0


@pytest.mark.parametrize("mismatch", [{"name": "streamloc-" + 32 * "0"}, {"size": 1 << 20}], ids=["name", "size"])
def test_memory_that_does_not_match_its_handle_is_not_attached(analyzer, connect_sender, movie, mismatch):
    handle, _memory = create_shared_memory(movie[0].nbytes)
    sender = connect_sender(analyzer.address)
    assert not sender.send_hello(memory=handle.model_dump() | mismatch)["shared"]
    sender.send_message("frames", first=0, at=0)
    assert "not shared" in sender.receive_message()["message"]
    sender.send_frames(1, movie[:1])
    assert sender.send_end(2)["analyzed"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_both_sides_unmap_the_memory_after_the_run(analyzer, camera, movie):
    def list_mappings():
        gc.collect()
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:streamloc" in line}

    initial_mappings = list_mappings()
    with streamloc.Client(analyzer.address, camera) as client:
        for frame in movie:
            client.send(frame)
        assert list_mappings() - initial_mappings
    deadline = time.monotonic() + 20
    while list_mappings() - initial_mappings and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list_mappings() - initial_mappings

"""What `stored` guarantees when the disk is slow or full, or the runs directory is removed."""

import errno
import os
import random
import shutil
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import streamloc
from streamloc.live.runs import registry
from streamloc.wire import connection

POSIX_ONLY = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot remove, rename or sync this directory")


@pytest.fixture(autouse=True)
def shorten_retry_interval(monkeypatch):
    monkeypatch.setattr(connection, "STORAGE_RETRY_INTERVAL_S", 0.02)


class FaultyDisk:
    """Replaces `os.fsync`. It fails while `should_fail()`, and records what a power cut would leave."""

    def __init__(self):
        self.should_fail, self.unblocked = lambda: False, threading.Event()
        self.synced_sizes, self.synced_names = {}, {}  # by inode
        self.unblocked.set()

    def fsync(self, descriptor):
        self.unblocked.wait()
        if self.should_fail():
            raise OSError(errno.ENOSPC, "No space left on device")
        status = os.fstat(descriptor)
        self.synced_sizes[status.st_ino] = status.st_size
        if stat.S_ISDIR(status.st_mode):
            self.synced_names[status.st_ino] = os.listdir(descriptor)  # noqa: PTH208

    def copy_synced_data(self, source, destination):
        if source.is_file():
            destination.write_bytes(source.read_bytes()[: self.synced_sizes.get(source.stat().st_ino, 0)])
            return
        destination.mkdir()
        for name in self.synced_names.get(source.stat().st_ino, ()):
            self.copy_synced_data(source / name, destination / name)


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", (disk := FaultyDisk()).fsync)
    return disk


def send_frames(client, frames):
    assert all(client.send(frame) for frame in frames)


def read_frame_numbers(run_directory):
    return streamloc.open_run(run_directory).frames()["frame"].tolist()


@POSIX_ONLY
def test_stored_frames_survive_a_power_cut(analyzer, disk, camera, movie, wait_until, tmp_path):
    with streamloc.Client(analyzer.address, camera) as client:
        for stop in (20, 40):
            send_frames(client, movie[client.offered : stop])
            wait_until(lambda: client.stored == client.offered)
            disk.copy_synced_data(tmp_path / "runs", copy := tmp_path / f"copy-{stop}")
            (run_directory,) = copy.iterdir()
            assert read_frame_numbers(run_directory) == list(range(stop))


def test_blocked_fsync_delays_only_the_ack(analyzer, disk, camera, movie, wait_until, monkeypatch):
    monkeypatch.setattr("streamloc.live.runs.collector.MAX_STORE_DELAY_S", 600)
    with streamloc.Client(analyzer.address, camera) as client:
        send_frames(client, movie[:20])
        wait_until(lambda: client.stored == 20)
        disk.unblocked.clear()
        try:
            for frame in movie[20:60]:
                client.send(frame)
                wait_until(lambda: analyzer.get_run(client.run_id).get_preview().frame == client.offered - 1)
            assert client.stored == 20
        finally:
            disk.unblocked.set()
    assert streamloc.open_run(client.totals.folder).localizations() == streamloc.localize(movie[:60], camera)


@pytest.mark.parametrize("stored_count", [0, 20])
def test_run_resumes_when_a_full_disk_has_room(analyzer, disk, camera, movie, wait_until, stored_count):
    with streamloc.Client(analyzer.address, camera) as client:
        send_frames(client, movie[:stored_count])
        wait_until(lambda: client.stored == stored_count)
        disk.should_fail = lambda: True
        send_frames(client, movie[stored_count:40])
        assert "No space left" in wait_until(lambda: client.error)
        send_frames(client, movie[40:60])
        assert client.stored == stored_count
        if stored_count:
            summary = analyzer.get_run(client.run_id).get_summary()
            assert (summary["state"], summary["frames_analyzed"]) == ("failed", stored_count)
            assert "No space left" in summary["error"]
        disk.should_fail = lambda: False
        wait_until(lambda: client.stored == 60)
        assert client.error is None
    assert read_frame_numbers(client.totals.folder) == list(range(60))
    assert list(analyzer.registry.runs_directory.glob("2*")) == [Path(client.totals.folder)]


@pytest.mark.parametrize("seed", range(3))
def test_random_write_failures_neither_lose_nor_duplicate_frames(analyzer, disk, camera, movie, wait_until, seed):
    rng = random.Random(seed)
    disk.should_fail = lambda: rng.random() < 0.1
    with streamloc.Client(analyzer.address, camera) as client:
        for frames in np.split(movie, 6):
            send_frames(client, frames)
            wait_until(lambda: client.stored == client.offered)
    run = streamloc.open_run(client.totals.folder)
    assert run.frames()["frame"].tolist() == list(range(len(movie)))
    assert run.frames()["accepted"].sum() == len(run.localizations()) == client.totals.localizations


def test_close_on_a_full_disk_names_the_cause_and_can_be_repeated(analyzer, disk, camera, movie, wait_until):
    disk.should_fail = lambda: True
    client = streamloc.Client(analyzer.address, camera)
    send_frames(client, movie[:20])
    wait_until(lambda: client.error)
    with pytest.raises(streamloc.StreamlocError, match=r"frames from 0 on .*No space left"):
        client.close(wait_for_connection=False)
    disk.should_fail = lambda: False
    assert client.close().analyzed == 20


@POSIX_ONLY
@pytest.mark.parametrize("is_renamed", [False, True], ids=["removed", "renamed"])
def test_lost_runs_directory_is_reported_and_later_frames_are_stored(
    analyzer, make_analyzer, camera, movie, wait_until, tmp_path, is_renamed
):
    client = streamloc.Client(analyzer.address, camera)
    send_frames(client, movie[:20])
    wait_until(lambda: client.stored == 20)
    (tmp_path / "runs").rename(tmp_path / "moved") if is_renamed else shutil.rmtree(tmp_path / "runs")
    send_frames(client, movie[20:60])
    with pytest.raises(streamloc.StreamlocError, match="no longer has frames 0 to 19"):
        client.close()
    assert read_frame_numbers(client.totals.folder) == list(range(20, 60))
    assert client.totals.dropped == 20
    if is_renamed:
        assert read_frame_numbers(next((tmp_path / "moved").iterdir())) == list(range(20))
    with pytest.raises(streamloc.StreamlocError, match="another streamloc server"), make_analyzer():
        pass


def test_run_is_listed_after_a_failed_read(analyzer, camera, movie, tmp_path, monkeypatch):
    with streamloc.Client(analyzer.address, camera) as client:
        client.send(movie[0])
    other_registry = registry.RunRegistry(tmp_path / "runs", streamloc.Settings(), 1, None)

    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", raise_io_error)
        other_registry.scan_directory()
    assert not other_registry.runs
    other_registry.scan_directory()
    assert list(other_registry.runs) == [client.run_id]

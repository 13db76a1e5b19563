import os
import shutil
import threading
import time
from contextlib import contextmanager
from datetime import datetime

import numpy as np
import pytest
from mock_mmstack import MMStackWriter
from mock_ndtiff import NDTiffWriter

import streamloc
from streamloc.bridge import destination as destination_module
from streamloc.bridge import directory_watcher
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.directory_scanner import DirectoryScanner
from streamloc.bridge.directory_watcher import DirectoryWatcher
from streamloc.live.analyzer import Analyzer
from streamloc.simulation import SCMOS


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "Données").mkdir()
    return root


@pytest.fixture
def run_watcher(root, analyzer):
    @contextmanager
    def run_watcher(**options):
        destination = Destination(CameraResolver(offset=100, electrons_per_adu=0.5), analyzer.address, **options)
        stop = threading.Event()
        thread = threading.Thread(target=DirectoryWatcher(root, destination).run, args=(stop,))
        thread.start()
        try:
            yield destination
        finally:
            stop.set()
            thread.join()
            destination.close()

    return run_watcher


def write_acquisition(path, frames, **tags):
    writer = MMStackWriter(path, frames_per_part=3)
    for frame in frames:
        writer.write(frame, **tags)
    return writer


def open_stored_runs(destination):
    runs = [streamloc.open_run(totals.folder) for totals in destination.totals]
    return {run.info.name: run for run in runs}


def assert_matches_offline(run, frames):
    expected, table = streamloc.localize(frames, SCMOS), run.localizations()
    assert len(expected) > 0
    for column in ("frame", "x_nm", "y_nm", "photons"):
        np.testing.assert_array_equal(table[column], expected[column])


def test_running_and_new_acquisitions_are_streamed_and_old_ones_ignored(root, run_watcher, blinking_movie, wait_until):
    write_acquisition(root / "finished", blinking_movie).close()
    crashed = write_acquisition(root / "crashed long ago", blinking_movie[:2])
    crashed.file.close()
    os.utime(crashed.paths[0], (0, 0))
    running = write_acquisition(root / "running", blinking_movie[:35])
    with run_watcher() as destination:
        for frame in blinking_movie[35:]:
            running.write(frame)
        running.close()
        write_acquisition(root / "day 2" / "later", blinking_movie[::-1], ROI="8-16-64-48").close()
        wait_until(lambda: len(destination.totals) == 2)
    runs = open_stored_runs(destination)
    assert runs.keys() == {"running", "later"}
    assert_matches_offline(runs["running"], blinking_movie)
    assert_matches_offline(runs["later"], blinking_movie[::-1])
    assert runs["later"].info.source == {
        "camera": "Cam",
        "pixel_size_nm": 100,
        "exposure_ms": 20,
        "roi_x": 8,
        "roi_y": 16,
    }


def test_preexisting_frames_are_sent_with_unknown_age(root, run_watcher, blinking_movie, wait_until, monkeypatch):
    ages, send = [], streamloc.Client.send
    monkeypatch.setattr(streamloc.Client, "send", lambda *a, **k: (ages.append(k["age_s"]), send(*a, **k)))
    writer = write_acquisition(root / "cell", blinking_movie[:5])
    with run_watcher():
        wait_until(lambda: len(ages) == 5)
        wait_until(lambda: writer.write(blinking_movie[0]) or ages[-1] < directory_watcher.UNKNOWN_AGE_S)
        writer.close()
    assert min(ages[:5]) >= directory_watcher.UNKNOWN_AGE_S


def test_each_channel_position_and_slice_gets_its_own_run(root, run_watcher, blinking_movie, wait_until):
    with run_watcher() as destination:
        left, right = MMStackWriter(root / "cell", "Pos0"), MMStackWriter(root / "cell", "Pos1")
        for number, frame in enumerate(blinking_movie[:20]):
            left.write(frame, Channel=("A647", "CF568")[number % 2], ImageNumber=number)
            right.write(blinking_movie[20 + number], PositionIndex=1, SliceIndex=number % 2, ImageNumber=number)
        left.close()
        right.close()
        wait_until(lambda: len(destination.totals) == 4)
    by_source = {
        (r.info.source.get("slice"), r.info.source.get("channel")): r for r in open_stored_runs(destination).values()
    }
    assert_matches_offline(by_source[None, "A647"], blinking_movie[0:20:2])
    assert_matches_offline(by_source[None, "CF568"], blinking_movie[1:20:2])
    assert_matches_offline(by_source["0", None], blinking_movie[20::2])
    assert_matches_offline(by_source["1", None], blinking_movie[21::2])


def test_device_selects_one_camera_and_its_lost_frames_count_as_dropped(root, run_watcher, blinking_movie, wait_until):
    with run_watcher(device="Left") as destination:
        writer = MMStackWriter(root / "cell")
        for number in (0, 1, 2, 10, 11):
            writer.write(blinking_movie[number], Camera="Left", ImageNumber=str(number))
            writer.write(blinking_movie[number], Camera="Right", ImageNumber=str(50 * number))
        writer.close()
        wait_until(lambda: destination.totals)
    [totals] = destination.totals
    assert (totals.offered, totals.analyzed, totals.dropped) == (12, 5, 7)
    assert list(streamloc.open_run(totals.folder).frames()["frame"]) == [0, 1, 2, 10, 11]


def test_invalid_acquisitions_are_reported_and_the_watcher_continues(
    root, run_watcher, blinking_movie, wait_until, caplog
):
    with run_watcher() as destination:
        write_acquisition(root / "uncalibrated", blinking_movie[:4], PixelSizeUm=0).close()
        (root / "images").mkdir()
        (root / "images" / "img_channel000_position000_time000000000_z000.tif").touch()
        wait_until(lambda: destination.errors and "separate images" in caplog.text)
        write_acquisition(root / "good", blinking_movie[:4]).close()
        wait_until(lambda: destination.totals)
    assert open_stored_runs(destination).keys() == {"good"}
    [error] = destination.errors
    assert "uncalibrated" in error and "--pixel-size" in error


def test_backlog_beyond_the_open_run_limit_loses_no_frames(root, run_watcher, blinking_movie, wait_until, monkeypatch):
    monkeypatch.setattr(directory_watcher, "MAX_BATCH_FRAMES", 2)
    for position in range(20):
        writer = MMStackWriter(root.parent / "copy" / "cell", f"Pos{position}")
        for frame in blinking_movie[:5]:
            writer.write(frame, PositionIndex=position)
        writer.close()
    with run_watcher() as destination:
        (root.parent / "copy").rename(root / "copy")
        wait_until(lambda: len(destination.totals) + len(destination.errors) >= 20)
    assert [totals.analyzed for totals in destination.totals] == [5] * 20


def test_directory_name_reused_after_a_scan_starts_a_new_run(root, run_watcher, blinking_movie, wait_until):
    with run_watcher() as destination:
        write_acquisition(root / "cell_1", blinking_movie[:4]).close()
        wait_until(lambda: destination.totals)
        shutil.rmtree(root / "cell_1")
        write_acquisition(
            root / "other", blinking_movie[:2]
        ).close()  # the scan that finds this also detects the deletion
        wait_until(lambda: len(destination.totals) == 2)
        write_acquisition(root / "cell_1", blinking_movie[:7]).close()
        wait_until(lambda: len(destination.totals) == 3)
    assert [totals.analyzed for totals in destination.totals] == [4, 2, 7]


def test_directory_name_reused_between_two_scans_starts_a_new_run(
    root, run_watcher, blinking_movie, wait_until, monkeypatch
):
    scan_lock, list_paths = threading.Lock(), DirectoryScanner.list_changed_files

    def list_under_lock(watcher):
        with scan_lock:
            return list_paths(watcher)

    monkeypatch.setattr(DirectoryScanner, "list_changed_files", list_under_lock)
    with run_watcher() as destination:
        write_acquisition(root / "cell_1", blinking_movie[:4]).close()
        wait_until(lambda: destination.totals)
        with scan_lock:
            shutil.rmtree(root / "cell_1")
            write_acquisition(root / "cell_1", blinking_movie[:7]).close()
        write_acquisition(root / "cell_2", blinking_movie[:2]).close()  # its run shows that a scan has followed
        wait_until(lambda: "cell_2" in open_stored_runs(destination))
    assert sorted(totals.analyzed for totals in destination.totals) == [2, 4, 7]


def test_unclosed_acquisition_ends_when_a_later_one_runs(root, run_watcher, blinking_movie, wait_until, monkeypatch):
    monkeypatch.setattr(directory_watcher, "IDLE_TIMEOUT_S", 0)
    crashed = write_acquisition(root / "crashed", blinking_movie[:4])
    offset, data = crashed.prepare_frame(blinking_movie[4])
    crashed.write_bytes(offset, data[:1000])
    crashed.file.close()
    with run_watcher() as destination:
        write_acquisition(root / "next", blinking_movie[:7]).close()
        wait_until(lambda: len(destination.totals) == 2)
    assert sorted(totals.offered for totals in destination.totals) == [4, 7]


def test_no_frames_are_dropped_while_the_analyzer_is_unreachable(
    root, run_watcher, analyzer, blinking_movie, wait_until, monkeypatch, caplog
):
    monkeypatch.setitem(destination_module._BLOCKING_CLIENT_OPTIONS, "buffer_bytes", 4 * blinking_movie[0].nbytes)
    analyzer.__exit__(None, None, None)
    monkeypatch.setattr(destination_module, "CONNECTION_WARNING_DELAY_S", 0.1)
    with run_watcher() as destination:
        write_acquisition(root / "cell", blinking_movie).close()
        wait_until(lambda: "start `streamloc serve`" in caplog.text)
        with Analyzer(analyzer.address, root.parent / "runs", streamloc.Settings(), 1):
            wait_until(lambda: destination.totals)
    assert_matches_offline(open_stored_runs(destination)["cell"], blinking_movie)


def test_channels_of_ndtiff_from_the_java_gui_get_their_own_runs(root, run_watcher, blinking_movie, wait_until):
    with run_watcher() as destination:
        writer = NDTiffWriter(root / "cell", ChNames=["A647", "CF568"], PixelSize_um=0.1)
        for number, frame in enumerate(blinking_movie[:40]):
            writer.write_entry(writer.write_frame(frame), {"channel": number % 2, "time": number // 2})
        writer.close()
        wait_until(lambda: len(destination.totals) == 2)
    runs = open_stored_runs(destination)
    assert_matches_offline(runs["cell A647"], blinking_movie[0:40:2])
    assert_matches_offline(runs["cell CF568 #2"], blinking_movie[1:40:2])


def test_renamed_or_edited_acquisitions_are_not_analyzed_again(root, run_watcher, blinking_movie, wait_until):
    write_acquisition(root / "monday" / "old", blinking_movie[:4]).close()
    (edited := write_acquisition(root / "edited", blinking_movie[:5], ReceivedTime=format_time(3600))).close()
    with run_watcher() as destination:
        write_acquisition(root / "monday" / "new", blinking_movie[:7]).close()
        wait_until(lambda: destination.totals)
        (root / "monday").rename(root / "tuesday")
        with edited.paths[0].open("ab") as file:
            file.write(b"a comment")
        write_acquisition(root / "z last", blinking_movie[:2]).close()  # its run shows that a scan has followed
        wait_until(lambda: "z last" in open_stored_runs(destination))
    assert (sorted(totals.analyzed for totals in destination.totals), destination.errors) == ([2, 7], [])


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot rename the directory of an open file")
def test_acquisition_that_is_renamed_before_its_end_stays_one_run(
    root, run_watcher, analyzer, blinking_movie, wait_until
):
    with run_watcher() as destination:
        writer = MMStackWriter(root / "before")
        writer.write(blinking_movie[0])
        wait_until(analyzer.list_runs)
        (root / "before").rename(root / "after")
        writer.paths = [root / "after" / writer.paths[0].name]
        for frame in blinking_movie[1:]:
            writer.write(frame)
        writer.close()
        wait_until(lambda: destination.totals)
    assert (len(destination.totals), destination.errors) == (1, [])
    assert_matches_offline(open_stored_runs(destination)["before"], blinking_movie)


@pytest.mark.skipif(os.name == "nt", reason="creating a symbolic link needs a privilege")
def test_linked_directories_are_followed_once_or_named(root, run_watcher, blinking_movie, wait_until, caplog):
    (disk := root.parent / "disk").mkdir()
    targets = {"first": disk, "second": disk, "cycle": root, "parent": root.parent, "broken": disk / "absent"}
    for name, target in targets.items():
        (root / name).symlink_to(target)
    with run_watcher() as destination:
        write_acquisition(root / "first" / "cell", blinking_movie[:4]).close()
        wait_until(lambda: destination.totals)
    assert [totals.analyzed for totals in destination.totals] == [4]
    assert [name for name in targets if f"link {root / name}:" in caplog.text] == ["parent", "broken"]


def format_time(age_s):
    return datetime.fromtimestamp(time.time() - age_s).astimezone().strftime("%Y-%m-%d %H:%M:%S.%f %z")


def test_only_an_acquisition_in_progress_gets_the_laser(
    root, run_watcher, analyzer, blinking_movie, wait_until, monkeypatch
):
    monkeypatch.setattr(directory_watcher, "MAX_LIVE_AGE_S", 600)
    levels, outside = [], root.parent / "outside"
    write_acquisition(outside / "finished", blinking_movie, ReceivedTime=format_time(0)).close()
    write_acquisition(outside / "crashed", blinking_movie, ReceivedTime=format_time(3600)).file.close()
    with run_watcher(laser=streamloc.Laser(set=levels.append, ceiling=5), armed=True):
        outside.rename(root / "moved")
        slow_copy = NDTiffWriter(root / "slow copy", PixelSize_um=0.1)  # preallocated and growing, as on Windows
        for number, frame in enumerate(blinking_movie):
            slow_copy.write_entry(slow_copy.write_frame(frame, ReceivedTime=format_time(3600)), {"time": number})
        wait_until(lambda: len(analyzer.list_runs()) == 3)
        assert [run.feedback.get_status()["laser"] for run in analyzer.list_runs()] == [None] * 3
        assert not levels

        backlog = MMStackWriter(root.parent / "running")
        for age_s in (3600, 0):
            backlog.write(blinking_movie[0], ReceivedTime=format_time(age_s))
        backlog.file.close()
        (root.parent / "running").rename(root / "running")
        wait_until(lambda: len(analyzer.list_runs()) == 4)
        assert [run.info.name for run in analyzer.list_runs() if run.feedback.has_laser] == ["running"]
        slow_copy.close()


def test_age_of_a_frame_includes_its_recorded_time(root, run_watcher, blinking_movie, wait_until, monkeypatch):
    ages, send = [], streamloc.Client.send
    monkeypatch.setattr(streamloc.Client, "send", lambda *a, **k: (ages.append(k["age_s"]), send(*a, **k)))
    with run_watcher(laser=streamloc.Laser(set=print, ceiling=5)):
        writer = MMStackWriter(root / "cell")
        wait_until(lambda: writer.write(blinking_movie[0], ReceivedTime=format_time(20)) or (ages and ages[-1] < 60))
        writer.close()
    assert min(ages) >= 20

"""Recovery from a killed analyzer, a disconnected sender or a full disk during a run."""

import errno
import json
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import streamloc
from streamloc.execution import pipeline
from streamloc.export.exporter import export_run
from streamloc.live.ingest import session

RESUME_FRAME = 50
SERVE_SCRIPT = """
import pathlib, sys, streamloc
from streamloc.live.analyzer import Analyzer
with Analyzer(sys.argv[1], pathlib.Path(sys.argv[2]), streamloc.Settings(), 1):
    print(flush=True)
    input()
"""


@contextmanager
def run_analyzer_then_kill(address, runs_directory):
    arguments = [sys.executable, "-c", SERVE_SCRIPT, address, str(runs_directory)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def assert_each_frame_is_stored_once(run_directory, frame_count):
    run = streamloc.open_run(run_directory)
    frames, table = run.frames(), run.localizations()
    assert frames["frame"].tolist() == list(range(frame_count))
    assert np.array_equal(np.bincount(table["frame"], minlength=frame_count), frames["accepted"])
    assert (run.info.state, run.info.frames_analyzed, run.info.localizations) == ("finished", frame_count, len(table))


def test_killed_analyzer_neither_loses_nor_duplicates_frames(
    make_analyzer, unused_address, camera, movie, tmp_path, wait_until
):
    client = streamloc.Client(unused_address, camera)
    with run_analyzer_then_kill(unused_address, tmp_path / "runs"):
        wait_until(lambda: client.send(movie[client.offered % len(movie)]) and client.stored > 20)
    (run_directory,) = (tmp_path / "runs").iterdir()
    table_before_restart = streamloc.open_run(run_directory).localizations()
    assert len(streamloc.open_run(run_directory).frames()["frame"]) >= client.stored
    with make_analyzer(unused_address) as analyzer, client:
        for frame in movie:
            client.send(frame)
    assert_each_frame_is_stored_once(run_directory, client.offered)
    assert streamloc.open_run(run_directory).localizations()[: len(table_before_restart)] == table_before_restart
    (run,) = analyzer.list_runs()
    assert len(run.reconstruction) == run.get_summary()["localizations"] == client.totals.localizations


def test_killed_analyzer_releases_its_lock_and_its_run_has_true_counts(
    make_analyzer, unused_address, camera, movie, tmp_path, wait_until
):
    client = streamloc.Client(unused_address, camera)
    with run_analyzer_then_kill(unused_address, tmp_path / "runs"):
        with pytest.raises(streamloc.StreamlocError, match="another streamloc server"), make_analyzer():
            pass
        client.skip(5)
        for frame in movie[:40]:
            client.send(frame)
        wait_until(lambda: client.stored == 45)
    with pytest.raises(streamloc.StreamlocError):
        client.close(wait_for_connection=False)
    with make_analyzer() as analyzer:
        summary = analyzer.get_run(client.run_id).get_summary()
    result = export_run(streamloc.open_run(summary["folder"]), [tmp_path / "table.csv"])
    record = json.loads((tmp_path / "table.csv.json").read_bytes())
    expected = {"frames_offered": 45, "frames_analyzed": 40, "localizations": result.row_count}
    assert result.row_count > 100 and (record["frames"], summary["frames_dropped"]) == (45, 5)
    assert expected.items() <= summary.items() and expected.items() <= record["source"]["run"].items()


def test_frames_held_by_a_killed_analyzer_are_replayed(
    make_analyzer, unused_address, camera, movie, tmp_path, wait_until
):
    client = streamloc.Client(unused_address, camera)
    with run_analyzer_then_kill(unused_address, tmp_path / "runs"):
        for frame in movie[:10]:
            client.send(frame)
        wait_until(lambda: client.connected)
        time.sleep(0.5)  # long enough for provisional results, which must not be stored
    with make_analyzer(unused_address), client:
        for frame in movie[10:]:
            client.send(frame)
    assert streamloc.open_run(client.totals.folder).localizations() == streamloc.localize(movie, camera)


def test_stopped_analyzer_stores_received_frames_and_resumed_run_keeps_its_settings(
    make_analyzer, camera, movie, wait_until
):
    with make_analyzer(threshold=6) as first:
        client = streamloc.Client(first.address, camera)
        for frame in movie[:50]:
            client.send(frame)
        wait_until(lambda: first.list_runs() and first.list_runs()[0].offered_count == 50)
    info = streamloc.open_run(first.list_runs()[0].directory).info
    assert (info.state, info.stopped, info.frames_analyzed) == ("finished", True, 50)
    wait_until(lambda: client.stored == 50)
    with make_analyzer(first.address, threshold=9) as second, client:
        for frame in movie[50:]:
            client.send(frame)
    assert_each_frame_is_stored_once(client.totals.folder, len(movie))
    assert (second.list_runs()[0].get_summary()["settings"]["threshold"], second.list_runs()[0].info.stopped) == (
        6,
        False,
    )


@pytest.fixture
def resumed_table(make_analyzer, camera, movie, wait_until):
    """The table of `movie`, with a restart of the analyzer before `RESUME_FRAME`."""
    with make_analyzer() as analyzer:
        client = streamloc.Client(analyzer.address, camera)
        for frame in movie[:RESUME_FRAME]:
            client.send(frame)
        wait_until(lambda: client.stored == RESUME_FRAME)
    with make_analyzer(analyzer.address), client:
        for frame in movie[RESUME_FRAME:]:
            client.send(frame)
    return streamloc.open_run(client.totals.folder).localizations()


def test_resumed_run_equals_the_offline_tables_of_its_two_parts(resumed_table, camera, movie):
    is_before = resumed_table["frame"] < RESUME_FRAME
    assert resumed_table[is_before] == streamloc.localize(movie[:RESUME_FRAME], camera)
    expected = streamloc.localize(movie[RESUME_FRAME:], camera)
    assert resumed_table[~is_before] == streamloc.Localizations(
        expected.columns | {"frame": expected["frame"] + RESUME_FRAME}
    )


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="a resumed run estimates its background and PSF width again: all 415 later rows differ from the offline "
    "table, by 0.3 nm in the median, and 2 have no counterpart within 50 nm",
)
def test_resumed_run_equals_the_offline_table(resumed_table, camera, movie):
    assert resumed_table == streamloc.localize(movie, camera)


def test_disconnected_sender_interrupts_its_run_and_can_resume_it(
    analyzer, connect_sender, movie, wait_until, monkeypatch
):
    monkeypatch.setattr(session, "RECONNECT_TIMEOUT_S", 0.1)
    sender = connect_sender(analyzer.address)
    sender.send_hello()
    sender.send_frames(0, movie[:7])
    sender.socket.close()
    (run,) = analyzer.list_runs()
    wait_until(lambda: run.get_summary()["state"] != "running")
    assert (run.get_summary()["state"], run.get_summary()["frames_analyzed"]) == ("interrupted", 7)

    sender = connect_sender(analyzer.address)
    assert sender.send_hello(width=99)["code"] == "refused"
    assert sender.send_hello()["resume"] == 7
    sender.send_frames(7, movie[7:9])
    assert sender.send_end(9)["analyzed"] == 9
    assert len(analyzer.list_runs()) == 1
    assert_each_frame_is_stored_once(run.directory, 9)


def test_new_connection_with_the_secret_takes_over_an_open_run(analyzer, connect_sender, movie, wait_until):
    old, new = connect_sender(analyzer.address, "secret"), connect_sender(analyzer.address, "secret")
    old.send_hello()
    old.send_frames(0, movie[:3])
    old.send_message("frames", movie[3].tobytes()[:100], first=3, more=True)
    wait_until(lambda: analyzer.list_runs()[0].offered_count == 3)
    assert new.send_hello()["resume"] == 3
    assert old.send_end(4)["code"] == "no-run"
    new.send_frames(3, movie[3:5])
    assert_each_frame_is_stored_once(new.send_end(5)["folder"], 5)


def test_hello_for_a_finished_run_returns_its_ended_message(analyzer, connect_sender, movie):
    sender = connect_sender(analyzer.address)
    sender.send_hello()
    sender.send_frames(0, movie[:3])
    assert sender.send_end(4) == connect_sender(analyzer.address).send_hello()


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def raise_unexpected_error(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "expected_message"),
    [
        (pipeline, "localize_chunk", raise_unexpected_error, "ZeroDivisionError"),
        (pipeline.Pipeline, "submit", raise_unexpected_error, "ZeroDivisionError"),
    ],
)
def test_analysis_failure_is_reported_on_both_sides(
    analyzer, camera, movie, wait_until, owner, name, replacement, expected_message
):
    client = streamloc.Client(analyzer.address, camera)
    for frame in movie[:16]:
        client.send(frame)
    wait_until(lambda: client.stored == 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        client.send(movie[16])
        assert expected_message in wait_until(lambda: client.error)
    assert client.send(movie[17]) is False
    with pytest.raises(streamloc.StreamlocError, match=f"{expected_message}.*frames from 16 on"):
        client.close()
    summary = analyzer.get_run(client.run_id).get_summary()
    assert (summary["state"], summary["frames_analyzed"], summary["frames_dropped"]) == ("failed", 16, 1)
    assert expected_message in summary["error"]

    with streamloc.Client(analyzer.address, camera) as next_client:
        next_client.send(movie[0])
    assert next_client.totals.analyzed == 1


def test_run_is_refused_if_the_disk_is_already_full(analyzer, connect_sender, monkeypatch):
    monkeypatch.setattr("os.fsync", raise_disk_full)
    refusal = connect_sender(analyzer.address).send_hello()
    assert refusal["code"] == "refused"
    assert "No space left" in refusal["message"]


def test_a_killed_analyzer_leaves_the_laser_safe_and_the_acquisition_running(
    make_analyzer, unused_address, camera, movie, tmp_path, wait_until
):
    levels = [5.0]
    laser = streamloc.Laser(set=levels.append, get=lambda: levels[-1], ceiling=10, safe=1)
    client = streamloc.Client(unused_address, camera, laser=laser, armed=True)

    def send_next_frame():
        assert client.send(movie[client.offered % len(movie)])
        return True

    with run_analyzer_then_kill(unused_address, tmp_path / "runs"):
        wait_until(lambda: client.connected if client.offered else not send_next_frame())
        wait_until(lambda: send_next_frame() and len(levels) > 1)
    wait_until(lambda: send_next_frame() and client.laser.cause == "lapsed")
    assert levels[-1] == 1
    level_count = len(levels)
    with make_analyzer(unused_address) as analyzer, client:
        wait_until(
            lambda: (
                send_next_frame()
                and analyzer.list_runs()
                and analyzer.list_runs()[0].get_summary()["feedback"]["density"]
            )
        )
        assert not analyzer.list_runs()[0].get_summary()["feedback"]["armed"]
    assert (len(levels), client.totals.dropped) == (level_count, 0)

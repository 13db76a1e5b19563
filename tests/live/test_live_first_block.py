"""A live run holds its first 16 frames, shows provisional results for them, and stores the rows that a file gives."""

import time

import numpy as np
import pytest

import streamloc
from streamloc.execution import pipeline
from streamloc.live.feedback.meter import DensityMeter
from streamloc.live.ingest import frame_receiver, session
from streamloc.live.runs.collector import STORE_INTERVAL_S


def read_table(run_directory):
    return streamloc.open_run(run_directory).localizations()


def localize_from(first_frame, frames, camera, **settings):
    """Return the offline table of `frames`, numbered from `first_frame`."""
    table = streamloc.localize(frames, camera, **settings)
    return streamloc.Localizations(table.columns | {"frame": table["frame"] + first_frame})


@pytest.fixture
def send_paced(analyzer, wait_until):
    """A function that sends each frame after the previous one is displayed, and returns the run."""

    def send(client, frames):
        for frame in frames:
            assert client.send(frame, wait=True)
            run = wait_until(lambda: analyzer.get_run(client.run_id))
            wait_until(lambda run=run: (preview := run.get_preview()) and preview.frame == client.offered - 1)
        return run

    return send


@pytest.mark.parametrize("share_memory", [True, False])
@pytest.mark.parametrize("frame_count", [1, 11, 15, 16, 17, 40])
def test_paced_run_equals_the_offline_table(analyzer, send_paced, camera, movie, frame_count, share_memory):
    with streamloc.Client(analyzer.address, camera, share_memory=share_memory) as client:
        run = send_paced(client, movie[:frame_count])
    expected = streamloc.localize(movie[:frame_count], camera)
    assert read_table(client.totals.folder) == expected
    assert client.totals.localizations == len(run.reconstruction) == len(expected) > 0
    assert run.get_preview().localizations == expected[expected["frame"] == frame_count - 1]


def test_held_frames_are_displayed_but_neither_counted_nor_acknowledged(
    analyzer, send_paced, camera, movie, wait_until
):
    with streamloc.Client(analyzer.address, camera) as client:
        run = send_paced(client, movie[:15])
        time.sleep(3 * STORE_INTERVAL_S)
        preview, summary = run.get_preview(), run.get_summary()
        assert np.array_equal(preview.pixels, movie[14]) and len(preview.localizations) > 0
        assert (summary["frames_analyzed"], summary["frames_dropped"], summary["localizations"]) == (0, 0, 0)
        assert client.stored == len(run.reconstruction) == len(read_table(run.directory)) == 0
        block_end_s = time.time()
        client.send(movie[15])
        wait_until(lambda: client.stored == 16)
        assert read_table(run.directory) == streamloc.localize(movie[:16], camera)
    assert (streamloc.open_run(run.directory).frames()["analyzed_s"][:15] < block_end_s).all()


def test_density_meter_gets_each_frame_once_and_without_delay(
    analyzer, send_paced, camera, movie, wait_until, monkeypatch
):
    measured_frames, add = [], DensityMeter.add

    def record_frames(meter, result, *arguments):
        measured_frames.extend(range(result.chunk.first_frame, result.chunk.first_frame + len(result.chunk)))
        return add(meter, result, *arguments)

    monkeypatch.setattr(DensityMeter, "add", record_frames)
    with streamloc.Client(analyzer.address, camera) as client:
        send_paced(client, movie[:5])
        wait_until(lambda: len(measured_frames) == 5)
        send_paced(client, movie[5:20])
    assert measured_frames == list(range(20))


@pytest.mark.parametrize("share_memory", [True, False])
def test_block_passes_through_a_credit_window_and_a_buffer_of_two_frames(
    analyzer, camera, movie, monkeypatch, share_memory
):
    monkeypatch.setattr(frame_receiver, "WINDOW_BYTES", 1)
    options = {"buffer_bytes": movie[:2].nbytes, "share_memory": share_memory}
    with streamloc.Client(analyzer.address, camera, **options) as client:
        assert all(client.send(frame, wait=True) for frame in movie[:40])
    assert read_table(client.totals.folder) == streamloc.localize(movie[:40], camera)


@pytest.mark.parametrize("buffer_frames", [2, 64])
def test_skipped_frames_do_not_exhaust_the_send_buffer(analyzer, camera, movie, buffer_frames):
    with streamloc.Client(analyzer.address, camera, buffer_bytes=movie[:buffer_frames].nbytes) as client:
        for frame in movie[:40:2]:
            client.send(frame, wait=True)
            client.skip(1)
    assert streamloc.open_run(client.totals.folder).frames()["frame"].tolist() == list(range(0, 40, 2))


@pytest.mark.parametrize("skipped", [range(3, 7), range(12, 16), range(12, 20), range(3, 14)], ids=str)
def test_block_with_dropped_frames_is_localized_from_the_others(
    analyzer, send_paced, camera, movie, wait_until, skipped
):
    with streamloc.Client(analyzer.address, camera) as client:
        run = send_paced(client, movie[: skipped.start])
        client.skip(len(skipped))
        send_paced(client, movie[skipped.stop : 21])
        wait_until(lambda: client.stored == 21)
    received_frames = np.setdiff1d(range(16), skipped)
    expected, table = streamloc.localize(movie[received_frames], camera), read_table(run.directory)
    expected = streamloc.Localizations(expected.columns | {"frame": received_frames[expected["frame"]]})
    assert table[table["frame"] < 16] == expected


@pytest.mark.parametrize("change_frame", [5, 13, 20])
def test_new_box_size_ends_the_block_and_starts_another(analyzer, send_paced, camera, movie, change_frame):
    with streamloc.Client(analyzer.address, camera, buffer_bytes=movie[:2].nbytes) as client:
        send_paced(client, movie[:change_frame]).change_settings(streamloc.Settings(box=9))
        send_paced(client, movie[change_frame:60])
    table = read_table(client.totals.folder)
    assert table[table["frame"] < change_frame] == streamloc.localize(movie[:change_frame], camera)
    assert table[table["frame"] >= change_frame] == localize_from(change_frame, movie[change_frame:60], camera, box=9)


def test_new_threshold_applies_from_its_frame_without_ending_the_block(analyzer, send_paced, camera, movie):
    with streamloc.Client(analyzer.address, camera) as client:
        send_paced(client, movie[:5]).change_settings(streamloc.Settings(threshold=1000))
        send_paced(client, movie[5:20])
    expected = streamloc.localize(movie[:20], camera)
    assert read_table(client.totals.folder) == expected[expected["frame"] < 5]


@pytest.mark.parametrize("previewed", [range(6), range(4, 9), range(10, 20)], ids=str)
def test_preview_inside_the_block_leaves_the_recorded_rows_unchanged(
    analyzer, send_paced, camera, movie, wait_until, previewed
):
    with streamloc.Client(analyzer.address, camera) as client:
        for frame_index in range(24):
            analyzer.registry.set_previewing(frame_index in previewed)
            run = send_paced(client, [movie[frame_index]])
            if frame_index == 9:  # only previewed frames that precede every recorded frame are acknowledged
                expected_stored = previewed.stop if previewed.start == 0 else 0
                time.sleep(3 * STORE_INTERVAL_S)
                wait_until(lambda expected_stored=expected_stored: client.stored == expected_stored)
    expected = streamloc.localize(movie[:24], camera)
    assert read_table(run.directory) == expected[~np.isin(expected["frame"], previewed)]
    assert run.get_summary()["frames_previewed"] == len(previewed)


def test_new_connection_continues_the_block(analyzer, connect_sender, camera, movie, wait_until):
    old, new = connect_sender(analyzer.address, "secret"), connect_sender(analyzer.address, "secret")
    old.send_hello()
    old.send_frames(0, movie[:7])
    wait_until(lambda: analyzer.list_runs()[0].offered_count == 7)
    assert new.send_hello()["resume"] == 7
    new.send_frames(7, movie[7:40])
    assert read_table(new.send_end(40)["folder"]) == streamloc.localize(movie[:40], camera)


def test_held_frames_are_stored_when_the_sender_disconnects(
    analyzer, connect_sender, camera, movie, wait_until, monkeypatch
):
    monkeypatch.setattr(session, "RECONNECT_TIMEOUT_S", 0.1)
    sender = connect_sender(analyzer.address)
    sender.send_hello()
    sender.send_frames(0, movie[:13])
    sender.socket.close()
    (run,) = analyzer.list_runs()
    wait_until(lambda: run.info.state == "interrupted")
    assert read_table(run.directory) == streamloc.localize(movie[:13], camera)


def test_held_frames_are_stored_when_the_analyzer_stops(make_analyzer, camera, movie, wait_until):
    with make_analyzer() as analyzer:
        client = streamloc.Client(analyzer.address, camera)
        for frame in movie[:7]:
            client.send(frame)
        wait_until(lambda: analyzer.list_runs() and analyzer.list_runs()[0].offered_count == 7)
    assert read_table(analyzer.list_runs()[0].directory) == streamloc.localize(movie[:7], camera)
    with make_analyzer(analyzer.address), client:
        for frame in movie[7:40]:
            client.send(frame)
    table = read_table(client.totals.folder)
    assert table[table["frame"] >= 7] == localize_from(7, movie[7:40], camera)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(pipeline, "estimate_first_scene"), (pipeline.Pipeline, "submit_provisional"), (pipeline.Pipeline, "flush")],
)
def test_error_in_the_block_fails_only_its_run(analyzer, camera, movie, owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        client = streamloc.Client(analyzer.address, camera)
        client.send(movie[0])
        with pytest.raises(streamloc.StreamlocError, match=r"ZeroDivisionError.*frames from 0 on"):
            client.close()
    with streamloc.Client(analyzer.address, camera) as next_client:
        next_client.send(movie[0])
    assert next_client.totals.analyzed == 1

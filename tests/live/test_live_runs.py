"""`Client` against a real analyzer."""

import gc
import json
import threading
import time
import weakref

import numpy as np
import pytest

import streamloc
from streamloc.execution import pipeline
from streamloc.live.ingest import frame_receiver
from streamloc.live.runs.display_cache import MAX_CACHED_DISPLAYS
from streamloc.simulation import simulate


def send_frames(address, camera, frames, **options):
    with streamloc.Client(address, camera, **options) as client:
        for frame in frames:
            client.send(frame, wait=True)
    return client


def read_stored_table(client):
    return streamloc.open_run(client.totals.folder).localizations()


@pytest.mark.parametrize("pause_s", [0, 0.002], ids=["burst", "paced"])
def test_live_table_equals_offline_table(analyzer, camera, movie, pause_s):
    reused_buffer = np.empty_like(movie[0])
    with streamloc.Client(analyzer.address, camera) as client:
        for reused_buffer[:] in movie:
            client.send(reused_buffer)
            time.sleep(pause_s)
    expected = streamloc.localize(movie, camera, workers=1)
    assert len(expected) > 100
    assert read_stored_table(client) == expected


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda movie: movie.astype(">u2"), np.float64])
def test_any_layout_and_type_of_pixels_arrives_unchanged(analyzer, camera, movie, convert):
    frames = convert(movie[:20])
    assert read_stored_table(send_frames(analyzer.address, camera, frames)) == streamloc.localize(frames, camera)


def test_large_frames_arrive_intact_through_a_small_buffer(analyzer, camera):
    tile = simulate(20, shape=(110, 120))[0]
    frames = np.tile(tile, (1, 10, 10))
    client = send_frames(analyzer.address, camera, frames, buffer_bytes=2 * frames[0].nbytes)
    assert read_stored_table(client) == streamloc.localize(frames, camera)


def test_summary_matches_the_stored_run(analyzer, camera, movie):
    client = send_frames(analyzer.address, camera, movie, name="cell 1/2")
    run = analyzer.get_run(client.run_id)
    summary = json.loads(json.dumps(run.get_summary(), allow_nan=False))
    table, frames = read_stored_table(client), streamloc.open_run(run.directory).frames()
    assert (summary["name"], summary["state"], summary["error"]) == ("cell 1/2", "finished", None)
    assert (summary["height"], summary["width"]) == movie.shape[1:]
    assert (summary["frames_offered"], summary["frames_analyzed"], summary["frames_dropped"]) == (120, 120, 0)
    assert summary["localizations"] == len(table) == len(run.reconstruction) == frames["accepted"].sum()
    assert summary["rejected"]["overlap"] == frames["overlap"].sum()
    assert (summary["camera"], summary["settings"]) == (camera.model_dump(), streamloc.Settings().model_dump())
    assert run.get_history(1)["frame"] == [119]
    assert streamloc.open_run(run.directory).info == run.info


def test_preview_is_an_independent_copy_of_the_latest_frame(analyzer, camera, movie, wait_until):
    previews = []
    with streamloc.Client(analyzer.address, camera) as client:
        for frame in movie[:16]:
            client.send(frame)
        for frame in movie[16:20]:
            client.send(frame)
            wait_until(lambda: client.stored == client.offered)
            previews.append(analyzer.get_run(client.run_id).get_preview())
    table = read_stored_table(client)
    for frame_index, preview in enumerate(previews, 16):
        assert preview.frame == frame_index
        assert np.array_equal(preview.pixels, movie[frame_index])
        assert preview.localizations == table[table["frame"] == frame_index]
        assert (preview.spots.status == 0).sum() == len(preview.localizations)


def test_evicted_reconstruction_is_rebuilt_from_disk(analyzer, camera, movie):
    first = send_frames(analyzer.address, camera, movie[:10])
    reconstruction_ref = weakref.ref(analyzer.get_run(first.run_id).reconstruction)
    later_clients = [send_frames(analyzer.address, camera, movie[:5, :30]) for _ in range(MAX_CACHED_DISPLAYS)]
    gc.collect()
    assert reconstruction_ref() is None
    assert [run.id for run in analyzer.list_runs()] == [client.run_id for client in (first, *later_clients)]
    assert len(analyzer.get_run(first.run_id).reconstruction) == first.totals.localizations > 0
    assert analyzer.get_run("unknown") is None


def test_concurrent_senders_get_separate_runs(analyzer, camera, movie):
    with streamloc.Client(analyzer.address, camera) as one, streamloc.Client(analyzer.address, camera) as other:
        for frame in movie:
            one.send(frame)
            other.send(frame.T)
    assert read_stored_table(one) == streamloc.localize(movie, camera)
    assert read_stored_table(other) == streamloc.localize(movie.transpose(0, 2, 1), camera)


def test_client_buffers_until_the_analyzer_starts_and_counts_overflow_as_dropped(
    make_analyzer, unused_address, camera, movie, wait_until
):
    client = streamloc.Client(unused_address, camera, buffer_bytes=movie[:20].nbytes)
    assert [client.send(frame) for frame in movie[:30]] == [True] * 20 + [False] * 10
    with make_analyzer(unused_address) as analyzer, client:
        wait_until(lambda: client.stored == 20)
        assert client.send(movie[30])
    assert (client.totals.offered, client.totals.analyzed, client.totals.dropped) == (31, 21, 10)
    assert analyzer.get_run(client.run_id).get_summary()["frames_dropped"] == client.dropped == 10
    assert streamloc.open_run(client.totals.folder).frames()["frame"].tolist() == [*range(20), 30]


def test_stalled_analyzer_buffers_at_most_its_window_and_loses_no_frame(
    analyzer, camera, movie, wait_until, monkeypatch
):
    unblocked, localize_chunk = threading.Event(), pipeline.localize_chunk
    monkeypatch.setattr(pipeline, "localize_chunk", lambda *args: unblocked.wait() and localize_chunk(*args))
    monkeypatch.setattr(frame_receiver, "WINDOW_BYTES", movie[:60].nbytes)
    with streamloc.Client(analyzer.address, camera, buffer_bytes=movie.nbytes) as client:
        try:
            assert all(client.send(frame) for frame in movie)
            run = wait_until(lambda: analyzer.get_run(client.run_id))
            wait_until(lambda: run.offered_count)
            time.sleep(0.1)
            assert run.offered_count <= 60
        finally:
            unblocked.set()
    assert read_stored_table(client) == streamloc.localize(movie, camera)


@pytest.mark.parametrize(
    ("invalid_frame", "expected_message"),
    [
        (np.zeros((40, 56, 3), np.uint8), "RGB"),
        (np.zeros((56, 40), np.uint16), "make a new Client"),
        (np.zeros((40, 56)), "pixel type"),
        (np.full((40, 56), np.nan), "frame 1 has a NaN"),
        (np.zeros((2, 40, 56), np.uint16), "2 axes"),
        (None, "2 axes"),
    ],
)
def test_invalid_frame_raises_at_the_sender_and_the_run_continues(
    analyzer, camera, movie, invalid_frame, expected_message
):
    with streamloc.Client(analyzer.address, camera) as client:
        client.send(movie[0])
        with pytest.raises(streamloc.InputError, match=expected_message):
            client.send(invalid_frame)
        client.send(movie[2])
    assert (client.totals.offered, client.totals.dropped) == (3, 1)
    assert streamloc.open_run(client.totals.folder).frames()["frame"].tolist() == [0, 2]


def test_close_without_an_analyzer_raises(unused_address, camera, movie):
    client = streamloc.Client(unused_address, camera, timeout_s=0.05)
    client.send(movie[0])
    with pytest.raises(streamloc.StreamlocError, match=r"did not answer .* frames from 0 on"):
        client.close()
    with pytest.raises(streamloc.StreamlocError, match="closed"):
        client.send(movie[0])


def test_the_callers_own_exception_is_not_masked(unused_address, camera, movie):
    with pytest.raises(KeyError), streamloc.Client(unused_address, camera, timeout_s=0.05) as client:
        client.send(movie[0])
        raise KeyError


def test_a_client_without_frames_makes_no_run(analyzer, camera):
    assert send_frames(analyzer.address, camera, []).totals is None
    assert analyzer.list_runs() == []


def test_protocol_version_mismatch_raises_at_the_client(analyzer, camera, movie, monkeypatch):
    monkeypatch.setattr("streamloc.wire.client.VERSION", 99)
    with pytest.raises(streamloc.StreamlocError, match="protocol version 99"):
        send_frames(analyzer.address, camera, movie[:1])


@pytest.mark.parametrize("address", ["127.0.0.1:5555", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "tcp://*:5555"])
def test_a_client_refuses_a_bad_address(camera, address):
    with pytest.raises(streamloc.InputError, match=r"tcp://"):
        streamloc.Client(address, camera)


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "192.0.2.1", "127.0.0.1.example.com"])
def test_non_loopback_address_enables_authentication(make_analyzer, host):
    assert make_analyzer(f"tcp://{host}:5555").keyring is not None
    assert make_analyzer("tcp://localhost:5555").keyring is None


def test_port_in_use_is_reported(analyzer, make_analyzer):
    with pytest.raises(streamloc.StreamlocError, match="port is in use"), make_analyzer(analyzer.address):
        pass


def test_unwritable_runs_directory_is_refused_at_startup(make_analyzer, tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(streamloc.StreamlocError, match="cannot write runs"), make_analyzer():
        pass

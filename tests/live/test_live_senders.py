"""A run belongs to its sender, which keeps its frames through a timeout and stores them at exit."""

import subprocess
import sys

import pytest

import streamloc
from streamloc.live.ingest import listener

UNCLOSED_CLIENT_SCRIPT = """
import sys, numpy, streamloc
camera = streamloc.Camera(pixel_size_nm=100, offset=100, electrons_per_adu=1)
frames = numpy.random.default_rng(0).poisson(140, (40, 200, 200)).astype("u2")
for share_memory in (True, False):
    client = streamloc.Client(sys.argv[1], camera, share_memory=share_memory, timeout_s=float(sys.argv[2]))
    assert all([client.send(frame) for frame in frames])
"""


def run_unclosed_clients(address, timeout_s):
    arguments = [sys.executable, "-c", UNCLOSED_CLIENT_SCRIPT, address, str(timeout_s)]
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stderr


def test_exit_without_close_stores_every_frame(analyzer):
    assert "Traceback" not in run_unclosed_clients(analyzer.address, 60)
    assert [(run.info.state, run.info.frames_analyzed) for run in analyzer.list_runs()] == [("finished", 40)] * 2


def test_exit_without_an_analyzer_logs_the_unstored_frames(unused_address):
    assert run_unclosed_clients(unused_address, 0.1).count("frames from 0 on are not known to be stored") == 2


def test_close_succeeds_after_a_timeout(make_analyzer, unused_address, camera, movie):
    client = streamloc.Client(unused_address, camera)
    for frame in movie:
        client.send(frame)
    for _ in range(2):
        with pytest.raises(streamloc.StreamlocError, match="did not answer"):
            client.close(wait_for_connection=False)
    with make_analyzer(unused_address):
        totals = client.close()
    assert streamloc.open_run(totals.folder).localizations() == streamloc.localize(movie, camera)
    assert client.close() == totals


def test_overflow_after_skip_is_logged_once(make_analyzer, unused_address, camera, movie, caplog):
    client = streamloc.Client(unused_address, camera, buffer_bytes=movie[:20].nbytes)
    client.skip(3)
    for frame in movie[:30]:
        client.send(frame)
    assert caplog.text.count("dropping frames") == caplog.text.count("dropping frames from 23 on") == 1
    with make_analyzer(unused_address):
        assert client.close().dropped == 13


@pytest.mark.parametrize("secret", [None, "another-secret"])
def test_second_sender_cannot_take_over_an_open_or_stopped_run(
    make_analyzer, connect_sender, camera, movie, wait_until, secret
):
    def assert_second_sender_is_refused(analyzer):
        other = connect_sender(analyzer.address, secret)
        assert other.send_hello(run=client.run_id)["code"] == "refused"
        assert other.send_end(20)["code"] == "no-run"

    with make_analyzer() as first:
        client = streamloc.Client(first.address, camera)
        for frame in movie[:20]:
            client.send(frame)
        wait_until(lambda: client.stored == 20)
        assert_second_sender_is_refused(first)
    with make_analyzer() as second:  # at another address, so the client cannot resume yet
        assert_second_sender_is_refused(second)
    with make_analyzer(first.address), client:
        client.send(movie[20])
    assert client.totals.analyzed == 21


def test_run_without_a_secret_is_released_only_by_its_connection(
    analyzer, connect_sender, movie, wait_until, monkeypatch
):
    owner = connect_sender(analyzer.address)
    owner.send_hello()
    with monkeypatch.context() as patch:
        patch.setattr(listener, "DEFERRED_HELLO_TIMEOUT_S", 0.05)
        for secret in (None, "another-secret"):
            other = connect_sender(analyzer.address, secret)
            assert "open on another connection" in other.send_hello()["message"]
            assert other.send_end(0)["code"] == "no-run"
    owner.send_frames(0, movie[:3])
    wait_until(lambda: analyzer.list_runs()[0].offered_count == 3)
    owner.socket.close()
    monkeypatch.setattr(listener, "DEFERRED_HELLO_TIMEOUT_S", 60)
    reconnected = connect_sender(analyzer.address)
    assert reconnected.send_hello(name="another sender")["code"] == "refused"
    assert reconnected.send_hello()["resume"] == 3
    assert reconnected.send_end(3)["analyzed"] == 3

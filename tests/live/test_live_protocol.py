"""Valid and invalid message sequences from senders that implement docs/protocol.md directly."""

import re
from pathlib import Path

import numpy as np
import pytest

import streamloc
from streamloc.live.ingest import frame_receiver, listener
from streamloc.wire.messages import MAX_PIXEL_BYTES

FRAME_BYTES = 40 * 56 * 2


@pytest.fixture
def sender(analyzer, connect_sender, movie):
    """A `RawSender` that has opened a run and sent frame 0."""
    sender = connect_sender(analyzer.address)
    assert sender.send_hello()["type"] == "welcome"
    sender.send_frames(0, movie[:1])
    return sender


def test_documented_sender_produces_the_offline_table(analyzer, camera, movie, monkeypatch):
    monkeypatch.setattr(frame_receiver, "WINDOW_BYTES", 8 * FRAME_BYTES)  # so that it has to wait for credit
    page = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"## A minimal sender.*?```python\n(.*?)```", page, re.DOTALL)
    exec(code, example := {})
    ended = example["send_run"](analyzer.address, camera.model_dump(), movie)
    assert streamloc.open_run(ended["folder"]).localizations() == streamloc.localize(movie, camera)


@pytest.mark.parametrize(
    ("parts", "fields", "expected_message"),
    [
        ([bytes(FRAME_BYTES - 2)], {}, "shape changes"),
        ([bytes(3 * FRAME_BYTES)], {}, "RGB"),
        ([b""], {}, "got 0 bytes"),
        ([bytes(MAX_PIXEL_BYTES + 1)], {}, "over the limit"),
        ([bytes(FRAME_BYTES)], {"times": [1, 2]}, "2 times for 1 frames"),
        ([bytes(FRAME_BYTES)], {"more": True}, "got 4,480 bytes"),
        ([bytes(10)], {"offset": FRAME_BYTES - 10}, "byte 0 is next"),
    ],
)
def test_invalid_frames_are_dropped_and_the_run_continues(sender, movie, parts, fields, expected_message):
    sender.send_message("frames", *parts, first=1, **fields)
    error = sender.receive_message()
    assert error["code"] == "dropped"
    assert re.match(f"dropped frame 1: .*{expected_message}", error["message"])
    sender.send_frames(2, movie[2:3])
    ended = sender.send_end(3)
    assert (ended["analyzed"], ended["dropped"]) == (2, 1)


@pytest.mark.parametrize(
    ("send_invalid", "code"),
    [
        (lambda sender: sender.socket.send(b"\xc1 not msgpack"), "malformed"),
        (lambda sender: sender.socket.send_multipart([b"", b"", b""]), "malformed"),
        (lambda sender: sender.send_message("frames", first=1), "malformed"),
        (lambda sender: sender.send_message("frames", b"", b"", first=1), "malformed"),
        (lambda sender: sender.send_message("frames", bytes(FRAME_BYTES), first=-1), "malformed"),
        (lambda sender: sender.send_message("frames", bytes(FRAME_BYTES), first=0), "sequence"),
        (lambda sender: sender.send_message("end", offered=0), "sequence"),
        (lambda sender: sender.send_message("hello", version=2), "version"),
        (lambda sender: sender.send_message("hello", **sender.hello_fields | {"dtype": "float32"}), "refused"),
    ],
)
def test_invalid_message_gets_an_error_and_changes_no_state(sender, movie, send_invalid, code):
    send_invalid(sender)
    assert sender.receive_message()["code"] == code
    sender.send_frames(1, movie[1:2])
    ended = sender.send_end(2)
    assert (ended["analyzed"], ended["dropped"]) == (2, 0)


def test_nan_pixels_are_dropped(analyzer, connect_sender, movie):
    frames = movie[:3].astype(np.float32)
    frames[1, 5, 7] = np.nan
    sender = connect_sender(analyzer.address)
    sender.send_hello(dtype="float32")
    sender.send_frames(0, frames[:2])
    assert "frame 1 has a NaN or infinite pixel at row 5, column 7" in sender.receive_message()["message"]
    sender.send_frames(2, frames[2:])
    assert sender.send_end(3)["dropped"] == 2


def test_uint8_frames_are_reassembled_from_fragments(analyzer, connect_sender, camera, movie):
    frames = movie[:4].clip(0, 255).astype(np.uint8)
    sender = connect_sender(analyzer.address)
    sender.send_hello(dtype="uint8")
    for frame_index, data in enumerate(frame.tobytes() for frame in frames):
        for offset in range(0, len(data), 777):
            sender.send_message(
                "frames", data[offset : offset + 777], first=frame_index, offset=offset, more=offset + 777 < len(data)
            )
    assert streamloc.open_run(sender.send_end(4)["folder"]).localizations() == streamloc.localize(frames, camera)


def test_frames_beyond_the_credit_are_dropped(analyzer, connect_sender, movie, monkeypatch):
    monkeypatch.setattr(frame_receiver, "WINDOW_BYTES", 4 * FRAME_BYTES)
    sender = connect_sender(analyzer.address)
    assert sender.send_hello()["credit"] == 4 * FRAME_BYTES
    sender.send_frames(0, movie[:5])
    assert "beyond the credit" in sender.receive_message()["message"]
    sender.send_frames(5, movie[5:9])
    assert sender.send_end(9)["analyzed"] == 4


def test_oversized_message_closes_the_connection_but_not_the_run(
    make_analyzer, connect_sender, movie, wait_until, monkeypatch
):
    monkeypatch.setattr(listener, "MAX_PART_BYTES", 10 * FRAME_BYTES)
    with make_analyzer() as analyzer:
        sender = connect_sender(analyzer.address)
        sender.send_hello()
        sender.send_frames(0, movie[:11])

        def has_received_size_error():
            sender.send_message("end", offered=11)
            return sender.socket.poll(50) and b"far over the limit" in sender.socket.recv()

        wait_until(has_received_size_error)
        sender = connect_sender(analyzer.address)
        assert sender.send_hello()["resume"] == 0
        sender.send_frames(0, movie[:2])
        assert sender.send_end(2)["analyzed"] == 2


def test_frames_before_hello_get_a_no_run_error(analyzer, connect_sender, movie):
    sender = connect_sender(analyzer.address)
    sender.send_frames(0, movie[:1])
    assert sender.receive_message()["code"] == "no-run"
    assert analyzer.list_runs() == []


def test_open_runs_are_limited(sender, analyzer, connect_sender, monkeypatch):
    monkeypatch.setattr(listener, "MAX_OPEN_RUNS", 1)
    other = connect_sender(analyzer.address)
    assert "limit" in other.send_hello(run="another-run")["message"]
    sender.send_end(1)
    assert other.send_hello(run="another-run")["type"] == "welcome"


def test_settings_invalid_for_the_camera_leave_no_run_directory(make_analyzer, connect_sender, tmp_path):
    with make_analyzer(psf_sigma_nm=1) as analyzer:
        assert connect_sender(analyzer.address).send_hello()["code"] == "refused"
    assert list((tmp_path / "runs").iterdir()) == []

"""A faulty sender can neither exceed the documented limits nor corrupt a run with any sequence of messages."""

import subprocess
import sys

import httpx
import msgpack
import numpy as np
import psutil
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import streamloc
from streamloc.live.ingest import listener
from streamloc.live.ingest.frame_receiver import FrameReceiver
from streamloc.simulation import SCMOS
from streamloc.wire.messages import (
    ANALYZER_MESSAGE_TYPES,
    MAX_HEADER_BYTES,
    MAX_PIXEL_BYTES,
    Ack,
    Ended,
    Error,
    Feedback,
    Frames,
    Hello,
    ProtocolError,
    Welcome,
    decode_message,
)

DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=200)
HELLO = Hello(version=1, run="abcdefgh", camera=SCMOS, height=2, width=3, dtype="uint8")
MEMORY_MARGIN_BYTES = 768 << 20  # allowed above the idle analyzer's memory use


def pack_header(message_type, **fields):
    return msgpack.packb({"type": message_type, **fields})


def pack_hello(**changes):
    return pack_header("hello", **HELLO.model_dump() | changes)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps another process's memory")
def test_input_over_each_limit_is_refused_within_a_memory_limit(tmp_path, blinking_movie):
    expected = streamloc.localize(blinking_movie, SCMOS)
    arguments = [sys.executable, "-m", "streamloc", "serve", "--listen", "tcp://127.0.0.1:0", "--port", "0"]
    with (
        subprocess.Popen([*arguments, "--workers", "1"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        try:
            url, token = server.stdout.readline().split()[1].split("#token=")
            address = server.stdout.readline().split()[3].rstrip(".")
            process = psutil.Process(server.pid)
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY_MARGIN_BYTES,) * 2)
            socket.linger, socket.rcvtimeo = 0, 60_000
            socket.connect(address)

            def send_request(*parts):
                socket.send_multipart(parts)
                while (reply := msgpack.unpackb(socket.recv()))["type"] == "ack":
                    pass
                return reply.get("message", reply["type"])

            assert "limit of 67,108,864 pixels" in send_request(pack_hello(height=16384, width=16384, dtype="float32"))
            assert "over the limit of 65,536" in send_request(b"\xdd\x04\x00\x00\x00" + b"\x80" * (64 << 20))
            assert "msgpack map" in send_request(b"\xdc\xff\xf0" * (MAX_HEADER_BYTES // 3))  # deeply nested lists
            assert "two parts" in send_request(pack_header("frames", first=0), *[b"part"] * 20_000)
            assert send_request(pack_hello()) == "welcome"
            assert "over the limit" in send_request(pack_header("frames", first=0), bytes(MAX_PIXEL_BYTES + 1))
            assert "less than or equal to 1024" in send_request(pack_header("frames", first=1, count=2**40), b"")
            assert "byte 0 is next" in send_request(pack_header("frames", first=1, offset=2**47, more=True), b"x")
            assert send_request(pack_header("end", offered=2**48)) == "ended"
            view = {"left_nm": 0, "top_nm": 0, "pixel_nm": 0.01, "width": 10**5, "height": 10**5, "token": token}
            assert httpx.get(f"{url}api/runs/{HELLO.run}/image", params=view, trust_env=False).status_code == 422

            with streamloc.Client(address, SCMOS) as client:
                for frame in blinking_movie:
                    client.send(frame)
            assert client.totals.localizations == len(expected)
        finally:
            server.kill()


def test_client_refuses_a_frame_over_the_pixel_limit(monkeypatch):
    monkeypatch.setattr("streamloc.wire.messages.MAX_FRAME_PIXELS", 99)
    with streamloc.Client("tcp://127.0.0.1:1", SCMOS) as client, pytest.raises(streamloc.InputError, match="limit"):
        client.send(np.zeros((10, 10), np.uint16))


arbitrary_messages = st.tuples(
    st.integers(-1, 2), st.integers(1, 3), st.integers(0, 7), st.integers(0, 19), st.booleans()
)
complete_frames = st.integers(1, 3).map(lambda count: [(0, count, 0, 6 * count, False)])
fragmented_frames = st.integers(1, 5).map(
    lambda byte_count: [(0, 1, 0, byte_count, True), (0, 1, byte_count, 6 - byte_count, False)]
)


@DETERMINISTIC
@given(
    st.lists(complete_frames | fragmented_frames | arbitrary_messages.map(lambda step: [step]) | st.none(), max_size=20)
)
def test_accepted_frames_are_complete_and_ordered_for_any_message_sequence(script):
    """Each pixel's value encodes its frame and byte offset. None in `script` is a new connection."""
    receiver, last_frame = FrameReceiver(HELLO, 0), -1
    for messages in script:
        if messages is None:
            receiver.reset_connection()
        for frame_offset, count, offset, size, more in messages or ():
            first = max(receiver.next_frame + frame_offset, 0)
            payload = (6 * first + offset + np.arange(size)).astype(np.uint8)
            try:
                received = receiver.accept(Frames(first=first, count=count, offset=offset, more=more), payload.data)
            except ProtocolError:
                continue
            if received:
                assert last_frame < received.chunk.first_frame == first
                assert np.array_equal(received.chunk.pixels.ravel(), (6 * first + np.arange(6 * count)) % 256)
                last_frame = first + count - 1
        assert receiver.next_frame > last_frame


ANALYZER_MESSAGES = [
    Welcome(resume=1, credit=2, max_bytes=3),
    Ack(received=1, stored=1, credit=9),
    Feedback(turn=1, level=2.5, frame=3, lifetime_s=1),
    Ended(offered=1, analyzed=1, dropped=0, localizations=5, folder="x"),
    Error(code="failed", message="x"),
]


@DETERMINISTIC
@given(st.sampled_from(ANALYZER_MESSAGES), st.integers(0, 80), st.binary(max_size=9), st.integers(0, 9))
def test_corrupted_analyzer_message_decodes_or_raises_malformed(message, start, noise, byte_count):
    packed = message.encode()
    try:
        decoded = decode_message(packed[:start] + noise + packed[start + byte_count :], ANALYZER_MESSAGE_TYPES)
    except ProtocolError as error:
        assert error.code == "malformed"
    else:
        assert decode_message(decoded.encode(), ANALYZER_MESSAGE_TYPES) == decoded


def test_random_messages_from_several_senders_leave_consistent_counts(server, blinking_movie, caplog):
    rng, shape = np.random.default_rng(1), {"height": 48, "width": 64, "dtype": "uint16"}
    with zmq.Context() as context:
        sockets = [context.socket(zmq.DEALER) for _ in range(3)]
        for socket in sockets:
            socket.connect(server.analyzer.address)
        for step in range(600):
            number, count = max(step + int(rng.integers(-3, 3)), 0), int(rng.integers(1, 3))
            choices = [
                [pack_hello(run=f"run-{rng.integers(listener.MAX_OPEN_RUNS // 2):04}", **shape)],
                [pack_header("end", offered=number)],
                [pack_header("laser", time_s=1, cause="manual", level=float(rng.normal()), next_turn=number)],
                [rng.bytes(number) for _ in range(count)],
                [pack_header("frames", first=number, count=count), blinking_movie[: rng.integers(1, 3)].tobytes()],
            ]
            socket = sockets[rng.integers(3)]
            socket.send_multipart(choices[rng.choice(5, p=[0.1, 0.01, 0.05, 0.09, 0.75])])
            while socket.poll(1):
                decode_message(socket.recv(), ANALYZER_MESSAGE_TYPES)
        server.record_run(blinking_movie)
        context.destroy(linger=0)
    server.close()
    runs = [streamloc.open_run(run.directory) for run in server.analyzer.list_runs()]
    assert sum(run.info.frames_analyzed for run in runs) > len(blinking_movie)
    for run in runs:
        frame_numbers = run.frames()["frame"]
        assert (run.info.state != "failed", len(frame_numbers)) == (True, run.info.frames_analyzed)
        assert np.all(np.diff(frame_numbers) > 0) and np.all(frame_numbers < run.info.frames_offered)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]

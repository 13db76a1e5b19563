import time

import msgpack
import pytest
import zmq

import streamloc
from streamloc.live.analyzer import Analyzer
from streamloc.simulation import Scene, simulate

TIMEOUT_S = 60


@pytest.fixture(scope="session")
def camera():
    return Scene().camera


@pytest.fixture(scope="session")
def movie():
    return simulate(120, shape=(40, 56), density_per_um2=0.3)[0]


@pytest.fixture
def make_analyzer(tmp_path):
    def create_analyzer(listen="tcp://127.0.0.1:0", **settings):
        return Analyzer(listen, tmp_path / "runs", streamloc.Settings(**settings), 2)

    return create_analyzer


@pytest.fixture
def analyzer(make_analyzer):
    with make_analyzer() as analyzer:
        yield analyzer


@pytest.fixture
def unused_address(make_analyzer):
    """A loopback address with no listener, on which an analyzer can start later."""
    with make_analyzer() as analyzer:
        return analyzer.address


class RawSender:
    """Implements the protocol directly on a socket, as a sender in another language would."""

    def __init__(self, socket, camera, shape):
        self.socket = socket
        self.hello_fields = {"version": 1, "run": "raw-sender", "camera": camera.model_dump(), "dtype": "uint16"}
        self.hello_fields |= dict(zip(("height", "width"), shape, strict=True))

    def send_message(self, message_type, *parts, **fields):
        self.socket.send_multipart([msgpack.packb({"type": message_type, **fields}), *parts])

    def receive_message(self):
        """Return the next message that is not an ack."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            if (message := msgpack.unpackb(self.socket.recv()))["type"] != "ack":
                return message
        raise TimeoutError(f"received only acks for {TIMEOUT_S} s")

    def send_hello(self, **changes):
        self.send_message("hello", **self.hello_fields | changes)
        return self.receive_message()

    def send_frames(self, first, frames):
        self.send_message("frames", frames.tobytes(), first=first, count=len(frames))

    def send_end(self, offered):
        self.send_message("end", offered=offered)
        return self.receive_message()


@pytest.fixture
def connect_sender(camera, movie):
    context, sockets = zmq.Context(), []

    def connect(address, secret=None):
        sockets.append(socket := context.socket(zmq.DEALER))
        if secret:
            socket.routing_id = f"streamloc:{secret}:{len(sockets)}".encode()
        socket.rcvtimeo = 1000 * TIMEOUT_S
        socket.connect(address)
        return RawSender(socket, camera, movie.shape[1:])

    yield connect
    context.destroy(linger=0)

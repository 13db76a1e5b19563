"""Run by test_two_hosts.py on the camera's host: an unauthenticated sender, then a run whose link goes down."""

import subprocess
import time
from contextlib import suppress

import httpx
import numpy as np
import zmq

import streamloc
from streamloc.wire.messages import VERSION, Frames, Hello

ADDRESS = "tcp://analyzer:5555"
camera, movie = streamloc.Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5), np.load("movie.npy")


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


with zmq.Context() as context, context.socket(zmq.DEALER) as unauthenticated_socket:
    unauthenticated_socket.linger = 0
    unauthenticated_socket.connect(ADDRESS)
    height, width = movie.shape[1:]
    hello = Hello(version=VERSION, run="unauthenticated", camera=camera, height=height, width=width, dtype="uint16")
    with suppress(zmq.Again):  # the analyzer may have disconnected already
        for message in (hello.encode_parts(), [Frames(first=0).encode(), movie[0].tobytes()]):
            unauthenticated_socket.send_multipart(message, zmq.NOBLOCK)
    assert httpx.get("https://analyzer:8000/api/runs", verify=False, trust_env=False, timeout=60).status_code == 403

    with streamloc.Client(ADDRESS, camera, key="scope.key", timeout_s=60) as client:
        before, during, after = np.split(movie, [20, 30])  # nothing is stored before frame 16
        assert all(map(client.send, before))
        wait_until(lambda: client.stored)
        subprocess.run(["ip", "link", "set", "cable", "down"], check=True)
        assert all(map(client.send, during))
        wait_until(lambda: not client.connected)
        assert client.stored <= len(before)
        subprocess.run(["ip", "link", "set", "cable", "up"], check=True)
        assert all(map(client.send, after))
    assert not unauthenticated_socket.poll(0)

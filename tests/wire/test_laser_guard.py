"""The laser guard's threads and signals, within a real client that is connected to a fake analyzer."""

import ctypes
import signal
import subprocess
import sys
import threading

import msgpack
import numpy as np
import pytest
import zmq

from streamloc import Client, Goal, InputError, Laser, StreamlocError
from streamloc.simulation import SCMOS
from streamloc.wire import laser as guard_module
from streamloc.wire import laser_state
from streamloc.wire.messages import Feedback
from streamloc.wire.termination import ConsoleInterceptor

FRAME = np.zeros((8, 8), np.uint16)


class FakeDevice:
    def __init__(self, level=3.0):
        self.level, self.commanded_levels, self.threads = level, [], set()

    def set(self, level):
        self.commanded_levels.append(level)
        self.threads.add(threading.current_thread())
        self.level = level

    def build_laser(self, **changes):
        return Laser(**{"set": self.set, "get": lambda: self.level, "ceiling": 20} | changes)


@pytest.fixture(autouse=True)
def extend_command_lifetime(monkeypatch):
    monkeypatch.setattr(guard_module, "MAX_COMMAND_LIFETIME_S", 60)
    monkeypatch.setattr(laser_state, "RESTORE_WINDOW_S", 0.2)


@pytest.fixture
def fake_analyzer():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.bind("tcp://127.0.0.1:*")
        yield socket


def accept_client(socket):
    """Answer the client's hello, and return a function that sends it a message."""
    peer = socket.recv_multipart()[0]

    def send_message(**fields):
        socket.send_multipart([peer, msgpack.packb(fields)])

    send_message(type="welcome", resume=0, credit=1 << 20, max_bytes=1 << 20)
    return send_message


@pytest.mark.parametrize(
    "changes",
    [
        {"ceiling": float("nan")},
        {"ceiling": float("inf")},
        {"ceiling": None},
        {"ceiling": 0},
        {"safe": 30},
        {"safe": 0.5, "whole_numbers": True},
        {"ceiling": 0.9, "whole_numbers": True},
        {"set": 5},
    ],
)
def test_invalid_laser_limits_are_rejected(changes):
    with pytest.raises(InputError, match=r"ceiling|safe|functions"):
        FakeDevice().build_laser(**changes)


def test_armed_without_laser_and_invalid_set_point_are_rejected():
    with pytest.raises(InputError, match="needs a laser"):
        Client("tcp://127.0.0.1:1", SCMOS, armed=True)
    with pytest.raises(InputError, match=r"10% as 0\.1"):
        Goal(set_point=10)


def test_slow_laser_blocks_no_frame_and_malformed_command_sets_the_safe_level(fake_analyzer, monkeypatch):
    monkeypatch.setattr(laser_state, "CALL_TIMEOUT_S", 60)
    device, entered, unblock = FakeDevice(), threading.Event(), threading.Event()

    def set_blocking(level):
        entered.set()
        unblock.wait(60)
        device.set(level)

    client = Client(fake_analyzer.last_endpoint.decode(), SCMOS, laser=device.build_laser(set=set_blocking))
    client.send(FRAME)
    send_message = accept_client(fake_analyzer)
    send_message(type="feedback", turn=0, level=1e300, frame=0, lifetime_s=60)
    assert entered.wait(60)
    client.send(FRAME)
    while msgpack.unpackb(fake_analyzer.recv_multipart()[1]).get("first") != 1:
        pass
    send_message(type="feedback", turn=0, level=float("nan"), frame=0, lifetime_s=60)
    unblock.set()
    with pytest.raises(StreamlocError, match="finite"):
        client.close()
    assert device.commanded_levels == [20, 0]
    assert threading.current_thread() not in device.threads


def test_uncaught_exception_sets_the_safe_level_at_exit(fake_analyzer):
    code = """
import sys, threading, numpy, streamloc
on, camera = threading.Event(), streamloc.Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1)
laser = streamloc.Laser(set=lambda level: (print(level), on.set()), ceiling=9)
streamloc.Client(sys.argv[1], camera, laser=laser, timeout_s=0.5).send(numpy.zeros((8, 8)))
on.wait(60)
raise RuntimeError
"""
    arguments = [sys.executable, "-c", code, fake_analyzer.last_endpoint.decode()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        accept_client(fake_analyzer)(type="feedback", turn=0, level=5, frame=0, lifetime_s=60)
        assert process.stdout.read().split() == ["5.0", "0.0"]


def test_keyboard_interrupt_shortens_the_timeout_for_a_disconnected_analyzer(fake_analyzer, caplog):
    address = fake_analyzer.last_endpoint.decode()
    with pytest.raises(KeyboardInterrupt), Client(address, SCMOS, timeout_s=100) as client:
        client.send(FRAME)
        raise KeyboardInterrupt
    assert "did not answer for 0.5 s" in caplog.text


@pytest.mark.parametrize("blocking_call", ["get", "set"])
def test_safe_level_is_set_while_a_call_blocks(fake_analyzer, wait_until, monkeypatch, blocking_call):
    monkeypatch.setattr(laser_state, "CALL_TIMEOUT_S", 1)
    device, unblock = FakeDevice(0), threading.Event()

    def get_level():
        if blocking_call == "get" and device.commanded_levels:
            unblock.wait(60)
        return device.level

    def set_level(level):
        if blocking_call == "set" and level:
            unblock.wait(60)
        device.set(level)

    laser = device.build_laser(set=set_level, get=get_level)
    client = Client(fake_analyzer.last_endpoint.decode(), SCMOS, laser=laser, timeout_s=0.01)
    client.send(FRAME)
    accept_client(fake_analyzer)(type="feedback", turn=0, level=5, frame=0, lifetime_s=60)
    wait_until(lambda: 0 in device.commanded_levels)
    unblock.set()
    with pytest.raises(StreamlocError):
        client.close()
    assert 5 in device.commanded_levels and device.level == 0


def test_next_run_with_the_same_laser_ends_the_restore_window(wait_until, monkeypatch):
    monkeypatch.setattr(laser_state, "RESTORE_WINDOW_S", 600)
    laser = (device := FakeDevice()).build_laser()
    guard, next_guard = guard_module.LaserGuard(laser), guard_module.LaserGuard(laser)
    guard.start()
    guard.submit_command(Feedback(turn=0, level=5, frame=0, lifetime_s=60))
    wait_until(lambda: device.level == 5)
    guard.request_stop()
    next_guard.start()
    wait_until(lambda: not guard.is_alive())
    next_guard.close()
    assert device.commanded_levels == [5, 0]


SIGNALLED_PROGRAM = """
import ctypes, os, signal, sys, threading, time, numpy, streamloc, streamloc.wire.laser
streamloc.wire.laser.MAX_COMMAND_LIFETIME_S = 60
address, number, mode = sys.argv[1], getattr(signal, sys.argv[2]), sys.argv[3]
is_on = threading.Event()
def write_line(text):
    os.write(1, f"{text}\\n".encode())
def start_client():
    laser = streamloc.Laser(set=lambda level: (write_line(level), is_on.set()), ceiling=9)
    camera = streamloc.Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1)
    streamloc.Client(address, camera, laser=laser, timeout_s=0.5).send(numpy.zeros((8, 8)))
    is_on.wait(60)
def handle_signal(*_):
    write_line("host")
    os._exit(7)
handler = {"handler before": handle_signal, "ignored": signal.SIG_IGN}.get(mode, signal.SIG_DFL)
signal.signal(number, handler)
if mode == "native thread":  # only threads that Python does not know can receive the signal
    libc = ctypes.CDLL(None)
    for _ in range(2):
        libc.pthread_create(ctypes.byref(ctypes.c_size_t()), None, libc.pause, None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
if mode == "other thread":
    (thread := threading.Thread(target=start_client)).start()
    thread.join()
else:
    start_client()
assert signal.getsignal(number) == handler
if mode == "handler after":
    get_c_handler = ctypes.pythonapi.PyOS_getsig
    interceptor = get_c_handler(number)
    assert signal.signal(number, handle_signal) == signal.SIG_DFL
    while get_c_handler(number) != interceptor:
        time.sleep(0.01)
write_line("ready")
if mode == "other thread":  # like Qt's event loop, this never returns to Python to run a handler
    ctypes.CDLL(None).system(b"read line")
sys.stdin.readline()
write_line("alive")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signal that asks another process to stop")
@pytest.mark.parametrize(
    ("name", "mode", "expected_lines"),
    [
        ("SIGTERM", "default", ["0.0"]),
        ("SIGINT", "default", ["0.0"]),
        ("SIGHUP", "other thread", ["0.0"]),
        ("SIGTERM", "native thread", ["0.0"]),
        ("SIGHUP", "handler before", ["0.0", "host"]),
        ("SIGTERM", "handler after", ["0.0", "host"]),
        ("SIGHUP", "ignored", ["alive", "0.0"]),
    ],
)
def test_signal_sets_the_safe_level_and_then_has_its_usual_effect(fake_analyzer, name, mode, expected_lines):
    arguments = [sys.executable, "-c", SIGNALLED_PROGRAM, fake_analyzer.last_endpoint.decode(), name, mode]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        accept_client(fake_analyzer)(type="feedback", turn=0, level=5, frame=0, lifetime_s=60)
        assert [process.stdout.readline(), process.stdout.readline()] == ["5.0\n", "ready\n"]
        process.send_signal(number := getattr(signal, name))
        if mode != "ignored":
            assert process.wait(30) == (7 if "handler" in mode else -number)
        assert process.communicate("\n")[0].split() == expected_lines


def test_console_event_reaches_the_guard_first_and_then_the_host():
    handlers, calls = [], []  # Windows calls the last handler first, until one returns True

    class MockKernel32:
        def SetConsoleCtrlHandler(self, handler, is_added):
            handlers.append(handler) if is_added else handlers.remove(handler)
            assert len(handlers) >= 1

    def handle_in_host(event):
        calls.append("host")
        return True

    interceptor = ConsoleInterceptor(calls.append, MockKernel32(), ctypes.CFUNCTYPE)
    interceptor.install()
    handlers.append(handle_in_host)
    interceptor.install()
    for event in (2, 0):  # the console is closed; Ctrl-C, which raises KeyboardInterrupt instead
        assert any(handler(event) for handler in reversed(handlers))
    assert calls == ["the acquisition program's console was closed", "host", "host"]
    interceptor.uninstall()
    assert handlers == [handle_in_host]

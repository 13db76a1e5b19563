"""Sender authentication, on loopback with a keyring. test_two_hosts.py tests it across a network."""

import json
import os
import threading
import time
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import zmq

import streamloc
from streamloc.cli import main
from streamloc.execution import pipeline
from streamloc.live.ingest import listener
from streamloc.live.ingest.keyring import Keyring
from streamloc.simulation import SCMOS
from streamloc.wire import clock, connection, send_buffer
from streamloc.wire.key import Key, read_key
from streamloc.wire.messages import VERSION, End, Hello


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def create_client(server, name):
    return streamloc.Client(server.analyzer.address, SCMOS, key=server.keys[name])


@pytest.fixture
def connect_with_key(secured_server):
    """Connects with a microscope's key, and returns a function that sends a message and returns the reply."""
    context, sockets = zmq.Context(), []

    def connect_with_key(name, routing_id=None):
        sockets.append(socket := context.socket(zmq.DEALER))
        read_key(secured_server.keys[name], Key).enable_curve(socket)
        socket.rcvtimeo = 60_000
        if routing_id:
            socket.routing_id = routing_id
        socket.connect(secured_server.analyzer.address)

        def send_request(message):
            socket.send(message.encode())
            while (reply := msgpack.unpackb(socket.recv()))["type"] == "ack":
                pass
            return reply

        send_request.socket = socket
        return send_request

    yield connect_with_key
    context.destroy(linger=0)


def build_hello(run):
    return Hello(version=VERSION, run=run, camera=SCMOS, height=48, width=64, dtype="uint16")


def test_keys_command_authorizes_a_microscope_without_a_restart(
    secured_server, blinking_movie, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert run_command("keys", "tirf-2", "--keys", secured_server.keyring.directory) == 0
    assert "/#token=tirf-2~" in capsys.readouterr().out
    with streamloc.Client(secured_server.analyzer.address, SCMOS, key="tirf-2.key") as client:
        for frame in blinking_movie:
            client.send(frame)
    run = streamloc.open_run(client.totals.folder)
    assert (run.info.microscope, run.localizations()) == ("tirf-2", streamloc.localize(blinking_movie, SCMOS))
    for file in [tmp_path / "tirf-2.key", *secured_server.keyring.directory.iterdir()] if os.name == "posix" else ():
        assert file.stat().st_mode & 0o077 == 0


def test_keys_command_never_overwrites_a_key_or_file(secured_server, tmp_path, capsys):
    original_key, keys_arguments = secured_server.keys["a"].read_bytes(), ["--keys", secured_server.keyring.directory]
    assert run_command("keys", "a", "-o", secured_server.keys["a"], *keys_arguments) == 0
    for arguments, expected_message in [
        (["c", "-o", secured_server.keys["a"]], "exists"),
        (["a", "-o", tmp_path / "again.key"], "--revoke"),
        (["../c"], "cannot name a microscope"),
        (["c", "--revoke"], "has no key"),
    ]:
        assert (run_command("keys", *arguments, *keys_arguments), expected_message in capsys.readouterr().err) == (
            1,
            True,
        )
    assert secured_server.keys["a"].read_bytes() == original_key
    assert list(secured_server.keyring.read_public_keys()) == ["a", "b"]


@pytest.mark.parametrize(
    ("key_kind", "reason"), [("none", "no-key"), ("foreign", "no-key"), ("revoked", "unknown-key")]
)
def test_sender_without_a_valid_key_is_refused_and_both_sides_log_the_reason(
    secured_server, blinking_movie, tmp_path, wait_until, caplog, monkeypatch, key_kind, reason
):
    monkeypatch.setattr(connection, "RECEIVE_TIMEOUT_S", 0.3)
    Keyring(tmp_path / "other").issue_key("a", tmp_path / "foreign.key")
    secured_server.keyring.revoke_key("b")
    key = {"none": None, "foreign": tmp_path / "foreign.key", "revoked": secured_server.keys["b"]}[key_kind]
    client = streamloc.Client(secured_server.analyzer.address, SCMOS, key=key, timeout_s=0.1)
    client.send(blinking_movie[0])
    wait_until(lambda: "it hangs up" in caplog.text and "refused a sender" in caplog.text)
    with pytest.raises(streamloc.StreamlocError, match="streamloc keys NAME"):
        client.close()
    assert reason in secured_server.analyzer.registry.refusals.get_counts()
    assert list(secured_server.runs_directory.iterdir()) == []


def test_revoking_a_key_interrupts_its_run_and_no_other(secured_server, make_acquisition, wait_until):
    with (
        make_acquisition(secured_server, secured_server.keys["a"]) as a,
        make_acquisition(secured_server, secured_server.keys["b"]) as b,
    ):
        wait_until(lambda: a.client.stored and b.client.stored)
        run_a, run_b = (secured_server.analyzer.get_run(each.client.run_id) for each in (a, b))
        run_a.feedback.arm()
        path_a, path_b = sorted(secured_server.keyring.directory.glob("*.public"))
        public_key_file = path_a.read_bytes()
        path_b.write_text("")  # a failed read is not a revocation
        secured_server.keyring.revoke_key("a")
        wait_until(lambda: run_a.info.state == "interrupted" and a.level == 0 and not a.client.connected)
        assert ("revoked" in run_a.info.error, run_b.info.state) == (True, "running")
        path_a.write_bytes(public_key_file)
    assert (a.client.totals.dropped, b.client.totals.dropped) == (0, 0)


def test_new_key_of_the_same_name_does_not_restore_a_connection(secured_server, connect_with_key, tmp_path, wait_until):
    send_request = connect_with_key("a")
    assert send_request(End(offered=0))["code"] == "no-run"
    secured_server.keyring.revoke_key("a")
    secured_server.keyring.issue_key("a", tmp_path / "new.key")
    wait_until(lambda: "revoked" in send_request(End(offered=0))["message"])
    assert send_request(build_hello("run-of-a"))["code"] == "refused"
    secured_server.keys["a"] = tmp_path / "new.key"
    assert connect_with_key("a")(build_hello("run-of-a"))["type"] == "welcome"


def test_client_requires_a_key_for_a_remote_address():
    with pytest.raises(streamloc.InputError, match="only encrypted"):
        streamloc.Client("tcp://analyzer.invalid:5555", SCMOS)


def test_reencoded_key_file_is_accepted_and_damaged_one_is_refused_without_leaking_it(secured_server, tmp_path):
    text, file = secured_server.keys["a"].read_text(), tmp_path / "copy.key"
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding, newline="\r\n")
        assert read_key(file, Key) == read_key(secured_server.keys["a"], Key)
    fields = json.loads(text)
    for damaged in ["", "[]", "[" * 5000, text[:-20], json.dumps(fields | {"public": "~" * 40})]:
        file.write_text(damaged)
        with pytest.raises(streamloc.InputError, match=r"copy\.key is damaged") as refusal:
            streamloc.Client(secured_server.analyzer.address, SCMOS, key=file)
        assert fields["secret"] not in str(refusal.value)


def test_run_is_accessible_only_to_its_microscope(secured_server, connect_with_key, wait_until):
    a, b = connect_with_key("a", routing_id=b"camera"), connect_with_key("b")
    assert a(build_hello("run-of-a"))["type"] == "welcome"
    assert "another microscope's" in b(build_hello("run-of-a"))["message"]
    a.socket.close(linger=0)
    wait_until(lambda: secured_server.analyzer.get_run("run-of-a").info.state == "interrupted")
    assert "another microscope's" in b(build_hello("run-of-a"))["message"]
    assert connect_with_key("a")(build_hello("run-of-a"))["type"] == "welcome"
    assert b(End(offered=0))["code"] == "no-run"


def test_each_microscope_has_its_own_limit_of_runs(connect_with_key, monkeypatch):
    monkeypatch.setattr(listener, "MAX_OPEN_RUNS", 1)
    assert connect_with_key("a")(build_hello("first-of-a"))["type"] == "welcome"
    assert "limit" in connect_with_key("a")(build_hello("second-of-a"))["message"]
    assert connect_with_key("b")(build_hello("first-of-b"))["type"] == "welcome"


@pytest.mark.parametrize("step", ["analysis", "opening"])
def test_blocked_microscope_does_not_block_another(secured_server, blinking_movie, monkeypatch, step):
    """The blocked step stands for a burst of dense frames, or for reading a long run to resume it."""
    owner, name = (
        (pipeline, "estimate_first_scene") if step == "analysis" else (secured_server.analyzer.registry, "open_session")
    )
    original, blocked, unblocked = getattr(owner, name), threading.Event(), threading.Event()

    def block_first_call(*arguments):
        if not blocked.is_set():
            blocked.set()
            unblocked.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, block_first_call)
    with create_client(secured_server, "a") as a:
        for frame in blinking_movie:
            a.send(frame)
        assert blocked.wait(60)
        with create_client(secured_server, "b") as b:
            for frame in blinking_movie:
                b.send(frame)
        assert (b.totals.analyzed, a.stored) == (len(blinking_movie), 0)
        unblocked.set()
    assert a.totals.localizations == b.totals.localizations


@pytest.mark.parametrize("clock_offset_s", [-3600, 3600])
def test_frame_timestamps_use_the_analyzer_clock(secured_server, blinking_movie, monkeypatch, clock_offset_s):
    for module in (send_buffer, clock):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(time=lambda: time.time() + clock_offset_s, monotonic=time.monotonic)
        )
    with create_client(secured_server, "a") as client:
        exposure_time_s = time.time() - 600
        client.send(blinking_movie[0], age_s=600)
    frames = streamloc.open_run(client.totals.folder).frames()
    assert frames["sent_s"] == pytest.approx(exposure_time_s, abs=5)  # allows for a stall on a loaded computer


def test_replay_accepts_a_key(secured_server, blinking_movie, tmp_path, capsys):
    np.save(tmp_path / "movie.npy", blinking_movie)
    camera_arguments = ["--pixel-size", 100, "--offset", 100, "--electrons-per-adu", 0.5]
    destination_arguments = ["--to", secured_server.analyzer.address, "--key", secured_server.keys["b"], "--fps", 0]
    assert run_command("replay", tmp_path / "movie.npy", *camera_arguments, *destination_arguments) == 0
    assert "Analyzed 40, dropped 0" in capsys.readouterr().out

"""`streamloc serve` and `streamloc demo`, as processes."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

import streamloc
from streamloc.cli import main
from streamloc.io.runs.info import read_info
from streamloc.simulation import SCMOS
from streamloc.wire.client import Client

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows cannot send Ctrl-C to one process")


@contextmanager
def run_server_process(*arguments, stop_signal=signal.SIGINT, log_pattern=r"(\S+ \S+ INFO .*\n)*", **environment):
    """Run the CLI with `arguments`, and yield its stdout and a function that lists its runs.

    On exit, send `stop_signal` and assert that the process stops cleanly, with stderr matching `log_pattern`.
    """
    # A shell's background job inherits an ignored SIGINT.
    code = "import signal, streamloc.cli; signal.signal(2, signal.default_int_handler); streamloc.cli.main()"
    command = [sys.executable, "-c", code, *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            url, token = next(line for line in process.stdout if "Dashboard" in line).split()[1].split("#")
            yield process.stdout, lambda: httpx.get(f"{url}api/runs?{token}", trust_env=False, timeout=60).json()
            process.send_signal(stop_signal)
            output, errors = process.communicate(timeout=60)
            assert output.endswith("Stopped.\n") and re.fullmatch(log_pattern, errors), errors
            assert process.returncode == 0
        finally:
            process.kill()


@posix_only
def test_serve_stores_runs_with_its_settings_until_terminated(tmp_path, blinking_movie):
    arguments = ["serve", "--listen", "tcp://127.0.0.1:0", "--runs", tmp_path, "--threshold", 6, "--workers", 1]
    with run_server_process(*arguments, stop_signal=signal.SIGTERM) as (output, list_runs):
        with Client(re.search(r"tcp://[\d.]+:\d+", next(output))[0], SCMOS) as client:
            for frame in blinking_movie:
                client.send(frame)
        (run,) = list_runs()
    (run_directory,) = tmp_path.iterdir()
    assert (run["frames_analyzed"], run["settings"]["threshold"]) == (40, 6)
    assert read_info(run_directory).localizations == run["localizations"] > 0


@posix_only
def test_sigint_during_a_run_stores_the_received_frames_and_finishes_the_run(tmp_path, blinking_movie, wait_until):
    arguments = ["serve", "--listen", "tcp://127.0.0.1:0", "--runs", tmp_path, "--workers", 1]
    log_pattern = r".* INFO run \S+ begun .*\n.* INFO run \S+ finished, since the analyzer is stopping: 40 frames .*\n"
    with run_server_process(*arguments, log_pattern=log_pattern) as (output, list_runs):
        client = Client(re.search(r"tcp://[\d.]+:\d+", next(output))[0], SCMOS, timeout_s=0.1)
        for frame in blinking_movie:
            client.send(frame)
        wait_until(lambda: (latest := list_runs()) and latest[0]["frames_offered"] == len(blinking_movie))
    with pytest.raises(streamloc.StreamlocError):
        client.close()
    (run_directory,) = tmp_path.iterdir()
    run = streamloc.open_run(run_directory)
    assert (run.info.state, run.info.error, run.info.frames_analyzed) == ("finished", None, len(blinking_movie))
    assert run.localizations() == streamloc.localize(blinking_movie, SCMOS)


@posix_only
def test_demo_keeps_three_runs_and_removes_its_temporary_directory(tmp_path, wait_until):
    arguments = ["demo", "--no-browser", "--camera", "emccd", "--frames", 5]
    log_pattern = r"(run .* frames analyzed, 1 dropped, .*\n)?"  # Ctrl-C inside `send` drops that frame
    with run_server_process(*arguments, log_pattern=log_pattern, TMPDIR=str(tmp_path)) as (_, list_runs):
        summaries = wait_until(lambda: (latest := list_runs()) and int(latest[-1]["name"].split()[-1]) >= 5 and latest)
        assert len(summaries) == 3
        assert summaries[0]["camera"]["em_gain"] > 1
        assert summaries[0]["localizations"] > 100
        assert len(list(tmp_path.glob("*/*"))) <= 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("flag", ["--port", "--listen"])
def test_port_in_use_gives_a_one_line_error(flag, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket, pytest.raises(SystemExit, match="1"):
        ports = {"--port": 0, "--listen": 0} | {flag: occupied_socket.getsockname()[1]}
        listen = f"tcp://127.0.0.1:{ports['--listen']}"
        main(["serve", "--runs", str(tmp_path), "--port", str(ports["--port"]), "--listen", listen])
    assert re.fullmatch(f"Error: .*{ports[flag]}.* in use.*{flag}.*\n", capsys.readouterr().err)

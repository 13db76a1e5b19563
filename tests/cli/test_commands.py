"""The installed `streamloc` command, run as a subprocess."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import tifffile

import streamloc
from streamloc.cli import COMMANDS
from streamloc.live.analyzer import Analyzer
from streamloc.simulation import SCMOS, simulate

CAMERA_FLAGS = ["--pixel-size", "100", "--offset", "100", "--electrons-per-adu", "0.5"]
FRAMES, TRUTH = simulate(40, shape=(48, 64), density_per_um2=0.3)


def build_command(*arguments):
    return [shutil.which("streamloc", path=sysconfig.get_path("scripts")), *map(str, arguments)]


def run_cli(*arguments, **environment):
    return subprocess.run(
        build_command(*arguments), capture_output=True, encoding="utf-8", env=os.environ | environment, timeout=180
    )


@pytest.fixture
def movie(tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", FRAMES)
    return tmp_path / "movie.tif"


def test_help_lists_every_command_without_importing_slow_packages():
    result = run_cli("--help", PYTHONPROFILEIMPORTTIME="1")
    assert all(re.search(rf"^  {name} ", result.stdout, re.MULTILINE) for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "fastapi", "rich", "zmq"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    result = run_cli(name, "--help", PYTHONIOENCODING="ascii")
    assert result.stdout.startswith(f"Usage: streamloc {name}"), result.stderr


def test_module_entry_point_prints_the_version():
    output = subprocess.check_output([sys.executable, "-m", "streamloc", "--version"], encoding="utf-8")
    assert output == f"streamloc {version('streamloc')}\n"


def test_localize_matches_the_python_api_and_counts_every_spot(movie, tmp_path):
    table = tmp_path / "样品.csv"
    result = run_cli("localize", movie, "-o", table, *CAMERA_FLAGS, "--workers", 2, PYTHONIOENCODING="ascii")
    assert result.returncode == 0, result.stderr
    saved, expected = pd.read_csv(table), streamloc.localize(FRAMES, SCMOS)
    assert len(saved) > 0.85 * len(TRUTH)
    np.testing.assert_array_equal(saved["frame"], expected["frame"] + 1)
    np.testing.assert_array_equal(saved["x [nm]"].astype(np.float32), expected["x_nm"])
    rejected, detected = map(int, re.search(r"Rejected: (\d+) of (\d+) spots \(\d+ \w+", result.stdout).groups())
    assert f"Wrote {detected - rejected} localizations" in result.stdout
    assert detected - rejected == len(saved)
    assert int(re.search(r"sigma (\d+) nm, box", result.stdout)[1]) == pytest.approx(130, rel=0.05)


def test_localize_overwrites_on_request_and_warns_of_a_truncated_movie(movie, tmp_path):
    movie.write_bytes(movie.read_bytes()[: FRAMES[:11].nbytes])
    (table := tmp_path / "table.csv").write_text("old")
    result = run_cli("localize", movie, "-o", table, *CAMERA_FLAGS, "--overwrite")
    assert f"Warning: {movie} is truncated: reading its 10 complete frames of 40\n" in result.stderr
    assert "tifffile" not in result.stderr
    assert pd.read_csv(table)["frame"].max() == 10


def test_localize_warns_if_there_are_no_localizations(tmp_path):
    tifffile.imwrite(tmp_path / "dark.tif", np.full((5, 32, 32), 100, np.uint16))
    result = run_cli("localize", tmp_path / "dark.tif", "-o", tmp_path / "table.csv", *CAMERA_FLAGS)
    assert result.returncode == 0
    assert "no molecule was found" in result.stderr


@pytest.fixture
def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("fps", [0, 400])
def test_replay_drops_no_frames_if_the_analyzer_starts_late(fps, movie, unused_address, tmp_path):
    arguments = build_command("replay", movie, "--to", unused_address, "--fps", fps, *CAMERA_FLAGS)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as replay:
        assert "waiting" in replay.stderr.readline()
        with Analyzer(unused_address, tmp_path / "runs", streamloc.Settings(), 2):
            output, _ = replay.communicate(timeout=180)
    assert replay.returncode == 0
    assert "Analyzed 40, dropped 0" in output
    assert f"Stored {len(streamloc.localize(FRAMES, SCMOS))} localizations" in output


def test_replay_times_out_without_an_analyzer(movie, unused_address):
    result = run_cli("replay", movie, "--to", unused_address, "--fps", 0, "--timeout", 1, *CAMERA_FLAGS)
    assert result.returncode == 1
    assert f"Error: the analyzer at {unused_address} did not answer" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["localize", "movie.tif", "-o", "table.csv", *CAMERA_FLAGS[2:]], "no pixel size: pass --pixel-size"),
        (["localize", "absent.tif", "-o", "table.csv", *CAMERA_FLAGS], "absent.tif does not exist"),
        (["localize", "movie.tif", "-o", "movie.tif", "--overwrite", *CAMERA_FLAGS], "is the movie itself"),
        (["localize", "movie.tif", "-o", "table.csv", "--box", "8", *CAMERA_FLAGS], "--box: must be odd"),
        (["replay", "movie.tif", "--to", "localhost", *CAMERA_FLAGS], "write tcp://HOST:PORT"),
        (["replay", "movie.tif", "--fps", "nan", *CAMERA_FLAGS], "--fps must be"),
    ],
)
def test_input_error_prints_one_line_and_creates_no_file(arguments, message, movie, monkeypatch):
    monkeypatch.chdir(movie.parent)
    result = run_cli(*arguments)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Compiling"))
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("Error: ") and message in line
    assert list(movie.parent.iterdir()) == [movie]

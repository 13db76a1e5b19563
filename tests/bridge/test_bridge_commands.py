import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import tifffile

import streamloc
from streamloc.cli import main

CAMERA_FLAGS = ["--offset", "100", "--electrons-per-adu", "0.5"]
LASER_FLAGS = ["--laser-device", "D-DA", "--laser-property", "Voltage", "--ceiling", "5"]
SMALL_ROI_FLAGS = ["--roi", "8", "16", "48", "32", "--exposure", "2", "--preset", "Objective=40X"]


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYMM_BUFFER_SIZE_MB", "4")

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_cli


@contextmanager
def run_cli_process(*arguments, stop="SIGTERM"):
    """Yield the CLI's process once it has started. On exit, send it the signal `stop` and assert exit status 0."""
    if sys.platform == "win32":
        pytest.skip("Windows has no signal that asks another process to stop")
    code = (
        "import streamloc.cli, streamloc.wire.laser as laser; laser.MAX_COMMAND_LIFETIME_S = 60; streamloc.cli.main()"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "Ctrl-C" in process.stdout.readline()
            yield process
            process.send_signal(getattr(signal, stop))
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_bridge_acquires_saves_and_sends(run_cli, demo_config, analyzer, tmp_path):
    code, output = run_cli(
        "bridge", "--config", demo_config, "--frames", 20, "--to", analyzer.address, *SMALL_ROI_FLAGS, *CAMERA_FLAGS
    )
    assert code == 0 and "analyzed 20 frames, dropped 0" in output
    stored_run = streamloc.open_run(analyzer.list_runs()[0].directory)
    assert stored_run.info.camera.pixel_size_nm == 250
    assert stored_run.info.source.items() >= {"exposure_ms": 2, "roi_x": 8, "roi_y": 16}.items()
    [movie] = tmp_path.glob("movies/*/*.tif")
    with tifffile.TiffFile(movie) as tiff:
        assert [json.loads(page.description)["number"] for page in tiff.pages] == list(range(20))
    with streamloc.open_movie(movie) as saved:
        assert saved.pixel_size_nm == 250
        table = streamloc.localize(saved, stored_run.info.camera)
    np.testing.assert_array_equal(table["x_nm"], stored_run.localizations()["x_nm"])


def test_watch_exits_cleanly_on_sighup(tmp_path):
    with run_cli_process("watch", tmp_path, "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS, stop="SIGHUP") as process:
        assert process.poll() is None


@pytest.mark.parametrize("stop", ["SIGTERM", "SIGHUP"])
def test_bridge_runs_until_signalled_and_analyzes_every_saved_frame(
    run_cli, demo_config, analyzer, tmp_path, wait_until, stop
):
    with run_cli_process(
        "bridge", "--config", demo_config, "--to", analyzer.address, *SMALL_ROI_FLAGS, *CAMERA_FLAGS, stop=stop
    ):
        wait_until(analyzer.list_runs)
    info = streamloc.open_run(analyzer.list_runs()[0].directory).info
    with tifffile.TiffFile(next(tmp_path.glob("movies/*/*.tif"))) as tiff:
        assert (info.state, info.frames_analyzed) == ("finished", len(tiff.pages))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "absent.cfg"], "absent.cfg is not a file"),
        (["--preset", "Channel=Red"], "Channel=DAPI"),
        (["--exposure", "nan"], "--exposure"),
        (["--laser-device", "D-DA", "--laser-property", "Voltage"], "--ceiling"),
        (["--camera-device", "Zyla"], "choose from Camera"),
        (["--arm"], "--ceiling"),
        ([*LASER_FLAGS, "--safe", "6"], "safe"),
    ],
)
def test_bridge_rejects_invalid_flags_before_acquiring(run_cli, demo_config, tmp_path, arguments, message):
    config_flags = [] if "--config" in arguments else ["--config", demo_config]
    code, output = run_cli("bridge", *config_flags, "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS, *arguments)
    assert code == 1 and message in output
    assert not (tmp_path / "movies").exists()


def test_bridge_requires_a_choice_between_two_cameras(run_cli, demo_config, monkeypatch):
    monkeypatch.setattr("streamloc.cli.bridge.get_camera_labels", lambda core: ["Left", "Right"])
    code, output = run_cli("bridge", "--config", demo_config, "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS)
    assert code == 1 and "--camera-device Left or Right" in output


def test_bridge_requires_a_pixel_size(run_cli, adapters, demo_config, tmp_path):
    lines = [line for line in demo_config.read_text().splitlines() if "PixelSize" not in line]
    config = tmp_path / ("my scope.cfg" if sys.platform == "win32" else "Mikroskop ü.cfg")
    config.write_text("\n".join(lines))
    code, output = run_cli(
        "bridge", "--config", config, "--adapters", adapters, "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS
    )
    assert code == 1 and "not calibrated" in output and "--pixel-size" in output


def test_watch_reports_a_missing_directory_or_java_server(run_cli, tmp_path):
    code, output = run_cli("watch", tmp_path / "absent", "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS)
    assert code == 1 and "absent is not a directory" in output
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
        code, output = run_cli(
            "watch", tmp_path, "--to", "tcp://127.0.0.1:1", *CAMERA_FLAGS, *LASER_FLAGS, "--mm-port", port
        )
    assert code == 1 and f"does not answer on port {port}" in output

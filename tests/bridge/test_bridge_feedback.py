"""Closed-loop runs, in which the analyzer sets the simulated sample's activation through a core property."""

import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import useq
from mock_java import JavaServer
from mock_mmstack import MMStackWriter
from python_microscope import create_python_core
from test_bridge_commands import CAMERA_FLAGS, run_cli_process

import streamloc
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.directory_watcher import DirectoryWatcher
from streamloc.cli import main

SET_POINT = 8


@pytest.fixture(autouse=True)
def extend_feedback_timeouts(monkeypatch):
    """Prevent a stall on a loaded computer from disarming the run."""
    for name in (
        "wire.laser.MAX_COMMAND_LIFETIME_S",
        "live.feedback.loop.MAX_COMMAND_LIFETIME_S",
        "live.feedback.loop.HOLD_TIMEOUT_S",
    ):
        monkeypatch.setattr(f"streamloc.{name}", 60)


def test_feedback_reaches_the_set_point_and_ends_at_the_safe_level(analyzer, wait_until):
    with create_python_core(density_per_um2=0.05) as (core, microscope):  # 2 emitters per frame at level 1
        core.setExposure(5)
        laser = streamloc.property_laser(core, "405", "Power", ceiling=20)
        goal = streamloc.Goal(set_point=SET_POINT, unit="per_frame")
        with streamloc.attach(core, microscope.camera, to=analyzer.address, laser=laser, goal=goal, armed=True):
            acquisition = core.run_mda(useq.MDAEvent() for _ in range(1_000_000))
            try:
                wait_until(lambda: abs(np.mean(microscope.emitter_counts[-400:] or 0) / SET_POINT - 1) < 0.15)
                assert 2.5 < microscope.activation < 6
            finally:
                core.mda.cancel()
                acquisition.join()
            wait_until(lambda: microscope.activation == 0)


@pytest.mark.parametrize("restore_time", ["before the end", "after the end"])
@pytest.mark.parametrize("mode", ["attach", "hook", "watch"])
def test_level_that_the_engine_restores_returns_to_the_safe_level(
    analyzer, tmp_path, wait_until, monkeypatch, mode, restore_time
):
    def get_feedback_status():
        return analyzer.list_runs()[0].get_summary()["feedback"]

    # The window stays open until the test closes it, however slow the computer is.
    monkeypatch.setattr("streamloc.wire.laser_state.RESTORE_WINDOW_S", 60)
    with create_python_core(density_per_um2=0.03) as (core, microscope), ExitStack() as exit_stack:
        core.setProperty("405", "Power", 0.5)
        laser = streamloc.property_laser(core, "405", "Power", ceiling=20)
        options = {"to": analyzer.address, "laser": laser, "armed": True}
        if mode == "attach":
            exit_stack.enter_context(streamloc.attach(core, microscope.camera, **options))
            core.run_mda(useq.MDAEvent() for _ in range(1_000_000))
            send_frame, end_acquisition = lambda: None, core.mda.cancel
        elif mode == "hook":
            hook = streamloc.ImageHook(microscope.camera, **options)
            closing_thread = threading.Thread(target=hook.close)
            exit_stack.callback(closing_thread.join)
            send_frame, end_acquisition = lambda: hook(microscope.snap()[0], {}), closing_thread.start
        else:
            destination = Destination(CameraResolver(microscope.camera), analyzer.address, laser=laser, armed=True)
            (root := tmp_path / "data").mkdir()
            stop = threading.Event()
            (thread := threading.Thread(target=DirectoryWatcher(root, destination).run, args=(stop,))).start()
            for callback in (destination.close, thread.join, stop.set):
                exit_stack.callback(callback)
            writer = MMStackWriter(root / "cell", size=0)
            send_frame, end_acquisition = lambda: writer.write(microscope.snap()[0]), writer.close
        exit_stack.callback(monkeypatch.setattr, "streamloc.wire.laser_state.RESTORE_WINDOW_S", 0)
        wait_until(lambda: (send_frame(), time.sleep(0.01)) and microscope.activation > 1)
        if restore_time == "before the end":
            # Repeated, because a change between a reading and a command is overwritten.
            wait_until(lambda: core.setProperty("405", "Power", 0.5) or not get_feedback_status()["armed"])
            end_acquisition()
        else:
            end_acquisition()
            wait_until(lambda: microscope.activation == 0)
            core.setProperty("405", "Power", 0.5)
        wait_until(lambda: microscope.activation == 0)
    assert microscope.activation == 0


def test_headless_bridge_verifies_the_safe_level_before_it_unloads_the_devices(analyzer, monkeypatch, wait_until):
    @contextmanager
    def load_core(*_):
        yield core
        levels_at_unload.append(microscope.activation)

    def acquire_frames(*_):
        while microscope.activation in (0, 0.5):
            time.sleep(0.01)
            yield microscope.snap()[0], {}
        restoring_thread.start()

    def restore_level():
        wait_until(lambda: microscope.activation == 0)
        microscope.activation = 0.5
        wait_until(lambda: microscope.activation == 0)
        monkeypatch.setattr("streamloc.wire.laser_state.RESTORE_WINDOW_S", 0)

    levels_at_unload, restoring_thread = [], threading.Thread(target=restore_level)
    monkeypatch.setattr("streamloc.wire.laser_state.RESTORE_WINDOW_S", 60)
    for function in (load_core, acquire_frames):
        monkeypatch.setattr(f"streamloc.cli.bridge.{function.__name__}", function)
    with create_python_core(density_per_um2=0.03) as (core, microscope), pytest.raises(SystemExit, match="0"):
        microscope.activation = 0.5
        laser_flags = ["--laser-device", "405", "--laser-property", "Power", "--ceiling", "20", "--arm"]
        flags = ["--no-save", "--to", analyzer.address, "--pixel-size", "100", *CAMERA_FLAGS, *laser_flags]
        main(["bridge", "--config", "unused.cfg", *flags])
    restoring_thread.join()
    assert levels_at_unload == [0]


def test_watch_controls_the_laser_through_pycromanager(analyzer, tmp_path, wait_until):
    (root := tmp_path / "data").mkdir()
    with create_python_core(density_per_um2=0.03) as (core, microscope), JavaServer(core) as java:
        laser_flags = [
            "--laser-device",
            "405",
            "--laser-property",
            "Power",
            "--ceiling",
            2,
            "--arm",
            "--mm-port",
            java.port,
        ]
        with run_cli_process("watch", root, "--to", analyzer.address, *CAMERA_FLAGS, *laser_flags):
            writer = MMStackWriter(root / "cell", size=0)
            wait_until(lambda: writer.write(microscope.snap()[0]) or time.sleep(0.01) or microscope.activation >= 2)
            assert microscope.activation == 2
            writer.close()
            wait_until(lambda: microscope.activation == 0)
            wait_until(lambda: streamloc.open_run(analyzer.list_runs()[0].directory).info.state == "finished")
            java.__exit__()  # `watch` must still be able to stop once Micro-Manager has quit
    assert streamloc.open_run(analyzer.list_runs()[0].directory).info.frames_analyzed == writer.frame_count

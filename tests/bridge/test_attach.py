"""`attach` and `property_laser` with the real C++ core, and with pymmcore-plus's buffer for Python cameras."""

import gc
import math
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import useq
from python_microscope import create_python_core

import streamloc
from streamloc import InputError
from streamloc.bridge.buffer_poller import BufferPoller
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.frame_router import FrameRouter
from streamloc.bridge.headless import acquire_frames

CAMERA_FIELDS = {"offset": 100, "electrons_per_adu": 0.5}


def build_sequence(frame_count, **options):
    return useq.MDASequence(time_plan={"interval": 0, "loops": frame_count}, **options)


def read_run_info(totals):
    return streamloc.open_run(totals.folder).info


@pytest.fixture(params=["C++", "Python"])
def any_core(request):
    if request.param == "C++":
        yield request.getfixturevalue("core")
    else:
        with create_python_core() as (core, _):
            yield core


def test_mda_becomes_a_run_with_all_frames_and_metadata(core, analyzer):
    images = []
    core.mda.events.frameReady.connect(lambda image: images.append(image))
    with streamloc.attach(core, to=analyzer.address, name="Cell 1", **CAMERA_FIELDS) as bridge:
        core.mda.run(build_sequence(100))
    core.mda.run(build_sequence(3))  # no longer attached
    [totals] = bridge.totals
    assert (len(images), totals.analyzed, totals.dropped) == (103, 100, 0)
    run = read_run_info(totals)
    assert (run.name, run.width, run.height, run.camera.pixel_size_nm) == ("Cell 1", 48, 32, 250)
    assert run.source.items() >= {"camera": "Camera", "exposure_ms": 2, "roi_x": 8, "roi_y": 16}.items()


def test_mda_localizations_match_offline_localization(analyzer):
    images = []
    with (
        create_python_core() as (core, microscope),
        streamloc.attach(core, microscope.camera, to=analyzer.address) as bridge,
    ):
        core.mda.events.frameReady.connect(lambda image: images.append(image.copy()))
        core.mda.run(build_sequence(40))
    table = streamloc.open_run(bridge.totals[0].folder).localizations()
    assert len(table) > 40
    np.testing.assert_array_equal(table["x_nm"], streamloc.localize(np.array(images), microscope.camera)["x_nm"])


def test_unreferenced_bridge_stays_attached_and_creates_a_run_per_channel(core, analyzer, wait_until):
    totals = streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS).totals
    gc.collect()
    core.mda.run(build_sequence(4, channels=["DAPI", "FITC"]))
    wait_until(lambda: len(totals) == 2)
    assert {read_run_info(run_totals).name: run_totals.analyzed for run_totals in totals} == {
        "MDA DAPI": 4,
        "MDA FITC #2": 4,
    }


def test_each_slice_gets_its_own_run_with_its_z(core, analyzer):
    with streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS) as bridge:
        core.mda.run(build_sequence(3, z_plan={"absolute": [-0.5, 0.5]}))
    runs = sorted(map(read_run_info, bridge.totals), key=lambda run: run.name)
    actual = [(run.name, run.source["slice"], run.source["z_um"], run.frames_analyzed) for run in runs]
    assert actual == [("MDA", "0", -0.5, 3), ("MDA slice 1", "1", 0.5, 3)]


def test_each_camera_gets_its_own_run_and_calibration(core, analyzer):
    for label, library, device in (("Right", "DemoCamera", "DCam"), ("Both", "Utilities", "Multi Camera")):
        core.loadDevice(label, library, device)
        core.initializeDevice(label)
    core.setProperty("Right", "PixelType", "16bit")
    core.setProperty("Both", "Physical Camera 1", "Camera")
    core.setProperty("Both", "Physical Camera 2", "Right")
    core.clearROI()
    core.setCameraDevice("Both")
    core.setCircularBufferMemoryFootprint(16)
    options = {"to": analyzer.address, "electrons_per_adu": 0.5}
    with (
        streamloc.attach(core, device="Camera", offset=100, **options) as left,
        streamloc.attach(core, device="Right", offset=400, **options) as right,
        streamloc.attach(core, offset=100, **options) as unselected,
    ):
        core.mda.run(build_sequence(10))
    runs = [read_run_info(totals) for totals in left.totals + right.totals]
    actual = [(run.source["camera"], run.camera.offset, run.frames_analyzed) for run in runs]
    assert actual == [("Camera", 100, 10), ("Right", 400, 10)]
    [totals], [error] = unselected.totals, unselected.errors
    assert totals.analyzed == 10 and "needs its own offset and gain" in error


def test_binning_scales_the_pixel_size_once(core, analyzer):
    core.setProperty("Camera", "Binning", 2)
    with streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS) as bridge:
        core.mda.run(build_sequence(2))
    assert read_run_info(bridge.totals[0]).camera.pixel_size_nm == 500


@pytest.mark.parametrize(
    ("misconfigure", "message"),
    [
        (lambda core: [core.deletePixelSizeConfig(name) for name in core.getAvailablePixelSizeConfigs()], "calibrated"),
        (lambda core: core.setProperty("Camera", "PixelType", "32bitRGB"), "RGB"),
    ],
)
def test_invalid_camera_records_one_error_and_acquisition_continues(core, analyzer, misconfigure, message):
    misconfigure(core)
    images = []
    core.mda.events.frameReady.connect(lambda image: images.append(image))
    with streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS) as bridge:
        core.mda.run(build_sequence(5))
    assert (len(images), bridge.totals) == (5, [])
    [error] = bridge.errors
    assert message in error


def test_packed_rgb_is_rejected():
    destination = Destination(CameraResolver(pixel_size_nm=100, **CAMERA_FIELDS), "tcp://127.0.0.1:1")
    FrameRouter(destination, "colour").send(np.ones((8, 8), np.uint32), {"PixelType": "RGB32"})
    assert "RGB" in destination.errors[0]


def test_acquisition_does_not_block_on_the_analyzer_or_the_laser(core, analyzer):
    analyzer.__exit__(None, None, None)
    unblock = threading.Event()
    laser = streamloc.Laser(set=lambda level: unblock.wait(), get=unblock.wait, ceiling=5)
    bridge = streamloc.attach(core, to=analyzer.address, laser=laser, **CAMERA_FIELDS)
    images = []
    core.mda.events.frameReady.connect(lambda image: images.append(image))
    core.mda.run(build_sequence(60))
    assert len(images) == 60
    unblock.set()
    bridge.close(wait_for_connection=False)
    assert "no analyzer answers" in bridge.errors[0]


def test_live_mode_is_analyzed_without_popping_frames(any_core, analyzer, wait_until):
    core = any_core
    with streamloc.attach(core, to=analyzer.address, pixel_size_nm=250, **CAMERA_FIELDS) as bridge:
        for _ in range(2):
            core.startContinuousSequenceAcquisition()
            wait_until(lambda: core.getRemainingImageCount() >= 30)
            core.stopSequenceAcquisition()
        buffered_numbers = [
            int(core.popNextImageAndMD()[1]["ImageNumber"]) for _ in range(core.getRemainingImageCount())
        ]
        wait_until(lambda: len(bridge.totals) == 2)
    assert buffered_numbers == list(range(len(buffered_numbers)))
    assert len(buffered_numbers) in [totals.analyzed for totals in bridge.totals]
    assert [totals.dropped for totals in bridge.totals] == [0, 0]


@pytest.fixture
def acquire_with_consumer(analyzer, wait_until, monkeypatch):
    """A function that acquires 20 frames and returns the run's totals.

    The bridge reads the first 10. Another consumer then pops `pop_count` frames before the bridge's next poll.
    """
    poll_lock, copy_new_frames = threading.Lock(), BufferPoller._copy_new_frames

    def copy_under_lock(poller):
        with poll_lock:
            copy_new_frames(poller)

    def acquire_sequence(pop_count):
        with (
            create_python_core() as (core, microscope),
            streamloc.attach(core, microscope.camera, to=analyzer.address) as bridge,
        ):
            permits = threading.Semaphore(10)
            microscope.trigger = SimpleNamespace(wait=permits.acquire, set=lambda: permits.release(20))
            core.startSequenceAcquisition(20, 0, True)
            wait_until(lambda: bridge._poller._last_sent_numbers.get("Blinking") == 9)
            with poll_lock:
                microscope.trigger.set()
                wait_until(lambda: core.getRemainingImageCount() == 20)
                numbers = [int(core.popNextImageAndMD()[1]["ImageNumber"]) for _ in range(pop_count)]
            wait_until(lambda: not core.isSequenceRunning())
        if numbers != list(range(pop_count)):
            pytest.fail(f"the other consumer missed frames: it popped {numbers}")
        [totals] = bridge.totals
        return totals

    monkeypatch.setattr(BufferPoller, "_copy_new_frames", copy_under_lock)
    return acquire_sequence


def test_frames_popped_in_the_middle_of_a_sequence_count_as_dropped(acquire_with_consumer):
    totals = acquire_with_consumer(pop_count=15)
    assert (totals.offered, totals.analyzed, totals.dropped) == (20, 15, 5)


def test_frames_popped_at_the_end_of_a_sequence_count_as_dropped(acquire_with_consumer):
    totals = acquire_with_consumer(pop_count=20)
    assert (totals.offered, totals.analyzed, totals.dropped) == (20, 10, 10)


def test_concurrent_consumer_receives_every_frame(core, analyzer, wait_until):
    with streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS) as bridge:
        core.startSequenceAcquisition(100, 0, True)
        numbers = []
        while len(numbers) < 100:
            wait_until(core.getRemainingImageCount)
            numbers.append(int(core.popNextImageAndMD()[1]["ImageNumber"]))
        wait_until(lambda: not core.isSequenceRunning())
    assert (numbers, bridge.errors) == (list(range(100)), [])


def test_roi_change_ends_the_live_run(core, analyzer, wait_until):
    with streamloc.attach(core, to=analyzer.address, **CAMERA_FIELDS) as bridge:
        core.startContinuousSequenceAcquisition()
        wait_until(analyzer.list_runs)
        core.setROI(0, 0, 24, 24)  # stops the camera without emitting a signal
        wait_until(lambda: bridge.totals)
    assert (read_run_info(bridge.totals[0]).width, bridge.errors) == (48, [])


def test_frames_lost_to_buffer_overflow_count_as_dropped(any_core, analyzer, wait_until):
    core, stop = any_core, threading.Event()
    if core.getCameraDevice() == "Camera":
        core.clearROI()
    core.setCircularBufferMemoryFootprint(1)
    destination = Destination(CameraResolver(pixel_size_nm=250, **CAMERA_FIELDS), analyzer.address)
    router, numbers = FrameRouter(destination, "slow", first_number=0), []
    frame_count = 3 + max(8, (1 << 20) // core.getImageBufferSize())
    for pixels, tags in acquire_frames(core, frame_count, stop):
        wait_until(lambda: not core.isSequenceRunning())
        numbers.append(int(tags["ImageNumber"]))
        router.send(pixels, tags)
    destination.close()
    [totals] = destination.totals
    assert (totals.offered, totals.analyzed) == (frame_count, len(numbers))
    assert totals.dropped > 0


def test_frame_timeout_applies_only_after_the_first_frame(monkeypatch):
    monkeypatch.setattr("streamloc.bridge.headless.FRAME_TIMEOUT_S", 0)
    with create_python_core() as (core, microscope):
        microscope.trigger.clear()
        threading.Timer(0.3, microscope.trigger.set).start()
        frames = acquire_frames(core, None, threading.Event())
        next(frames)
        microscope.trigger.clear()
        threading.Timer(2, microscope.trigger.set).start()
        with pytest.raises(streamloc.StreamlocError, match="no frame for"):
            list(frames)


def test_property_laser_sets_only_levels_within_its_limits(core):
    laser = streamloc.property_laser(core, "D-DA", "Voltage", ceiling=1.23456)
    assert not laser.whole_numbers
    laser.set(np.float32(0.5))
    for level in (math.nan, math.inf, 2, -1):
        with pytest.raises(InputError):
            laser.set(level)
    assert laser.get() == 0.5
    laser.set(1.23456)
    assert laser.get() == 1.2345


def test_integer_property_enables_whole_numbers(core):
    laser = streamloc.property_laser(core, "Camera", "Gain", ceiling=8)
    laser.set(3.0)
    assert laser.whole_numbers and laser.get() == 3


@pytest.mark.parametrize(
    ("device", "name", "ceiling", "message"),
    [
        ("Laser", "Power", 1, "Device Property Browser"),
        ("D-DA", "Voltage", 50, "from 0 to 10"),
        ("Camera", "CameraName", 1, "read-only"),
        ("Camera", "PixelType", 1, "not a number"),
        ("D-DA", "Voltage", math.nan, "ceiling"),
    ],
)
def test_property_laser_rejects_an_unsuitable_property(core, device, name, ceiling, message):
    with pytest.raises(InputError, match=message):
        streamloc.property_laser(core, device, name, ceiling=ceiling)


def test_bridges_do_not_import_slow_or_optional_packages():
    code = "import sys, streamloc.cli.watch, streamloc.cli.bridge, streamloc.bridge.embedded; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "fastapi", "pycromanager", "pymmcore_plus"} & set(modules)

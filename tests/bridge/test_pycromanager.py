"""`ImageHook` with pycromanager's Python backend, which runs the real core in this process and opens no port."""

import pytest
from pycromanager import Acquisition, Core, multi_d_acquisition_events, start_headless, stop_headless

import streamloc
from streamloc.bridge.incremental_reader import IncrementalStackReader
from streamloc.bridge.metadata import FrameInfo


@pytest.fixture
def backend(adapters, demo_config):
    start_headless(adapters, str(demo_config), python_backend=True, buffer_size_mb=4)
    core = Core()
    core.set_roi(0, 0, 48, 32)
    core.set_exposure(2)
    core.set_pixel_size_config("Res40x")
    yield core
    stop_headless()


def test_image_hook_analyzes_each_acquisition_and_all_frames_are_saved(backend, analyzer, tmp_path):
    laser = streamloc.property_laser(backend, "D-DA", "Voltage", ceiling=5)
    laser.set(1.5)
    channels = {"channel_group": "Channel", "channels": ["DAPI", "FITC"]}
    with streamloc.ImageHook(offset=100, electrons_per_adu=0.5, to=analyzer.address, laser=laser) as hook:
        for name, event_options in {"a": {}, "b": {}, "c": channels}.items():
            with Acquisition(str(tmp_path), name, image_process_fn=hook, show_display=False) as acquisition:
                acquisition.acquire(multi_d_acquisition_events(num_time_points=10, **event_options))
            assert len(acquisition.get_dataset().get_image_coordinates_list()) == (20 if event_options else 10)
            acquisition.get_dataset().close()
    runs = sorted((streamloc.open_run(totals.folder).info for totals in hook.totals), key=lambda info: info.name)
    assert [info.name.removeprefix("pycromanager") for info in runs] == ["", "", " DAPI", " FITC"]
    assert {(info.frames_analyzed, info.camera.pixel_size_nm) for info in runs} == {(10, 250)}
    assert laser.get() == 1.5  # never armed, so never set

    saved = [
        FrameInfo.from_tags(tags)
        for _, tags in IncrementalStackReader(next(tmp_path.rglob("c*Stack.tif"))).iter_new_frames()
    ]
    assert [(info.channel, info.pixel_size_nm) for info in saved] == [("DAPI", 250), ("FITC", 250)] * 10

import os
from pathlib import Path

import pytest

os.environ.setdefault("PYMM_LOG_FILE", "0")  # must precede the pymmcore-plus import, or it logs to the user's directory

import mm_test_adapters
from pymmcore_plus import CMMCorePlus

import streamloc
from streamloc.live.analyzer import Analyzer


@pytest.fixture
def analyzer(tmp_path):
    with Analyzer("tcp://127.0.0.1:0", tmp_path / "runs", streamloc.Settings(), 1) as analyzer:
        yield analyzer


@pytest.fixture(scope="session")
def adapters():
    return str(mm_test_adapters.device_adapter_path())


@pytest.fixture(scope="session")
def demo_config(adapters, tmp_path_factory):
    """Micro-Manager's demo configuration, plus an analog output that represents a laser."""
    initialize = "Property,Core,Initialize,1"
    text = Path(adapters, "MMConfig_demo.cfg").read_text()
    path = tmp_path_factory.mktemp("config") / "demo.cfg"
    path.write_text(text.replace(initialize, f"Device,D-DA,DemoCamera,D-DA\nParent,D-DA,DHub\n{initialize}"))
    return path


@pytest.fixture
def core(adapters, demo_config):
    """The real C++ core with its demo devices, and a pixel size of 250 nm."""
    core = CMMCorePlus(mm_path=adapters)
    core.loadSystemConfiguration(demo_config)
    core.setCircularBufferMemoryFootprint(4)
    core.setPixelSizeConfig("Res40x")
    core.setROI(8, 16, 48, 32)
    core.setExposure(2)
    yield core
    core.stopSequenceAcquisition()
    core.unloadAllDevices()

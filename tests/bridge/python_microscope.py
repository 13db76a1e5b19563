"""A simulated camera and its activation laser, as Python devices in a pymmcore-plus core."""

import threading
import time
from contextlib import contextmanager

import numpy as np
from pymmcore_plus.experimental.unicore import GenericDevice, SimpleCameraDevice, UniMMCore, pymm_property

from streamloc.simulation import Microscope, Scene


class BlinkingCamera(SimpleCameraDevice):
    def __init__(self, microscope):
        super().__init__()
        self.microscope, self.exposure_ms = microscope, 2.0

    def get_exposure(self):
        return self.exposure_ms

    def set_exposure(self, exposure):
        self.exposure_ms = exposure

    def sensor_shape(self):
        return self.microscope.scene.shape

    def dtype(self):
        return np.uint16

    def snap(self, buffer):
        self.microscope.trigger.wait()
        time.sleep(self.exposure_ms / 1000)
        buffer[:], truth = self.microscope.snap()
        self.microscope.emitter_counts.append(len(truth))
        return {}


class ActivationLaser(GenericDevice):
    def __init__(self, microscope):
        super().__init__()
        self.microscope = microscope

    @pymm_property(name="Power", limits=(0.0, 100.0))
    def power(self) -> float:
        return self.microscope.activation

    @power.setter
    def set_power(self, level: float) -> None:
        self.microscope.activation = float(level)


@contextmanager
def create_python_core(**scene_fields):
    microscope = Microscope(Scene(**{"shape": (64, 64), "density_per_um2": 0.2} | scene_fields))
    microscope.emitter_counts, microscope.trigger = [], threading.Event()
    microscope.trigger.set()
    core = UniMMCore()
    for label, device in {"Blinking": BlinkingCamera, "405": ActivationLaser}.items():
        core.loadPyDevice(label, device(microscope))
        core.initializeDevice(label)
    core.setAutoShutter(False)
    core.setCameraDevice("Blinking")
    core.setCircularBufferMemoryFootprint(32)
    try:
        yield core, microscope
    finally:
        microscope.trigger.set()
        core.stopSequenceAcquisition()

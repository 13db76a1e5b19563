"""The excitation light: its flicker from frame to frame, and the field stop that limits it."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import ndtr

from streamloc.simulation.optics import Floats
from streamloc.simulation.scene import Scene
from streamloc.simulation.structures import Points


class Excitation:
    """The field stop is a circle about the centre of the field. It belongs to the microscope, so it does not drift."""

    def __init__(self, rng: Generator, scene: Scene) -> None:
        self._rng, self._flicker = rng, scene.flicker
        self._centre = complex(*scene.size_nm) / 2
        self._radius_nm = (scene.field_stop or np.inf) * min(scene.size_nm) / 2
        self.profile: Floats | float = 1.0  # the factor on each pixel's background, blurred by the PSF
        if scene.field_stop:
            y_nm, x_nm = ((np.arange(size) + 0.5) * scene.camera.pixel_size_nm for size in scene.field_shape)
            depth_nm = self._radius_nm - abs(x_nm + 1j * y_nm[:, None] - self._centre)
            self.profile = ndtr(depth_nm / scene.focused_sigma_nm)

    def sample_intensity(self) -> float:
        """Return the relative intensity of the next frame, which is log-normal with a mean of 1."""
        return self._rng.lognormal(-(self._flicker**2) / 2, self._flicker)

    def is_illuminated(self, positions: Points) -> NDArray[np.bool_]:
        return abs(positions - self._centre) < self._radius_nm

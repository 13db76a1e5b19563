"""Background light and hot pixels: the signal that does not come from point sources."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import fourier_gaussian

from streamloc.simulation.autofluorescence import Autofluorescence
from streamloc.simulation.scene import Scene

PATCH_SIGMA_NM = 1500.0  # out-of-focus structure has no detail finer than this
BLEACHABLE_FRACTION = 0.6  # the rest is constant stray light
HOT_PIXEL_PHOTON_RANGE = (50, 1000)  # dark signal per frame


class Background:
    def __init__(self, rng: Generator, scene: Scene) -> None:
        self._half_life = scene.background_half_life or np.inf
        self._initial_photons = np.full(scene.field_shape, float(scene.background))
        if scene.unevenness:
            sigma_px = PATCH_SIGMA_NM / scene.camera.pixel_size_nm
            pattern = np.exp(scene.unevenness * _generate_random_field(rng, scene.field_shape, sigma_px))
            self._initial_photons *= pattern / pattern.mean()
        self.hot_pixels = tuple(rng.integers(size, size=scene.hot_pixels) for size in scene.shape)  # rows, columns
        self.hot_photons = np.exp(
            rng.uniform(np.log(HOT_PIXEL_PHOTON_RANGE[0]), np.log(HOT_PIXEL_PHOTON_RANGE[1]), scene.hot_pixels)
        )
        self._autofluorescence = Autofluorescence(rng.spawn(1)[0], scene) if scene.autofluorescence else None

    def compute_photons(self, frame: int, drift_nm: complex = 0) -> NDArray[np.float64]:
        """Return a new image of the expected background photons in `frame`, without hot pixels.

        `drift_nm` = x + iy displaces the autofluorescence, all of which bleaches.
        """
        unbleached = 0.5 ** (frame / self._half_life)
        photons = self._initial_photons * (1 - BLEACHABLE_FRACTION * (1 - unbleached))
        if self._autofluorescence:
            photons += unbleached * self._autofluorescence.compute_photons(drift_nm)
        return np.asarray(photons)


def _generate_random_field(rng: Generator, shape: tuple[int, int], sigma_px: float) -> NDArray[np.float64]:
    """Return a Gaussian random field of unit variance, cropped from a larger one so that it is not periodic."""
    height, width = (size + 2 * int(4 * sigma_px + 1) for size in shape)
    spectrum = fourier_gaussian(np.fft.rfft2(rng.standard_normal((height, width))), sigma_px, n=width)
    field = np.fft.irfft2(spectrum, (height, width))[: shape[0], : shape[1]]
    return np.asarray(field * 2 * np.sqrt(np.pi) * sigma_px)

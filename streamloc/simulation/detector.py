"""Camera noise: convert expected photons to ADU."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from streamloc.core.camera import Camera
from streamloc.core.maps import PixelMaps


def simulate_readout(rng: Generator, photons: NDArray[np.float64], camera: Camera) -> NDArray[np.uint16]:
    """Return ADU after shot noise, electron multiplication, read noise, rounding and saturation, in that order."""
    electrons = rng.poisson(photons).astype(np.float32)
    if camera.em_gain > 1:
        # The EM register's output for one electron is geometric, with mean G and variance G(G − 1).
        # The sum over all electrons is approximated by a gamma variate with the same two moments.
        gamma_scale = camera.em_gain - 1
        electrons = gamma_scale * rng.standard_gamma(electrons * (camera.em_gain / gamma_scale), dtype=np.float32)
    pixel_offset, excess_variance, response = camera.maps.planes if camera.maps else (0, 0, 1)
    read_noise = (camera.read_noise_e**2 + excess_variance * camera.electrons_per_adu**2) ** 0.5
    electrons = electrons * response + read_noise * rng.standard_normal(photons.shape, np.float32)
    adu = np.rint(electrons / camera.electrons_per_adu + camera.offset + pixel_offset)
    return np.asarray(np.clip(adu, 0, min(camera.saturation_adu or np.inf, 2**16 - 1)), np.uint16)


def with_pixel_maps(camera: Camera, shape: tuple[int, int], seed: int = 0) -> Camera:
    """Return `camera` with sCMOS pixel maps of `shape`: non-uniform offsets and gains, and a tail of noisy pixels."""
    rng = np.random.default_rng(seed)
    noisy = rng.random(shape) < 0.02
    excess_variance_e2 = rng.exponential(0.3, shape) + noisy * rng.lognormal(np.log(15), 1, shape)
    offset_e = rng.normal(0, 1, shape) + rng.normal(0, 0.5, shape[1])  # each column has its own amplifier
    planes = (
        offset_e / camera.electrons_per_adu,
        excess_variance_e2 / camera.electrons_per_adu**2,
        rng.normal(1, 0.02, shape),
    )
    return camera.model_copy(update={"maps": PixelMaps.from_planes(planes, name="simulated", corner=(0, 0))})

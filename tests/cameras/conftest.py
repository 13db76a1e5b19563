"""A camera chip with non-uniform pixels, simulated independently of the code under test."""

import numpy as np
import pytest
from scipy.special import ndtr

from streamloc import Camera
from streamloc.core.maps import PixelMaps


class SimulatedChip:
    """Read noise has the long tail of an sCMOS chip: 1% of the pixels have over four times the median."""

    def __init__(self, shape, electrons_per_adu=0.45, em_gain=1, read_noise=1.4, uniform=False):
        self.rng = rng = np.random.default_rng(3)
        self.electrons_per_adu, self.em_gain, nonuniformity = electrons_per_adu, em_gain, float(not uniform)
        self.offset = 100 + 300 * (em_gain > 1) + nonuniformity * (rng.normal(0, 2, shape) + rng.normal(0, 1, shape[1]))
        self.response = 1 + nonuniformity * (rng.normal(0, 0.015, shape) + rng.normal(0, 0.01, shape[1]))
        self.typical_read_noise = read_noise
        self.read_noise = read_noise * np.maximum((1 + nonuniformity * rng.pareto(2.7, shape)) / 1.29**nonuniformity, 1)

    def simulate_readout(self, photons, max_adu=65535):
        electrons = self.rng.poisson(photons) * self.response
        if self.em_gain > 1:
            electrons = self.rng.gamma(electrons, self.em_gain)
        adu = self.rng.normal(electrons, self.read_noise) / self.electrons_per_adu + self.offset
        return np.rint(adu).clip(0, max_adu).astype(np.uint16)

    def simulate_flat_field(self, photons, frame_count):
        return self.simulate_readout(np.broadcast_to(photons, (frame_count, *self.offset.shape)))

    def build_camera(self, maps=True, **map_metadata):
        offset = float(np.median(self.offset))
        excess_variance = (self.read_noise**2 - self.typical_read_noise**2).clip(0) / self.electrons_per_adu**2
        return Camera(
            pixel_size_nm=100,
            offset=offset,
            electrons_per_adu=self.electrons_per_adu,
            em_gain=self.em_gain,
            read_noise_e=self.typical_read_noise,
            maps=PixelMaps.from_planes(
                [self.offset - offset, excess_variance, self.response], name="chip", **map_metadata
            )
            if maps
            else None,
        )


def render_spot_frames(shape, x, y, photons, sigma=1.25):
    """Return a frame with one Gaussian spot for each position (`x`, `y`), in pixels."""
    profile_y, profile_x = (
        np.diff(ndtr((np.arange(size + 1) - centers[:, None]) / sigma))
        for size, centers in zip(shape, (y, x), strict=True)
    )
    return photons * profile_y[:, :, None] * profile_x[:, None, :]


@pytest.fixture(scope="session")
def make_chip():
    return SimulatedChip


@pytest.fixture(scope="session")
def render_spots():
    return render_spot_frames


@pytest.fixture(scope="session")
def render_blinking_movie():
    def render_movie(shape, frame_count, photons=2000, background=15, spots_per_frame=3, sigma=1.25, photon_spread=0):
        rng = np.random.default_rng(5)
        positions = (rng.random((2, frame_count)) * np.array(shape)[::-1, None] for _ in range(spots_per_frame))
        brightness = photons * np.random.default_rng(6).lognormal(
            0, photon_spread, (spots_per_frame, frame_count, 1, 1)
        )
        return background + sum(
            render_spot_frames(shape, x, y, spot_photons, sigma)
            for (x, y), spot_photons in zip(positions, brightness, strict=True)
        )

    return render_movie


@pytest.fixture(autouse=True)
def profiles_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMLOC_CAMERAS", str(tmp_path / "cameras"))
    return tmp_path / "cameras"

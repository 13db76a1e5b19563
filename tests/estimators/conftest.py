"""Simulated spots whose truth and Cramér-Rao bound come from oversampling in float64, not from the fitter's model."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import j1

import streamloc
from streamloc.simulation import SCMOS

FRAME_SIZE, OVERSAMPLING = 15, 9
FALSE_POSITIVES_PER_PIXEL = 1e-6  # an upper bound at the default threshold of 5 standard deviations


@dataclass
class Trial:
    """`spot_count` spots, each in its own frame at a random position within the central pixel."""

    photons: float
    background: float = 20
    camera: streamloc.Camera = SCMOS
    sigma: float = 1.3
    spot_count: int = 6000

    def __post_init__(self):
        self.rng = np.random.default_rng(7)
        self.x, self.y = FRAME_SIZE // 2 + self.rng.random((2, self.spot_count))

    def compute_profile(self, center, sigma):
        offsets = (np.arange(FRAME_SIZE * OVERSAMPLING) + 0.5) / OVERSAMPLING - center[:, None]
        return (
            (np.exp(-0.5 * (offsets / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi)))
            .reshape(-1, FRAME_SIZE, OVERSAMPLING)
            .mean(axis=2)
        )

    def render_gaussian(self, dx=0.0, dy=0.0, x_scale=1.0):
        y_profile, x_profile = (
            self.compute_profile(self.y + dy, self.sigma),
            self.compute_profile(self.x + dx, self.sigma * x_scale),
        )
        return self.photons * y_profile[:, :, None] * x_profile[:, None, :]

    def _integrate_pixels(self, intensity, oversampling=5):
        """Return pixel means of `intensity`, a function of the x and y offsets from the spot."""
        axis = (np.arange(FRAME_SIZE * oversampling) + 0.5) / oversampling
        samples = intensity(axis - self.x[:, None, None], axis[:, None] - self.y[:, None, None])
        return self.photons * samples.reshape(-1, FRAME_SIZE, oversampling, FRAME_SIZE, oversampling).mean(axis=(2, 4))

    def render_airy(self):
        k = 2 * np.pi * 0.21 / self.sigma
        return self._integrate_pixels(lambda u, v: (j1(k * np.hypot(u, v)) / np.hypot(u, v)) ** 2 / np.pi)

    def render_ellipse(self, sigma1, sigma2, degrees):
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))

        def evaluate_gaussian(u, v):
            return np.exp(-0.5 * (((u * cos + v * sin) / sigma1) ** 2 + ((v * cos - u * sin) / sigma2) ** 2))

        return self._integrate_pixels(evaluate_gaussian) / (2 * np.pi * sigma1 * sigma2)

    def mix_with_singles(self, images):
        """Return images that are `images` in a random 20% of frames and a single spot elsewhere, and that mask.

        Frame 0 gives the first PSF estimate, and always has a single spot. test_ellipticity.py tests a pair there.
        """
        mask = (self.rng.random(self.spot_count) < 0.2) & (np.arange(self.spot_count) > 0)
        return np.where(mask[:, None, None], images, self.render_gaussian()), mask

    def simulate_readout(self, images):
        camera, electrons = self.camera, self.rng.poisson(images + self.background)
        if camera.em_gain > 1:
            electrons = self.rng.gamma(electrons, camera.em_gain)
        electrons = self.rng.normal(electrons, camera.read_noise_e)
        return np.rint(electrons / camera.electrons_per_adu + camera.offset).astype(np.uint16)

    def make_movie(self, images=None, empty_frames=4):
        """Return camera frames of `images`, each followed by `empty_frames` frames of background."""
        images = self.render_gaussian() if images is None else images
        frames = np.stack([images, *[0 * images] * empty_frames], axis=1)
        return self.simulate_readout(frames.reshape(-1, FRAME_SIZE, FRAME_SIZE))

    def localize(self, images=None, movie=None, **settings):
        """Return the rows within 300 nm of a spot, with `frame` as the spot's index. Other rows must be rare."""
        movie = self.make_movie(images) if movie is None else movie
        period = len(movie) // self.spot_count
        all_rows = streamloc.localize(movie, self.camera, **settings)
        table = all_rows[all_rows["frame"] % period == 0]
        table.columns["frame"] //= period
        table = table[np.hypot(*self.compute_errors_nm(table)) < 300]
        assert len(all_rows) - len(table) <= 2 + FALSE_POSITIVES_PER_PIXEL * movie.size
        return table

    def compute_errors_nm(self, table):
        pixel_nm, frame = self.camera.pixel_size_nm, table["frame"]
        return np.array([table["x_nm"] - self.x[frame] * pixel_nm, table["y_nm"] - self.y[frame] * pixel_nm])

    def compute_crlb_nm(self):
        """Return the RMS Cramér-Rao bound of x, for the whole frame and with all other parameters known."""
        slope = (self.render_gaussian(dx=1e-4) - self.render_gaussian(dx=-1e-4)) / 2e-4
        camera = self.camera
        variance = (1 + (camera.em_gain > 1)) * (self.render_gaussian() + self.background)
        variance += (camera.read_noise_e / camera.em_gain) ** 2
        return camera.pixel_size_nm * np.sqrt(np.mean(1 / (slope**2 / variance).sum(axis=(1, 2))))


@pytest.fixture(scope="session")
def make_trial():
    return Trial

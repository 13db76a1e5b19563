"""Shot noise, with EM excess noise as a scale and read noise as a shift of the Poisson distribution."""

from typing import NamedTuple

from streamloc.core.camera import Camera
from streamloc.simd import Lanes, inlined, log, maximum

MIN_DARK_VARIANCE = 0.1  # photons²; without this floor, a dark pixel would have infinite weight


class Poisson(NamedTuple):
    """Variance = excess_noise × photons + dark_variance."""

    excess_noise: float
    dark_variance: float

    @classmethod
    def from_camera(cls, camera: Camera) -> Poisson:
        return cls(camera.excess_noise, max(camera.dark_variance, MIN_DARK_VARIANCE))

    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        variance = self.excess_noise * expected + self.dark_variance
        weight = 1.0 / variance
        slope = (observed - expected) * weight
        ratio = 1.0 + self.excess_noise * slope  # observed ÷ expected shifted counts; read noise can make it negative
        cost = variance * (1 / self.excess_noise**2) * (ratio * log(maximum(abs(ratio), 1e-20)) - (ratio - 1.0))
        return cost, slope, weight

    def get_min_expected(self) -> float:
        return -0.75 * self.dark_variance / self.excess_noise


class AduNoise(NamedTuple):
    """The noise of raw pixels: variance in ADU² = max(slope × ADU + intercept, floor)."""

    slope: float
    intercept: float
    floor: float

    @classmethod
    def from_camera(cls, camera: Camera, noise: Poisson, scale: float = 1.0) -> AduNoise:
        """Convert `noise` from photons to ADU, and multiply its variance by `scale`."""
        adu_per_photon = 1 / camera.photons_per_adu
        slope = scale * noise.excess_noise * adu_per_photon
        dark_variance = scale * noise.dark_variance * adu_per_photon**2
        return cls(slope, dark_variance - slope * camera.offset, 0.5 * dark_variance)

    @property
    def zero_adu(self) -> float:
        """The value of a pixel without light, which is the camera's offset."""
        return (2 * self.floor - self.intercept) / self.slope


@inlined
def compute_pixel_variance(noise: Poisson, photons: Lanes) -> Lanes:
    """Return the variance of a pixel with `photons`, which may be negative because of noise."""
    return maximum(noise.excess_noise * photons + noise.dark_variance, 0.5 * noise.dark_variance)

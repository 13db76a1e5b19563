"""Unweighted least squares, expressed as a noise model with the same variance in every pixel."""

from typing import NamedTuple

from streamloc.noise.model import MASKED_PEDESTAL, Noise
from streamloc.simd import Lanes, where


class Unweighted(NamedTuple):
    weight: Lanes
    min_expected: float

    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        slope = (observed - expected) * self.weight
        return 0.5 * slope * (observed - expected), slope, where(expected < 0.5 * MASKED_PEDESTAL, self.weight, 0.0)

    def get_min_expected(self) -> float:
        return self.min_expected


class GradientVariance(NamedTuple):
    """A model for error propagation, not for fitting.

    Its Fisher matrix is the covariance of an unweighted fit's gradient under `camera_noise`.
    """

    camera_noise: Noise
    weight: Lanes

    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        cost, slope, weight = self.camera_noise.compute_pixel_cost(observed, expected)
        return cost, slope, where(expected < 0.5 * MASKED_PEDESTAL, self.weight * self.weight / weight, 0.0)

    def get_min_expected(self) -> float:
        return self.camera_noise.get_min_expected()

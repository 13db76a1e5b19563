"""Pearson's χ² as a noise model: least squares with each pixel weighted by the inverse of its model variance."""

from streamloc.noise.poisson import Poisson
from streamloc.simd import Lanes


class Weighted(Poisson):
    """The derivative includes that of the variance. With the variance fixed in each step, this would be the MLE."""

    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        weight = 1.0 / (self.excess_noise * expected + self.dark_variance)
        slope = (observed - expected) * weight
        return 0.5 * slope * (observed - expected), slope * (1.0 + 0.5 * self.excess_noise * slope), weight

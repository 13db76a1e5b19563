"""The solver's interface to a noise model. Values are in photons."""

from abc import abstractmethod
from typing import Protocol

from streamloc.simd import Lanes, kernel_protocol

# The pedestal that masks a pixel. Added in float32, it rounds away both the signal and the model, so the residual is 0.
MASKED_PEDESTAL = 2.0**50


@kernel_protocol
class Noise(Protocol):
    """The cost of a pixel's value. An implementation is a NamedTuple, so that kernels can take it as an argument."""

    @abstractmethod
    def compute_pixel_cost(self, observed: Lanes, expected: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """Return a pixel's cost, its negative derivative in `expected`, and its expected second derivative.

        The cost is the negative log-likelihood relative to a perfect fit, which is half the deviance.
        """

    @abstractmethod
    def get_min_expected(self) -> float:
        """Return the lower bound on a pixel's expected photons. A negative bound avoids bias at zero background."""

"""The interface between a back end and the single-emitter estimators."""

from abc import abstractmethod
from typing import NamedTuple, Protocol, Self, runtime_checkable

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.solver import DEFAULT_EFFORT, Effort
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import Gaussian
from streamloc.psf.model import EXTRA, PHOTONS, SHAPE, Psf, X, Y
from streamloc.simd import Lanes, Mask, Slots, inlined, kernel_protocol, store

# If a bright spot deviates from the model's shape, the fitted width and background oscillate for many iterations.
RETRY_EFFORT = DEFAULT_EFFORT._replace(iterations=50)


class Estimate(NamedTuple):
    """Lengths are in pixels. Positions are relative to the outer corner of the box."""

    x: Lanes
    y: Lanes
    photons: Lanes
    background: Lanes  # per pixel, without the pedestal
    sigma: Lanes
    variance: Lanes  # mean of this estimator's x and y variances
    converged: Mask
    elongation_xy: Lanes  # the fitted elongation of an elliptical PSF, otherwise 0
    elongation_diagonal: Lanes


@inlined
def store_parameters(spot: Estimate, psf: Psf, parameters: Slots) -> None:
    """Write `spot` to `parameters` in the solver's parameter order."""
    store(parameters, PHOTONS, spot.photons)
    store(parameters, X, spot.x)
    store(parameters, SHAPE, spot.sigma)
    store(parameters, Y, spot.y)
    store(parameters, EXTRA, spot.elongation_xy)
    store(parameters, EXTRA + 1, spot.elongation_diagonal)
    store(parameters, psf.count_parameters(), spot.background)


@kernel_protocol
class Method(Protocol):
    """A single-emitter estimator. An implementation is a NamedTuple, so that kernels can take it as an argument."""

    @property
    def psf(self) -> Gaussian:
        """The expected PSF."""

    @abstractmethod
    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        """Estimate the parameters of the spot in `box` that was detected at the pixel centre (`x`, `y`)."""


@runtime_checkable
class IterativeMethod(Method, Protocol):
    @property
    def effort(self) -> Effort: ...

    def _replace(self, *, effort: Effort) -> Self: ...


def raise_iteration_limit(method: Method) -> Method:
    """Return `method` with `RETRY_EFFORT` for a second attempt, or unchanged if it has no iteration limit."""
    return method._replace(effort=RETRY_EFFORT) if isinstance(method, IterativeMethod) else method

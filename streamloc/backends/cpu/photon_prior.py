"""The prior on an emitter's photon count, estimated from isolated spots.

The photons and positions of two close emitters are strongly correlated. The prior removes that near-degeneracy.
"""

from typing import NamedTuple

from streamloc.simd import Lanes, inlined, log


class PhotonPrior(NamedTuple):
    """A log-normal distribution."""

    median_photons: float
    inverse_variance: float  # of log photons; 0 disables the prior


@inlined
def evaluate_photon_prior(prior: PhotonPrior, photons: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the prior's cost, negative gradient and curvature at `photons`."""
    log_ratio, scale = log(photons / prior.median_photons), prior.inverse_variance / photons
    return 0.5 * prior.inverse_variance * log_ratio * log_ratio, -log_ratio * scale, scale / photons

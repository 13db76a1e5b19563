"""Limits and statistics for the sample of recent spots from which a scene is estimated."""

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import Emitters
from streamloc.backends.cpu.photon_prior import PhotonPrior
from streamloc.core.spots import Peaks
from streamloc.psf.model import PHOTONS

MIN_ISOLATED_FRACTION = 0.3  # above this fraction of isolated spots, only isolated spots are used
SPARSE_ISOLATED_FRACTION = 0.8  # above this fraction, overlaps of more than three emitters are rare
MAX_SAMPLE_SPOTS = 512  # width and photon statistics use this many of the latest spots
SAMPLE_PIXEL_COUNT = 1 << 16  # pixels searched for sample spots; more are searched if they contain too few
MIN_SAMPLE_SPOTS = 10  # required before the statistics are used to classify spots
MIN_LOG_PHOTON_STD = 0.2  # the sample may consist of beads of equal brightness


def select_sample_peaks(peaks: Peaks) -> Peaks:
    """Return the middle of `peaks`, with twice `MAX_SAMPLE_SPOTS` at most, since some fits will be rejected."""
    return peaks[max(len(peaks) // 2 - MAX_SAMPLE_SPOTS, 0) :][: 2 * MAX_SAMPLE_SPOTS]


def compute_quantile(values: NDArray[np.floating], fraction: float) -> float:
    return float(np.sort(values)[int(fraction * len(values))])  # np.quantile is ten times slower on small arrays


def estimate_photon_prior(spots: Emitters) -> PhotonPrior:
    photons = spots[:, PHOTONS]
    return PhotonPrior(compute_quantile(photons, 0.5), 1 / (float(np.log(photons).var()) + MIN_LOG_PHOTON_STD**2))

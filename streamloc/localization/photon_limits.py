"""Reject spots by photon count. This runs last, so that it tests the exact value that the table would contain."""

from dataclasses import replace

import numpy as np

from streamloc.core.spots import SpotStatus
from streamloc.localization.result import ChunkResult
from streamloc.localization.settings import Settings


def apply_photon_limits(result: ChunkResult, settings: Settings) -> ChunkResult:
    if settings.min_photons is None and settings.max_photons is None:
        return result
    photons, statuses = result.localizations["photons"], result.spots.status.copy()
    too_dim, too_bright = photons < (settings.min_photons or 0), photons > (settings.max_photons or np.inf)
    rows = np.flatnonzero(statuses == SpotStatus.ACCEPTED.value)
    statuses[rows[too_dim]], statuses[rows[too_bright]] = SpotStatus.TOO_DIM, SpotStatus.TOO_BRIGHT
    accepted = result.localizations[~(too_dim | too_bright)]
    return replace(result, localizations=accepted, spots=replace(result.spots, status=statuses))

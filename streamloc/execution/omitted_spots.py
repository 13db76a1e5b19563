"""Warn a Python caller of molecules that are missing from a table, which the table itself cannot show."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamloc.core.spots import SpotStatus

MIN_OMITTED_FRACTION = 0.01  # of the rows; a few noise peaks are counted as out of range in any 3D movie
_EXPLANATIONS = {
    SpotStatus.DENSE: "lie in regions that are too dense to fit, and are left out: `deconvolve` can use such frames",
    SpotStatus.OUT_OF_RANGE: "lie beyond the z range of the PSF calibration, and are left out",
}


def warn_of_omitted_spots(status_counts: Sequence[NDArray[np.intp]]) -> None:
    """Warn the caller of `localize`. `status_counts` has one array per chunk, indexed by `SpotStatus`."""
    totals = sum(status_counts, np.zeros(len(SpotStatus), np.intp))
    for status, explanation in _EXPLANATIONS.items():
        if totals[status] > MIN_OMITTED_FRACTION * totals[SpotStatus.ACCEPTED]:
            warnings.warn(f"{totals[status]:,} of {totals.sum():,} spots {explanation}", stacklevel=3)

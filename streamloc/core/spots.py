"""Detected spots, and whether each was accepted or rejected."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Peaks = NDArray[np.int32]  # one row of (frame, row, column) per spot


class SpotStatus(IntEnum):
    """Whether a spot was accepted, or why it was rejected. Runs store the lower-case names as column names."""

    ACCEPTED = 0
    OVERLAP = 1  # too elliptical for one molecule
    EDGE = 2  # too close to the frame's border to measure
    FAINT = 3  # not significant once measured
    NARROW = 4  # sharper than the optics allow: a hot pixel or a cosmic ray
    WIDE = 5  # far out of focus, or a patch of background
    UNSETTLED = 6  # the estimate did not converge, or moved too far from the detection
    DENSE = 7  # in a region with too many molecules to resolve
    SATURATED = 8  # has saturated pixels, which this estimator cannot mask
    OUT_OF_RANGE = 9  # beyond the z range of the PSF's calibration
    MISFIT = 10  # the fit's p-value is below `min_p_value`
    TOO_DIM = 11  # fewer photons than `min_photons`
    TOO_BRIGHT = 12  # more photons than `max_photons`


@dataclass(frozen=True)
class Spots:
    """Detections in frame order, accepted or not. Positions are those of the detection, accurate to one pixel."""

    frame: NDArray[np.int64]
    x_nm: NDArray[np.float32]
    y_nm: NDArray[np.float32]
    status: NDArray[np.uint8]
    is_fiducial: NDArray[np.bool_]

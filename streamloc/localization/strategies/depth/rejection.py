"""Classify 3D fits as accepted or rejected."""

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import (
    BACKGROUND,
    FIT_STATE,
    PRECISION,
    STATUS,
    Z_PLANE,
    Z_VARIANCE,
    Emitters,
)
from streamloc.core.spots import SpotStatus
from streamloc.localization.multi_emitter.duplicates import find_local_maxima
from streamloc.localization.multi_emitter.neighbour_grid import EXCLUDED, SINGLE_FIT
from streamloc.localization.strategies.depth.fit_context import FitContext
from streamloc.psf.model import PHOTONS, X, Y

SPIKE_RADIUS_PX = 2.0
MIN_PEAK_TO_BACKGROUND = 2.0  # a defocused spot with a lower peak ÷ background may be a background patch
MAX_RELATIVE_PRECISION = 2.5  # limit of precision × threshold ÷ sigma; a less precise emitter is `FAINT`


def mark_spikes(emitters: Emitters, shape: tuple[int, ...]) -> None:
    """Mark emitters within `SPIKE_RADIUS_PX` of a hot pixel as `NARROW`, because nearby fits converge onto it."""
    spikes = emitters[:, STATUS] == SpotStatus.NARROW
    if spikes.any():
        rows = emitters.copy()
        rows[:, FIT_STATE] = np.where(spikes, SINGLE_FIT, EXCLUDED)
        survives = find_local_maxima(rows, spikes.astype(np.float32), shape, SPIKE_RADIUS_PX, 1.0)
        emitters[~survives, STATUS] = SpotStatus.NARROW


def classify_emitters(columns: NDArray[np.float32], shape: tuple[int, ...], context: FitContext) -> None:
    """Apply the rejection tests to the accepted emitters in `columns`, and clip all positions to the field.

    If several tests fail, the last one sets the status. NaN fails every test.
    """
    optics, (low, high) = context.optics, context.optics.calibration.z_range_planes
    x, y, z = columns[X], columns[Y], columns[Z_PLANE]
    is_precise = columns[PRECISION] < MAX_RELATIVE_PRECISION * optics.sigma / context.threshold
    statuses = columns[STATUS].copy()
    statuses[~((low < z) & (z < high))] = SpotStatus.OUT_OF_RANGE
    if optics.is_compact and not context.background_is_known:
        planes = np.arange(len(optics.peak_fractions))
        heights = columns[PHOTONS] * np.interp(z, planes, optics.peak_fractions)
        defocused = np.interp(z, planes, optics.box_sizes.final) > optics.box_sizes.single
        statuses[defocused & (heights < MIN_PEAK_TO_BACKGROUND * columns[BACKGROUND])] = SpotStatus.WIDE
    is_precise = is_precise & (columns[Z_VARIANCE] > 0) & (columns[Z_VARIANCE] < (high - low) ** 2)
    statuses[~is_precise] = SpotStatus.FAINT
    statuses[~(np.min([x, y, shape[2] - x, shape[1] - y], axis=0) >= optics.focus_sigma)] = SpotStatus.EDGE
    np.copyto(columns[STATUS], statuses, where=columns[STATUS] == SpotStatus.ACCEPTED)
    for coordinates, length in ((x, shape[2]), (y, shape[1])):
        coordinates[:] = np.nan_to_num(coordinates).clip(0, length - 0.5)

"""Estimation of the camera's saturation level, which few movies record."""

from collections.abc import Sequence

import numpy as np

from streamloc.core.frames import Frame

FULL_SCALE_VALUES = tuple(2.0**bits - 1 for bits in (8, 10, 11, 12, 14, 15, 16))
MAX_SEARCH_PIXELS, MAX_SEARCH_FRAMES = 1 << 18, 4
MIN_CLIPPED_PIXELS, MIN_SATURATION_ADU = 8, 250
NEAR_MAX_FRACTION = 0.95


def estimate_saturation_level(frames: Sequence[Frame], previous_level: float) -> float:
    """Return the estimated saturation level in ADU.

    This is the maximum of the last few `frames` if many pixels are clipped to it. Otherwise it is `previous_level`
    or, if the maximum exceeds that, the next of `FULL_SCALE_VALUES`.

    Only pixels equal to the level are masked, so a wrong estimate costs one pixel in the rare spot that has that value.
    """
    frame_count = min(MAX_SEARCH_PIXELS // frames[0].size, MAX_SEARCH_FRAMES)
    rows = np.concatenate(frames[-frame_count:]) if frame_count > 1 else frames[-1]
    row_maxima = rows.max(axis=1)
    maximum = float(row_maxima.max())
    if maximum > MIN_SATURATION_ADU and maximum != previous_level and np.count_nonzero(row_maxima == maximum) > 1:
        bright_rows = rows[row_maxima >= NEAR_MAX_FRACTION * maximum]
        if np.count_nonzero(bright_rows == maximum) >= max(
            MIN_CLIPPED_PIXELS, 2 / 3 * np.count_nonzero(bright_rows >= NEAR_MAX_FRACTION * maximum)
        ):
            return maximum
    return (
        previous_level
        if maximum <= previous_level
        else next((scale for scale in FULL_SCALE_VALUES if scale >= maximum), FULL_SCALE_VALUES[-1])
    )

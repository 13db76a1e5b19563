"""The array layout of blinks that the drift estimators use: one row per blink."""

import numpy as np
from numpy.typing import NDArray

from streamloc.core.localizations import Localizations

X, Y, WEIGHT, VARIANCE, TIME, LAST_FRAME, Z, Z_VARIANCE = range(8)  # column indices; the last two exist only in 3D

BEAD_BLINK_FRAMES = 12  # a continuous emitter, such as a bead, is split into blinks of this many frames


def to_blink_array(blinks: Localizations) -> NDArray[np.float64]:
    """Return `blinks` as an array sorted by last frame. WEIGHT is BEAD_BLINK_FRAMES for a bead blink, otherwise 1."""
    order = np.argsort(blinks["last_frame"], kind="stable")
    weights = np.where(blinks["detections"] == BEAD_BLINK_FRAMES, BEAD_BLINK_FRAMES, 1)
    mid_frames = (blinks["frame"] + blinks["last_frame"]) / 2
    columns = [blinks["x_nm"], blinks["y_nm"], weights, blinks["precision_nm"] ** 2, mid_frames, blinks["last_frame"]]
    if "z_nm" in blinks:
        columns += [blinks["z_nm"], blinks["z_precision_nm"] ** 2]
    rows = np.empty((len(blinks), len(columns)))
    for field, column in enumerate(columns):
        rows[:, field] = column[order]
    return rows

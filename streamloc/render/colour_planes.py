"""Extra image planes that give each pixel's mean frame, z or azimuth, for colour coding."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.render.kernels import AZIMUTH, FRAME, Floats, Z

ColourProperty = Literal["time", "depth", "azimuth"]

PLANE_COUNTS: dict[ColourProperty | None, int] = {None: 0, "time": 1, "depth": 1, "azimuth": 2}
AZIMUTH_STEPS = 256  # quantization steps over 180°, since a dipole's axis is undirected
AZIMUTH_SPAN_DEG = (0, 180)

_AZIMUTH_VECTORS = np.array(
    [function(2 * np.pi * np.arange(AZIMUTH_STEPS) / AZIMUTH_STEPS) for function in (np.cos, np.sin)], np.float32
)


def compute_weights(colour_property: ColourProperty | None, attributes: Floats, row_count: int) -> Floats:
    """Return the weights of the first `row_count` points, with one row per extra plane."""
    if colour_property == "azimuth":
        return _AZIMUTH_VECTORS.take(attributes[AZIMUTH, :row_count].astype(np.uint8), axis=1)
    return (
        attributes[Z if colour_property == "depth" else FRAME, None, :row_count]
        if colour_property
        else np.empty((0, row_count), np.float32)
    )


def compute_table_weights(colour_property: ColourProperty | None, table: Localizations) -> Floats:
    """Return the weights of `compute_weights` for the rows of `table`. Raise `InputError` if it lacks the property."""
    attributes = np.empty((AZIMUTH + 1, len(table)), np.float32)
    if colour_property == "time":
        attributes[FRAME] = table.middle_frames
    elif colour_property:
        if (name := "z_nm" if colour_property == "depth" else "azimuth_deg") not in table:
            raise InputError(f"the table has no column {name} to colour by: choose another palette")
        attributes[Z if colour_property == "depth" else AZIMUTH] = (
            table[name] if colour_property == "depth" else encode_azimuths(table[name])
        )
    return compute_weights(colour_property, attributes, len(table))


def encode_azimuths(azimuth_deg: Floats) -> NDArray[np.uint8]:
    return np.asarray(np.rint(np.nan_to_num(azimuth_deg) * AZIMUTH_STEPS / 180) % AZIMUTH_STEPS, np.uint8)


def compute_means(colour_property: ColourProperty, planes: Floats) -> Floats:
    """Return each pixel's mean in frames, nm or degrees. This may overwrite `planes`."""
    if colour_property == "azimuth":
        return np.asarray(np.arctan2(-planes[2], -planes[1]) * np.float32(90 / np.pi) + np.float32(90))
    return np.asarray(np.divide(planes[1], np.maximum(planes[0], np.float32(1e-20)), out=planes[1]))

"""Interpret the tags of a MetaMorph stack (STK): one TIFF directory that describes contiguous planes."""

from typing import Any

import numpy as np
from tifffile import TiffFile

from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import ALL, Axis, MovieChoice, is_z_step, select_index, select_planes
from streamloc.io.movies.movie import CONVERSION_ADVICE
from streamloc.io.reading import convert_pixel_size, parse_size


def is_stk_stack(tiff: TiffFile) -> bool:
    """Return whether the first directory describes several planes. MetaMorph's multi-page TIFFs have its tags too."""
    return tiff.is_stk and not tiff.pages.is_multipage and _get_metadata(tiff)["NumberPlanes"] > 1


def select_stk_planes(tiff: TiffFile, choice: MovieChoice) -> range:
    """Return the indices of the selected planes. Planes of different wavelengths are different channels."""
    metadata = _get_metadata(tiff)
    planes = range(metadata["NumberPlanes"])
    if "ZDistance" not in metadata:
        raise InputError("its table of planes is incomplete: copy or save it again")
    wavelengths = np.nan_to_num(np.ravel(metadata.get("Wavelengths", ())))
    if len(distinct := list(dict.fromkeys(wavelengths.tolist()))) > 1 and choice.channel != ALL:
        channel = select_index(Axis("C", len(distinct), tuple(f"{value:g}" for value in distinct)), choice.channel)
        indices = np.flatnonzero(wavelengths == distinct[channel]).tolist()
        planes = range(indices[0], indices[-1] + 1, indices[1] - indices[0] if indices[1:] else 1)
        if list(planes) != indices:
            raise InputError(f"its wavelengths are in an irregular order: {CONVERSION_ADVICE}")
        choice = choice.model_copy(update={"channel": None})
    z_steps = np.nan_to_num(np.ravel(metadata.get("ZDistance", ())))
    selected = select_planes([Axis("Z", len(planes), is_spatial=any(map(is_z_step, z_steps)))], choice)
    return planes[selected.start : selected.stop]


def read_metamorph_pixel_size(tiff: TiffFile) -> float | None:
    """Return the pixel size in nm from the STK tags, or from the XML description of MetaMorph's TIFFs."""
    if plane := (tiff.metaseries_metadata or {}).get("PlaneInfo"):
        is_calibrated, x, y, unit = (plane.get(f"spatial-calibration-{key}") for key in ("state", "x", "y", "units"))
    else:
        keys = "SpatialCalibration", "XCalibration", "YCalibration", "CalibrationUnits"
        is_calibrated, x, y, unit = map(_get_metadata(tiff).get, keys)
    return convert_pixel_size(parse_size(x), parse_size(y), str(unit).lower()) if is_calibrated else None


def read_stk_placement(tiff: TiffFile) -> Placement:
    return Placement.from_tags({"Binning": _get_metadata(tiff).get("CameraBin", (None,))[0]})


def _get_metadata(tiff: TiffFile) -> dict[str, Any]:
    with np.errstate(all="ignore"):  # unset rationals are 0/0
        return tiff.stk_metadata or {}

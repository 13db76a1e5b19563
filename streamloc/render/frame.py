"""Render a camera frame and the markers of its spots."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.camera import Camera
from streamloc.core.frames import Pixels
from streamloc.core.localizations import Localizations
from streamloc.core.spots import Spots, SpotStatus
from streamloc.render.kernels import Mask
from streamloc.render.raster import Raster, View

MAX_MARKERS = 2000  # per spot status; more would obscure the frame
FIDUCIAL_RADIUS_NM = 600.0  # covers the rings of a bright bead


def render_frame(pixels: Pixels, camera: Camera, view: View) -> Raster:
    """Return the part of `pixels` in `view`, in photons. Downsampling uses max pooling, so that no spot disappears."""
    size_nm, (height, width) = camera.pixel_size_nm, pixels.shape
    step = min(round(view.pixel_nm / size_nm) or 1, max(height, width))
    rows, columns = view.find_visible_cells(step * size_nm, width * size_nm, height * size_nm)
    crop = pixels[rows.start * step : rows.stop * step, columns.start * step : columns.stop * step]
    pooled = _pool_rows(_pool_rows(crop, step).T, step).T
    photons = (pooled.astype(np.float32) - camera.offset) * camera.photons_per_adu
    return Raster(columns.start * step * size_nm, rows.start * step * size_nm, step * size_nm, photons)


def _pool_rows(pixels: Pixels, step: int) -> Pixels:
    pooled = pixels[::step].copy()
    for offset in range(1, step):
        rows = pixels[offset::step]
        np.maximum(pooled[: len(rows)], rows, out=pooled[: len(rows)])
    return pooled


def build_fiducial_mask(x_nm: NDArray[Any], y_nm: NDArray[Any], raster: Raster) -> Mask:
    """Return a mask of the pixels of `raster` that are in a square around a fiducial at (`x_nm`, `y_nm`)."""
    mask = np.zeros(raster.values.shape, bool)
    offsets_nm = np.array([-FIDUCIAL_RADIUS_NM, FIDUCIAL_RADIUS_NM + raster.pixel_nm])
    rows, columns = (
        (np.add.outer(nm - origin_nm, offsets_nm) / raster.pixel_nm).clip(0).astype(int).tolist()
        for nm, origin_nm in ((y_nm, raster.top_nm), (x_nm, raster.left_nm))
    )
    for row_range, column_range in zip(rows, columns, strict=True):
        mask[slice(*row_range), slice(*column_range)] = True
    return mask


def build_spot_markers(spots: Spots, localizations: Localizations, raster: Raster) -> dict[str, list[list[int]]]:
    """Return the (x, y) positions in nm within `raster`, by status: fitted if accepted, otherwise as detected."""
    markers = {}
    for status in SpotStatus:
        if status is SpotStatus.ACCEPTED:
            x, y = localizations["x_nm"], localizations["y_nm"]
        else:
            x, y = spots.x_nm[spots.status == status], spots.y_nm[spots.status == status]
        inside = (raster.left_nm <= x) & (x < raster.right_nm) & (raster.top_nm <= y) & (y < raster.bottom_nm)
        xy = np.column_stack([x[inside], y[inside]])
        markers[status.name.lower()] = xy[:: math.ceil(len(xy) / MAX_MARKERS) or 1].round().astype(int).tolist()
    return markers

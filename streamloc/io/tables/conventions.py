"""Convert another program's origin, frame numbers and per-axis values to streamloc's."""

import math
from typing import Any

import numpy as np

from streamloc.core.localizations import Columns
from streamloc.io.tables.extra_columns import narrow_to_integers
from streamloc.io.tables.info import TableContents

FRAME_COLUMNS = ("frame", "last_frame")


def parse_pixel_sizes(value: Any, nm_per_unit: float = 1) -> tuple[float, float] | None:
    """Return the size in nm along two axes, from one or two numbers in `value`, or None unless they are plausible."""
    if value is None or np.size(value) not in (1, 2):
        return None
    sizes_nm = (np.asarray(value, float).ravel() * nm_per_unit).round(3)
    return (float(sizes_nm[0]), float(sizes_nm[-1])) if ((sizes_nm >= 5) & (sizes_nm <= 2000)).all() else None


def shift_origin(
    contents: TableContents, first_centre_px: float, program: str, sizes_nm: tuple[float, float] | None = None
) -> None:
    """Move the first pixel's centre from `first_centre_px` to 0.5, or add a warning if the pixel size is unknown.

    `sizes_nm`, along x and y, replaces the pixel size of `contents`.
    """
    if sizes_nm:
        contents.pixel_size_nm = sizes_nm[0]
    if contents.pixel_size_nm is None:
        contents.warning_messages.append(
            f"positions keep the origin of {program}, half a pixel from streamloc's: give the pixel size in nm"
        )
        return
    for name, size_nm in zip(("x_nm", "y_nm"), sizes_nm or [contents.pixel_size_nm] * 2, strict=True):
        contents.columns[name] = contents.columns[name] + (0.5 - first_centre_px) * size_nm


def shift_frames(columns: Columns, first_frame: int | None) -> None:
    """Count frames from 0. If `first_frame` is None, the table counts from 1 unless it has a frame 0."""
    if "frame" in columns:
        first_frame = int(not (columns["frame"] == 0).any()) if first_frame is None else first_frame
        columns |= {name: columns[name] - first_frame for name in FRAME_COLUMNS if name in columns}


def drop_generated_ids(columns: Columns) -> None:
    """Drop `id` if it numbers rows from 1 in frame order, as a writer does.

    Readers always parse it, so that a spreadsheet's row of totals is rejected.
    """
    if (ids := columns.pop("id", None)) is not None:
        is_sorted = (np.diff(columns.get("frame", ids)) >= 0).all()
        if not (is_sorted and np.array_equal(ids, np.arange(1, len(ids) + 1))):
            columns["id"] = narrow_to_integers(ids)


def combine_axes(columns: Columns) -> None:
    """Derive a missing `sigma_nm` from two widths, and a missing `precision_nm` from those of x and y."""
    if "sigma_nm" not in columns and {"sigma1_nm", "sigma2_nm"} <= columns.keys():
        columns["sigma_nm"] = np.sqrt(np.abs(columns["sigma1_nm"] * columns["sigma2_nm"]))
    if "precision_nm" not in columns and {"x_precision_nm", "y_precision_nm"} <= columns.keys():
        columns["precision_nm"] = np.hypot(columns["x_precision_nm"], columns["y_precision_nm"]) / math.sqrt(2)


def split_smap_widths(columns: Columns) -> None:
    """SMAP's PSFxnm is the first of two widths if PSFynm is set, and otherwise the only one."""
    if (sigma2_nm := columns.pop("sigma2_nm", None)) is not None and sigma2_nm.any() and "sigma_nm" in columns:
        columns |= {"sigma1_nm": columns.pop("sigma_nm"), "sigma2_nm": sigma2_nm}

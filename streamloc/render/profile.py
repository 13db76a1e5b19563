"""Histogram the localizations along a line or along z, and measure the FWHM of the highest peak."""

from typing import Any

import numpy as np

from streamloc.render.canvas import ROWS_PER_REQUEST
from streamloc.render.kernels import FRAME, Z
from streamloc.render.peak_width import BIN_COUNT, GroupedHistogram, measure_peak
from streamloc.render.raster import ShiftFunction
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.section import Line, Section
from streamloc.render.view_options import ViewOptions

PROFILE_POINT_COUNT = 512
PEAK_FIELDS = ("fwhm_nm", "fwhm_range_nm", "from_nm", "to_nm", "half")


def compute_line_profile(
    reconstruction: Reconstruction, line: Line, view_options: ViewOptions, shift: ShiftFunction
) -> dict[str, Any]:
    """Return the profile along `line` and the width of its highest peak. docs/http-api.md describes the fields.

    The profile uses the positions, not the rendered image, whose Gaussians would widen the peak. If `line` is a
    `Section`, the profile runs along z and its distances are z values.
    """
    start_nm, length_nm = (line.z_bottom_nm, line.size_nm[1]) if isinstance(line, Section) else (0, line.length_nm)
    query = reconstruction.query_region(line.compute_corners_nm(), view_options, shift)
    blocks = query.sample_blocks(np.arange(len(query.row_counts)), ROWS_PER_REQUEST)
    histogram, step_nm = GroupedHistogram(), length_nm / BIN_COUNT
    if isinstance(line, Section):
        reconstruction.require_z()
    for points, attributes in query.iter_points(blocks):
        indices, distances = line.select_band_points(points)
        values = attributes[Z, indices] if isinstance(line, Section) and query.has_z else distances
        histogram.add((values - start_nm) / step_nm, attributes[FRAME, indices], distances)
    counts, peak, status = measure_peak(histogram)
    stride = BIN_COUNT // PROFILE_POINT_COUNT
    counts = counts * stride * query.row_counts.sum() / max(query.row_counts[blocks].sum(), 1)
    profile = {
        "distance_nm": (start_nm + np.arange(stride // 2, BIN_COUNT, stride) * step_nm).tolist(),
        "counts": counts[stride // 2 :: stride].tolist(),
        "status": status,
    }
    if not peak:
        return profile | dict.fromkeys(PEAK_FIELDS)
    return profile | {
        "fwhm_nm": peak.fwhm * step_nm,
        "fwhm_range_nm": [limit * step_nm for limit in peak.fwhm_range],
        "from_nm": start_nm + peak.start * step_nm,
        "to_nm": start_nm + peak.stop * step_nm,
        "half": float(counts.max() / 2),
    }

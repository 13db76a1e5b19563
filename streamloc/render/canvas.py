"""The accumulated image of one view, cached between requests so that each request draws only new blocks."""

import threading
from dataclasses import dataclass

import numpy as np

from streamloc.render import colour_planes, kernels
from streamloc.render.kernels import Floats, Mask
from streamloc.render.points import Ints, RegionQuery
from streamloc.render.section import Section

ROWS_PER_REQUEST = 3_000_000
STALE_PIXELS = 0.25  # the canvas is redrawn if the drift of a drawn block changes by more than this
STALE_Z_NM = 4.0  # the same limit for z in a top view


@dataclass(frozen=True)
class Layout:
    left_nm: float
    top_nm: float
    pixel_nm: float
    shape: tuple[int, int]
    is_binned: bool  # True: a histogram; False: Gaussians of each point's precision
    colour_property: colour_planes.ColourProperty | None
    section: Section | None  # None for a top view


class Canvas:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sums = np.zeros((1 + colour_planes.PLANE_COUNTS[layout.colour_property], *layout.shape), np.float32)
        self._shifts_nm = np.empty((0, 2, 3))  # the drift with which each full block was drawn; NaN if not drawn
        stale_nm = STALE_PIXELS * layout.pixel_nm
        self._stale_nm = stale_nm, stale_nm, stale_nm if layout.section else STALE_Z_NM
        self._fiducial_sums: Floats | None = None  # the counts of the fiducials alone, once any are drawn
        self._lock = threading.Lock()

    def draw_increment(self, query: RegionQuery, max_rows: int) -> tuple[Floats, Floats | None, float, Mask | None]:
        """Draw about `max_rows` more rows of `query`, and return (density, colour plane, fraction of rows drawn, mask).

        The mask selects the pixels that a fiducial covers, and is None without fiducials.
        The density is in localizations per µm², scaled up to compensate for the rows that are not drawn yet.
        """
        full_count = len(query.row_counts) - 1
        with self._lock:
            if len(self._shifts_nm) > full_count:  # another viewer has already drawn a newer snapshot
                return Canvas(self._layout).draw_increment(query, max_rows)
            shifts = np.concatenate([self._shifts_nm, np.full((full_count - len(self._shifts_nm), 2, 3), np.nan)])
            if (abs(shifts - query.shifts_nm[:full_count]) > self._stale_nm).any():
                shifts[:], self._sums[:], self._fiducial_sums = np.nan, 0, None
            if query.has_fiducials and self._fiducial_sums is None:
                self._fiducial_sums = np.zeros_like(self._sums[:1])
            fiducial_sums = self._fiducial_sums
            blocks = query.sample_blocks(np.flatnonzero(np.isnan(shifts[:, 0, 0])), max_rows)
            self._draw_blocks(query, blocks, self._sums, fiducial_sums)
            shifts[blocks] = query.shifts_nm[blocks]
            self._shifts_nm, sums = shifts, self._sums.copy()
            fiducial_sums = None if fiducial_sums is None else fiducial_sums.copy()
        self._draw_blocks(query, np.array([full_count]), sums, fiducial_sums)
        undrawn_count = query.row_counts[:full_count][np.isnan(shifts[:, 0, 0])].sum()
        drawn_fraction = 1 - float(undrawn_count / max(query.row_counts.sum(), 1))
        if self._layout.is_binned:
            sums, fiducial_sums = _blur_planes(sums), None if fiducial_sums is None else _blur_planes(fiducial_sums)
        colour_plane = (
            colour_planes.compute_means(self._layout.colour_property, sums) if self._layout.colour_property else None
        )
        sums[0] *= np.float32(1e6 / self._layout.pixel_nm**2 / max(drawn_fraction, 1e-9))
        return sums[0], colour_plane, drawn_fraction, None if fiducial_sums is None else fiducial_sums[0] > 0

    def _draw_blocks(self, query: RegionQuery, blocks: Ints, sums: Floats, fiducial_sums: Floats | None) -> None:
        layout = self._layout
        for chunk in query.iter_points(blocks):
            points, attributes = layout.section.project_points(*chunk) if layout.section else chunk
            weights = colour_planes.compute_weights(layout.colour_property, attributes, len(points))
            self._draw_points(points, weights, sums)
            if fiducial_sums is not None:
                points = points[np.flatnonzero(attributes[kernels.IS_FIDUCIAL, : len(points)])]
                self._draw_points(points, colour_planes.compute_weights(None, attributes, len(points)), fiducial_sums)

    def _draw_points(self, points: Floats, weights: Floats, sums: Floats) -> None:
        layout = self._layout
        grid = layout.left_nm, layout.top_nm, layout.pixel_nm
        if layout.is_binned:
            kernels.bin_points(points, weights, *grid, sums)
        else:
            kernels.splat_points(points, weights, *grid, sums, np.empty(layout.shape[1], np.float32))


def _blur_planes(counts: Floats) -> Floats:
    result = np.empty_like(counts)
    for plane, blurred in zip(counts, result, strict=True):
        kernels.blur_counts(plane, blurred)
    return result

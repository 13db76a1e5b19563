"""The super-resolution image of a run, which can be rendered while localizations are being added."""

import math
import threading
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.render import kernels
from streamloc.render.canvas import ROWS_PER_REQUEST, Canvas, Layout
from streamloc.render.colour_planes import AZIMUTH_SPAN_DEG, ColourProperty
from streamloc.render.points import MAX_PRECISION_NM, PointStore, RegionQuery
from streamloc.render.raster import Raster, ShiftFunction, View, get_zero_shift
from streamloc.render.section import Section
from streamloc.render.view_options import SCALES, ViewOptions

MAX_SPLAT_POINTS = 300_000  # a view with more points is binned instead of splatted
MAX_SPLAT_PIXELS = 5e7  # pixel writes per view; above this, the pixel size is increased
CANVAS_CACHE_SIZE = 6
BAND_SAMPLE_ROWS = 100_000  # sample size for estimating the point count in a section's band
DEFAULT_VIEW_OPTIONS = ViewOptions()


@dataclass(frozen=True)
class RenderedImage(Raster):
    """A raster of localizations per µm²."""

    colour_plane: kernels.Floats | None = None  # each pixel's mean of the colour property
    drawn_fraction: float = 1.0  # fraction of the localizations that have been drawn
    fiducial_mask: kernels.Mask | None = None  # the pixels that automatic contrast ignores
    frame_span: tuple[int, int] = (0, 0)
    colour_span: tuple[float, float] = (0, 0)  # value range of the colour scale


class Reconstruction:
    """Thread-safe localization store and renderer. Drift and filters apply at render time, so they can change."""

    def __init__(self, width_nm: float, height_nm: float) -> None:
        self.width_nm = float(width_nm)
        self.height_nm = float(height_nm)
        self._points = PointStore(self.width_nm, self.height_nm)
        self._pending_tables: deque[Localizations] = deque()
        self._get_canvas = lru_cache(CANVAS_CACHE_SIZE)(lambda layout, *_: Canvas(layout))
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.apply_pending_updates())

    @property
    def has_z(self) -> bool:
        return self.apply_pending_updates().has_z

    def add(self, localizations: Localizations) -> None:
        """Queue `localizations` without blocking. Every reader first calls `apply_pending_updates`."""
        self._pending_tables.append(localizations)

    def apply_pending_updates(self) -> PointStore:
        """Add the queued tables to the store, and return a snapshot of it."""
        with self._lock:
            if tables := [self._pending_tables.popleft() for _ in range(len(self._pending_tables))]:
                self._points.add(Localizations.concatenate(tables))
            return self._points.take_snapshot()

    def build_histograms(
        self, shift: ShiftFunction = get_zero_shift, remove_fiducials: bool = False
    ) -> dict[str, dict[str, list[float]]]:
        points = self.apply_pending_updates()
        counts = points.code_counts[: 1 if remove_fiducials else 2].sum(axis=0)
        z_distribution = points.molecule_z_distribution if remove_fiducials else points.z_distribution
        histograms = {
            name: scale.build_histogram(row) for (name, scale), row in zip(SCALES.items(), counts, strict=True)
        }
        return histograms | {"z_nm": z_distribution.build_histogram(shift)}

    def require_z(self) -> None:
        """Raise `InputError` if the run has localizations but no z."""
        if len(points := self.apply_pending_updates()) and not points.has_z:
            raise InputError("this run has no z: analyze its frames with a PSF calibration")

    def query_region(self, corners_nm: NDArray[Any], view_options: ViewOptions, shift: ShiftFunction) -> RegionQuery:
        return RegionQuery(
            self.apply_pending_updates(), corners_nm, shift if view_options.drift else get_zero_shift, view_options
        )

    def render(
        self,
        view: View,
        view_options: ViewOptions = DEFAULT_VIEW_OPTIONS,
        shift: ShiftFunction = get_zero_shift,
        *,
        by: ColourProperty | None = None,
        section: Section | None = None,
        revision: int = 0,
    ) -> RenderedImage:
        """Render the part of `view` inside the field, in bounded time. Call again while `drawn_fraction` is below 1.

        The result has its own grid, coarser than the view's if that would be too slow or show only noise.
        The cached canvas is redrawn when `shift` changes visibly or when `revision` changes.
        `by` selects the colour property. With a `section`, the field is its side view.
        """
        if section or by in ("depth", "azimuth"):
            self.require_z()
        corner = np.array([view.left_nm, view.top_nm])
        margin = kernels.RADIUS_SIGMAS * max(MAX_PRECISION_NM["precision_nm"], view.pixel_nm)
        corners = np.array([corner - margin, corner + view.pixel_nm * np.array([view.width, view.height]) + margin])
        query = self.query_region(section.compute_corners_nm() if section else corners, view_options, shift)
        point_count = float(query.row_counts.sum())
        precision_nm, z_precision_nm = self._points.compute_rms_precisions_nm()
        if section:
            sampled_blocks = query.sample_blocks(np.arange(len(query.row_counts)), BAND_SAMPLE_ROWS)
            band_count = sum(
                len(section.select_band_points(points)[0]) for points, _ in query.iter_points(sampled_blocks)
            )
            point_count *= band_count / max(query.row_counts[sampled_blocks].sum(), 1)
            precision_nm = math.sqrt(precision_nm * max(z_precision_nm, precision_nm))
        # Binning a few imprecise localizations would make them look sharper than they are.
        is_binned = point_count > MAX_SPLAT_POINTS or precision_nm < kernels.MIN_SIGMA_PIXELS * view.pixel_nm
        min_pixel_nm = precision_nm * (
            0.5 if is_binned else 2 * kernels.RADIUS_SIGMAS * math.sqrt(point_count / MAX_SPLAT_PIXELS)
        )
        # Rounding up to a power of 2 keeps the grid stable while a run grows.
        pixel_nm = view.pixel_nm * 2.0 ** math.ceil(math.log2(max(min_pixel_nm / view.pixel_nm, 1)))
        rows, columns = view.find_visible_cells(
            pixel_nm, *(section.size_nm if section else (self.width_nm, self.height_nm))
        )
        grid = columns.start * pixel_nm, rows.start * pixel_nm, pixel_nm
        if not rows or not columns:
            return RenderedImage(*grid, np.zeros((0, 0), np.float32))
        if not query.has_z and (section or by != "time"):  # a 3D run that has no rows yet
            by, section = None, None
        layout = Layout(*grid, (len(rows), len(columns)), bool(is_binned), by, section)
        canvas = self._get_canvas(layout, view, view_options, revision)
        density, colour_plane, drawn_fraction, fiducial_mask = canvas.draw_increment(query, ROWS_PER_REQUEST)
        colour_span = self.compute_colour_span(by, view_options, shift)
        return RenderedImage(*grid, density, colour_plane, drawn_fraction, fiducial_mask, query.frame_span, colour_span)

    def compute_colour_span(
        self, by: ColourProperty | None, view_options: ViewOptions, shift: ShiftFunction
    ) -> tuple[float, float]:
        """Return the range of the property `by` that the hues should cover."""
        points = self.apply_pending_updates()
        if by != "depth" or not points.has_z:
            return AZIMUTH_SPAN_DEG if by == "azimuth" else points.compute_frame_span()
        z_distribution = points.molecule_z_distribution or points.z_distribution
        low, high = z_distribution.compute_span_nm(shift if view_options.drift else get_zero_shift)
        z_min, z_max = view_options.get_z_range()
        low, high = z_min if math.isfinite(z_min) else min(low, z_max - 10), z_max if math.isfinite(z_max) else high
        return low, max(high, low + (1 if math.isfinite(z_max) else 10))


def warm_up() -> None:
    """Compile or load the kernels, so that the first render does not wait for them."""
    (reconstruction := Reconstruction(100, 100)).add(
        Localizations({"frame": [0], "x_nm": [1], "y_nm": [1], "precision_nm": [5]})
    )
    for pixel_nm in (1, 100):
        reconstruction.render(View(left_nm=0, top_nm=0, pixel_nm=pixel_nm, width=1, height=1))

"""Resolve a viewer's `ViewOptions` against a run. Images, profiles, counts and downloads all start here."""

from collections.abc import Iterator

from streamloc.analysis import Drift, DriftTracker
from streamloc.analysis.fiducials import Fiducials, find_fiducials
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.export.selection import RowCounts, RowSelector
from streamloc.io.runs.batch import Batch
from streamloc.io.runs.completeness import CompletenessCheck
from streamloc.live.runs.display import Variant
from streamloc.live.runs.display_cache import MAX_VARIANT_ROWS
from streamloc.live.runs.run import Run
from streamloc.render.colour_planes import ColourProperty
from streamloc.render.palettes import PALETTES, ColourOptions
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.view_options import ViewOptions

LOAD_TIMEOUT_S = 0.05  # how long a request waits for a stored run to load


class RunQuery:
    """One request's view of `run`. `check` describes what its files lack, once the rows have been read."""

    def __init__(self, run: Run, view_options: ViewOptions) -> None:
        self.run, self.view_options = run, view_options
        self.check = CompletenessCheck(run.get_export_info())

    def select_reconstruction(self) -> tuple[Reconstruction, float]:
        """Return the reconstruction to render or profile, and the fraction of the run's rows that it has so far."""
        run, options = self.run, self.view_options
        display, row_count = run.get_display(), run.localization_count
        is_loaded = display.loaded.wait(LOAD_TIMEOUT_S)
        fraction = 1 if is_loaded else min(len(display.reconstruction) / max(row_count, 1), 0.99)
        has_final_marks = options.remove_fiducials and run.reader.closed.is_set() and row_count <= MAX_VARIANT_ROWS
        if not (options.merged or has_final_marks):
            return display.reconstruction, fraction
        variant = run.display_loader.get_variant(display, Variant(options.merged, has_final_marks), row_count)
        if run.info.state == "running":
            is_lagging = row_count - variant.source_row_count > row_count / 10 + 1000
        else:
            is_lagging = not variant.loaded.wait(LOAD_TIMEOUT_S)
        if is_lagging:
            fraction = min(fraction, variant.source_row_count / max(row_count, 1), 0.99)
        return variant.reconstruction, fraction

    def compute_colour_span(self, by: ColourProperty | None) -> tuple[float, float]:
        """Return the range of `by` that the hues cover. It is that of all rows, so only a z range changes it."""
        reconstruction = self.run.get_display().reconstruction
        return reconstruction.compute_colour_span(by, self.view_options, self.run.analysis_worker.drift.at)

    def resolve_colours(self, options: ColourOptions) -> ColourOptions:
        """Return `options` with the palette and colour range that the dashboard shows, unless it specifies them."""
        if options.palette and not PALETTES[options.palette].by:
            return options
        palette_name = options.get_palette_name(self.run.reconstruction.has_z)
        low, high = self.compute_colour_span(PALETTES[palette_name].by)
        defaults = {"palette": palette_name, "colour_min": low, "colour_max": high}
        return ColourOptions(**defaults | options.model_dump(exclude_none=True))

    def count_rows(self) -> RowCounts:
        """Return the counts of a download, by reading the run's files."""
        fiducials = self._find_fiducials() if self.view_options.remove_fiducials else None
        selector = RowSelector(self.view_options, self.run.analysis_worker.drift, fiducials)
        return selector.count_rows(self.iter_raw_tables())

    def build_selector(self) -> RowSelector:
        """Return the selector for a download, with the drift and the fiducials of all rows that are stored so far."""
        drift = self._refine_drift() if self.view_options.drift else Drift()
        return RowSelector(self.view_options, drift, self._find_fiducials())

    def iter_raw_tables(self) -> Iterator[Localizations]:
        """Yield the stored rows, and count them in `check`. Call it once."""
        return (batch.localizations for batch in self.check.count_batches(self._iter_batches()))

    def _iter_batches(self) -> Iterator[Batch]:
        """Yield the batches that are stored so far. Raise `InputError` if the files cannot be read."""
        directory = self.run.directory
        try:
            directory.stat()
            yield from self.run.reader.iter_snapshot()
        except OSError as error:
            raise InputError(
                f"the run's files in {directory} cannot be read ({error.strerror}): "
                "move them back if they were moved or renamed, and check that the drive is connected"
            ) from error

    def _find_fiducials(self) -> Fiducials:
        return self.run.analysis_worker.fiducials or find_fiducials(each.localizations for each in self._iter_batches())

    def _refine_drift(self) -> Drift:
        if (worker := self.run.analysis_worker).report["drift"]["refined"]:
            return worker.drift
        tracker = DriftTracker(self.run.drift_source)
        for batch in self._iter_batches():
            tracker.add(batch.localizations)
        return tracker.refined()

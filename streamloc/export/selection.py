"""Select the rows that `ViewOptions` describes from a run's raw tables. Counts and exports share this sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from streamloc.analysis.blinks import iter_merged_blinks
from streamloc.analysis.drift.curve import Drift
from streamloc.analysis.fiducials import Fiducials
from streamloc.core.localizations import Localizations
from streamloc.render.view_options import ViewOptions


@dataclass(frozen=True)
class RowCounts:
    """Counts of localizations, or of blinks if they are merged. Removed fiducials are in neither."""

    selected: int = 0  # pass the filters
    total: int = 0


class RowSelector:
    """Marks `fiducials`, merges blinks, subtracts `drift`, removes fiducials and filters, as `view_options` specifies.

    Blinks are linked in raw coordinates, so they are the same for any drift estimate.
    If `fiducials` is None, the tables keep their own marks.
    """

    def __init__(self, view_options: ViewOptions, drift: Drift, fiducials: Fiducials | None = None) -> None:
        self.view_options, self.fiducials = view_options, fiducials
        self.drift = drift if view_options.drift else Drift()
        self.counts = RowCounts()  # of the latest `iter_tables`, so far

    def iter_tables(self, raw_tables: Iterable[Localizations]) -> Iterator[Localizations]:
        """Yield the selected rows of `raw_tables`, which must be in frame order."""
        self.counts, options = RowCounts(), self.view_options
        tables = map(self.fiducials.mark_rows, raw_tables) if self.fiducials else raw_tables
        for table in iter_merged_blinks(tables) if options.merged else tables:
            candidates = self.drift.apply(table.select_molecules() if options.remove_fiducials else table)
            selected = options.filter_table(candidates)
            self.counts = RowCounts(self.counts.selected + len(selected), self.counts.total + len(candidates))
            yield selected

    def count_rows(self, raw_tables: Iterable[Localizations]) -> RowCounts:
        for _ in self.iter_tables(raw_tables):
            pass
        return self.counts

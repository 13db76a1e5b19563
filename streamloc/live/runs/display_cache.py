"""Cache the displays of recently viewed runs, and rebuild the others from their stored localizations."""

import logging
import threading
import weakref
from collections.abc import Iterator
from functools import partial

from streamloc.analysis import Drift
from streamloc.analysis.fiducials import find_fiducials
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.export.selection import RowSelector
from streamloc.io.runs.info import RunInfo
from streamloc.live.runs.batch_reader import BatchReader
from streamloc.live.runs.display import Display, Variant, VariantReconstruction
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.view_options import ViewOptions

MAX_CACHED_DISPLAYS = 3  # in addition to those of open runs
MAX_CACHED_ROWS = 100_000_000  # total over the cached displays; the latest is retained even if it exceeds this
MAX_VARIANT_ROWS = 40_000_000  # largest run that gets further reconstructions, such as that of its merged blinks

log = logging.getLogger(__name__)


class DisplayCache:
    """A least-recently-used cache, limited by the number of displays and by their total rows."""

    def __init__(self) -> None:
        self._row_counts: dict[Display, int] = {}
        self._lock = threading.Lock()

    def put(self, display: Display, row_count: int) -> None:
        with self._lock:
            self._row_counts.pop(display, None)
            self._row_counts[display] = row_count * (1 + len(display.variants))
            while len(cached := self._row_counts) > MAX_CACHED_DISPLAYS or (
                len(cached) > 1 and sum(cached.values()) > MAX_CACHED_ROWS
            ):
                del cached[next(iter(cached))]


class DisplayLoader:
    """References one run's display weakly, and rebuilds it once both the collector and the cache have dropped it."""

    def __init__(self, info: RunInfo, reader: BatchReader, cache: DisplayCache) -> None:
        self._size_nm, self._reader, self._cache = info.size_nm, reader, cache
        self._display: weakref.ref[Display] | None = None
        self._lock = threading.Lock()

    def get_loaded_display(self) -> Display | None:
        return self._display() if self._display else None

    def get_display(self, row_count: int) -> Display:
        with self._lock:
            display = self.get_loaded_display() or Display(Reconstruction(*self._size_nm))
            self._cache.put(display, row_count)
            if display is not self.get_loaded_display():
                self._display = weakref.ref(display)
                if self._reader.closed.is_set():  # the collector fills the display of an open run
                    self._reader.start_thread(partial(self._load_localizations, self._display, display.loaded))
            return display

    def get_variant(self, display: Display, variant: Variant, row_count: int) -> VariantReconstruction:
        """Return the reconstruction of `variant`. The first call starts the thread that fills it."""
        if row_count > MAX_VARIANT_ROWS:
            raise InputError(f"merged blinks are shown up to {MAX_VARIANT_ROWS:,} localizations: download them instead")
        with self._lock:
            if variant not in display.variants:
                display.variants = display.variants | {variant: VariantReconstruction(Reconstruction(*self._size_nm))}
                self._reader.start_thread(partial(self._load_variant, weakref.ref(display), variant))
            return display.variants[variant]

    def _iter_marked_tables(self) -> Iterator[Localizations]:
        """Yield the run's tables with their stored marks. A run of format 1 has none, so they are computed first."""
        fiducials = None
        for batch in self._reader.iter_batches():
            if "fiducial" in batch.localizations:
                yield batch.localizations
            else:
                fiducials = fiducials or find_fiducials(each.localizations for each in self._reader.iter_snapshot())
                yield fiducials.mark_rows(batch.localizations)

    def _load_localizations(self, display_ref: weakref.ref[Display], loaded: threading.Event) -> None:
        try:
            for table in self._iter_marked_tables():
                if not (display := display_ref()):
                    return
                display.widefield.add_fiducials(table["x_nm"][table.is_fiducial], table["y_nm"][table.is_fiducial])
                display.reconstruction.add(table)
                display.reconstruction.apply_pending_updates()
                del display
        except OSError as error:
            self._display = None  # so that the next request reads the run again
            log.warning("cannot read the localizations of a run: %s", error)
        finally:
            loaded.set()

    def _load_variant(self, display_ref: weakref.ref[Display], variant: Variant) -> None:
        row_count = 0

        def iter_counted_tables() -> Iterator[Localizations]:
            nonlocal row_count
            for table in self._iter_marked_tables():
                row_count += len(table)
                yield table

        try:
            stored_tables = (batch.localizations for batch in self._reader.iter_snapshot())
            fiducials = find_fiducials(stored_tables) if variant.has_final_marks else None
            selector = RowSelector(ViewOptions(merged=variant.merged), Drift(), fiducials)
            for table in selector.iter_tables(iter_counted_tables()):
                if not (display := display_ref()):
                    return
                if row_count > MAX_VARIANT_ROWS:
                    return self._discard_variant(display, variant)
                target = display.variants[variant]
                target.reconstruction.add(Localizations(table.columns | {"frame": table.middle_frames}))
                target.reconstruction.apply_pending_updates()
                target.source_row_count = row_count
                del display, target
        except OSError as error:
            log.warning("cannot read the localizations of a run: %s", error)
            if display := display_ref():
                self._discard_variant(display, variant)  # so that the next request reads the run again
        else:
            if display := display_ref():
                display.variants[variant].loaded.set()

    def _discard_variant(self, display: Display, variant: Variant) -> None:
        with self._lock:
            display.variants = {key: value for key, value in display.variants.items() if key != variant}

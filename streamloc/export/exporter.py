"""Export raw localizations as tables and images, for the `localize` and `export` commands and the server."""

import os
import pickle
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from streamloc.analysis.drift.curve import Drift
from streamloc.analysis.drift.tracker import DriftTracker
from streamloc.analysis.fiducials import Fiducials, FiducialTracker
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.export.drift_files import (
    BEADS_SUFFIX,
    DRIFT_SUFFIX,
    read_drift_curve,
    write_bead_tracks,
    write_drift_curve,
)
from streamloc.export.images import IMAGE_SUFFIXES, compute_output_grid, write_image
from streamloc.export.options import ExportOptions
from streamloc.export.selection import RowSelector
from streamloc.io.output import check_output, translate_write_errors
from streamloc.io.reading import translate_read_errors
from streamloc.io.runs.completeness import CompletenessCheck
from streamloc.io.runs.info import RESUME_FIELDS
from streamloc.io.runs.reader import StoredRun, read_batches
from streamloc.io.tables import FORMATS, TableInfo, iter_blocks, list_table_files, write_table


@dataclass(frozen=True)
class ExportResult:
    row_count: int
    unfiltered_row_count: int  # after merging, and without removed fiducials
    drift: Drift | None  # None if drift correction was disabled
    files: list[Path]  # including sidecars
    fiducials: str  # a summary
    warnings: tuple[str, ...]  # as recorded in the files


def list_output_files(outputs: Sequence[Path], info: TableInfo | None, options: ExportOptions) -> list[Path]:
    """Return every file that exporting `outputs` creates, including sidecars.

    Raise `InputError` if one has an unsupported format, or is an image that is too large for the field in `info`.
    """
    files = []
    for path in outputs:
        if path.suffix.lower() in IMAGE_SUFFIXES:
            if info:
                compute_output_grid(path, info, options)
            files.append(path)
        elif path.name.lower().endswith((DRIFT_SUFFIX, BEADS_SUFFIX)):
            if path.name.lower().endswith(DRIFT_SUFFIX) and not options.drift:
                raise InputError(f"{path} needs the drift, which --no-drift does not measure: omit one of them")
            files.append(path)
        elif path.suffix.lower() in FORMATS:
            files += list_table_files(path)
        else:
            suffixes = ", ".join([*reversed(FORMATS), *IMAGE_SUFFIXES, DRIFT_SUFFIX, BEADS_SUFFIX])
            raise InputError(f"{path} has an unsupported output format: end its name in {suffixes}")
    return files


def check_outputs(files: Sequence[Path], overwrite: bool, inputs: Collection[Path] = ()) -> None:
    """Raise `StreamlocError` if one of `files` is unwritable, duplicated, or one of `inputs`."""
    check_distinct_paths(files)
    for file in files:
        check_output(file, overwrite=overwrite, inputs=inputs)


def check_distinct_paths(files: Iterable[Path], advice: str = "give each output a unique name") -> None:
    seen = set()
    for file in files:
        if (name := os.path.realpath(file).casefold()) in seen:  # case-insensitive, as on Windows
            raise InputError(f"{file} would be written twice: {advice}")
        seen.add(name)


def export_localizations(
    batches: Iterable[Localizations],
    info: TableInfo,
    outputs: Sequence[Path],
    options: ExportOptions | None = None,
    *,
    has_final_marks: bool = False,
    get_final_info: Callable[[], TableInfo] | None = None,
    inputs: Collection[Path] = (),
    table_offset_nm: tuple[float, float] = (0, 0),
    warn: Callable[[str], None] = warnings.warn,
) -> ExportResult:
    """Write `batches`, which are uncorrected and in frame order, to each of `outputs`. The suffix selects the format.

    Drift and fiducials are known only after the last row, so rows are spooled to a temporary file in the first output's
    directory. The `fiducial` column is decided again from all rows, unless `has_final_marks`. `get_final_info`
    is called after the last batch, and its result replaces `info`. `table_offset_nm` is subtracted from x and y in
    tables, but not in images. No output may replace one of `inputs`. `warn` receives each warning.
    """
    options = options or ExportOptions()
    if not (files := list_output_files(outputs, info, options)):
        raise InputError("there is no output: pass at least one file name")
    check_outputs(files, options.overwrite, [*inputs, *options.list_input_files()])
    saved_drift = read_drift_curve(options.drift_curve) if options.drift_curve else None
    needs_beads = any(path.name.lower().endswith(BEADS_SUFFIX) for path in outputs)
    measures_drift = options.drift and not saved_drift
    tracker = DriftTracker(options.drift_source) if measures_drift or needs_beads else None
    fiducial_tracker = None if has_final_marks else FiducialTracker()
    frame_count, column_names = 0, dict[str, Any]()

    def iter_tracked_batches() -> Iterator[Localizations]:
        nonlocal frame_count
        for batch in batches:
            if len(batch):
                frame_count = max(frame_count, int(batch["frame"].max()) + 1)
            if tracker:
                tracker.add(batch)
            yield batch

    with translate_write_errors(outputs[0]), tempfile.TemporaryFile(dir=outputs[0].parent) as spool:
        for block in iter_blocks(iter_tracked_batches()):
            if fiducial_tracker:
                fiducial_tracker.add(block)
            column_names |= dict.fromkeys(block.columns)  # a settings change during the run may add columns
            pickle.dump(block.columns, spool, pickle.HIGHEST_PROTOCOL)
        drift = tracker.refined() if tracker and measures_drift else saved_drift
        if drift and drift.lost:
            warn(f"drift: {drift}")
        if saved_drift and frame_count - 1 > saved_drift.frames[-1]:
            warn(
                f"{options.drift_curve} ends at frame {saved_drift.frames[-1]:,.0f}, but the rows continue to "
                f"{frame_count - 1:,}: its last shift is used for them"
            )
        info = get_final_info() if get_final_info else info
        info = info.model_copy(update={"frames": max(info.frames, frame_count), "drift": str(drift or info.drift)})
        fiducials = fiducial_tracker.find_fiducials() if fiducial_tracker else None
        if fiducials:
            info = info.model_copy(update={"fiducials": describe_fiducials(fiducials, options.remove_fiducials)})
        if selection := options.describe_selection():
            info = info.model_copy(update={"source": info.source | {"look": selection}})
        selector, has_counts = RowSelector(options, drift or Drift(), fiducials), False

        def iter_output_tables() -> Iterator[Localizations]:
            return selector.iter_tables(_read_spool(spool, column_names))

        for path in outputs:
            if path.name.lower().endswith(DRIFT_SUFFIX):
                write_drift_curve(path, selector.drift, info.frames, options.overwrite)
                if not (saved_drift or selector.drift.is_complete or selector.drift.lost):
                    warn(f"{path} has zeros where the drift is unknown: {drift}")
            elif tracker and path.name.lower().endswith(BEADS_SUFFIX):
                write_bead_tracks(path, tracks := tracker.find_bead_tracks(), table_offset_nm, options.overwrite)
                if not tracks:
                    warn(f"{path} has no rows: no bead stays on for most of the frames")
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                write_image(path, iter_output_tables, info, options)
                has_counts = True
            else:
                tables = (table.translate(-table_offset_nm[0], -table_offset_nm[1]) for table in iter_output_tables())
                write_table(path, tables, info, overwrite=options.overwrite, warn=warn)
                has_counts = True
        counts = selector.counts if has_counts else selector.count_rows(_read_spool(spool, column_names))
    if counts.total and not counts.selected:
        warn(f"none of the {counts.total:,} rows passes the filters: check that the table has values in those columns")
    return ExportResult(counts.selected, counts.total, drift, files, info.fiducials, info.warnings)


def describe_fiducials(fiducials: Fiducials, are_removed: bool) -> str:
    if not fiducials.count:
        return "none found"
    return f"{fiducials.count:,} found, and {'removed' if are_removed else 'marked in the column fiducial'}"


def describe_run(check: CompletenessCheck) -> TableInfo:
    """Return the metadata of a run's export. Its counts and warnings are final once `check` has counted all batches."""
    info = check.get_counted_info()
    excluded_fields = {"camera", "settings", "psf", "width", "height", *RESUME_FIELDS}
    return TableInfo(
        source={"run": info.model_dump(mode="json", exclude=excluded_fields)},
        width=info.field_shape[1],
        height=info.field_shape[0],
        frames=info.frames_offered,
        camera=info.camera,
        settings=info.settings,
        psf=info.psf,
        warnings=check.list_warnings(),
    )


def export_run(run: StoredRun, outputs: Sequence[Path], options: ExportOptions | None = None) -> ExportResult:
    """Export `run`. If it is still in progress, export the rows stored so far."""
    check = CompletenessCheck(run.info)

    def iter_batches() -> Iterator[Localizations]:
        with translate_read_errors(run.directory):
            yield from (batch.localizations for batch in check.count_batches(read_batches(run.directory)))

    return export_localizations(
        iter_batches(),
        describe_run(check),
        outputs,
        options,
        get_final_info=lambda: describe_run(check),
        table_offset_nm=run.info.import_shift_nm,
    )


def _read_spool(spool: IO[bytes], column_names: Collection[str]) -> Iterator[Localizations]:
    end = spool.seek(0, os.SEEK_END)
    spool.seek(0)
    while spool.tell() < end:
        columns = Localizations(pickle.load(spool)).with_columns(column_names).columns
        yield Localizations({name: columns[name] for name in column_names})

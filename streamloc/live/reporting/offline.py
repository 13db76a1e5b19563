"""Analyze a table or a stored run without a server. A table is imported as a temporary run, as the dashboard does."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from streamloc.analysis import Drift, DriftSource
from streamloc.core.errors import InputError, StreamlocError
from streamloc.core.localizations import TableLike
from streamloc.export.drift_files import DRIFT_SUFFIX, write_drift_curve
from streamloc.export.exporter import check_outputs
from streamloc.export.functions import FilePath, list_paths
from streamloc.export.provenance import decode_file_name
from streamloc.export.table_source import complete_columns, list_source_files, read_source_contents
from streamloc.io.batch_summary import SummaryRow
from streamloc.io.output import create_file_atomically, translate_write_errors
from streamloc.io.runs.reader import StoredRun, open_run
from streamloc.io.tables.column_mapping import ColumnMappingLike
from streamloc.io.tables.info import TableContents
from streamloc.live.monitoring.reports import Report
from streamloc.live.runs.archived_run import ArchivedRun
from streamloc.live.runs.batch_reader import LoadMonitor
from streamloc.live.runs.display_cache import DisplayCache
from streamloc.live.runs.query import RunQuery
from streamloc.live.runs.table_import import import_contents
from streamloc.render.palettes import ColourOptions
from streamloc.render.view_options import ViewOptions

OUTPUT_SUFFIXES = (".html", ".json", DRIFT_SUFFIX)


@dataclass(frozen=True)
class TableAnalysis:
    summary: SummaryRow  # the main numbers; None for one that could not be measured
    drift: Drift = field(repr=False)
    report: Report = field(repr=False)  # with all curves, as `GET /api/runs/ID/analysis` returns it


def analyze_table(
    source: TableLike | StoredRun | FilePath,
    outputs: FilePath | Sequence[FilePath] = (),
    *,
    drift_source: DriftSource = "auto",
    pixel_size_nm: float | None = None,
    columns: ColumnMappingLike | None = None,
    overwrite: bool = False,
) -> TableAnalysis:
    """Measure the drift, NeNA and FRC of `source`: an unmerged table, its file, or a run or its directory.

    Each of `outputs` is the report (.html), all results (.json), or the drift curve (.drift.csv).
    `pixel_size_nm` and `columns` are as in `read_table`.
    """
    if drift_source not in get_args(DriftSource):
        raise InputError(f"drift_source must be one of {', '.join(get_args(DriftSource))}, not {drift_source!r}")
    check_output_formats(paths := list_paths(outputs))
    source = source.directory if isinstance(source, StoredRun) else source
    check_outputs(paths, overwrite, list_source_files(Path(source)) if isinstance(source, str | os.PathLike) else ())
    with _open_as_run(source, pixel_size_nm, columns) as stored_run, ExitStack() as cleanup:
        run = ArchivedRun(stored_run, DisplayCache(), LoadMonitor(), drift_source)
        cleanup.callback(run.reader.join)  # Windows cannot delete the temporary run while it is being read
        cleanup.callback(run.reader.stop)
        while not run.analysis_worker.done.wait(0.2):  # an untimed wait ignores Ctrl-C on Windows
            pass
        run.reader.join()  # for the totals and the history
        if (report := run.get_analysis())["error"]:
            raise StreamlocError(report["error"])
        drift = run.analysis_worker.drift
        messages = [*run.info.source.get("warnings", ())] if run.info.kind == "table" else _list_run_warnings(run)
        for message in messages:
            warnings.warn(f"{run.info.name}: {message}", stacklevel=2)
        summary = _build_summary(report, run.localization_count) | {"warnings": "; ".join(messages)}
        for path in paths:
            if path.name.lower().endswith(DRIFT_SUFFIX):
                write_drift_curve(path, drift, max(run.info.frames_offered, int(drift.frames[-1]) + 1), overwrite)
                continue
            is_html = path.suffix.lower() == ".html"
            text = _build_html(run) if is_html else json.dumps({"summary": summary} | report, indent=1)
            with create_file_atomically(path, overwrite=overwrite) as file:
                file.write(text.encode())
    return TableAnalysis(summary, drift, report)


def check_output_formats(paths: Sequence[Path]) -> None:
    for path in paths:
        if not path.name.lower().endswith(OUTPUT_SUFFIXES):
            raise InputError(f"{path} has an unsupported output format: end its name in {', '.join(OUTPUT_SUFFIXES)}")


@contextmanager
def _open_as_run(
    source: TableLike | FilePath, pixel_size_nm: float | None, columns: ColumnMappingLike | None
) -> Iterator[StoredRun]:
    if not isinstance(source, str | os.PathLike):
        contents, name = TableContents(complete_columns(source).columns), "the table"
    elif (path := Path(source)).is_dir():
        yield open_run(path)
        return
    else:
        contents, name = read_source_contents(path, pixel_size_nm, columns), decode_file_name(path)
    with tempfile.TemporaryDirectory(prefix="streamloc-analysis-") as directory:
        with translate_write_errors(Path(directory)):
            import_contents(contents, Path(directory), name, pixel_size_nm)
        del contents  # releases its memory
        yield open_run(*Path(directory).iterdir())


def _list_run_warnings(run: ArchivedRun) -> list[str]:
    query = RunQuery(run, ViewOptions())
    for _ in query.iter_raw_tables():
        pass
    return list(query.check.list_warnings())


def _build_html(run: ArchivedRun) -> str:
    from streamloc.live.reporting.report import build_report  # matplotlib is slow to load

    query = RunQuery(run, ViewOptions())
    selector = query.build_selector()
    tables = selector.iter_tables(query.iter_raw_tables())
    return build_report(run, query.view_options, selector.drift, tables, query.check, ColourOptions())


def _build_summary(report: Report, row_count: int) -> SummaryRow:
    nena, frc, blinks, fiducials = (report[name] or {} for name in ("nena", "frc", "blinks", "fiducials"))
    drift = report["drift"]
    return {
        "frames": report["frames"],
        "rows": row_count,
        "blinks": blinks.get("count"),
        "photons_per_blink": blinks.get("photons"),
        "fiducials": fiducials.get("count"),
        "nena_nm": nena.get("precision_nm"),
        "nena_z_nm": nena.get("z_precision_nm"),
        "frc_nm": frc.get("resolution_nm"),
        "drift_nm": None if drift["error_nm"] is None else drift["largest_nm"],
        "drift_error_nm": drift["error_nm"],
        "drift": drift["text"],
    }

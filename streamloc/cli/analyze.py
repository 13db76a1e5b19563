"""`streamloc analyze`: measure the drift, precision and resolution of tables or runs, and write their reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from streamloc.analysis import DriftSource
from streamloc.cli.batch import Batch, Job
from streamloc.cli.console import print_fields
from streamloc.cli.options import SummaryFile
from streamloc.cli.paths import resolve_templates
from streamloc.cli.table_inputs import ColumnFlags, Sources, TablePixelSize, expand_outputs, plan_jobs
from streamloc.core.evidence import NOT_ENOUGH_DATA
from streamloc.export.options import ExportOptions
from streamloc.io.batch_summary import SummaryRow
from streamloc.io.tables.column_mapping import ColumnMapping
from streamloc.live.reporting.methods import format_precision, format_resolution
from streamloc.live.reporting.offline import TableAnalysis, analyze_table, check_output_formats

DEFAULT_NAMES = ("{table}_report.html", "{table}_analysis.json")
_FIELDS = ExportOptions.model_fields

AnalysisOutputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="The report (.html), all results (.json), a .drift.csv, or a directory/ for the first two. May be "
        "repeated  [default: the current directory]",
    ),
]


def analyze(
    sources: Sources,
    outputs: AnalysisOutputs = None,
    drift_source: Annotated[DriftSource, typer.Option(help=_FIELDS["drift_source"].description)] = "auto",
    pixel_size_nm: TablePixelSize = None,
    column_flags: ColumnFlags = None,
    summary: SummaryFile = None,
    overwrite: Annotated[bool, typer.Option(help=_FIELDS["overwrite"].description)] = False,
) -> None:
    """Measure the drift, precision (NeNA) and resolution (FRC) of unmerged tables or runs, and write their reports."""
    templates = resolve_templates(outputs or ["."], *DEFAULT_NAMES)
    columns = ColumnMapping.parse_assignments(column_flags or ())

    def plan_job(source: Path, inputs: list[Path]) -> Job:
        check_output_formats(paths := expand_outputs(source, templates))

        def run_job(overwrite: bool) -> SummaryRow:
            analysis = analyze_table(
                source,
                paths,
                drift_source=drift_source,
                pixel_size_nm=pixel_size_nm,
                columns=columns,
                overwrite=overwrite,
            )
            _print_analysis(analysis, paths)
            return analysis.summary

        return Job(str(source), inputs, paths, [drift_source, pixel_size_nm, columns], run_job)

    batch = Batch("analyze", "table", templates, summary, overwrite, has_default_outputs=not outputs)
    batch.run_jobs(plan_jobs(sources, plan_job))


def _print_analysis(analysis: TableAnalysis, paths: Sequence[Path]) -> None:
    summary, nena, frc = analysis.summary, analysis.report["nena"], analysis.report["frc"]
    print_fields(
        {
            "Rows": f"{summary['rows']:,} in {summary['frames']:,} frames, from {summary['blinks'] or 0:,} blinks",
            "Beads": f"{summary['fiducials'] or 0:,}",
            "Drift": str(summary["drift"]),
            "NeNA": format_precision(nena) if nena else NOT_ENOUGH_DATA,
            "FRC": format_resolution(frc) if summary["frc_nm"] else NOT_ENOUGH_DATA,
            "Wrote": ", ".join(map(str, paths)),
        }
    )

"""`streamloc export`: correct, merge and filter runs or tables, and write them as tables and images."""

from collections.abc import Sequence
from pathlib import Path

from streamloc.cli.batch import Batch, Job
from streamloc.cli.console import print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import Outputs, SummaryFile
from streamloc.cli.paths import resolve_templates
from streamloc.cli.table_inputs import ColumnFlags, Sources, TablePixelSize, expand_outputs, plan_jobs
from streamloc.export.exporter import ExportResult, list_output_files
from streamloc.export.functions import export_table
from streamloc.export.options import ExportOptions
from streamloc.io.batch_summary import SummaryRow
from streamloc.io.tables.column_mapping import ColumnMapping


@expand_model_flags
def export(
    sources: Sources,
    outputs: Outputs,
    options: ExportOptions,
    pixel_size_nm: TablePixelSize = None,
    column_flags: ColumnFlags = None,
    summary: SummaryFile = None,
) -> None:
    """Correct the drift of runs or tables, merge and filter their rows, and write them. The input is not changed."""
    templates, columns = resolve_templates(outputs, "{table}.csv"), ColumnMapping.parse_assignments(column_flags or ())
    keywords = options.model_dump(exclude={"overwrite"})
    keywords.update(pixel_size_nm=pixel_size_nm, columns=columns)

    def plan_job(source: Path, inputs: list[Path]) -> Job:
        paths = expand_outputs(source, templates)

        def run_job(overwrite: bool) -> SummaryRow:
            print_export_summary(result := export_table(source, paths, overwrite=overwrite, **keywords), paths)
            return build_summary_row(result)

        files = list_output_files(paths, None, options)
        return Job(str(source), [*inputs, *options.list_input_files()], files, keywords, run_job)

    Batch("export", "table", templates, summary, options.overwrite).run_jobs(plan_jobs(sources, plan_job))


def print_export_summary(result: ExportResult, outputs: Sequence[Path], drift_text: str = "") -> None:
    print_line(f"Wrote {result.row_count:,} localizations to {', '.join(map(str, outputs))}")
    if removed_count := result.unfiltered_row_count - result.row_count:
        print_line(f"Filters:  removed {removed_count:,} of {result.unfiltered_row_count:,} rows")
    print_line(f"Drift:    {drift_text or result.drift or 'not corrected, as asked'}")
    print_line(f"Beads:    {result.fiducials}")
    for warning in result.warnings:
        print_line(f"Warning: {warning}", err=True)


def build_summary_row(result: ExportResult) -> SummaryRow:
    return {
        "rows": result.row_count,
        "rows_before_filters": result.unfiltered_row_count,
        "drift": str(result.drift or "not corrected"),
        "fiducials": result.fiducials,
        "warnings": "; ".join(result.warnings),
    }

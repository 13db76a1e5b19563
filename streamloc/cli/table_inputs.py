"""The arguments of the commands that take tables or runs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from streamloc.cli.batch import SUMMARY_SUFFIX, InvalidInput, Job
from streamloc.cli.paths import expand_wildcards, substitute_names
from streamloc.core.errors import StreamlocError
from streamloc.export.drift_files import BEADS_SUFFIX, DRIFT_SUFFIX
from streamloc.export.table_source import list_source_files

Sources = Annotated[
    list[Path],
    typer.Argument(
        metavar="TABLE",
        help="Tables, or runs' directories. With several, put {table} in --output, or make it a directory",
    ),
]
TablePixelSize = Annotated[
    float | None, typer.Option("--pixel-size", metavar="NM", help="For a table in pixels that does not record it")
]
ColumnFlags = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME=HEADING[:UNIT]", help="A column of any CSV, such as x=pos_x:um. Repeat it for each"
    ),
]


def _list_sources(arguments: Sequence[Path]) -> list[Path]:
    """Expand `arguments`. Among several, omit summaries, drift curves and bead tracks, which `*.csv` also matches."""
    paths = expand_wildcards(arguments)
    return [path for path in paths if not path.name.endswith((SUMMARY_SUFFIX, DRIFT_SUFFIX, BEADS_SUFFIX))] or paths


def plan_jobs(arguments: Sequence[Path], plan_job: Callable[[Path, list[Path]], Job]) -> list[Job | InvalidInput]:
    """Call `plan_job` with each source in `arguments` and its files."""
    entries: list[Job | InvalidInput] = []
    for path in _list_sources(arguments):
        try:
            entries.append(plan_job(path, list_source_files(path)))
        except StreamlocError as error:
            entries.append(InvalidInput(str(path), error))
    return entries


def expand_outputs(source: Path, templates: Sequence[str]) -> list[Path]:
    source = source.resolve()
    names = {
        "table": source.name if source.is_dir() else source.stem.removesuffix(".smap"),
        "folder": source.parent.name,
    }
    return [substitute_names(template, names) for template in templates]

"""Flags and helpers that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from streamloc.cli.console import print_line

MovieFile = Annotated[Path, typer.Argument(metavar="MOVIE", help="A movie's file or directory")]
Outputs = Annotated[
    list[str],  # a `Path` would lose the trailing slash of a new directory
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .csv (ThunderSTORM), .hdf5 (Picasso), .smap.csv or .parquet; an image: .png, .tif, .colour.tif or "
        ".stack.tif; a .drift.csv or .beads.csv; or a directory/. May be repeated",
    ),
]
SummaryFile = Annotated[
    Path | None,
    typer.Option(
        "--summary", metavar="FILE", help="A batch's summary CSV; COMMAND_summary.csv beside the outputs if not given"
    ),
]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Analysis threads; chosen from the CPU count if not given")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Dask cluster: tcp://127.0.0.1:PORT or tls://HOST:PORT")
]
KeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Key from `streamloc keys`, for a server on another computer")
]
KeysDirectory = Annotated[
    Path | None,
    typer.Option("--keys", metavar="DIR", help="The analyzer's keys, if not in the user's data directory"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON")]

Corner = Annotated[
    tuple[int, int] | None,
    typer.Option("--corner", metavar="X Y", help="Origin of the frames on the chip, if their metadata lacks it"),
]


def print_compile_notice() -> None:
    from streamloc.simd.cache import is_cache_empty

    if is_cache_empty():
        print_line("Compiling for this computer. It takes about half a minute, the first time only.", err=True)

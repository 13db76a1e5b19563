"""The `streamloc` command. To add a subcommand, define a function or Typer `NAME` in `NAME.py`, and extend COMMANDS."""

import gc
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Annotated

import typer

from streamloc.cli.command import StrictCommand
from streamloc.cli.console import EscapingFormatter, print_line
from streamloc.cli.signals import unwind_on_termination
from streamloc.core.errors import StreamlocError

# The summaries are defined here so that `streamloc --help` imports no command module.
COMMANDS: dict[str, str] = {
    "demo": "Watch a simulated microscope in the browser.",
    "localize": "Localize saved movies, and write tables or images.",
    "export": "Filter a run or a table, and write it as tables or images.",
    "analyze": "Measure a table's drift, precision and resolution.",
    "deconvolve": "Reconstruct a movie that is too dense to localize.",
    "calibrate": "Calibrate a camera, or the PSF from beads.",
    "simulate": "Simulate a movie or a bead stack, with its ground truth.",
    "crlb": "Compute the precision limit (CRLB) for an emitter and a camera.",
    "evaluate": "Score any program's table against the ground truth.",
    "serve": "Analyze frames as a camera sends them, with a dashboard.",
    "keys": "Create or revoke keys for microscopes on other computers.",
    "replay": "Send a saved movie to the server, as a camera would.",
    "watch": "Send Micro-Manager's files to the server as they are written.",
    "bridge": "Run a Micro-Manager camera without the GUI, and send its frames.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). Exit with 1 on a `StreamlocError`, 2 on a usage error."""
    argv = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a Windows pipe cannot encode every file name, or σ
    if logging.lastResort:  # prints the warnings and errors of a command that configures no handler
        logging.lastResort.setFormatter(EscapingFormatter())
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            with _suspend_gc() if arguments is None else nullcontext():
                application = _build_app(selected_commands=argv[:1])
            with unwind_on_termination() if arguments is None else nullcontext():
                application(argv, prog_name="streamloc")
        except StreamlocError as error:
            print_line(f"Error: {error}", err=True)
            sys.exit(1)


@contextmanager
def _suspend_gc() -> Iterator[None]:
    """Disable garbage collection within the block, then freeze all objects so that later collections skip them.

    Imports create no garbage, and scanning their objects (also at exit) takes a quarter of a small job's time.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _build_app(selected_commands: list[str]) -> typer.Typer:
    # Rich's help panels would double the start-up time.
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_declare_global_options)
    for name, summary in COMMANDS.items():
        command = (
            getattr(import_module(f"{__name__}.{name}"), name)
            if name in selected_commands
            else _reject_misplaced_command
        )
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls = StrictCommand
            app.add_typer(command, name=name, short_help=summary)
        else:
            app.command(name, cls=StrictCommand, short_help=summary)(command)
    return app


def _reject_misplaced_command(context: typer.Context) -> None:
    """Raise a usage error. This placeholder lists in `--help` each command that is not the first argument."""
    context.fail(f"put the command first: streamloc {context.info_name} ...")


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print_line(f"streamloc {version('streamloc')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Live analysis for single-molecule localization microscopy."""


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print_line(f"Warning: {message}", err=True)

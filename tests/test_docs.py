"""The examples of the README and of every page of docs/, in order, in a directory with the files that they name.

An example is executed unless it needs hardware, another computer, a missing file, or a user to stop it. In every case
its names and flags are checked. `<!-- not run -->` above a block limits the test to that check.
"""

import ast
import builtins
import inspect
import re
import shlex
import shutil
import socket
import symtable
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from textwrap import dedent

import numpy as np
import pytest
import tifffile
import typer
import zmq

import streamloc
from streamloc import cli
from streamloc.simulation import SCMOS, simulate

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"(<!-- not run -->\s*)?^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ )?streamloc (.*)", re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if b"```" in page.read_bytes()]
TERMINATING = {"analyze", "calibrate", "crlb", "deconvolve", "evaluate", "export", "localize", "replay", "simulate"}
REMOTE_ADDRESS = re.compile(r"(?:://|\b(?=[a-z][\w.-]*:\d{4}))(?!127\.0\.0\.1:(?:5555|8000)\b)")
MISSING_INPUT = re.compile(r"does not exist|is not a file|No such file|there is no camera profile")


@pytest.fixture(scope="module")
def movie():
    return simulate(4, shape=(144, 184), density_per_um2=0.2, on_frames=4)


@pytest.fixture
def working_directory(movie, server, tmp_path, monkeypatch):
    """Redirect the default addresses to this test's server, and make every other address unreachable."""
    (directory := tmp_path / "examples").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("STREAMLOC_CAMERAS", str(tmp_path / "cameras"))
    for name in ("day1", "tables"):
        Path(name).mkdir()
    rng = np.random.default_rng(0)
    for name, photons in {"dark": 0, "dim": 100, "bright": 1000}.items():
        electrons = rng.normal(rng.poisson(photons, (20, *movie[0][0].shape)), SCMOS.read_noise_e)
        tifffile.imwrite(f"{name}.tif", np.rint(SCMOS.offset + electrons / SCMOS.electrons_per_adu).astype("u2"))
    for name in ("movie.tif", "day1/cell.tif"):
        tifffile.imwrite(name, movie[0], imagej=True, resolution=(10, 10), metadata={"unit": "um", "axes": "TYX"})
    server.record_run(movie[0])
    shutil.copytree(
        next(server.runs_directory.iterdir()), "runs/RUN", ignore=shutil.ignore_patterns("*.part", "analysis.*")
    )

    redirects = {"tcp://127.0.0.1:5555": server.analyzer.address, ("127.0.0.1", 8000): ("127.0.0.1", server.port)}
    connect, create = zmq.Socket.connect, socket.create_connection
    monkeypatch.setattr(zmq.Socket, "connect", lambda self, to: connect(self, to if "inproc:" in to else redirects[to]))
    monkeypatch.setattr(socket, "create_connection", lambda to, *more: create(redirects[to], *more))
    return directory


def check_command(arguments):
    """With `...` for the rest of a line, only the flags can be checked."""
    command = typer.main.get_command(cli._build_app(arguments[:1]))
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert {word.partition("=")[0] for word in arguments if re.match("--?[a-z]", word)} <= flags | {"--help"}
    if not {"...", "…", "--help", "--version"} & set(arguments):
        command.make_context("streamloc", list(arguments))


def run_command(line, run, capsys):
    arguments = shlex.split(line.replace("\\", "/"), comments=True)
    check_command(arguments)
    if run and arguments[0] in TERMINATING and not {"...", "…"} & set(arguments) and not REMOTE_ADDRESS.search(line):
        with pytest.raises(SystemExit) as stop:
            cli.main(arguments)
        stderr = capsys.readouterr().err
        if (
            stop.value.code and "pass --overwrite" in stderr and "--overwrite" not in arguments
        ):  # an earlier example's name
            return run_command(shlex.join([*arguments, "--overwrite"]), run, capsys)
        assert stop.value.code == 0 or MISSING_INPUT.search(stderr), f"{line}: {stderr}"
        return stop.value.code == 0


def check_python(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("streamloc"):
            exec(ast.unparse(node), {})
        if isinstance(node, ast.Call) and re.fullmatch(r"streamloc(\.\w+)+", name := ast.unparse(node.func)):
            named = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(resolve_name(name)).bind_partial(*node.args, **named)


def run_python(code, run, names):
    check_python(code)
    symbols = symtable.symtable(code, "example", "exec").get_symbols()
    needed = {symbol.get_name() for symbol in symbols if not (symbol.is_assigned() or symbol.is_imported())}
    if run and needed <= {*names, *dir(builtins)} and not REMOTE_ADDRESS.search(code):
        try:
            exec(code, names)
            return True
        except (streamloc.InputError, FileNotFoundError) as error:
            assert MISSING_INPUT.search(str(error)), f"{code}\n{error}"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_are_valid(page, working_directory, server, movie, capsys):
    names = {"streamloc": streamloc, "np": np, "camera": SCMOS, "frames": movie[0], "truth": movie[1]}
    names |= {"table": streamloc.localize(movie[0], SCMOS), "run_directory": working_directory / "runs" / "RUN"}
    names["token"], executed = server.token, []
    for not_run_marker, language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            executed.append(run_python(dedent(block), not not_run_marker, names))
        elif language == "toml":
            tomllib.loads(block)
        else:
            lines = COMMAND.findall(dedent(block).replace("\\\n", " "))
            executed += [run_command(line, not not_run_marker, capsys) for line in lines]
    assert page.name != "README.md" or executed.count(True) >= 2  # otherwise the patterns no longer find the examples

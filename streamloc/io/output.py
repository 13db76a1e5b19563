"""Create output files atomically, and replace existing ones only with `overwrite`."""

import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from streamloc.core.errors import InputError, StreamlocError
from streamloc.io.sync import sync_file

FILE_LOCK_TIMEOUT_S = 3.0


def check_output(path: Path, *, overwrite: bool, suffixes: Collection[str] = (), inputs: Collection[Path] = ()) -> None:
    """Raise `StreamlocError` if `path` is unwritable, is one of `inputs`, or has none of `suffixes` (if given).

    Call this before a long computation, so that its result is not lost.
    """
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path} has an unsupported output format: end its name in {', '.join(suffixes)}")
    with translate_write_errors(path):
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"{path} is the movie itself, or another input: choose another name")
        _check_destination(path, overwrite)
        probe = _make_temporary_path(path)
        try:
            probe.touch(exist_ok=False)
        finally:
            retry_while_locked(probe.unlink, True)


@contextmanager
def create_file_atomically(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is renamed to `path` only if the block ends without an exception."""
    with create_files_atomically([path], overwrite=overwrite) as (file,):
        yield file


@contextmanager
def create_files_atomically(paths: Sequence[Path], *, overwrite: bool) -> Iterator[list[BinaryIO]]:
    """Yield a temporary file for each of `paths`. None is renamed until all are synced to the disk."""
    temporary_paths = [_make_temporary_path(path) for path in paths]
    with translate_write_errors(paths[0]), ExitStack() as cleanup:
        files: list[BinaryIO] = []
        for path, temporary_path in zip(paths, temporary_paths, strict=True):
            check_output(path, overwrite=overwrite)
            cleanup.callback(retry_while_locked, temporary_path.unlink, True)
            files.append(cleanup.enter_context(temporary_path.open("x+b")))
        yield files
        for path, file in zip(paths, files, strict=True):
            sync_file(file)  # otherwise a power cut after the rename could leave an empty file
            file.close()
            _check_destination(path, overwrite)  # another program may have created it meanwhile
        for path, temporary_path in zip(paths, temporary_paths, strict=True):
            retry_while_locked(temporary_path.replace, path)


def retry_while_locked[Result](action: Callable[..., Result], *arguments: Any) -> Result:
    """Return `action(*arguments)`, retrying on `PermissionError` for up to `FILE_LOCK_TIMEOUT_S`.

    Windows cannot rename or delete an open file, and virus scanners open every new one.
    """
    deadline = time.monotonic() + FILE_LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action(*arguments)
        time.sleep(0.02)
    return action(*arguments)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(3)}.part")


def _check_destination(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise InputError(f"the directory {path.parent} does not exist: create it, or choose another")
    if path.is_dir():
        raise InputError(f"{path} is a directory: pass a file name")
    if path.exists():
        if not overwrite:
            raise InputError(f"{path} exists: pass --overwrite to replace it, or choose another name")
        path.open("r+b").close()  # fails if it is read-only or, on Windows, open in a spreadsheet


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StreamlocError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StreamlocError(
            f"{path} cannot be written ({error.strerror or error}): "
            "choose a directory with free space and write access, and close any program that has the file open"
        ) from error

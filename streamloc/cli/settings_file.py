"""`--settings FILE`: read a model's fields from TOML."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from streamloc.core.errors import InputError
from streamloc.io.sidecars import read_text

SettingsFile = Annotated[
    Path | None,
    typer.Option(
        "--settings",
        metavar="FILE",
        help='TOML with lines such as method = "radial" or offset = 100; flags override it',
    ),
]

_PATH_FIELDS = ("psf",)


def read_settings(path: Path, flags: dict[str, str]) -> dict[str, Any]:
    """Return the field values in the TOML file `path`. `flags` maps each allowed field to its flag.

    A key is a field name or a flag name. Relative paths are resolved against the file's directory.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file: check the name after --settings")
    text = read_text(path)
    try:
        entries = tomllib.loads(text)
    except ValueError as error:  # also for an integer of thousands of digits
        raise InputError(
            f"{path} is not TOML ({error}): write lines such as threshold = 4.5, with strings and paths in 'quotes'"
        ) from None
    except RecursionError:
        raise InputError(f"{path} has too deeply nested brackets: write lines such as threshold = 4.5") from None
    fields_by_key = {flag.removeprefix("--"): name for name, flag in flags.items()} | {name: name for name in flags}
    values: dict[str, Any] = {}
    for key, value in entries.items():
        if key not in fields_by_key:
            raise InputError(f'{path} has "{key}", which is not a setting: use {", ".join(flags)}, outside any [table]')
        if fields_by_key[key] in values:
            raise InputError(f"{path} sets {fields_by_key[key]} twice: keep one")
        # A camera profile is given by its name, or by the path of its directory.
        if isinstance(value, str) and (key in _PATH_FIELDS or (key == "camera" and Path(value).name != value)):
            if not value.isprintable():  # in "D:\beads", TOML reads \b as a backspace
                raise InputError(f"{path} has a backslash in double quotes: put the path of {key} in 'single quotes'")
            value = str((path.parent if key in _PATH_FIELDS else path.parent.absolute()) / value)
        values[fields_by_key[key]] = value
    return values

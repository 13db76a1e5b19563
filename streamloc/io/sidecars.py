"""Read sidecars: the small metadata files that accompany a raw movie or a Picasso table."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from streamloc.core.errors import InputError

MAX_SIDECAR_BYTES = 1 << 22
MAX_YAML_EVENTS, MAX_YAML_DEPTH = 200_000, 50


class Sidecar:
    """A multimap of strings, with keys insensitive to case and spacing. Errors name the file and the key."""

    def __init__(self, name: str, entries: Iterable[tuple[str, Any]]) -> None:
        self.name = name
        self._values: dict[str, list[str]] = {}
        for key, value in entries:
            if isinstance(value, str | int | float):
                self._values.setdefault(_normalize_key(key), []).append(str(value).strip())

    def get_values(self, key: str) -> list[str]:
        return self._values.get(_normalize_key(key), [])

    def get_text(self, key: str) -> str:
        """Return the value of `key`. Raise `InputError` if it is missing or has conflicting values."""
        values = list(dict.fromkeys(self.get_values(key)))
        if not values:
            raise InputError(f'{self.name} has no "{key}": add it, or copy the file again')
        if len(values) > 1:
            raise InputError(f'{self.name} gives "{key}" as both {values[0]} and {values[1]}: keep the correct one')
        return values[0]

    def get_integer(self, key: str) -> int:
        if not (value := self.get_text(key)).isdecimal() or len(value) > 20:
            raise self.build_value_error(key, "a non-negative integer")
        return int(value)

    def get_pixel_size_nm(self, key: str) -> float:
        if not re.fullmatch(r"\d+(\.\d*)?", value := self.get_text(key)) or not 5 <= float(value) <= 2000:
            raise self.build_value_error(key, "a number of nm, typically 80 to 160")
        return float(value)

    def build_value_error(self, key: str, expected: str) -> InputError:
        return InputError(f'{self.name} gives "{key}" as "{self.get_values(key)[-1]}": write {expected}')


def _normalize_key(key: str) -> str:
    return " ".join(key.lower().split())


def find_sidecar_path(path: Path, suffix: str) -> Path:
    """Return `path` with `suffix`, or with the upper-case suffix if only that file exists."""
    upper = path.with_suffix(suffix.upper())
    return upper if upper.exists() and not path.with_suffix(suffix).exists() else path.with_suffix(suffix)


def read_text(path: Path) -> str:
    text = _read_sidecar_bytes(path).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path.name} is not UTF-8 text: save it as UTF-8")
    return "\n".join(text.splitlines())


def read_inf(path: Path) -> Sidecar:
    """Parse the `key = value` lines of a DAX movie's .inf file."""
    return Sidecar(path.name, (line.partition("=")[::2] for line in read_text(path).splitlines()))


def read_yaml(path: Path) -> list[Sidecar]:
    """Return a `Sidecar` for each document (processing step) of a Picasso YAML file. Python tags are not executed."""
    import yaml  # imported lazily, since most commands do not need it

    content, depth = _read_sidecar_bytes(path), 0
    try:
        # Loading is slow for many values, and recurses without a limit for nested ones.
        for index, event in enumerate(yaml.parse(content, yaml.CBaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if index >= MAX_YAML_EVENTS or depth > MAX_YAML_DEPTH:
                raise InputError(
                    f"{path.name} has over {MAX_YAML_EVENTS:,} entries or {MAX_YAML_DEPTH} levels of nesting, "
                    "too many for a metadata file: copy it again"
                )
        documents = list(yaml.load_all(content, yaml.CBaseLoader))
    except yaml.YAMLError as error:
        raise InputError(f"{path.name} is not valid YAML ({' '.join(str(error).split())}): correct it") from None
    return [Sidecar(path.name, step.items()) for step in documents if isinstance(step, dict)] or [
        Sidecar(path.name, ())
    ]


def _read_sidecar_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"the metadata file {path.name} is missing: put both files in one directory")
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise InputError(
            f"{path.name} is over {MAX_SIDECAR_BYTES >> 20} MB, too large for a metadata file: copy it again"
        )
    return path.read_bytes()

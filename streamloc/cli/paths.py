"""Expand the wildcards of input paths, and the placeholders of output paths."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from streamloc.io.output import translate_write_errors

_UNSAFE_CHARACTER_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f]|\.(?=\.*$)')  # in a file name on Windows


def expand_wildcards(arguments: Sequence[Path]) -> list[Path]:
    """Return the distinct paths that `arguments` name or match. Windows shells do not expand wildcards."""
    paths: dict[Path, Path] = {}
    for argument in arguments:
        pattern = str(argument).replace("[", "[[]")  # brackets are literal in Windows wildcards
        matches = [] if argument.exists() else sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207 (it may be absolute)
        for path in matches or [argument]:
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


def resolve_templates(outputs: Sequence[str], *default_names: str) -> list[str]:
    """Append each of `default_names` to each of `outputs` that is an existing directory, or that ends in a slash."""
    templates = []
    for output in outputs:
        is_directory = output.endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112 (a bad name is reported later)
        templates += [str(Path(output, name)) for name in default_names] if is_directory else [output]
    return templates


def substitute_names(template: str, names: Mapping[str, str]) -> Path:
    """Replace each `{key}` of `names` in `template`, in one pass, since a name may contain braces."""
    return Path(re.sub(r"\{(\w+)\}", lambda match: names.get(match[1], match[0]), template))


def to_file_name(label: str) -> str:
    """Return `label`, which comes from a file's metadata, without the characters that a file name cannot have."""
    return _UNSAFE_CHARACTER_PATTERN.sub("_", label)


def create_parent_directories(files: Iterable[Path]) -> None:
    for file in files:
        with translate_write_errors(file):
            file.parent.mkdir(parents=True, exist_ok=True)

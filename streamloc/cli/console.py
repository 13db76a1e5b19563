"""The commands' output. A line may quote a file name or a sender's text, so its control characters are escaped."""

import logging
import re
from typing import Any, override

import typer

# C0 and C1 controls, the Unicode line and paragraph separators, and the controls that reorder bidirectional text.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with Python's escape sequences for the characters that would end a line or control a terminal."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def print_line(text: str = "", *, err: bool = False) -> None:
    """Print `text` as exactly one line, to standard error if `err`."""
    typer.echo(escape_control_characters(text), err=err)  # noqa: TID251


def print_fields(fields: dict[str, str]) -> None:
    """Print a line for each label in `fields`, with the values aligned."""
    for label, value in fields.items():
        print_line(f"{label + ':':13}{value}")


class EscapingFormatter(logging.Formatter):
    """Formats a record as one line. A traceback follows indented, so none of its lines can pass for a record."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))

    @override
    def formatException(self, exc_info: Any) -> str:
        lines = super().formatException(exc_info).split("\n")
        return "\n".join(f"    {escape_control_characters(line)}" for line in lines)

"""Find the header of a delimited table, below any title lines."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_HEADER_BYTES = 1 << 16  # the header, with any title above it, must fit in this
_DELIMITERS = "\t;|,"  # the comma is last, since it can also be a decimal separator
_NUMBER_PATTERN = re.compile(r'[\s"]*+[-+]?[.,]?\d[\d.,]*+([eE][-+]?\d+)?[\s"]*')


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    data_offset: int  # byte offset of the first row
    footer_bytes: int = 0  # the length of any text after the last row


def iter_first_lines(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each line that is not blank among the first `MAX_HEADER_BYTES`, with the byte offset of its end."""
    with path.open("rb") as file:
        lines = file.read(MAX_HEADER_BYTES).splitlines(keepends=True)
    offset = 0
    for line in lines:
        offset += len(line)
        if (text := line.decode("utf-8-sig", errors="replace").strip("\r\n")).strip(_DELIMITERS + ' "'):
            yield text, offset


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line that satisfies `is_header` when split at one of the delimiters, or None."""
    for text, offset in iter_first_lines(path):
        for delimiter in _DELIMITERS:
            if delimiter in text and is_header(names := _split_line(text.removeprefix("#"), delimiter)):
                return Header(names, delimiter, offset)
    return None


def infer_header(path: Path) -> Header | None:
    """Return the line above the first row of numbers, or None. If that is no header, the names are "column1" etc."""
    previous_text, previous_offset = "", 0
    for text, offset in iter_first_lines(path):
        for delimiter in _DELIMITERS:
            cells = _split_line(text, delimiter)
            if sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells) >= 2:
                names = _split_line(previous_text.removeprefix("#"), delimiter)
                if len(names) < len(cells):
                    names = [f"column{index + 1}" for index in range(len(cells))]
                return Header(names, delimiter, previous_offset)
        previous_text, previous_offset = text, offset
    return None


def _split_line(text: str, delimiter: str) -> list[str]:
    """Return the cells of `text`, without trailing empty ones."""
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    if len(cells) == 1:  # a spreadsheet with another delimiter quotes the whole header as one cell
        cells = next(csv.reader(cells, delimiter=delimiter, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells

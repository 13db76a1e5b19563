"""Parse numeric columns from text delimited by commas, semicolons, tabs or pipes, with decimal points or commas."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute as compute
import pyarrow.csv
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.tables.header import MAX_HEADER_BYTES, Header
from streamloc.io.tables.limits import check_field_count

MAX_LABELS = 100
_WHITESPACE = " \t\r\xa0"
_AMBIGUOUS_NUMBER_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # either a thousands separator or three decimals


def read_numbers(
    path: Path, header: Header, column_indices: Sequence[int], labels: LabelColumn | None = None
) -> tuple[list[NDArray[np.float64]], dict[int, NDArray[np.float64] | None]]:
    """Return the columns at `column_indices`, which must be numeric, and by index the others, or None if they are not.

    An empty cell is NaN. A row is skipped if it is empty at all `column_indices`.
    `labels` receives the cells of its column, which is not among the others.
    """
    check_field_count(len(header.names))
    extra_columns = {index: _ExtraColumn(header) for index in range(len(header.names)) if index not in column_indices}
    collectors: dict[int, _ExtraColumn | LabelColumn] = dict(extra_columns)
    if labels:
        collectors[labels.index] = labels
        extra_columns.pop(labels.index, None)
    data_bytes = max(path.stat().st_size - header.footer_bytes - header.data_offset, 0)
    with path.open("rb") as file:
        file.seek(header.data_offset)
        first_lines = file.read(min(data_bytes, MAX_HEADER_BYTES)).splitlines()
        first_row = next((line for line in first_lines if line.strip(b' \t,;|"')), None)
        if first_row is None and data_bytes > MAX_HEADER_BYTES:
            raise InputError(f"over {MAX_HEADER_BYTES:,} bytes of empty rows follow its header: delete them")
        if first_row is None:
            return [np.empty(0) for _ in column_indices], dict.fromkeys(extra_columns, np.empty(0))
        # Spreadsheets may add trailing delimiters to the rows but not to the header.
        cells = next(csv.reader([first_row.decode(errors="replace")], delimiter=header.delimiter))
        column_count = (
            len(header.names) if any(map(str.strip, cells[len(header.names) :])) else max(len(cells), len(header.names))
        )
        parser = _NumberParser(header)
        names, parts = [str(index) for index in column_indices], []
        types = dict.fromkeys(map(str, collectors), pyarrow.binary()) | dict.fromkeys(names, pyarrow.string())
        try:
            reader = pyarrow.csv.open_csv(
                pyarrow.PythonFile(file, "r").get_stream(header.data_offset, data_bytes),
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(column_count))), use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=header.delimiter, invalid_row_handler=_skip_if_blank),
                pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types),
            )
            for batch in reader:
                columns, has_value = parser.parse_batch(batch.select(names))
                parts.append([column[has_value] for column in columns])
                for index, collector in collectors.items():
                    collector.append_batch(batch.select([str(index)]), has_value)
        except pyarrow.ArrowInvalid as error:
            raise InputError(f"a row does not match the header ({error}): correct or delete it") from None
    parser.check_separators()
    extra_values = {index: extra_column.get_values(parser) for index, extra_column in extra_columns.items()}
    return [np.concatenate(column) for column in zip(*parts, strict=True)], extra_values


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip(_WHITESPACE + ',;|"\x1a') else "skip"


class _NumberParser:
    """Parses a file's batches in order, and checks that points and commas can only be decimal separators."""

    def __init__(self, header: Header) -> None:
        self._header, self._row_count = header, 0
        self._examples: dict[str, str] = {}  # the first cell that contained each separator
        self._decimal_separators: set[str] = set()  # separators seen in a position that rules out thousands
        self._has_only_plain_numbers = True  # no padding, empty cells or decimal commas so far

    def parse_batch(self, batch: pyarrow.RecordBatch) -> tuple[list[NDArray[np.float64]], NDArray[np.bool_]]:
        """Return the columns of `batch`, and a mask of the rows that have any value."""
        names = (self._header.names[int(index)] for index in batch.schema.names)
        columns, empty = zip(*map(self._parse_column, batch.columns, names, strict=True), strict=True)
        self._row_count += len(batch)
        return list(columns), np.asarray(~np.all(empty, axis=0))

    def _parse_column(self, cells: Any, name: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the values of `cells`, and a mask of the empty ones."""
        if self._has_only_plain_numbers:
            try:
                values = np.asarray(cells.cast(pyarrow.float64()))
            except pyarrow.ArrowInvalid:
                self._has_only_plain_numbers = False
            else:
                self._record_separators(cells, {"."})
                return values, np.zeros(len(cells), bool)
        cells = compute.utf8_trim(cells, _WHITESPACE + '"')
        cells = compute.replace_substring(cells, "\N{MINUS SIGN}", "-")  # as spreadsheets in Nordic locales write it
        empty = compute.equal(cells, "").to_numpy(zero_copy_only=False)
        self._record_separators(cells, {".", ","})
        return self._parse_trimmed_cells(cells, empty, name), empty

    def _record_separators(self, cells: Any, separators: set[str]) -> None:
        for separator in separators - self._decimal_separators:
            if not np.any(np.frombuffer(cells.buffers()[2] or b"", np.uint8) == ord(separator)):
                continue  # far quicker than matching each cell
            if len(matching_cells := cells.filter(compute.match_substring(cells, separator))):
                self._examples.setdefault(separator, matching_cells[0].as_py())
                if not compute.all(compute.match_substring_regex(matching_cells, _AMBIGUOUS_NUMBER_PATTERN)).as_py():
                    self._decimal_separators.add(separator)

    def _parse_trimmed_cells(self, cells: Any, empty: NDArray[np.bool_], name: str) -> NDArray[np.float64]:
        normalized = compute.replace_substring(cells, ",", ".") if "," in self._examples else cells
        try:
            return np.asarray(compute.if_else(empty, "nan", normalized).cast(pyarrow.float64()))
        except pyarrow.ArrowInvalid as error:
            match = re.search(r"'(.*)' as", str(error), re.DOTALL)
            row = max(compute.index(normalized, match[1] if match else "").as_py(), 0)
            raise InputError(
                f'row {self._row_count + row + 1:,} has "{cells[row]}" for "{name}": '
                "write a plain number, with no unit or thousands separator"
            ) from None

    def is_unambiguous(self, other: _NumberParser) -> bool:
        """Return whether there is at most one separator, which this parser or `other` has seen to be a decimal one."""
        default_separator = "." if self._header.delimiter == "," else ""
        decimal_separators = {default_separator, *self._decimal_separators, *other._decimal_separators}
        return len(self._examples) <= 1 and self._examples.keys() <= decimal_separators

    def check_separators(self) -> None:
        if not self.is_unambiguous(self):
            examples = " and ".join(f'"{example}"' for example in self._examples.values())
            raise InputError(
                f"numbers such as {examples} could have thousands separators: "
                "save it with commas between columns, decimal points and no thousands separators"
            )


class LabelColumn:
    """A column of few distinct texts, such as the names of channels."""

    def __init__(self, index: int, heading: str) -> None:
        self.index, self._heading = index, heading
        self._codes: dict[str, int] = {}
        self._parts: list[NDArray[np.int64]] = [np.empty(0, np.int64)]

    def append_batch(self, batch: pyarrow.RecordBatch, row_mask: NDArray[np.bool_]) -> None:
        cells = batch.column(0).filter(row_mask).cast(pyarrow.binary()).dictionary_encode()
        texts = (cell.decode(errors="replace").strip(_WHITESPACE + '"') for cell in cells.dictionary.to_pylist())
        codes = [self._codes.setdefault(text, len(self._codes)) for text in texts]
        if len(self._codes) > MAX_LABELS:
            raise InputError(f'"{self._heading}" has over {MAX_LABELS} different values, too many for channels')
        self._parts.append(np.array(codes, np.int64)[np.asarray(cells.indices)])

    def get_labels(self) -> tuple[list[str], NDArray[np.int64]]:
        """Return the distinct texts, and each row's index into them."""
        return list(self._codes), np.concatenate(self._parts)


class _ExtraColumn:
    """A column that may hold text in any encoding, which must not cause the file to be rejected."""

    def __init__(self, header: Header) -> None:
        self._parser = _NumberParser(header)
        self._parts: list[NDArray[np.float64]] | None = [np.empty(0)]  # None once a cell is not a number

    def append_batch(self, batch: pyarrow.RecordBatch, row_mask: NDArray[np.bool_]) -> None:
        if self._parts is None:
            return
        try:
            (column,), _ = self._parser.parse_batch(batch.cast(pyarrow.schema({batch.schema.names[0]: "string"})))
            self._parts.append(column[row_mask])
        except InputError, pyarrow.ArrowInvalid:
            self._parts = None

    def get_values(self, table_parser: _NumberParser) -> NDArray[np.float64] | None:
        return np.concatenate(self._parts) if self._parts and self._parser.is_unambiguous(table_parser) else None

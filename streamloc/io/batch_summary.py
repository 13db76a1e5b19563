"""A batch's summary table, and the JSON sidecar from which a repeated batch learns what is done."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.io.output import check_output, create_file_atomically
from streamloc.io.reading import translate_read_errors

SummaryRow = dict[str, str | int | float | None]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class JobRecord(Model):
    input: str
    status: Literal["pending", "done", "failed"]
    results: SummaryRow = Field(default_factory=dict)
    error: str = ""
    checksum: str = ""  # of the input and the settings
    files: dict[str, tuple[int, int]] = Field(default_factory=dict)  # name: size in bytes, and modification time in ns


class _BatchState(Model):
    streamloc_batch: Literal[1]  # the format version
    jobs: dict[str, JobRecord]


class BatchSummary:
    """The `records` of the batches that have used `path`, by input. The CSV is only written, so users may edit it."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._state_path = path, path.with_name(f"{path.name}.json")
        self.records: dict[str, JobRecord] = {}
        try:
            with translate_read_errors(self._state_path):
                self.records = dict(_BatchState.model_validate_json(self._state_path.read_bytes()).jobs)
        except InputError:  # neither file is a batch's, so they must not exist
            check_output(path, overwrite=overwrite, suffixes=(".csv",))
            check_output(self._state_path, overwrite=overwrite)

    @property
    def files(self) -> list[Path]:
        return [self.path, self._state_path]

    def write(self) -> None:
        """Write the sidecar first, since a spreadsheet may have locked the CSV."""
        with create_file_atomically(self._state_path, overwrite=True) as file:
            file.write(_BatchState(streamloc_batch=1, jobs=self.records).model_dump_json(indent=1).encode())
        result_names = dict.fromkeys(name for record in self.records.values() for name in record.results)
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["input", "status", *result_names, "error"])
        for record in self.records.values():
            cells = [record.input, record.status, *map(record.results.get, result_names), record.error]
            writer.writerow(map(_format_cell, cells))
        with create_file_atomically(self.path, overwrite=True) as file:
            file.write(text.getvalue().encode("utf-8-sig"))  # Excel needs the byte order mark


def _format_cell(value: str | float | None) -> str | float | None:
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):  # a spreadsheet would evaluate it
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


def stat_files(files: Sequence[Path]) -> dict[str, tuple[int, int]]:
    """Return the `JobRecord.files` of those of `files` that exist."""
    return {decode_path(file): (file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()}


def decode_path(path: Path | str) -> str:
    """Return `path` as text that can be encoded, with invalid Unicode replaced."""
    return str(path).encode(errors="replace").decode()

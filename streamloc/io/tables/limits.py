"""Limit what a binary table may expand to, so that a small file cannot exhaust the memory."""

from collections.abc import Sequence
from pathlib import Path

from streamloc.core.errors import InputError

MAX_EXPANSION = 100  # of the file's size; measured coordinates compress far less
MIN_LIMIT_BYTES = 4 << 20
MIN_ROW_BYTES = 64  # every row gets the standard columns, however few the file has
MAX_FIELDS = 1000


def get_size_limit(path: Path) -> int:
    """Return the number of bytes that the file at `path` may expand to."""
    return max(MAX_EXPANSION * path.stat().st_size, MIN_LIMIT_BYTES)


def check_field_count(field_count: int) -> None:
    if field_count > MAX_FIELDS:
        raise InputError(f"it declares {field_count:,} fields, over the limit of {MAX_FIELDS:,}: save fewer columns")


def check_value_count(path: Path, array_sizes: Sequence[int]) -> None:
    """Like `check_decoded_size`, for a table whose columns are separate arrays of `array_sizes` values."""
    if row_count := max(array_sizes, default=0):
        check_decoded_size(path, row_count, 8 * sum(array_sizes) // row_count)


def check_decoded_size(path: Path, row_count: int, row_bytes: int) -> None:
    """Raise `InputError` if `row_count` rows of `row_bytes` are implausibly large for the file at `path`."""
    file_bytes, decoded_bytes = path.stat().st_size, row_count * max(row_bytes, MIN_ROW_BYTES)
    if decoded_bytes > get_size_limit(path):
        raise InputError(
            f"it declares {row_count:,} rows that need {decoded_bytes:,} bytes, but has only {file_bytes:,} bytes: "
            "copy it again, or save it without compression"
        )

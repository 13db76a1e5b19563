"""Write ThunderSTORM and SMAP CSV. Both count frames from 1, and the metadata goes in a JSON sidecar."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, Literal

import numpy as np
import pyarrow
import pyarrow.csv

from streamloc.core.localizations import Columns, Localizations
from streamloc.io.arrow import build_record_batch, encode_booleans
from streamloc.io.tables.conventions import FRAME_COLUMNS
from streamloc.io.tables.extra_columns import RENAME_PREFIX, list_extra_names, make_unique_name
from streamloc.io.tables.headings import (
    LEGACY_PRECISION,
    SMAP_FIRST_CENTRE_PX,
    SMAP_HEADINGS,
    THUNDERSTORM_HEADINGS,
    identify_column,
    parse_heading,
)
from streamloc.io.tables.info import TableInfo

_THREAD_COUNT = 3  # formatting numbers takes nearly all the time


def write_thunderstorm(files: Sequence[BinaryIO], blocks: Iterator[Localizations], info: TableInfo) -> None:
    def iter_converted_blocks() -> Iterator[Columns]:
        first_id = 1
        for block in blocks:
            variance = info.camera.excess_noise * np.maximum(block["background"], 0) + info.camera.dark_variance
            defaults = {"id": np.arange(first_id, first_id + len(block)), "background_noise": np.sqrt(variance)}
            columns = defaults | block.columns  # an imported table may have its own
            columns[LEGACY_PRECISION] = block["precision_nm"]
            if "z_nm" in block:  # readers expect two widths with z
                columns = dict.fromkeys(("sigma1_nm", "sigma2_nm"), columns.pop("sigma_nm")) | columns
            yield columns
            first_id += len(block)

    _write_csv(files, iter_converted_blocks(), THUNDERSTORM_HEADINGS, info, quoting=csv.QUOTE_ALL)


def write_smap(files: Sequence[BinaryIO], blocks: Iterator[Localizations], info: TableInfo) -> None:
    shift_nm = (SMAP_FIRST_CENTRE_PX - 0.5) * info.camera.pixel_size_nm
    converted = (
        {
            "z_nm": np.zeros(len(block), np.float32),
            **block.columns,
            "x_nm": block["x_nm"] + shift_nm,
            "y_nm": block["y_nm"] + shift_nm,
            "sigma_nm": block["sigma1_nm" if "sigma1_nm" in block else "sigma_nm"],
        }
        for block in blocks
    )
    _write_csv(files, converted, SMAP_HEADINGS, info, quoting=csv.QUOTE_MINIMAL)


def _write_csv(
    files: Sequence[BinaryIO],
    blocks: Iterable[Columns],
    headings: dict[str, str],
    info: TableInfo,
    quoting: Literal[0, 1],
) -> None:
    table, sidecar = files
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT, "streamloc-csv") as executor:
        for index, block in enumerate(blocks):
            columns = encode_booleans(block) | {name: block[name] + 1 for name in FRAME_COLUMNS if name in block}
            if index == 0:
                headings = _assign_headings(columns, headings)
                csv.writer(header := io.StringIO(), quoting=quoting, lineterminator="\n").writerow(headings.values())
                table.write(header.getvalue().encode())
            batch = build_record_batch({heading: columns[name] for name, heading in headings.items()})
            pending.append(executor.submit(_format_csv_rows, batch))
            if len(pending) > _THREAD_COUNT:
                table.write(pending.popleft().result())
        table.writelines(text.result() for text in pending)
    sidecar.write(info.model_dump_json(indent=2).encode() + b"\n")


def _assign_headings(columns: Columns, format_headings: dict[str, str]) -> dict[str, str]:
    """Return the heading of each of `columns` to write: those of `format_headings` first, then the extra columns.

    An extra column such as "intensity [ADU]" replaces the empty column of that name in another unit. Any other
    that the reader would take for a standard column is renamed.
    """
    headings = {name: heading for name, heading in format_headings.items() if name in columns}
    for name in list_extra_names(columns, format_headings):
        heading, standard_name = name, identify_column(name)
        can_replace = standard_name and parse_heading(name)[1] and not standard_name.endswith("_nm")
        if standard_name and can_replace and np.isnan(columns.get(standard_name, np.nan)).all():
            headings.pop(standard_name, None)
        elif standard_name not in (None, name):
            heading = RENAME_PREFIX + name
        headings[name] = make_unique_name(heading, headings.values())
    return headings


def _format_csv_rows(batch: pyarrow.RecordBatch) -> Any:
    """Return `batch` as CSV rows, with the fewest digits that round-trip each float32."""
    text = pyarrow.BufferOutputStream()
    pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
    if all(np.isfinite(column).all() for column in batch.columns):
        return text.getvalue()
    # ThunderSTORM stops at the first cell that Java cannot parse.
    return text.getvalue().to_pybytes().replace(b"nan", b"NaN").replace(b"inf", b"Infinity")

"""Parquet, with streamloc's own columns, origin and frame numbers."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow.parquet

from streamloc.core.errors import InputError
from streamloc.core.localizations import COLUMNS, Localizations
from streamloc.io.tables.extra_columns import add_extra_column
from streamloc.io.tables.info import TableContents, TableInfo
from streamloc.io.tables.limits import check_decoded_size


def write_parquet(files: Sequence[BinaryIO], blocks: Iterator[Localizations], info: TableInfo) -> None:
    first_block = next(blocks)
    schema = first_block.to_arrow().schema.with_metadata({"streamloc": info.model_dump_json()})
    with pyarrow.parquet.ParquetWriter(files[0], schema, use_dictionary=["frame"]) as writer:
        for block in chain([first_block], blocks):
            writer.write_table(block.to_arrow())


def read_parquet(path: Path, pixel_size_nm: float | None) -> TableContents:
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        # Text and lists are not read, since their decoded size is unknown in advance.
        names = [field.name for field in file.schema_arrow if pyarrow.types.is_primitive(field.type)]
        if not {"x_nm", "y_nm"} <= set(names):
            raise InputError("it has no columns x_nm and y_nm: rename its position columns, in nm")
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_decoded_size(path, sum(abs(group.num_rows) for group in row_groups), 8 * len(names))
        table = file.read(names)
    contents = TableContents({})
    for name in sorted(file.schema_arrow.names, key=lambda name: name not in COLUMNS):
        add_extra_column(contents, name, table[name].to_numpy() if name in names else None)
    return contents

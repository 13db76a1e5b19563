"""Read the `TableInfo` that streamloc writes with each table."""

import json
from contextlib import suppress
from pathlib import Path

from streamloc.core.errors import InputError
from streamloc.io.reading import translate_read_errors
from streamloc.io.sidecars import read_text
from streamloc.io.tables.info import TableInfo


def get_sidecar_path(path: Path) -> Path:
    return path.with_suffix(".yaml") if path.suffix.lower() in (".hdf5", ".h5") else path.with_name(f"{path.name}.json")


def read_record(path: Path) -> TableInfo | None:
    """Return the record of the table `path`, or None if it has no valid one, as when another program wrote it."""
    with suppress(InputError), translate_read_errors(path):
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            with path.open("rb") as stream:
                return TableInfo(**json.loads(pyarrow.parquet.read_schema(stream).metadata[b"streamloc"]))
        if path.suffix.lower() not in (".hdf5", ".h5"):
            return TableInfo(**json.loads(read_text(get_sidecar_path(path))))
        import h5py

        from streamloc.io.tables.hdf5 import open_dataset

        with path.open("rb") as stream, h5py.File(stream) as file:
            if (metadata := open_dataset(path, file, "metadata")) is not None and metadata.shape == ():
                return TableInfo(**json.loads(metadata[()])[0]["streamloc"])
    return None

"""Identify the program that wrote an HDF5 table."""

from pathlib import Path

import h5py

from streamloc.io.tables.decode import read_decode_hdf5
from streamloc.io.tables.hdf5 import open_member
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.picasso import read_picasso


def read_hdf5_table(path: Path, pixel_size_nm: float | None) -> TableContents:
    with path.open("rb") as stream, h5py.File(stream) as file:
        if open_member(file, "locs") is None and open_member(file, "data") is not None:
            return read_decode_hdf5(path, file, pixel_size_nm)
    return read_picasso(path, pixel_size_nm)

"""Open the datasets of an untrusted HDF5 file, which can name any other file and declare any size."""

from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.hdf5 import check_storage
from streamloc.io.tables.limits import check_decoded_size, check_field_count, check_value_count


def open_member(group: h5py.Group, name: str) -> Any:
    """Return the direct member `name` of `group`, or None. Raise `InputError` for a soft or external link."""
    if "/" in name or (link := group.get(name, getlink=True)) is None:
        return None
    if not isinstance(link, h5py.HardLink):  # the target of a soft link can be an external link
        raise InputError(f"its /{name} is a link, which is not followed: save the data in the file itself")
    return group[name]


def read_arrays(path: Path, group: h5py.Group) -> dict[str, NDArray[Any] | None]:
    """Return the members of `group` by name, with None for those that are not numeric. Empty ones are omitted."""
    check_field_count(len(group))
    datasets = {name: open_dataset(path, group, name) for name in group}
    numeric = {name: data for name, data in datasets.items() if data is not None and data.dtype.kind in "biuf"}
    check_value_count(path, [dataset.size or 0 for dataset in numeric.values()])
    return {
        name: np.asarray(numeric[name][()]) if name in numeric else None
        for name, dataset in datasets.items()
        if dataset is None or dataset.shape is not None
    }


def open_dataset(path: Path, group: h5py.Group, name: str) -> h5py.Dataset | None:
    """Return the dataset `name` in `group`, or None. Raise `InputError` unless `path` holds all its data."""
    if not isinstance(dataset := open_member(group, name), h5py.Dataset):
        return None
    check_storage(dataset)
    check_decoded_size(path, max(dataset.size or 0, prod(dataset.chunks or ())), dataset.dtype.itemsize)
    if not _is_written(dataset):
        raise InputError(f"its /{name} declares {dataset.size:,} rows, but not all were written: save it again")
    return dataset


def _is_written(dataset: h5py.Dataset) -> bool:
    """HDF5 returns a fill value for the elements that were never written."""
    if not dataset.chunks:
        return bool(dataset.id.get_storage_size() or not dataset.size)
    chunk_count = prod(-(-size // chunk_size) for size, chunk_size in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= chunk_count)

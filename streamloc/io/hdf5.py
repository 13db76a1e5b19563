"""Guard the datasets of an untrusted HDF5 file, which can name any other file."""

import h5py

from streamloc.core.errors import InputError

_NON_COMPRESSING_FILTERS = (h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32)


def is_stored_externally(dataset: h5py.Dataset) -> bool:
    return bool(dataset.is_virtual or dataset.external)


def check_storage(dataset: h5py.Dataset) -> None:
    """Raise `InputError` if `dataset` is stored in other files, or is compressed more than once.

    Call this before reading its shape, for which HDF5 may open a virtual source.
    """
    name = dataset.name
    if is_stored_externally(dataset):
        raise InputError(f"its {name} is stored in other files, which are not read: save the data in the file itself")
    if sum(code not in _NON_COMPRESSING_FILTERS for code in list_filters(dataset)) > 1:  # their ratios multiply
        raise InputError(f"its {name} is compressed more than once: save it with one compression filter, or none")


def list_filters(dataset: h5py.Dataset) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]

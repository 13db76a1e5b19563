"""Read the numeric fields of structs in an untrusted MAT-file, of version 7.3 (HDF5) or 5 to 7.

`scipy.io.loadmat` allocates whatever size a file declares, and decompresses without a limit, so it is not used.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.tables.hdf5 import open_dataset, open_member, read_arrays
from streamloc.io.tables.limits import MAX_FIELDS, check_field_count, check_value_count, get_size_limit

Fields = dict[str, NDArray[Any] | None]  # flattened; None if not numeric

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15
_DTYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
_STRUCT_CLASS, _NUMERIC_CLASSES, _COMPLEX_FLAG = 2, range(6, 16), 0x800
_NAME_BYTES = 1024  # a variable's name lies within this


class _Element(NamedTuple):
    type: int
    data: memoryview


def read_structs(path: Path, variable: str, members: Sequence[str]) -> list[Fields]:
    """Return the fields of each struct in `members` of `variable`, such as "file.info". A missing one has none.

    A struct array stands for its first element.
    """
    with path.open("rb") as stream:
        version = stream.read(_HEADER_BYTES)[-4:]
        if version == b"\0\2IM":
            with h5py.File(stream) as file:
                return [_read_hdf5_struct(path, file, [variable, *member.split(".")]) for member in members]
        if version != b"\0\1IM":
            raise InputError("it is not a little-endian MAT-file of version 5 to 7.3: save it again with -v7.3")
        root = _find_variable(path, memoryview(stream.read()), variable)
    return [_read_struct(path, root, member.split(".")) for member in members]


def _read_hdf5_struct(path: Path, file: h5py.File, names: list[str]) -> Fields:
    group = file
    for name in names:
        dataset = open_dataset(path, group, name)
        is_array = dataset is not None and dataset.size and h5py.check_ref_dtype(dataset.dtype) is h5py.Reference
        group = file[dataset[(0,) * dataset.ndim]] if dataset is not None and is_array else open_member(group, name)
        if not isinstance(group, h5py.Group):
            return {}
    fields = read_arrays(path, group)
    for name, array in fields.items():
        if array is not None and "MATLAB_empty" in group[name].attrs:  # the dataset holds the dimensions
            fields[name] = np.empty(0)
        elif array is not None:
            fields[name] = None if group[name].attrs.get("MATLAB_class") == b"char" else array.ravel()
    return fields


def _iter_elements(data: memoryview) -> Iterator[_Element]:
    offset = 0
    while offset + 8 <= len(data):
        element_type, size = struct.unpack_from("<II", data, offset)
        if element_type >> 16:  # up to four bytes, inside the tag
            yield _Element(element_type & 0xFFFF, data[offset + 4 : offset + 8][: element_type >> 16])
            offset += 8
        else:
            yield _Element(element_type, data[offset + 8 : offset + 8 + size])
            offset += 8 + size + (0 if element_type == _COMPRESSED else -size % 8)


def _find_variable(path: Path, data: memoryview, name: str) -> memoryview:
    """Return the matrix of the variable `name`, which is empty if there is none."""
    for element in islice(_iter_elements(data), MAX_FIELDS):
        is_compressed = element.type == _COMPRESSED
        start = element.data
        if is_compressed:
            start = memoryview(zlib.decompressobj().decompress(element.data, _NAME_BYTES))[8:]
        if [part.data for part in islice(_iter_elements(start), 2, 3)] != [name.encode()]:
            continue
        if not is_compressed:
            return element.data
        decompressor, limit = zlib.decompressobj(), get_size_limit(path)
        matrix = decompressor.decompress(element.data, limit)
        if not decompressor.eof:
            raise InputError(f"its {name} is truncated, or expands to over {limit:,} bytes: copy or save it again")
        return memoryview(matrix)[8:]
    return data[:0]


def _split_struct(matrix: memoryview) -> dict[str, memoryview]:
    """Return the matrix of each field, or none unless `matrix` is a struct."""
    elements = _iter_elements(matrix)
    parts = list(islice(elements, 5))  # flags, dimensions, name, the length of a field's name, and the fields' names
    if len(parts) < 5 or parts[0].data[0] != _STRUCT_CLASS or 0 in parts[1].data.cast("i"):
        return {}
    length, names = parts[3].data.cast("I")[0], parts[4].data
    check_field_count(field_count := len(names) // max(length, 1))
    texts = [bytes(names[index * length : (index + 1) * length]).partition(b"\0")[0] for index in range(field_count)]
    fields = list(islice(elements, field_count))
    if len(fields) < field_count or any(field.type != _MATRIX for field in fields):
        raise InputError("one of its structs is incomplete: copy or save it again")
    return {text.decode(errors="replace"): field.data for text, field in zip(texts, fields, strict=True)}


def _read_struct(path: Path, matrix: memoryview, names: list[str]) -> Fields:
    for name in names:
        matrix = _split_struct(matrix).get(name, matrix[:0])
    fields = {name: _read_array(field) for name, field in _split_struct(matrix).items()}
    check_value_count(path, [array.size for array in fields.values() if array is not None])
    return fields


def _read_array(matrix: memoryview) -> NDArray[Any] | None:
    parts = list(islice(_iter_elements(matrix), 4))  # flags, dimensions, name and values
    if len(parts) < 4:
        return None if parts else np.empty(0)
    flags = parts[0].data.cast("I")[0]
    if flags & 0xFF not in _NUMERIC_CLASSES or flags & _COMPLEX_FLAG or parts[3].type not in _DTYPES:
        return None
    return np.frombuffer(parts[3].data, _DTYPES[parts[3].type])  # MATLAB stores whole doubles in a smaller type

"""Read an image dataset of an HDF5 file with h5py. No other file is opened."""

import json
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.hdf5 import check_storage, is_stored_externally, list_filters
from streamloc.io.movies.axes import Axis, MovieChoice, is_z_step, select_index
from streamloc.io.movies.limits import check_declared_size
from streamloc.io.movies.sliced import SlicedMovie
from streamloc.io.reading import convert_pixel_size, parse_size

MAX_CACHE_BYTES = 1 << 29

_CACHE_SLOT_COUNT = 100_003  # a prime, as HDF5 recommends
_AXIS_CODES = {"t": "T", "time": "T", "c": "C", "channel": "C", "z": "Z", "p": "R", "position": "R", "y": "Y", "x": "X"}
_PYME_DATASET = "ImageData"
_PYME_CAMERA_FIELDS = {"ADOffset": "offset", "ElectronsPerCount": "electrons_per_adu", "TrueEMGain": "em_gain"}


class Hdf5Movie(SlicedMovie):
    def __init__(self, path: Path, choice: MovieChoice) -> None:
        with h5py.File(path) as file:
            names = _list_images(file)
            name = names[select_index(Axis("R", len(names), tuple(names)), choice.position) if len(names) > 1 else 0]
            cache_bytes = _check_dataset(path, file[name])
            pyme_metadata = _read_pyme_metadata(file) if name == _PYME_DATASET else {}
        with ExitStack() as cleanup_on_error:  # the cache's size is fixed on opening
            file = h5py.File(path, rdcc_nbytes=cache_bytes, rdcc_nslots=_CACHE_SLOT_COUNT)
            dataset = cleanup_on_error.enter_context(file)[name]
            steps_um = [parse_size(step) for step in np.ravel(dataset.attrs.get("element_size_um", ()))]  # z, y, x
            codes = _read_axis_codes(dataset, is_z_stack=len(steps_um) == 3 and is_z_step(steps_um[0]))
            self._is_transposed = bool(pyme_metadata) or codes[-2:] == ["X", "Y"]  # PYME stores (t, x, y)
            axes = [
                Axis(code, size, is_spatial=True, is_spectral=True)
                for code, size in zip(codes, dataset.shape[:-2], strict=False)
            ]
            super().__init__(dataset, axes, choice.model_copy(update={"position": None}) if names[1:] else choice)
            if self._is_transposed:
                self.shape = self.shape[::-1]
            check_declared_size(path, prod(self.shape) * dataset.dtype.itemsize)
            self._drop_unwritten_frames(dataset.fillvalue)
            self._check_chunk_count()
            check_declared_size(path, len(self) * prod(self.shape) * dataset.dtype.itemsize)
            if voxel_um := pyme_metadata.get("voxelsize"):
                steps_um = [parse_size(voxel_um.get(axis)) for axis in "yx"]
            if len(steps_um) >= 2:
                self.pixel_size_nm = convert_pixel_size(steps_um[-1], steps_um[-2], "um")
            camera = pyme_metadata.get("Camera", {})
            self.set_camera_settings(**{field: camera.get(key) for key, field in _PYME_CAMERA_FIELDS.items()})
            self.files = (path,)
            self._resources.enter_context(cleanup_on_error.pop_all())

    def _check_chunk_count(self) -> None:
        """Raise `InputError` if fewer chunks are stored than the frames occupy."""
        if chunk_shape := self._array.chunks:
            shape = (*(len(self) if index is None else 1 for index in self._indices), *self._array.shape[-2:])
            chunk_count = prod(-(-size // chunk_size) for size, chunk_size in zip(shape, chunk_shape, strict=True))
            if self._array.id.get_num_chunks() < chunk_count:
                raise InputError(f"its {self._array.name} has frames that were never written: copy or save it again")

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = super()._read_frames(start, stop)
        return pixels.swapaxes(1, 2) if self._is_transposed else pixels


def _list_images(file: h5py.File) -> list[str]:
    """Return the names of the stacks in `file`, or else of its 2D images. `visititems` follows only hard links."""
    stacks: list[str] = []
    images: list[str] = []

    def add_dataset(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.dtype.kind in "uif":
            if is_stored_externally(node) or node.ndim > 2:  # the former is rejected if it is selected
                stacks.append(name)
            elif node.ndim == 2:
                images.append(name)

    file.visititems(add_dataset)
    if not stacks and not images:
        raise InputError(
            "it holds no image dataset, and links to other files are not followed: pass the file that holds the frames"
        )
    return sorted(stacks or images, key=lambda name: (len(name), name))


def _check_dataset(path: Path, dataset: h5py.Dataset) -> int:
    """Raise `InputError` unless `dataset` can be decoded, and return the cache size that decodes each chunk once."""
    check_storage(dataset)
    if not all(map(h5py.h5z.filter_avail, list_filters(dataset))):
        raise InputError(f"its {dataset.name} needs a compression plugin: convert it with `h5repack -f GZIP=1 IN OUT`")
    if not dataset.chunks:
        return 0
    check_declared_size(path, prod(dataset.chunks) * dataset.dtype.itemsize)
    padded_shape = [size + chunk_size for size, chunk_size in zip(dataset.shape[-2:], dataset.chunks[-2:], strict=True)]
    return int(min(prod([*dataset.chunks[:-2], *padded_shape]) * dataset.dtype.itemsize, MAX_CACHE_BYTES))


def _read_axis_codes(dataset: h5py.Dataset, is_z_stack: bool) -> list[str]:
    """Return a code per dimension, from ilastik's `axistags` or HDF5's dimension labels."""
    labels = list(dataset.attrs.get("DIMENSION_LABELS", [""] * dataset.ndim))
    if "axistags" in dataset.attrs:
        labels = [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    labels = [label.decode() if isinstance(label, bytes) else label for label in labels]
    codes = [_AXIS_CODES.get(label.lower(), f"Q{index}") for index, label in enumerate(labels)]
    if len(codes) != dataset.ndim or {"X", "Y"} & set(codes[:-2]) or {"T", "C", "Z", "R"} & set(codes[-2:]):
        raise InputError(f"its {dataset.name} has the axes {', '.join(labels)}: save it with y and x last")
    if dataset.ndim > 2 and dataset.shape[-1] in (3, 4):
        raise InputError("its frames are RGB: save the camera's monochrome frames, or one channel")
    return ["Z", *codes[1:]] if is_z_stack and codes[:-2] == ["Q0"] else codes


def _read_pyme_metadata(file: h5py.File) -> dict[str, dict[str, Any]]:
    """Return the attributes of the groups /MetaData/Camera and /MetaData/voxelsize, by the last part of the name."""
    metadata = {}

    def add_group(name: str, node: Any) -> None:
        if name in ("MetaData/Camera", "MetaData/voxelsize"):
            keys = node.attrs.keys() & {*_PYME_CAMERA_FIELDS, "x", "y"}
            metadata[name.removeprefix("MetaData/")] = {key: node.attrs[key] for key in keys}

    file.visititems(add_group)
    return metadata

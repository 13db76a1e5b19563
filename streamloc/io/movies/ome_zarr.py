"""Read OME-Zarr 0.4 and 0.5, and plain Zarr arrays, with the zarr package."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from streamloc.core.errors import InputError
from streamloc.io.movies.axes import Axis, MovieChoice, is_z_step, select_index
from streamloc.io.movies.sliced import SlicedMovie
from streamloc.io.reading import convert_pixel_size

_AXIS_CODES = {"time": "T", "channel": "C", "space": "Z"}


class ZarrMovie(SlicedMovie):
    def __init__(self, path: Path, choice: MovieChoice) -> None:
        node: Any = zarr.open(path, mode="r")
        if isinstance(node, zarr.Group) and "multiscales" not in _get_ome_attributes(node):
            images = dict(sorted(_iter_images(node), key=lambda image: (len(image[0]), image[0])))
            if not images:
                raise InputError("it holds no OME-Zarr image: pass the directory of one image or array")
            node = list(images.values())[select_index(Axis("R", len(images), tuple(images)), choice.position)]
            choice = choice.model_copy(update={"position": None})
        array, axes = self._open_full_resolution(node) if isinstance(node, zarr.Group) else (node, None)
        axes = axes or [Axis(f"Q{index}", size) for index, size in enumerate(array.shape[:-2])]
        super().__init__(array, axes, choice)
        self.files = (path,)
        self._drop_unwritten_frames(array.fill_value or 0)

    def _open_full_resolution(self, image: Any) -> tuple[Any, list[Axis]]:
        ome = _get_ome_attributes(image)
        pyramid = ome["multiscales"][0]
        level = pyramid["datasets"][0]
        array = image[level["path"]]
        axis_metadata = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]
        scale = np.ones(array.ndim)
        for transformation in (
            *level.get("coordinateTransformations", ()),
            *pyramid.get("coordinateTransformations", ()),
        ):
            scale *= transformation.get("scale", 1)
        self.pixel_size_nm = convert_pixel_size(float(scale[-1]), float(scale[-2]), axis_metadata[-1].get("unit"))
        labels = tuple(channel.get("label", "") for channel in ome.get("omero", {}).get("channels", ()))
        codes = [_AXIS_CODES.get(axis.get("type", ""), axis["name"].upper()) for axis in axis_metadata[:-2]]
        return array, [
            Axis(code, size, labels if code == "C" else (), is_z_step(step))
            for code, size, step in zip(codes, array.shape[:-2], scale[:-2], strict=True)
        ]


def _get_ome_attributes(group: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = dict(group.attrs)
    return dict(attributes.get("ome", attributes))


def _iter_images(group: Any) -> Iterator[tuple[str, Any]]:
    """Yield (path, group) for each image of a plate or a collection."""
    for _, member in group.groups():
        if "multiscales" in _get_ome_attributes(member):
            yield member.path, member
        else:
            yield from _iter_images(member)

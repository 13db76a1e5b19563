"""Write TIFF and PNG images with their scale and provenance."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from streamloc.io.output import create_file_atomically

TIFF_SUFFIXES = (".tif", ".tiff")


def write_tiff(
    path: Path, image: NDArray[Any], pixel_size_nm: float, *, overwrite: bool, description: dict[str, Any] | None = None
) -> None:
    """Write an image or a stack as an ImageJ TIFF with its scale. Fiji lists `description` in Show Info.

    8- and 16-bit unsigned pixels are kept; all others become float32.
    """
    pixels = image if image.dtype in (np.uint8, np.uint16) else image.astype(np.float32, copy=False)
    _write_tiff(path, pixels, pixel_size_nm, overwrite, description, {"axes": "TYX"[-pixels.ndim :]})


def write_stack(
    path: Path,
    slices: Iterator[NDArray[np.float32]],
    edges_nm: NDArray[np.float32],
    shape: tuple[int, int],
    pixel_size_nm: float,
    *,
    overwrite: bool,
    description: dict[str, Any] | None = None,
) -> None:
    """Stream `slices`, whose z boundaries are `edges_nm`, to a z-stack. Fiji reports the z of each slice's centre."""
    step_nm, slice_count = float(edges_nm[1] - edges_nm[0]), len(edges_nm) - 1
    z_metadata = {"axes": "ZYX", "spacing": step_nm / 1000, "zorigin": -float(edges_nm[0]) / step_nm - 0.5}
    description = {"z_edges_nm": edges_nm.tolist(), **(description or {})}
    _write_tiff(
        path, slices, pixel_size_nm, overwrite, description, z_metadata, shape=(slice_count, *shape), dtype=np.float32
    )


def write_colour_image(
    path: Path,
    image: Image.Image,
    pixel_size_nm: float,
    *,
    overwrite: bool,
    description: dict[str, Any] | None = None,
) -> None:
    """Write `image` as an RGB TIFF with its scale, or as a PNG, depending on the suffix of `path`."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        pixels = np.asarray(image.convert("RGB"))
        return _write_tiff(path, pixels, pixel_size_nm, overwrite, description, {"axes": "YXS"}, photometric="rgb")
    png_info = PngImagePlugin.PngInfo()
    # The PNG's resolution field is left unset: a word processor would display the image at its microscopic size.
    png_info.add_text("Description", _format_description({"image_pixel_nm": pixel_size_nm, **(description or {})}))
    with create_file_atomically(path, overwrite=overwrite) as file:
        image.save(file, "PNG", pnginfo=png_info, compress_level=3)


def _write_tiff(
    path: Path,
    pixels: Any,
    pixel_size_nm: float,
    overwrite: bool,
    description: dict[str, Any] | None,
    axes: dict[str, Any],
    **layout: Any,
) -> None:
    pixels_per_um, metadata = 1000 / pixel_size_nm, axes | {"unit": "um", "Info": _format_description(description)}
    with create_file_atomically(path, overwrite=overwrite) as file:
        tifffile.imwrite(
            file, pixels, imagej=True, resolution=(pixels_per_um, pixels_per_um), metadata=metadata, **layout
        )


def _format_description(description: dict[str, Any] | None) -> str:
    return json.dumps({"streamloc": version("streamloc"), **(description or {})}, indent=2)

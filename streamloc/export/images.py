"""Render selected rows to an image file, whose name selects the kind of image."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from streamloc.core.localizations import Localizations
from streamloc.export.options import ExportOptions
from streamloc.io.images import TIFF_SUFFIXES, write_colour_image, write_stack, write_tiff
from streamloc.io.tables import TableInfo
from streamloc.render.colours import render_colour
from streamloc.render.image import (
    DEFAULT_MAX_SIZE,
    MAX_STACK_SIZE,
    choose_image_grid,
    compute_slice_edges,
    render_image,
    render_slices,
)
from streamloc.render.scale_bar import draw_scale_bar

IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png")


def is_colour_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and _get_image_kind(path) in (".colour", ".color")


def _get_image_kind(path: Path) -> str:
    """Return the inner suffix of a TIFF's name, such as ".stack", or ".colour" for a PNG."""
    return Path(path.stem).suffix.lower() if path.suffix.lower() in TIFF_SUFFIXES else ".colour"


def _get_region_nm(info: TableInfo) -> list[float]:
    """Return the x, y, width and height of what an image shows."""
    return [value * info.camera.pixel_size_nm for value in info.roi or (0, 0, info.width, info.height)]


def compute_output_grid(path: Path | None, info: TableInfo, options: ExportOptions) -> tuple[float, tuple[int, int]]:
    """Return the pixel size in nm and the shape of the image to write to `path`, or of an array."""
    max_size = MAX_STACK_SIZE if path and _get_image_kind(path) == ".stack" else DEFAULT_MAX_SIZE
    _, _, width_nm, height_nm = _get_region_nm(info)
    return choose_image_grid(width_nm, height_nm, options.image_pixel_nm, max_size)


def write_image(
    path: Path, iter_tables: Callable[[], Iterable[Localizations]], info: TableInfo, options: ExportOptions
) -> None:
    """Render the rows of `iter_tables`, which is called once per pass, to `path`."""
    pixel_nm, shape = compute_output_grid(path, info, options)
    left_nm, top_nm, _, _ = _get_region_nm(info)

    def iter_batches() -> Iterator[Localizations]:
        return (table.translate(-left_nm, -top_nm) for table in iter_tables())

    keywords: dict[str, Any] = {"overwrite": options.overwrite, "description": info.model_dump(mode="json")}
    if _get_image_kind(path) == ".stack":
        edges_nm = compute_slice_edges(iter_batches(), options.z_slice_nm)
        return write_stack(
            path, render_slices(iter_batches, pixel_nm, shape, edges_nm), edges_nm, shape, pixel_nm, **keywords
        )
    if not is_colour_image(path):
        return write_tiff(path, render_image(iter_batches(), pixel_nm, shape), pixel_nm, **keywords)
    image, colour_description = render_colour(iter_batches(), pixel_nm, shape, options)
    keywords["description"] |= colour_description
    if options.scale_bar and path.suffix.lower() == ".png":
        keywords["description"]["scale_bar_nm"] = draw_scale_bar(image, pixel_nm, shape[0])
    return write_colour_image(path, image, pixel_nm, **keywords)

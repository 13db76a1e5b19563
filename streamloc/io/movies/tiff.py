"""Read a TIFF stack: plain, BigTIFF, compressed, ImageJ, OME or MetaMorph."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import RESUNIT, TiffFile

from streamloc.core.errors import InputError
from streamloc.core.frames import get_pixel_dtype
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import MovieChoice
from streamloc.io.movies.metamorph import read_metamorph_pixel_size, read_stk_placement
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.ome_recovery import correct_ome_sizes
from streamloc.io.movies.planes import PlaneMovie
from streamloc.io.movies.rescaled import SIGN_OFFSET, RescaledMovie
from streamloc.io.movies.tiff_layout import Page, find_frames, find_ome_pixels
from streamloc.io.reading import convert_pixel_size, parse_size

# tifffile logs corruption that this package reports too; without a handler, Python would print both messages.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_RESOLUTION_UNITS: dict[int, str] = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "um",
}


def open_monochrome(path: Path, ome_xml: str | None = None) -> TiffFile:
    with ExitStack() as cleanup_on_error:
        tiff = cleanup_on_error.enter_context(TiffFile(path, omexml=ome_xml))
        if not tiff.pages:
            raise InputError("it holds no image: copy or save it again")
        if tiff.pages.first.samplesperpixel > 1:
            raise InputError("its frames are RGB: save the camera's monochrome frames, or one channel")
        cleanup_on_error.pop_all()
    return tiff


def open_tiff(path: Path, choice: MovieChoice, *, with_metadata: bool = True) -> Movie:
    """Open one file. `with_metadata` also reads the pixel size, the camera settings and the placement."""
    with ExitStack() as exit_stack:
        tiff = exit_stack.enter_context(open_monochrome(path))
        if corrected_xml := correct_ome_sizes(tiff.ome_metadata):
            tiff = exit_stack.enter_context(open_monochrome(path, corrected_xml))
        layout = find_frames(tiff, choice)
        dtype = np.dtype(layout.key_page.dtype).newbyteorder(tiff.byteorder)
        movie: Movie
        if isinstance(layout.frames, range):
            movie = PlaneMovie([(path, layout.frames)], layout.key_page.shape, dtype)
        elif layout.key_page.is_final:  # uncompressed: skip the decoder, which costs more than the read
            parts = [(file, [page.dataoffsets[0] for page in pages]) for file, pages in _group_by_file(layout.frames)]
            movie = PlaneMovie(parts, layout.key_page.shape, dtype)
        else:
            movie = EncodedMovie(layout.frames, layout.key_page.shape, dtype)
        if _is_imagej_signed(tiff):
            movie = RescaledMovie(movie, -SIGN_OFFSET)
        movie.expected_frame_count, movie.is_truncated = layout.expected_frame_count, layout.is_truncated
        movie.truncation_note = layout.truncation_note
        if with_metadata:
            movie.pixel_size_nm = next(filter(None, _iter_pixel_sizes(tiff, layout.series)), None)
            movie.placement = read_stk_placement(tiff) if tiff.is_stk else read_micro_manager_placement(tiff)
            movie.set_camera_settings(**read_micro_manager_camera(tiff))
    return movie


def _is_imagej_signed(tiff: TiffFile) -> bool:
    """ImageJ stores signed 16-bit pixels plus 32768, with a linear calibration function (0) that subtracts it."""
    calibration = [(tiff.imagej_metadata or {}).get(key) for key in ("cf", "c0", "c1")]
    return calibration == [0, -SIGN_OFFSET, 1] and tiff.pages.first.dtype == np.uint16


def _group_by_file(pages: list[Page]) -> Iterator[tuple[Path, Iterator[Page]]]:
    for file, file_pages in groupby(pages, lambda page: page.parent.filehandle):
        yield Path(file.path), file_pages


class EncodedMovie(Movie):
    """Frames that tifffile decodes. `sample` selects one of the planes of a page that has several."""

    def __init__(self, pages: list[Page], shape: tuple[int, ...], dtype: np.dtype[Any], sample: int = 0) -> None:
        super().__init__(len(pages), shape)
        get_pixel_dtype(dtype)
        self.files = tuple(dict.fromkeys(file for file, _ in _group_by_file(pages)))
        self._pages, self._dtype, self._sample = pages, dtype.newbyteorder("="), sample

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._allocate_frames(stop - start, self._dtype)
        for page, frame in zip(self._pages[start:stop], pixels, strict=True):
            if (file := page.parent.filehandle).closed:
                self._resources.close()  # keep one file open at a time, as there may be thousands
                file.open()
                self._resources.callback(file.close)
            if page.shape == self.shape:
                page.asarray(out=frame)
            else:
                frame[:] = page.asarray()[self._sample]
        return pixels


def _iter_pixel_sizes(tiff: TiffFile, series: int) -> Iterator[float | None]:
    """Yield the pixel size in nm, or None, from each source of metadata, the most specific first."""
    page = tiff.pages.first
    ome = find_ome_pixels(tiff, series)
    width = parse_size(ome.get("PhysicalSizeX"))
    yield convert_pixel_size(width, parse_size(ome.get("PhysicalSizeY", width)), ome.get("PhysicalSizeXUnit", "µm"))
    yield read_micro_manager_pixel_size(tiff)
    yield read_metamorph_pixel_size(tiff)
    x, y = page.resolution
    if x and y:
        unit = (tiff.imagej_metadata or {}).get("unit")
        yield convert_pixel_size(1 / x, 1 / y, _RESOLUTION_UNITS.get(page.resolutionunit))
        yield convert_pixel_size(1 / x, 1 / y, unit)


def _get_frame_tags(tiff: TiffFile) -> dict[str, Any]:
    """Return Micro-Manager's metadata of the first frame. A separate image file has it in ImageJ's Info property."""
    tags = tiff.pages.first.tags.valueof("MicroManagerMetadata")
    if tags is None:
        with suppress(ValueError, RecursionError):
            tags = json.loads(str((tiff.imagej_metadata or {}).get("Info")))
    return tags if isinstance(tags, dict) else {}


def get_micro_manager_summary(tiff: TiffFile) -> dict[str, Any]:
    summary = (tiff.micromanager_metadata or {}).get("Summary")
    return summary if isinstance(summary, dict) else {}


def read_micro_manager_placement(tiff: TiffFile) -> Placement:
    """Return the placement in the first frame's tags, or in the JSON description that `streamloc bridge` writes."""
    page, tags = tiff.pages.first, _get_frame_tags(tiff)
    if not tags and page.description.startswith("{"):
        with suppress(ValueError):
            tags = json.loads(page.description)
    return Placement.from_tags(tags, page.imagewidth)


def read_micro_manager_camera(tiff: TiffFile) -> dict[str, object]:
    """Return the `Camera` fields in the first frame's tags. Only Hamamatsu's sCMOS cameras report their calibration."""
    tags = _get_frame_tags(tiff)
    camera = tags.get("Camera") or tags.get("Core-Camera")
    if f"{camera}-EMGain" in tags:
        return {}
    return {
        "offset": tags.get(f"{camera}-CONVERSION FACTOR OFFSET"),
        "electrons_per_adu": tags.get(f"{camera}-CONVERSION FACTOR COEFF"),
    }


def read_micro_manager_pixel_size(tiff: TiffFile) -> float | None:
    """Return the pixel size in nm from the first frame's tags or else the summary. Both account for binning."""
    sizes_um = (
        parse_size(tags.get(name))
        for tags in (_get_frame_tags(tiff), get_micro_manager_summary(tiff))
        for name in ("PixelSizeUm", "PixelSize_um")
    )
    size_um = next(filter(None, sizes_um), 0)
    return convert_pixel_size(size_um, size_um, "um")

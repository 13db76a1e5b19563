"""Read Zeiss LSM files with tifffile. A page holds all channels of one plane, and a thumbnail page follows it."""

from itertools import takewhile
from math import prod
from pathlib import Path

import numpy as np
from tifffile import TIFF, TiffFile

from streamloc.core.errors import InputError
from streamloc.io.movies.axes import Axis, MovieChoice, select_index, select_planes
from streamloc.io.movies.movie import CONVERSION_ADVICE, Movie
from streamloc.io.movies.planes import PlaneMovie
from streamloc.io.movies.tiff import EncodedMovie
from streamloc.io.movies.tiff_layout import is_complete
from streamloc.io.reading import convert_pixel_size


def open_lsm(path: Path, choice: MovieChoice) -> Movie:
    with TiffFile(path) as tiff:
        if not tiff.pages or not (info := tiff.lsm_metadata):
            raise InputError("it has no LSM metadata: copy it again, or rename it to .tif if it is a plain TIFF")
        key_page, page_count = tiff.pages.first, len(tiff.pages)
        if not TIFF.CZ_LSMINFO_SCANTYPE.get(info["ScanType"], "").endswith("YX") or key_page.axes[-2:] != "YX":
            raise InputError(f"it is a line scan, an x-z scan or RGB: {CONVERSION_ADVICE}")
        names = tuple(info.get("ChannelColors", {}).get("ColorNames", ()))[: key_page.samplesperpixel]
        channel = select_index(Axis("C", key_page.samplesperpixel, names), choice.channel)
        axes = [
            Axis("R", max(info.get("DimensionM", 1), 1) * max(info.get("DimensionP", 1), 1)),  # tiles and positions
            Axis("T", info["DimensionTime"]),
            Axis("Z", info["DimensionZ"], is_spatial=True),
        ]
        if page_count > 2 * prod(axis.size for axis in axes):
            raise InputError(f"it holds more planes than its metadata declares: {CONVERSION_ADVICE}")
        planes = select_planes(axes, choice.model_copy(update={"channel": None}))
        page_indices = range(2 * planes.start, min(2 * planes.stop, page_count), 2 * planes.step)
        tiff.pages.useframes = True  # parse only the offsets
        pages = list(takewhile(is_complete, (tiff.pages[index] for index in page_indices)))
        shape, dtype = key_page.shape[-2:], np.dtype(key_page.dtype).newbyteorder(tiff.byteorder)
        movie: Movie
        if key_page.is_final and key_page.databytecounts == (prod(shape) * dtype.itemsize,) * key_page.samplesperpixel:
            movie = PlaneMovie([(path, [page.dataoffsets[channel] for page in pages])], shape, dtype)
        else:
            movie = EncodedMovie(pages, shape, dtype, channel)
    movie.expected_frame_count = len(planes)
    movie.pixel_size_nm = convert_pixel_size(info["VoxelSizeX"], info["VoxelSizeY"], "m")
    return movie

"""Recover the axes of an OME-TIFF whose XML is inconsistent or lost. Writers put the XML at the end of the file."""

import re
import struct
from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage

from streamloc.io.movies.axes import Axis

MAX_PERIOD = 32  # planes per time point
MAX_FALSE_ALARM_PROBABILITY = 1e-4  # for each period that is tested

_SAMPLE_PAGE_COUNT = 4 * MAX_PERIOD
_SAMPLE_PIXEL_COUNT = 1 << 16  # per page
_DESCRIPTION_TAG = 270
_XML_PREFIX_BYTES = 1 << 16


def correct_ome_sizes(xml: str | None) -> str | None:
    """Return `xml` with each size enlarged to cover its TiffData's indices, or None if no size is too small.

    tifffile omits the planes beyond a declared size, such as a second camera's.
    """
    if not xml or "First" not in xml:
        return None
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        return None
    is_corrected = False
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        planes = pixels.findall("{*}TiffData")
        for code in "CZT":
            size = 1 + max((int(plane.get(f"First{code}", 0)) for plane in planes), default=0)
            if size > int(pixels.get(f"Size{code}", 1)):
                pixels.set(f"Size{code}", str(size))
                is_corrected = True
    if not is_corrected:
        return None
    for element in root.iter():  # tifffile does not accept a namespace prefix on every element
        element.tag = element.tag.rpartition("}")[2]
    return ElementTree.tostring(root, "unicode")


def read_truncated_description(tiff: TiffFile) -> str | None:
    """Return the remaining start of the first page's description if it extends past the end of the file, else None.

    tifffile omits such a tag, so this reads the directory itself.
    """
    file, tiff_format = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.first.offset)
    (tag_count,) = struct.unpack(tiff_format.tagnoformat, file.read(tiff_format.tagnosize))
    for code, _, size, value in struct.iter_unpack(
        tiff_format.tagheaderformat, file.read(tag_count * tiff_format.tagsize)
    ):
        (offset,) = struct.unpack(tiff_format.offsetformat, value)
        if code == _DESCRIPTION_TAG and size > len(value) and offset + size > file.size:
            file.seek(min(offset, file.size))
            return file.read(_XML_PREFIX_BYTES).decode(errors="replace")
    return None


def parse_partial_axes(xml_prefix: str) -> list[Axis] | None:
    """Return the axes of the first image in `xml_prefix`, slowest first, or None if they are not in it."""
    if not (element := re.search(r"<(?:\w+:)?Pixels\s[^>]*>", xml_prefix)):
        return None
    sizes = dict(re.findall(r'\bSize([TZC])="(\d+)"', element[0]))
    if not (order := re.search(r'DimensionOrder="XY([TZC]{3})"', element[0])):
        return None
    return [Axis(code, int(sizes.get(code, 1))) for code in reversed(order[1])]


def infer_axes(pages: Sequence[TiffPage | TiffFrame]) -> list[Axis]:
    """Return a time axis and a channel axis for `pages`, whose channels may be interleaved.

    In one time series, a page is most similar to the next. With N channels, it is more similar to the Nth next.
    """
    from scipy.special import stdtr  # slow to import, and needed only for damaged files

    if not pages:
        return []
    step = max(1, round((pages[0].size / _SAMPLE_PIXEL_COUNT) ** 0.5))
    samples = np.array([page.asarray()[::step, ::step].astype(np.float32) for page in pages[:_SAMPLE_PAGE_COUNT]])
    period, period_distances = 1, np.square(samples[1:] - samples[:-1]).mean(axis=(1, 2))
    for lag in range(2, min(MAX_PERIOD, len(samples) - 3) + 1):
        distances = np.square(samples[lag:] - samples[:-lag]).mean(axis=(1, 2))
        changes = distances - period_distances[: len(distances)]
        t_value = changes.mean() * len(changes) ** 0.5 / max(changes.std(ddof=1), 1e-12)  # a paired t-test
        if stdtr(len(changes) - 1, t_value) < MAX_FALSE_ALARM_PROBABILITY:
            period, period_distances = lag, distances
    return [Axis("T", -(-len(pages) // period)), Axis("C", period)]

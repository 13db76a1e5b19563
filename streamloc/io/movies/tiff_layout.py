"""Locate the frames in a TIFF, and detect missing ones.

tifffile fills missing frames with zeros, and reads a truncated ImageJ stack as a single image. Its `series` are
therefore used only for formats whose metadata defines the frame order, and are validated.
"""

import json
import re
import struct
from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod
from xml.etree import ElementTree

from tifffile import TiffFile, TiffFrame, TiffPage

from streamloc.core.errors import InputError
from streamloc.io.movies.axes import ALL, AmbiguousMovieError, Axis, MovieChoice, is_z_step, select_index, select_planes
from streamloc.io.movies.metamorph import is_stk_stack, select_stk_planes
from streamloc.io.movies.movie import CONVERSION_ADVICE
from streamloc.io.movies.ome_recovery import infer_axes, parse_partial_axes, read_truncated_description
from streamloc.io.reading import parse_size

Page = TiffPage | TiffFrame

MAX_OME_PLANES = 20_000_000

_ORDERED_BY_METADATA = {"ome", "lsm", "fluoview", "scanimage"}
_MAX_PADDING_BYTES = 16  # upper bound on the padding that writers put before a TIFF directory


@dataclass(frozen=True)
class Layout:
    frames: range | list[Page]  # a range holds the byte offsets of evenly spaced raw frames
    expected_frame_count: int  # as declared by the metadata
    is_truncated: bool
    key_page: TiffPage  # provides the frames' shape and dtype
    series: int = 0
    truncation_note: str = ""


def find_frames(tiff: TiffFile, choice: MovieChoice) -> Layout:
    """Return the complete frames of the selected stack. Raise `InputError` if the file is ambiguous or inconsistent."""
    if _has_series(tiff):
        return _find_layout_from_series(tiff, choice)
    if not _read_declared_axes(tiff):
        if is_stk_stack(tiff):
            return _find_stk_layout(tiff, choice)
        xml_prefix = read_truncated_description(tiff)
        if xml_prefix is not None or ".ome." in tiff.filename.lower():
            return _find_layout_without_ome_xml(tiff, choice, xml_prefix)
    return _find_layout_from_directories(tiff, choice)


def _find_stk_layout(tiff: TiffFile, choice: MovieChoice) -> Layout:
    if not (key_page := tiff.pages.first).is_final:
        raise InputError(f"it is a compressed MetaMorph stack: {CONVERSION_ADVICE}")
    return _build_contiguous_layout(key_page, key_page.dataoffsets[0], select_stk_planes(tiff, choice))


def _has_series(tiff: TiffFile) -> bool:
    if not any(getattr(tiff, f"is_{kind}") for kind in _ORDERED_BY_METADATA):
        return False
    for element in re.findall(r"<(?:\w+:)?(?:Pixels|TiffData)\s[^>]*", tiff.ome_metadata or ""):
        # tifffile would allocate memory for each declared plane.
        if prod(map(int, re.findall(r'\b(?:Size[TZC]|PlaneCount)="(\d+)"', element))) > MAX_OME_PLANES:
            raise InputError(f"its OME metadata declares over {MAX_OME_PLANES:,} planes: copy or save it again")
    if tiff.series[0].kind in _ORDERED_BY_METADATA:
        return True
    if tiff.ome_metadata and (link := ElementTree.fromstring(tiff.ome_metadata).find("{*}BinaryOnly")) is not None:
        raise InputError(f"it is one part of a set: pass {link.get('MetadataFile')}, which has the set's metadata")
    return False


def _find_layout_from_series(tiff: TiffFile, choice: MovieChoice) -> Layout:
    movies = [series for series in tiff.series if not series.keyframe.is_reduced]  # not thumbnails
    series_index = 0
    if len(movies) > 1:
        series_index = select_index(Axis("R", len(movies), tuple(series.name for series in movies)), choice.position)
        choice = choice.model_copy(update={"position": None})
    series = movies[series_index]
    ome_pixels = find_ome_pixels(tiff, series_index)
    channels = tuple(channel.get("Name", "") for channel in ome_pixels.iterfind("{*}Channel"))
    is_z_spatial = is_z_step(parse_size(ome_pixels.get("PhysicalSizeZ"))) or _has_distinct_z_positions(ome_pixels)
    axes = [
        Axis(code, size, channels if code == "C" else (), is_z_spatial)
        for code, size in zip(series.axes[:-2], series.shape[:-2], strict=True)
    ]
    planes = select_planes(axes, choice)
    if series.dataoffset is not None and series.keyframe.parent is tiff:
        return replace(_build_contiguous_layout(series.keyframe, series.dataoffset, planes), series=series_index)
    pages = [page if (page := series[plane]) is not None and is_complete(page) else None for plane in planes]
    frames = [page for page in takewhile(lambda page: page is not None, pages) if page is not None]
    if any(page is not None for page in pages[len(frames) :]):
        raise InputError(f"frame {len(frames)} is missing, but later ones exist: put all its parts in one directory")
    return Layout(frames, len(planes), False, series.keyframe, series_index)


def _has_distinct_z_positions(ome_pixels: ElementTree.Element) -> bool:
    return len({parse_size(plane.get("PositionZ")) for plane in ome_pixels.iterfind("{*}Plane[@PositionZ]")}) > 1


def find_ome_pixels(tiff: TiffFile, series: int) -> ElementTree.Element:
    """Return the OME-XML Pixels element of `series`, or an empty element."""
    is_ome = tiff.is_ome and tiff.series[0].kind == "ome"
    elements = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels") if is_ome else []
    return elements[series] if series < len(elements) else ElementTree.Element("Pixels")


def _find_layout_without_ome_xml(tiff: TiffFile, choice: MovieChoice, xml_prefix: str | None) -> Layout:
    """Select planes by the axes in `xml_prefix`, which is the remainder of truncated XML, or else by the pixels."""
    layout = _find_layout_from_directories(tiff, MovieChoice())
    layout = replace(layout, is_truncated=layout.is_truncated or xml_prefix is not None)
    axes = parse_partial_axes(xml_prefix or "")
    if axes and prod(axis.size for axis in axes) == len(layout.frames):  # otherwise it has several images
        planes = select_planes(axes, choice)
    else:
        layout = replace(
            layout, truncation_note=". Its OME metadata is lost: check that they are of one channel, position and slice"
        )
        pages = layout.frames
        if isinstance(pages, range):
            pages = _build_virtual_frames(layout.key_page, pages)
        axes = [Axis("T", len(pages))] if choice.channel == ALL else infer_axes(pages)
        try:
            planes = select_planes(axes, choice)
        except AmbiguousMovieError as error:
            raise InputError(
                f"its OME metadata is lost, and its pages alternate as if {error}. "
                f"If they are one time series, pass --channel {ALL}"
            ) from None
    return replace(layout, frames=layout.frames[planes.start : planes.stop : planes.step])


def _build_virtual_frames(key_page: TiffPage, offsets: range) -> list[Page]:
    """Return a frame like the uncompressed `key_page` for the pixels at each of `offsets`."""
    shifts = (offset - key_page.dataoffsets[0] for offset in offsets)
    return [
        TiffFrame(
            key_page.parent,
            index,
            keyframe=key_page,
            dataoffsets=tuple(offset + shift for offset in key_page.dataoffsets),
            databytecounts=key_page.databytecounts,
        )
        for index, shift in enumerate(shifts)
    ]


def _find_layout_from_directories(tiff: TiffFile, choice: MovieChoice) -> Layout:
    first_page = tiff.pages.first
    is_z_spatial = is_z_step(parse_size((tiff.imagej_metadata or {}).get("spacing")))
    axes = [Axis(code, size, is_spatial=is_z_spatial) for code, size in _read_declared_axes(tiff)]
    planes, declared_count = select_planes(axes, choice), prod(axis.size for axis in axes)
    offsets, dangling_offset = _read_directory_offsets(tiff)
    if first_page.is_final and first_page.offset < (start := first_page.dataoffsets[0]):
        # ImageJ and tifffile write one directory, all frames, then the other directories (none if over 4 GB).
        second_offset = offsets[1] if len(offsets) > 1 else dangling_offset
        frame_capacity, padding = divmod(second_offset - start, first_page.nbytes)
        if (
            declared_count > 1
            and len(offsets) <= declared_count
            and (not second_offset or frame_capacity >= declared_count)
        ):
            if len(offsets) > 1 and _read_page_at(tiff, second_offset, 1).is_shaped:
                raise InputError("it holds several stacks: save each as a separate movie")
            return _build_contiguous_layout(first_page, start, planes, is_truncated=bool(dangling_offset))
        # The same layout, but the description is lost.
        if dangling_offset and frame_capacity > len(offsets) and padding < _MAX_PADDING_BYTES:
            return _build_contiguous_layout(
                first_page, start, planes if len(planes) < declared_count else range(frame_capacity), is_truncated=True
            )
    frames = _read_pages(tiff, offsets)
    is_truncated = bool(dangling_offset) or len(frames) < len(offsets)
    if first_page.is_final and dangling_offset and len(frames) == len(offsets):
        frames = _recover_last_stack(first_page, frames, [*offsets, dangling_offset])
    if len(planes) < declared_count:
        if len(frames) > declared_count:
            raise InputError("it holds several stacks: save each as a separate movie")
        frames = frames[planes.start : planes.stop : planes.step]
    return Layout(frames, len(planes), is_truncated, first_page)


def _recover_last_stack(key_page: TiffPage, frames: list[Page], directory_offsets: list[int]) -> list[Page]:
    """Return `frames`, plus the complete frames of the last appended stack whose directories are lost.

    A stack is one directory, all frames, then the other directories. `directory_offsets` ends with the first lost one.
    """
    for index in reversed(range(len(frames))):
        if directory_offsets[index] < (start := frames[index].dataoffsets[0]):
            frame_capacity, padding = divmod(directory_offsets[index + 1] - start, key_page.nbytes)
            if frame_capacity <= len(frames) - index or padding >= _MAX_PADDING_BYTES:
                break
            stop = min(start + frame_capacity * key_page.nbytes, key_page.parent.filehandle.size - key_page.nbytes + 1)
            return frames[:index] + _build_virtual_frames(key_page, range(start, stop, key_page.nbytes))
    return frames


def _read_declared_axes(tiff: TiffFile) -> list[tuple[str, int]]:
    """Return (code, size) of the axes before Y and X, from ImageJ's or tifffile's description."""
    if imagej := tiff.imagej_metadata:
        axes = [(axis, imagej.get(key, 1)) for axis, key in (("T", "frames"), ("Z", "slices"), ("C", "channels"))]
        return axes if any(size > 1 for _, size in axes) else [("T", imagej.get("images", 1))]
    description = tiff.pages.first.shaped_description or ""
    if not description.startswith("{"):
        return []
    shaped = json.loads(description)
    axes = list(zip(shaped.get("axes") or "Q" * len(shaped["shape"]), shaped["shape"], strict=True))
    while axes and prod(size for _, size in axes) * tiff.pages.first.size > prod(shaped["shape"]):
        axes.pop()
    return axes


def _build_contiguous_layout(key_page: TiffPage, start: int, planes: range, is_truncated: bool = False) -> Layout:
    """Return the layout of `planes`, which index frames stored contiguously from byte `start`."""
    frame_bytes = key_page.nbytes
    stop = min(planes.stop, (key_page.parent.filehandle.size - start) // frame_bytes)
    return Layout(
        range(start + planes.start * frame_bytes, start + stop * frame_bytes, planes.step * frame_bytes),
        len(planes),
        is_truncated,
        key_page,
    )


def _read_directory_offsets(tiff: TiffFile) -> tuple[list[int], int]:
    """Return the offsets of the complete TIFF directories, and the last next-directory offset (0 if intact)."""
    file, tiff_format = tiff.filehandle, tiff.tiff
    offsets: dict[int, None] = {}
    offset = tiff.pages.first.offset
    while offset and offset not in offsets:
        try:
            file.seek(offset)
            (tag_count,) = struct.unpack(tiff_format.tagnoformat, file.read(tiff_format.tagnosize))
            file.seek(offset + tiff_format.tagnosize + tag_count * tiff_format.tagsize)
            (next_offset,) = struct.unpack(tiff_format.offsetformat, file.read(tiff_format.offsetsize))
        except struct.error:
            break
        if not tag_count:  # unwritten zeros in a preallocated file
            break
        offsets[offset] = None
        offset = next_offset
    return list(offsets), offset


def _read_pages(tiff: TiffFile, offsets: list[int]) -> list[Page]:
    """Return a `TiffFrame` per complete frame. Parsing all tags is slow, so only frames that may differ are parsed."""
    first_page = tiff.pages.first
    frames: list[Page] = []
    for index, offset in enumerate(offsets):
        frame = TiffFrame(tiff, index, offset=offset)
        if not is_complete(frame):
            break
        if not first_page.is_final or frame.databytecounts != first_page.databytecounts:
            page = _read_page_at(tiff, offset, index)
            if page.is_reduced:
                continue
            if page.hash != first_page.hash:
                raise InputError(
                    f"frame {len(frames)} ({page.shape}, {page.dtype}) is not stored like the first "
                    f"({first_page.shape}, {first_page.dtype}): save frames of one size and type"
                )
        frame.keyframe = first_page
        frames.append(frame)
    return frames


def _read_page_at(tiff: TiffFile, offset: int, index: int) -> TiffPage:
    tiff.filehandle.seek(offset)
    return TiffPage(tiff, index)


def is_complete(page: Page) -> bool:
    file_size = page.parent.filehandle.size
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    return bool(segments) and all(offset > 0 and 0 < count <= file_size - offset for offset, count in segments)

"""Read Leica LIF files, whose container the liffile package parses."""

import logging
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from liffile import LifFile, LifFileType, LifImage

from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape
from streamloc.io.movies.axes import Axis, MovieChoice, select_index, select_indices
from streamloc.io.movies.limits import BoundedFile
from streamloc.io.movies.movie import CONVERSION_ADVICE, Movie
from streamloc.io.movies.planes import PlaneMovie, find_complete_frames
from streamloc.io.reading import convert_pixel_size

logging.getLogger("liffile").addHandler(logging.NullHandler())

MAX_POSITIONS = 100_000

_AXIS_CODES = {"1": "X", "2": "Y", "3": "Z", "4": "T", "5": "C", "9": "C", "10": "R"}  # by DimID; 5, 9: wavelengths


class _Dimension(NamedTuple):
    size: int = 1
    stride_bytes: int = 0
    step: float = 0  # between two elements
    unit: str = ""


def open_lif(path: Path, choice: MovieChoice) -> Movie:
    with BoundedFile(path) as file, LifFile(file) as container:
        if container.type != LifFileType.LIF:  # the other types refer to further files
            raise InputError("it is not a LIF container: save the project as .lif in LAS X")
        image, tile = _select_position(container, choice)
        dimensions, dtype, block = _read_dimensions(image), image.dtype, image.memory_block
    x, y = dimensions.pop("X", _Dimension()), dimensions.pop("Y", _Dimension())
    if (x.stride_bytes, y.stride_bytes) != (dtype.itemsize, x.size * dtype.itemsize):
        raise InputError(f"its {image.path} is RGB or not an x-y image: choose another with --position, or export it")
    check_shape((y.size, x.size))
    channels = image.xml_element.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    start = block.offset + tile * dimensions.pop("R", _Dimension()).stride_bytes
    choice = choice.model_copy(update={"position": None})
    if "C" not in dimensions:
        channel = select_index(Axis("C", len(channels), tuple(map(_get_channel_name, channels))), choice.channel)
        start += int(channels[channel].attrib["BytesInc"])
        choice = choice.model_copy(update={"channel": None})
    elif len(channels) > 1:
        raise InputError(f"its {image.path} has both channels and wavelengths: {CONVERSION_ADVICE}")
    axes = [
        Axis(code, dimension.size, is_spatial=dimension.step != 0, is_spectral=True)
        for code, dimension in dimensions.items()
    ]
    frame_bytes = y.size * y.stride_bytes
    time = _Dimension(1, frame_bytes)
    for dimension, index in zip(dimensions.values(), select_indices(axes, choice), strict=True):
        if index is None:
            time = dimension
        else:
            start += index * dimension.stride_bytes
    if time.stride_bytes < frame_bytes or start < block.offset:
        raise InputError(f"the frames of its {image.path} overlap: copy or save it again")
    stop = min(start + time.size * time.stride_bytes, block.offset + block.size - frame_bytes + 1)
    offsets = find_complete_frames(path, range(start, stop, time.stride_bytes), frame_bytes)
    movie = PlaneMovie([(path, offsets)], (y.size, x.size), dtype)
    movie.expected_frame_count = time.size
    movie.pixel_size_nm = convert_pixel_size(abs(x.step), abs(y.step), x.unit)
    return movie


def _select_position(container: LifFile, choice: MovieChoice) -> tuple[LifImage, int]:
    """Return the selected image and the index of its tile. Each tile of each image is one position."""
    positions: dict[str, tuple[LifImage, int]] = {}
    for image in container.images:
        if isinstance(image, LifImage):  # not photon records
            tiles = image.xml_element.find("Data/Image/ImageDescription/Dimensions/DimensionDescription[@DimID='10']")
            tile_count = 1 if tiles is None else int(tiles.attrib["NumberOfElements"])
            if len(positions) + tile_count > MAX_POSITIONS:
                raise InputError(f"it declares over {MAX_POSITIONS:,} positions: copy or save it again")
            for tile in range(tile_count):
                name = f"{image.path}/{tile}" if tile_count > 1 else image.path
                positions[f"{name} #{len(positions)}" if name in positions else name] = image, tile
    if not positions:
        raise InputError("it holds no image: copy or save it again")
    return list(positions.values())[select_index(Axis("R", len(positions), tuple(positions)), choice.position)]


def _read_dimensions(image: LifImage) -> dict[str, _Dimension]:
    """Return the dimensions with several elements by axis code, with the byte strides that liffile does not expose."""
    dimensions = {}
    for element in image.xml_element.iterfind("Data/Image/ImageDescription/Dimensions/DimensionDescription"):
        fields = element.attrib
        if (size := int(fields["NumberOfElements"])) > 1:
            if (code := _AXIS_CODES.get(fields["DimID"])) is None or code in dimensions:
                raise InputError(f"its {image.path} has the unknown DimID {fields['DimID']}: {CONVERSION_ADVICE}")
            step = float(fields["Length"]) / (size - 1)
            dimensions[code] = _Dimension(size, int(fields["BytesInc"]), step, fields["Unit"])
    return dimensions


def _get_channel_name(channel: Element) -> str:
    dye = channel.findtext("ChannelProperty[Key='DyeName']/Value", "").removeprefix("Leica/")
    return dye or channel.get("LUTName", "")

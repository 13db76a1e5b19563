"""Find the frames of an acquisition that Micro-Manager saved as separate image files, in a directory per position."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamloc.core.errors import InputError
from streamloc.io.movies.axes import AxisIndices, MovieChoice
from streamloc.io.movies.micro_manager import select_named_planes

_VERSION_1_PATTERN = re.compile(r"img_(\d{9})_(.*)_(\d{3})\.tif", re.IGNORECASE)  # time, channel, slice
_VERSION_2_PATTERN = re.compile(r"img((?:_(?:channel|position|time|z)\d{3,9})+)\.tif", re.IGNORECASE)
_AXIS_CODES = {"channel": "C", "position": "R", "time": "T", "z": "Z"}
_MAX_SUMMARY_BYTES = 1 << 22  # the rest of metadata.txt describes each frame, and can take gigabytes


def parse_image_name(name: str) -> AxisIndices | None:
    """Return the axis indices in the file name `name`, or None if Micro-Manager did not choose that name."""
    if match := _VERSION_1_PATTERN.fullmatch(name):
        return {"T": int(match[1]), "C": match[2], "Z": int(match[3])}
    if match := _VERSION_2_PATTERN.fullmatch(name):
        return {_AXIS_CODES[axis]: int(index) for axis, index in re.findall(r"([a-z]+)(\d+)", match[1].lower())}
    return None


def list_images(directory: Path) -> dict[Path, AxisIndices]:
    return {file: indices for file in sorted(directory.iterdir()) if (indices := parse_image_name(file.name))}


def list_position_images(root: Path) -> dict[Path, AxisIndices]:
    """Return the images in the subdirectories of `root`, each of which is a position with that name."""
    directories = sorted(filter(Path.is_dir, root.iterdir()), key=lambda path: (len(path.name), path.name))
    images = [image for directory in directories for image in list_images(directory).items()]
    images.sort(key=lambda image: image[1].get("R", 0))
    return {file: indices | {"R": file.parent.name} for file, indices in images}


def list_series_images(path: Path, choice: MovieChoice) -> dict[Path, AxisIndices]:
    """Return the images beside `path` that have its channel and position, unless `choice` selects those."""
    path_indices = parse_image_name(path.name) or {}
    codes = [code for code, requested in (("C", choice.channel), ("R", choice.position)) if requested is None]
    return {
        file: indices
        for file, indices in list_images(path.parent).items()
        if all(indices.get(code) == path_indices.get(code) for code in codes)
    }


def select_images(images: dict[Path, AxisIndices], choice: MovieChoice) -> tuple[list[Path], list[int]]:
    """Return the files of the selected movie, sorted by time, and their time points."""
    files = list(images)
    indices, times = select_named_planes(list(images.values()), _read_summary(files[0].parent), choice)
    if not indices:
        raise InputError("no file matches that channel, position and slice: choose others")
    return [files[index] for index in indices], times


def _read_summary(directory: Path) -> dict[str, Any]:
    """Return the summary at the start of metadata.txt, which is not valid JSON until the acquisition ends."""
    with suppress(FileNotFoundError, ValueError, RecursionError), (directory / "metadata.txt").open("rb") as file:
        text = file.read(_MAX_SUMMARY_BYTES).decode(errors="replace")
        if match := re.search(r'"Summary"\s*:\s*(?=\{)', text):
            return dict(json.JSONDecoder().raw_decode(text, match.end())[0])
    return {}

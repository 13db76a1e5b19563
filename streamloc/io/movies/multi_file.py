"""Group and order the files of a movie that spans several TIFF files."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.movies import TIFF_SUFFIXES
from streamloc.io.movies.axes import SELECTABLE_AXES, AxisIndices, MovieChoice, find_first_gap, select_indexed_planes
from streamloc.io.movies.micro_manager import detect_stack_format, open_mmstack, open_ndtiff
from streamloc.io.movies.micro_manager_files import (
    list_position_images,
    list_series_images,
    parse_image_name,
    select_images,
)
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.ndtiff_index import NDTIFF_INDEX
from streamloc.io.movies.planes import iter_part_slices
from streamloc.io.movies.tiff import open_monochrome, open_tiff
from streamloc.io.reading import translate_read_errors

_MMSTACK_PART_PATTERN = re.compile(r"(.*MMStack(?:_Pos_?\d+|_Default)?)(?:_(\d+))?\.ome\.tif", re.IGNORECASE)
_AXIS_LABEL_PATTERNS = {"C": "c|ch|chan|channel|w|cam|camera", "R": "p|pos|position|xy|s|fov", "Z": "z|slice"}


def open_tiff_set(path: Path, choice: MovieChoice) -> Movie:
    """Open the TIFF at `path`, together with the other parts of its recording, if any."""
    with open_monochrome(path) as tiff:
        stack_format = detect_stack_format(tiff)
    if stack_format == "ndtiff":
        return open_ndtiff(path.parent, choice)
    if stack_format == "mmstack":
        return open_mmstack(path, choice)
    if parse_image_name(path.name):
        return _open_series(*select_images(list_series_images(path, choice), choice), MovieChoice(join=choice.join))
    movie = open_tiff(path, choice)
    parts = _find_resaved_parts(path)
    if len(movie.files) > 1 or len(parts) < 2:
        return movie
    _check_gaps(list(parts.values()), list(parts), choice)
    return _ConcatenatedMovie(list(parts.values()), choice)


def _find_resaved_parts(path: Path) -> dict[int, Path]:
    """Return Micro-Manager's parts by part number, from their names: re-saving by another program loses the index."""
    if not (path_match := _MMSTACK_PART_PATTERN.fullmatch(path.name)):
        return {}
    matches = ((_MMSTACK_PART_PATTERN.fullmatch(file.name), file) for file in path.parent.iterdir())
    return dict(
        sorted(
            (int(match[2] or 0), file) for match, file in matches if match and match[1].lower() == path_match[1].lower()
        )
    )


def open_directory(directory: Path, choice: MovieChoice) -> Movie:
    for candidate in (directory, directory / "Full resolution"):
        if (candidate / NDTIFF_INDEX).exists():
            return open_ndtiff(candidate, choice)
    # Skip hidden files: macOS creates a "._" file for each real one.
    files = sorted(file for file in directory.iterdir() if file.suffix.lower() in TIFF_SUFFIXES and file.name[0] != ".")
    images = {file: indices for file in files if (indices := parse_image_name(file.name))}
    if len(images) == len(files) and (images := images or list_position_images(directory)):
        return _open_series(*select_images(images, choice), MovieChoice(join=choice.join))
    if not files:
        raise InputError("it holds no TIFF file: pass a movie, or the directory that contains its files")
    with translate_read_errors(files[0].name), open_monochrome(files[0]) as tiff:
        stack_format, linked_names = (
            detect_stack_format(tiff),
            set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or "")),
        )
    if stack_format == "mmstack" and len({file.name.partition("MMStack")[0] for file in files}) == 1:
        return open_mmstack(files[0], choice, all_positions=True)
    if (
        stack_format == "ndtiff"
        or len(files) in (1, len(_find_resaved_parts(files[0])))
        or linked_names >= {file.name for file in files}
    ):
        return open_tiff_set(files[0], choice)
    return _open_numbered_files(files, choice)


def _open_numbered_files(files: list[Path], choice: MovieChoice) -> Movie:
    axis_indices = _parse_axis_indices(files)
    name_choice = {
        axis_name: getattr(choice, axis_name) for code, axis_name in SELECTABLE_AXES.items() if code in axis_indices[0]
    }
    indices, times = select_indexed_planes(axis_indices, MovieChoice(**name_choice))
    if not indices:
        raise InputError("no file matches that channel, position and slice: choose others")
    file_choice = choice.model_copy(update=dict.fromkeys(name_choice))
    return _open_series([files[index] for index in indices], times, file_choice)


def _open_series(files: list[Path], times: list[int], choice: MovieChoice) -> Movie:
    """Open `files`, whose time points are `times`, as one movie. `choice` applies within each file."""
    _check_gaps(files, times, choice)
    with translate_read_errors(files[0].name), open_tiff(files[0], choice) as first_part:
        if len(first_part) == 1:
            return _FilePerFrameMovie(files, first_part, choice)
    if len(files) > 1 and not choice.join:
        raise InputError(
            f"its files, such as {files[0].name}, are stacks: pass them as separate movies, "
            "or pass --join if they are consecutive parts of one recording"
        )
    return _ConcatenatedMovie(files, choice)


def _parse_axis_indices(files: list[Path]) -> list[AxisIndices]:
    """Return each file's axis indices, from the numbers that vary between the names and the labels before them."""
    split_names = [re.split(r"(\d+)", file.stem.lower().removesuffix(".ome")) for file in files]
    # A recording's first part often has no number: movie.tif, movie_1.tif, movie_2.tif.
    template = max(split_names, key=len)
    shortest = min(split_names, key=lambda name: len("".join(name)))
    if (
        not template[-1]
        and len("".join(shortest)) < len(prefix := "".join(template[:-2]))
        and prefix.startswith("".join(shortest))
    ):
        shortest[:] = [
            *template[:-2],
            str(min(int(name[-2]) for name in split_names if len(name) == len(template)) - 1),
            "",
        ]
    for file, name in zip(files, split_names, strict=True):
        if name[::2] != template[::2]:
            other = files[split_names.index(template)].name
            raise InputError(
                f"{file.name} and {other} are not named as one series: put each movie in a separate directory"
            )
    codes = {}
    for index in range(1, len(template), 2):
        if len({int(name[index]) for name in split_names}) > 1:
            label = re.split(r"[^a-z]", template[index - 1].rstrip("_- "))[-1]
            codes[index] = next(
                (code for code, pattern in _AXIS_LABEL_PATTERNS.items() if re.fullmatch(pattern, label)), "T"
            )
    axis_indices: list[AxisIndices] = [
        {code: int(name[index]) for index, code in codes.items()} for name in split_names
    ]
    if len(set(codes.values())) < len(codes) or len({tuple(indices.values()) for indices in axis_indices}) < len(
        axis_indices
    ):
        raise InputError(
            f"the numbers in {files[0].name} to {files[-1].name} give no unique order: "
            "put each movie in a separate directory"
        )
    return axis_indices


def _check_gaps(files: Sequence[Path], times: Sequence[int], choice: MovieChoice) -> None:
    if not choice.join and (gap := find_first_gap(times)) is not None:
        raise InputError(
            f"a file is missing between {files[gap - 1].name} and {files[gap].name}: "
            "restore it, or pass --join to continue without it"
        )


def _check_frame_shape(part: Movie, shape: tuple[int, int]) -> None:
    if part.shape != shape:
        raise InputError(f"its frames have the shape {part.shape}, and earlier ones {shape}: save frames of one size")


class _FilePerFrameMovie(Movie):
    """One file per frame. There may be 100,000, so only the last is checked in advance, and the rest open on demand."""

    def __init__(self, files: list[Path], first_part: Movie, choice: MovieChoice) -> None:
        self._choice = choice
        self.files, self.expected_frame_count = tuple(files), len(files)
        self.copy_metadata(first_part)
        super().__init__(len(files), first_part.shape)
        try:
            with translate_read_errors(files[-1].name), open_tiff(files[-1], choice) as last_part:
                self._frame_count -= not len(last_part)
        except InputError:  # the recording stopped while this file was being written
            self._frame_count -= 1

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        frames = []
        for file in self.files[start:stop]:
            with translate_read_errors(file.name), open_tiff(file, self._choice, with_metadata=False) as part:
                _check_frame_shape(part, self.shape)
                if len(part) != 1:
                    raise InputError(f"it holds {len(part)} complete frames instead of 1: copy it again")
                frames.append(part._read_frames(0, 1))
        return np.concatenate(frames) if frames else np.empty((0, *self.shape), np.uint16)


class _ConcatenatedMovie(Movie):
    """Consecutive parts of one recording."""

    def __init__(self, files: list[Path], choice: MovieChoice) -> None:
        self._parts: list[Movie] = []
        with ExitStack() as cleanup_on_error:
            for file in files:
                with translate_read_errors(file.name):
                    self._parts.append(part := cleanup_on_error.enter_context(open_tiff(file, choice)))
                    _check_frame_shape(part, self._parts[0].shape)
                    self.is_truncated = part.is_truncated or len(part) < part.expected_frame_count
                    if self.is_truncated and file != files[-1]:
                        raise InputError("it is truncated, but later parts exist: copy it again")
            super().__init__(sum(map(len, self._parts)), self._parts[0].shape)
            self._resources.enter_context(cleanup_on_error.pop_all())
        self.files = tuple(files)
        self.copy_metadata(self._parts[0])

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        part_slices = [
            (self._parts[index], part_slice)
            for index, part_slice, _ in iter_part_slices(map(len, self._parts), start, stop)
        ]
        arrays = [part._read_frames(part_slice.start, part_slice.stop) for part, part_slice in part_slices] or [
            self._parts[0]._read_frames(0, 0)
        ]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

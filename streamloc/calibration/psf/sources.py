"""Open bead stacks. Every stage position and every time point in a file is a separate stack."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.io.movies import Movie, MovieChoice, open_movie
from streamloc.io.movies.axes import ALL, AmbiguousMovieError


class _TimePointStack(Movie):
    """The z-stack at one time point of a file that has both a time axis and a slice axis."""

    def __init__(self, slices: Sequence[Movie], time_index: int) -> None:
        super().__init__(len(slices), slices[0].shape)
        self._slices, self._time_index = slices, time_index
        self.files = slices[0].files
        self.copy_metadata(slices[0])

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        return np.concatenate(
            [movie.read(self._time_index, self._time_index + 1).pixels for movie in self._slices[start:stop]]
        )


def open_stacks(beads: Any, choice: MovieChoice, exit_stack: ExitStack) -> Iterator[tuple[str, Movie]]:
    """Yield (name for messages, movie) per stack. `beads` is a source for `open_movie`, a list of them, or None."""
    is_list = isinstance(beads, list | tuple) and all(_is_path(item) or np.ndim(item) == 3 for item in beads)
    for number, source in enumerate(beads if is_list else [] if beads is None else [beads], 1):
        name = str(source) if _is_path(source) else f"stack {number}" if is_list else "the stack"
        movies = _open_movies(source, choice.model_copy(update={"slice": ALL}), exit_stack)
        for movie_number, movie in enumerate(movies, 1):
            yield f"{name} (stack {movie_number} of {len(movies)})" if len(movies) > 1 else name, movie


def _open_movies(source: Any, choice: MovieChoice, exit_stack: ExitStack) -> list[Movie]:
    """Open `source`. If it has several positions or slices that `choice` does not select, open all of them."""
    try:
        return [exit_stack.enter_context(open_movie(source, choice))]
    except AmbiguousMovieError as error:
        if not (sizes := [(axis, error.sizes[axis]) for axis in ("position", "slice") if axis in error.sizes]):
            raise
    axis, size = sizes[0]
    # Leading zeros keep an index from matching a position's name.
    choices = (choice.model_copy(update={axis: f"{index:06}"}) for index in range(size))
    movies = [movie for candidate in choices for movie in _open_movies(source, candidate, exit_stack)]
    return (
        movies
        if axis == "position"
        else [_TimePointStack(movies, time_index) for time_index in range(min(map(len, movies)))]
    )


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)

"""List the movies of a file that has several positions or z slices."""

import warnings
from pathlib import Path
from typing import Literal

from streamloc.io.movies import open_movie
from streamloc.io.movies.axes import AmbiguousMovieError, MovieChoice


def list_axis_choices(path: Path, choice: MovieChoice, axis: Literal["position", "slice"]) -> dict[str, MovieChoice]:
    """Return `choice` for each index along `axis`, keyed by its name or index; nothing without that axis."""
    try:
        with warnings.catch_warnings(action="ignore"), open_movie(path, choice):  # the caller opens it again
            return {}
    except AmbiguousMovieError as error:
        if axis not in error.sizes:
            return {}
        size, names = error.sizes[axis], error.names[axis]
    if len({name.casefold() for name in names if name}) == size:
        return {name: choice.model_copy(update={axis: name}) for name in names}
    # Leading zeros keep an index from matching a name.
    return {
        str(index): choice.model_copy(update={axis: f"{index:06}" if names else str(index)}) for index in range(size)
    }

"""Saved movies. To add a format, write a function (path, choice) -> `Movie`, and list its suffixes in `READERS`."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name

from numpy.typing import ArrayLike

from streamloc.core.errors import InputError
from streamloc.io.movies.array import ArrayMovie
from streamloc.io.movies.axes import MovieChoice, select_indices
from streamloc.io.movies.movie import CONVERSION_ADVICE, IncompleteMovieWarning, Movie
from streamloc.io.reading import translate_read_errors

__all__ = ["READERS", "IncompleteMovieWarning", "Movie", "MovieChoice", "MovieSource", "open_movie"]

MovieSource = str | os.PathLike[str] | ArrayLike | Movie

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")

# "module:function", so that a format's library is imported only when one of its files is opened.
READERS = {
    **dict.fromkeys(TIFF_SUFFIXES, "multi_file:open_tiff_set"),
    ".raw": "raw:open_picasso",
    ".dax": "raw:open_dax",
    ".npy": "raw:open_npy",
    ".spe": "raw:open_spe",
    ".nd2": "nikon:Nd2Movie",
    ".dcimg": "hamamatsu:DcimgMovie",
    ".sif": "andor:open_sif",
    ".czi": "zeiss_czi:CziMovie",
    ".lsm": "zeiss_lsm:open_lsm",
    ".lif": "leica:open_lif",
    ".stk": "tiff:open_tiff",
    **dict.fromkeys((".fits", ".fit", ".fts"), "fits:open_fits"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5:Hdf5Movie"),
    ".zarr": "ome_zarr:ZarrMovie",
}
EXTRAS = {"astropy": "fits", "czifile": "czi", "nd2": "nd2", "sif_parser": "sif", "zarr": "zarr"}  # by package


def open_movie(source: MovieSource, choice: MovieChoice | None = None) -> Movie:
    """Open a file or directory, or wrap an array of shape (frames, height, width) or (height, width).

    Use the result in a `with` block. If `source` is an open `Movie`, it stays open after that block.
    """
    choice = choice or MovieChoice()
    if not isinstance(source, str | os.PathLike):
        select_indices([], choice)
        return source.create_view() if isinstance(source, Movie) else ArrayMovie(source)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist: check the movie's path")
    with translate_read_errors(path), ExitStack() as cleanup_on_error:
        movie = cleanup_on_error.enter_context(_open_path(path, choice))
        if not len(movie):
            raise InputError("it ends before its first complete frame: copy or save it again")
        movie._read_frames(0, 1)  # detect a missing codec before the analysis starts
        if movie.is_truncated or len(movie) < movie.expected_frame_count:
            total_text = f" of {movie.expected_frame_count:,}" if movie.expected_frame_count > len(movie) else ""
            message = f"{path} is truncated: reading its {len(movie):,} complete frames{total_text}"
            warnings.warn(message + movie.truncation_note, IncompleteMovieWarning, stacklevel=2)
        cleanup_on_error.pop_all()
    movie.origin = path.absolute(), choice
    return movie


def _open_path(path: Path, choice: MovieChoice) -> Movie:
    if path.is_dir():
        is_zarr = any((path / reader_name).exists() for reader_name in ("zarr.json", ".zgroup", ".zarray"))
        reader_name = READERS[".zarr"] if is_zarr else "multi_file:open_directory"
    elif path.suffix.lower() in READERS:
        reader_name = READERS[path.suffix.lower()]
    else:
        suffixes = ", ".join(READERS)
        raise InputError(f"its format is unsupported: pass a directory, or one of {suffixes}, or {CONVERSION_ADVICE}")
    try:
        reader = resolve_name(f"{__name__}.{reader_name}")
    except ModuleNotFoundError as error:
        if not (extra := EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        raise InputError(f'its format requires an optional package: pip install "streamloc[{extra}]"') from None
    movie: Movie = reader(path, choice)
    return movie

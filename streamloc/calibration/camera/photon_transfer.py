"""The photon transfer curve: a pixel's variance is linear in its mean, with the camera's gain as the slope."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.movies import Movie
from streamloc.io.progress import track_frame_progress

Image = NDArray[np.float64]

CHUNK_PIXELS = 1 << 21
MIN_FRAMES = 10


@dataclass(frozen=True)
class PhotonTransfer:
    """Measured `means` (ADU) and `variances` (ADU²), and the line fitted to them."""

    means: Image
    variances: Image
    slope: float
    intercept: float

    def compute_electrons_per_adu(self, em_gain: float) -> float:
        """Return the conversion factor. An EM gain G, with excess noise 2 − 1/G, multiplies the slope by 2G − 1."""
        return (2 * em_gain - 1) / self.slope

    def compute_em_gain(self, electrons_per_adu: float) -> float:
        return (self.slope * electrons_per_adu + 1) / 2


def compute_robust_std(values: Image) -> float:
    """Estimate the standard deviation from the median absolute deviation."""
    return float(1.483 * np.median(np.abs(values - np.median(values))))


def get_movie_name(movie: Movie) -> str:
    return str(movie.files[0]) if movie.files else "the movie"


def check_frame_count(movie: Movie) -> None:
    if len(movie) < MIN_FRAMES:
        raise InputError(
            f"{get_movie_name(movie)} has {len(movie)} frames: record at least {MIN_FRAMES}, and preferably 1,000"
        )


def iter_frames(movie: Movie) -> Iterator[NDArray[np.float32]]:
    check_frame_count(movie)
    with track_frame_progress("Measuring", len(movie)) as advance:
        for chunk in movie.iter_chunks(movie.count_frames_in(CHUNK_PIXELS)):
            yield from chunk.pixels.astype(np.float32)
            advance(len(chunk))

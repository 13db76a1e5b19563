"""Measure each pixel's offset, read noise and gain from dark and uniformly illuminated movies (Huang et al. 2013)."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter, uniform_filter

from streamloc.calibration.camera.photon_transfer import (
    Image,
    PhotonTransfer,
    compute_robust_std,
    get_movie_name,
    iter_frames,
)
from streamloc.core.errors import InputError
from streamloc.core.maps import RESPONSE_RANGE
from streamloc.io.movies import Movie

MAX_CLIPPED_FRACTION = 0.01  # of an illuminated movie's pixels
MAX_DARK_VARIATION_SIGMAS = 5.0  # limit on a dark movie's variation across the field, in σ of one frame's noise
HOT_PIXEL_THRESHOLD_SIGMAS = 5.0  # above the median offset, in σ of a dark frame
FLAT_FIELD_WINDOW_PX = 15  # the illumination is assumed uniform within this window
MAX_NONUNIFORMITY = 0.1
DEAD_PIXEL_RESPONSE = 0.3  # a pixel with a lower relative response is dead
DEAD_PIXEL_VARIANCE_ADU2 = 1e8  # large enough that fits ignore the pixel
BINS_PER_MOVIE = 8  # points on the photon transfer curve per illuminated movie


@dataclass(frozen=True)
class PixelMoments:
    name: str
    frame_count: int
    mean: Image
    variance: Image
    clipped_mask: NDArray[np.bool_]  # pixels that reached either end of the camera's range


def compute_pixel_moments(movie: Movie, dark: PixelMoments | None = None) -> PixelMoments:
    """Return each pixel's mean and variance over `movie`.

    The variance comes from differences of consecutive frames, which excludes slow drift. If `dark` is given, the
    common-mode change of all pixels is subtracted too, which excludes flicker of the lamp.
    """
    total, sum_of_squares, maximum = (
        np.zeros(movie.shape),
        np.zeros(movie.shape),
        np.full(movie.shape, -np.inf, np.float32),
    )
    minimum, previous = -maximum, None
    for count, frame in enumerate(iter_frames(movie), 1):
        total += frame
        maximum, minimum = np.maximum(maximum, frame), np.minimum(minimum, frame)
        if previous is not None:
            difference = frame - previous
            if dark:
                signal = np.maximum(total / count - dark.mean, 1e-6)
                difference = difference - signal * (difference.sum(dtype=float) / signal.sum())
            sum_of_squares += difference * difference
        previous = frame
    clipped = np.zeros(movie.shape, bool)
    for extreme, limit in ((maximum, maximum.max()), (minimum, 0)):
        if np.count_nonzero(at_limit := extreme == limit) > max(0.002 * at_limit.size, 8):
            clipped |= at_limit
    return PixelMoments(
        get_movie_name(movie), len(movie), total / len(movie), sum_of_squares / (2 * len(movie) - 2), clipped
    )


@dataclass(frozen=True)
class ChipCalibration:
    dark: PixelMoments
    transfer: PhotonTransfer | None
    response: Image

    @property
    def offset(self) -> float:
        return float(np.median(self.dark.mean))

    @property
    def dark_variance(self) -> float:
        return float(np.median(self.dark.variance))

    @property
    def hot_mask(self) -> NDArray[np.bool_]:
        return np.asarray(
            self.dark.mean
            > self.offset
            + HOT_PIXEL_THRESHOLD_SIGMAS * math.sqrt(self.dark_variance + compute_robust_std(self.dark.mean) ** 2)
        )

    @property
    def dead_mask(self) -> NDArray[np.bool_]:
        return np.asarray((self.response < DEAD_PIXEL_RESPONSE) | (self.dark.variance == 0))

    def build_map_planes(self) -> Image:
        """Return the offset, variance and response planes for `PixelMaps`, with their sampling noise suppressed."""
        dark, median_variance = self.dark, self.dark_variance
        offsets = dark.mean - self.offset
        offsets *= np.where(
            self.hot_mask, 1, _estimate_signal_fraction(offsets[~self.hot_mask], median_variance / dark.frame_count)
        )
        excess_variance = dark.variance - median_variance
        excess_variance = np.where(
            excess_variance > 2 * median_variance * math.sqrt(3 / dark.frame_count), excess_variance, 0
        )
        response = np.where(self.dead_mask, 1, self.response.clip(*RESPONSE_RANGE))
        return np.stack([offsets, np.where(self.dead_mask, DEAD_PIXEL_VARIANCE_ADU2, excess_variance), response])


def measure_chip(dark_movie: Movie, lit_movies: Sequence[Movie]) -> ChipCalibration:
    """Calibrate the chip from `dark_movie` and `lit_movies`. Saturated movies are skipped with a warning."""
    for movie in lit_movies:
        if movie.shape != dark_movie.shape or movie.placement != dark_movie.placement:
            raise InputError(
                f"{get_movie_name(movie)} and {get_movie_name(dark_movie)} differ in region or binning: "
                "record both with the same settings"
            )
    dark = compute_pixel_moments(dark_movie)
    noise = math.sqrt(np.median(dark.variance))
    if not noise or np.mean(dark.clipped_mask & (dark.mean < 2 * noise)) > 0.25:
        raise InputError(f"{dark.name} is clipped or has no noise: record raw frames, with an offset well above 0")
    if compute_robust_std(uniform_filter(median_filter(dark.mean[::2, ::2], 3), 5)) > MAX_DARK_VARIATION_SIGMAS * noise:
        raise InputError(f"{dark.name} shows light: record it again with the camera capped")
    illuminated = [compute_pixel_moments(movie, dark) for movie in lit_movies]
    for moments in illuminated:
        if np.median(moments.mean - dark.mean) < 2 * noise:
            raise InputError(f"{moments.name} is hardly brighter than {dark.name}: add light, or check which is --dark")
    if usable := [moments for moments in illuminated if moments.clipped_mask.mean() <= MAX_CLIPPED_FRACTION]:
        for name in [moments.name for moments in illuminated if moments.clipped_mask.mean() > MAX_CLIPPED_FRACTION]:
            warnings.warn(f"{name} is saturated, and is left out", stacklevel=2)
        transfer = _fit_photon_transfer(dark, usable)
        return ChipCalibration(dark, transfer, _estimate_pixel_response(dark, usable))
    if illuminated:
        raise InputError(f"{illuminated[0].name} is saturated: record it with less light")
    return ChipCalibration(dark, None, np.ones(dark_movie.shape))


def _estimate_signal_fraction(values: Image, noise_variance: float) -> float:
    """Return the fraction of the mean square of `values` that `noise_variance` does not explain."""
    return max(1 - noise_variance / max(float(np.mean(values**2)), 1e-12), 0)


def _fit_photon_transfer(dark: PixelMoments, illuminated: Sequence[PixelMoments]) -> PhotonTransfer:
    points, slopes = [], []
    for moments in illuminated:
        signal, shot_variance = (
            (moments.mean - dark.mean)[~moments.clipped_mask],
            (moments.variance - dark.variance)[~moments.clipped_mask],
        )
        bins = np.array_split(np.argsort(signal), min(BINS_PER_MOVIE, len(signal)))
        points += [(signal[indices].mean(), shot_variance[indices].mean()) for indices in bins]
        slopes.append(shot_variance.sum() / signal.sum())
    slope = float(np.median(slopes))
    if not min(slopes) > 0:
        raise InputError(
            f"{illuminated[int(np.argmin(slopes))].name} has no shot noise: record raw frames, without denoising"
        )
    if max(slopes) > 1.1 * min(slopes):
        message = f"the lit movies' gains differ by {max(slopes) / min(slopes) - 1:.0%}: see the plot, and check that "
        warnings.warn(message + "the scene is static and the camera's mode is the same in all", stacklevel=3)
    means, variances = np.array(points).T
    offset, dark_variance = float(np.median(dark.mean)), float(np.median(dark.variance))
    return PhotonTransfer(means + offset, variances + dark_variance, slope, dark_variance - slope * offset)


def _estimate_pixel_response(dark: PixelMoments, illuminated: Sequence[PixelMoments]) -> Image:
    """Return each pixel's relative response from a flat field, or ones if the illumination has structure.

    A photon transfer slope per pixel would need 30,000 frames for 1% precision, and would omit quantum efficiency.
    """
    frame_count = sum(moments.frame_count for moments in illuminated)
    signal = (
        sum((moments.frame_count * (moments.mean - dark.mean) for moments in illuminated), np.zeros(dark.mean.shape))
        / frame_count
    )
    deviation = signal / np.maximum(uniform_filter(signal, FLAT_FIELD_WINDOW_PX), 1e-6) - 1
    is_inlier = np.abs(deviation) <= 5 * compute_robust_std(deviation)
    inliers = np.where(is_inlier, deviation, 0)
    # Rows and columns may have their own amplifiers, but only structure in a sample correlates diagonal neighbours.
    diagonal_covariance = np.sum(inliers[1:, 1:] * inliers[:-1, :-1])
    if compute_robust_std(deviation) > MAX_NONUNIFORMITY or diagonal_covariance > 0.4 * np.sum(inliers**2):
        warnings.warn(
            "the illumination is too uneven to measure each pixel's gain: defocus it for a gain map", stacklevel=3
        )
        return np.ones(signal.shape)
    noise_variance = (
        sum(moments.frame_count * float(np.median(moments.variance)) for moments in illuminated)
        / (frame_count * float(np.median(signal))) ** 2
    )
    return np.asarray(
        1 + deviation * np.where(is_inlier, _estimate_signal_fraction(deviation[is_inlier], noise_variance), 1)
    )

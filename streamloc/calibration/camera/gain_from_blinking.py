"""Estimate a camera's gain from a movie of blinking molecules, without calibration frames.

Optics transmit almost no signal near the Nyquist frequency, so a high-pass filter isolates the noise even on a spot
(after Heintzmann et al. 2016). Differencing consecutive frames also removes the pixels' offsets. Two error terms
remain: gain differences between pixels, and leakage of narrow spots through the filter. Both are quadratic in a spot's
brightness, whereas shot noise is linear in it, so they are fitted as one quadratic term and subtracted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import correlate1d, median, uniform_filter
from scipy.special import comb

from streamloc.calibration.camera.photon_transfer import (
    Image,
    PhotonTransfer,
    check_frame_count,
    compute_robust_std,
    get_movie_name,
)
from streamloc.core.errors import InputError
from streamloc.core.frames import Pixels
from streamloc.detection.saturation import FULL_SCALE_VALUES, estimate_saturation_level
from streamloc.io.movies import Movie

DIFFERENCE_ORDER = 12  # of the finite-difference high-pass filter along each axis
MAX_SAMPLED_PIXELS, MAX_CROP_SIZE_PX = 32_000_000, 512
SAMPLE_STRIDE_PX = 2
SAMPLE_REDUNDANCY = 3  # correlated samples per independent sample
SPOT_THRESHOLD_SIGMAS = 5.0  # a sample is on a spot if `mean_adu` exceeds its baseline by this many σ
MIN_SPOT_SAMPLES = 300
MAX_RELATIVE_SLOPE_ERROR = 0.035  # limit on the slope's standard error ÷ slope
CORRECTION_ERROR_FRACTION = 0.05  # fraction of the quadratic term's correction that is added to the slope's error
PRIOR_GAIN_VARIANCE = 0.011**2  # prior mean and standard deviation of the variance of the pixels' gains
PLOT_POINT_COUNT = 24

_DIFFERENCE_TAPS = (
    comb(DIFFERENCE_ORDER, np.arange(DIFFERENCE_ORDER + 1))
    * (-1.0) ** np.arange(DIFFERENCE_ORDER + 1)
    / np.sqrt(comb(2 * DIFFERENCE_ORDER, DIFFERENCE_ORDER))
)
_CHI_SQUARED_MEDIAN = 0.455  # median of the square of a standard normal variable


class _NoiseSamples(NamedTuple):
    """Local statistics at sample positions in pairs of consecutive frames."""

    mean_adu: Image
    squared_noise: Image  # squared high-pass response, in ADU²
    squared_signal_change: Image  # local mean square of the signal's change between the two frames


def estimate_transfer_from_blinking(movie: Movie) -> PhotonTransfer:
    """Fit the photon transfer line. Raise `InputError` if the slope's error exceeds `MAX_RELATIVE_SLOPE_ERROR`."""
    check_frame_count(movie)
    if min(movie.shape) <= DIFFERENCE_ORDER:
        raise InputError(
            f"{get_movie_name(movie)} is too small: frames must be over {DIFFERENCE_ORDER} pixels wide and high"
        )
    pairs = _read_frame_pairs(movie)
    samples, counts = _pool_background_samples(*_extract_samples(pairs))
    if len(counts) < MIN_SPOT_SAMPLES or not np.median(samples.squared_noise) > 0:
        raise _build_low_contrast_error(movie)
    slope, intercept, quadratic, slope_error, correction = _fit_noise_model(
        samples, counts, _estimate_psf_leakage(pairs)
    )
    if not np.hypot(slope_error, CORRECTION_ERROR_FRACTION * correction) < MAX_RELATIVE_SLOPE_ERROR * slope:
        if correction > slope / 4:
            raise InputError(
                f"{get_movie_name(movie)} has spots so bright and narrow that their shapes hide the noise: "
                "use a movie of dimmer or slightly defocused molecules, or --dark and --lit"
            )
        raise _build_low_contrast_error(movie)
    # Points for the plot: logarithmically spaced bins, with the quadratic term subtracted.
    bins = np.log1p(samples.mean_adu - samples.mean_adu.min())
    bins = np.unique(np.rint(PLOT_POINT_COUNT * bins / bins.max()), return_inverse=True)[1]
    shot_variance = samples.squared_noise - quadratic * samples.squared_signal_change
    means, variances = (
        np.bincount(bins, counts * values) / np.bincount(bins, counts) for values in (samples.mean_adu, shot_variance)
    )
    is_populated = np.bincount(bins, counts) >= MIN_SPOT_SAMPLES / 3
    return PhotonTransfer(means[is_populated], variances[is_populated], slope, intercept)


def _build_low_contrast_error(movie: Movie) -> InputError:
    return InputError(
        f"{get_movie_name(movie)} has too little contrast or too few frames to measure the gain: "
        "use a longer movie of bright molecules that do not saturate, or --dark and --lit"
    )


def _read_frame_pairs(movie: Movie) -> list[Pixels]:
    """Return pairs of consecutive frames, evenly spaced over `movie` and cropped to its centre."""
    crop = tuple(slice(max(size - MAX_CROP_SIZE_PX, 0) // 2, (size + MAX_CROP_SIZE_PX) // 2) for size in movie.shape)
    area = min(movie.shape[0], MAX_CROP_SIZE_PX) * min(movie.shape[1], MAX_CROP_SIZE_PX)
    starts = range(0, len(movie) - 1, -(-len(movie) * area // MAX_SAMPLED_PIXELS))
    return [movie.read(start, start + 2).pixels[:, *crop].copy() for start in starts]


def _filter_and_subsample(image: Pixels, taps: Image) -> Image:
    inner = slice(DIFFERENCE_ORDER // 2, -DIFFERENCE_ORDER // 2, SAMPLE_STRIDE_PX)
    return np.asarray(correlate1d(correlate1d(image, taps, 0)[inner], taps, 1)[:, inner].copy())


def _extract_samples(pairs: Sequence[Pixels]) -> tuple[_NoiseSamples, NDArray[np.bool_]]:
    """Return samples of shape (pairs, rows, columns), and a mask of those that no saturated pixel affects."""
    saturation_adu = estimate_saturation_level(
        [np.concatenate(pairs).reshape(-1, pairs[0].shape[2])], FULL_SCALE_VALUES[0]
    )
    rows = []
    for pair in pairs:
        first, second = pair.astype(np.float32)
        difference, clipped = second - first, (pair == saturation_adu).any(axis=0).astype(np.float32)
        squared_change = difference**2 * (
            difference**2 > 4**2 * np.median(difference[::3, ::3] ** 2) / _CHI_SQUARED_MEDIAN
        )
        mean_adu, signal_change, clipped_weight = (
            _filter_and_subsample(image, _DIFFERENCE_TAPS**2)
            for image in ((first + second) / 2, squared_change / 2, clipped)
        )
        rows.append(
            (mean_adu, _filter_and_subsample(difference, _DIFFERENCE_TAPS) ** 2 / 2, signal_change, clipped_weight)
        )
    mean_adu, squared_noise, signal_change, clipped_weight = np.stack(rows, 1)
    return _NoiseSamples(mean_adu, squared_noise, signal_change), clipped_weight == 0


def _pool_background_samples(samples: _NoiseSamples, valid: NDArray[np.bool_]) -> tuple[_NoiseSamples, Image]:
    """Return the valid samples with background samples averaged, and the number of originals behind each result.

    Unaveraged, a background sample's `mean_adu` would vary only with its own noise. One average is taken per
    background level that is distinguishable from the noise and the pixels' offsets. Samples on spots are not averaged.
    """
    baseline, noise = np.median(samples.mean_adu, 0), np.median(samples.squared_noise, 0) / _CHI_SQUARED_MEDIAN
    background = uniform_filter(baseline, 3)
    level_spacing = max(np.sqrt(np.median(noise)), 10 * compute_robust_std(baseline - background), 1e-3)
    label = np.unique(np.rint((background - np.median(background)) / level_spacing), return_inverse=True)[1]
    label_baseline, label_noise = (median(values, label, range(label.max() + 1))[label] for values in (baseline, noise))
    # Exclude noisy pixels, whose noise would be classified as spots. With fewer frames, the limit must be wider.
    valid = valid & (noise <= (1.5 + 8 / np.sqrt(len(valid))) * label_noise)
    on_spot = samples.mean_adu > baseline + SPOT_THRESHOLD_SIGMAS * np.sqrt(label_noise / 2) * np.sum(
        _DIFFERENCE_TAPS**4
    )
    samples = samples._replace(mean_adu=samples.mean_adu + (label_baseline - baseline).astype(np.float32))
    pools, pool_index = np.unique(np.broadcast_to(label, on_spot.shape)[valid & ~on_spot], return_inverse=True)
    counts = np.bincount(pool_index, minlength=len(pools))
    pooled = (
        np.append(np.bincount(pool_index, values[valid & ~on_spot]) / counts, values[valid & on_spot])
        for values in samples
    )
    return _NoiseSamples(*pooled), np.append(counts, np.ones(np.count_nonzero(valid & on_spot)))


def _estimate_psf_leakage(pairs: Sequence[Pixels]) -> float:
    """Return the quadratic coefficient for Gaussians as narrow as the spots. Real optics leak less."""
    products = np.zeros(3)
    for pair in pairs:
        difference = pair[1] - pair[0].astype(np.float32)
        products += [np.mean(difference[:-8] * difference[lag : len(difference) - 8 + lag]) for lag in (1, 2, 8)]
    # Nonzero lags exclude the noise, and subtracting lag 8 removes background flicker.
    lag_1, lag_2 = products[:2] - products[2]
    sigma_squared = 0.75 / np.log(lag_1 / lag_2) - 1 / 12 if lag_1 > lag_2 > 0 else np.inf
    return float(0.6 * np.exp(-12 * sigma_squared))  # the high-pass filter's response, for σ of 0.6 to 1 pixel


def _fit_noise_model(
    samples: _NoiseSamples, counts: Image, psf_leakage: float
) -> tuple[float, float, float, float, float]:
    """Fit squared_noise = intercept + slope × mean_adu + quadratic × squared_signal_change by reweighted least squares.

    Return the slope, the intercept, the quadratic coefficient, the slope's standard error, and the absolute change in
    the slope due to the quadratic term. Spots of different brightness determine that term; if all are equally bright,
    its prior does.
    """
    mean_variance, mean_adu = (
        np.average(values, weights=counts) for values in (samples.squared_noise, samples.mean_adu)
    )
    design = np.array([np.ones(len(counts)), samples.mean_adu - mean_adu, samples.squared_signal_change])
    prior_mean, prior_std = PRIOR_GAIN_VARIANCE + psf_leakage / 2, PRIOR_GAIN_VARIANCE + psf_leakage
    fitted = mean_variance + prior_mean * samples.squared_signal_change
    for _ in range(8):
        weighted = design * (counts / (2 * SAMPLE_REDUNDANCY * fitted**2))
        normal, rhs = weighted @ design.T, weighted @ samples.squared_noise
        normal[2, 2] += 1 / prior_std**2
        rhs[2] += prior_mean / prior_std**2
        variance_at_mean, slope, quadratic = np.linalg.solve(normal, rhs)
        fitted = (
            np.maximum(variance_at_mean + slope * design[1], mean_variance / 20)
            + max(quadratic, 0) * samples.squared_signal_change
        )
    slope_error = np.sqrt(np.linalg.inv(normal)[1, 1])
    return (
        slope,
        variance_at_mean - slope * mean_adu,
        quadratic,
        slope_error,
        abs(np.linalg.solve(normal[:2, :2], rhs[:2])[1] - slope),
    )

"""Estimate the steady light in a crowded movie, such as autofluorescence, from each pixel's dimmest frames.

A frame's background is gain × a steady image + offset. A pixel without an emitter differs from it only by shot noise,
so such samples cluster. Where emitters are on in nearly every frame there is no cluster, and the image is interpolated.
Frames are photons with shape (frames, rows, columns).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, maximum_filter

from streamloc.deconvolution.forward_model import ForwardModel, Stack

MIN_FRAME_COUNT = 16
BLUR_SIGMAS = 0.6  # in PSF widths; a wider blur has less noise, but spreads each emitter over more samples
INITIAL_QUANTILE = 0.04
CLEAR_THRESHOLD = 2.5  # largest residual of a sample without an emitter, in standard deviations of the blurred noise
QUANTILE_PASSES, CLEAR_PASSES, REGRESSION_ITERATIONS = 2, 3, 12
MAX_REGRESSION_PIXELS = 1 << 13
MIN_CLEAR_COUNT, MIN_CLEAR_FRACTION, SUFFICIENT_CLEAR_FRACTION = 4, 0.02, 0.5
# The lower tail of the emitters' light has a clear fraction of about noise ÷ mean excess. A cluster exceeds it by this.
MIN_CLUSTER_CONTRAST = 3.0
SMOOTH_SIGMAS = 3.0  # in PSF widths; the solver's background knots fit what a Gaussian of this width passes
FLAT_QUANTILE = 0.02
MIN_DETAIL_SIGNIFICANCE = 2.0  # in standard deviations of one blurred frame


class SteadyLight(NamedTuple):
    photons: Stack  # the mean per pixel and frame
    clear_counts: Stack  # the frames that each pixel was averaged from; 0 where it is interpolated


def estimate_steady_light(frames: Stack, model: ForwardModel) -> SteadyLight | None:
    """Return the steady light in `frames`, or None if it has no measurable detail that the knots cannot fit."""
    if len(frames) < MIN_FRAME_COUNT:
        return None
    blurred = _blur_frames(frames, model.sigma)
    steady = np.quantile(blurred, np.float32(INITIAL_QUANTILE), axis=0)
    backgrounds = steady
    for _ in range(QUANTILE_PASSES):
        backgrounds = _refit_backgrounds(blurred, steady, backgrounds, model)
        steady = steady + np.quantile(blurred - backgrounds, np.float32(INITIAL_QUANTILE), axis=0)
    for _ in range(CLEAR_PASSES):
        backgrounds = _refit_backgrounds(blurred, steady, backgrounds, model)
        residuals = (blurred - backgrounds) / _compute_blurred_noise(backgrounds, model)
        is_clear = abs(residuals) < CLEAR_THRESHOLD
        steady += _average_clear(blurred - backgrounds, is_clear)

    required_fraction = np.clip(
        MIN_CLUSTER_CONTRAST / np.maximum(abs(residuals).mean(axis=0), 1),
        max(MIN_CLEAR_FRACTION, MIN_CLEAR_COUNT / len(frames)),
        SUFFICIENT_CLEAR_FRACTION,
    )
    is_measured = is_clear.mean(axis=0) >= required_fraction
    is_measured &= gaussian_filter(is_measured.astype(np.float32), model.sigma) > 0.5  # drops chance clusters
    is_clear &= is_measured & (maximum_filter(residuals, (1, 3, 3)) < 2 * CLEAR_THRESHOLD)
    counts = is_clear.sum(axis=0, dtype=np.float32)
    if not counts.any():
        return None
    mean_background = backgrounds.mean(axis=0)
    photons = _interpolate_gaps(mean_background + _average_clear(frames - backgrounds, is_clear), counts, model.sigma)
    fine, smooth = (gaussian_filter(photons, width * model.sigma) for width in (1, SMOOTH_SIGMAS))
    significance = abs(fine - smooth) / _compute_blurred_noise(smooth, model)
    return SteadyLight(photons, counts) if (significance[counts > 0] > MIN_DETAIL_SIGNIFICANCE).any() else None


def subtract_steady_light(frames: Stack, steady: SteadyLight, model: ForwardModel) -> Stack:
    """Return `frames` without `steady`, which is fitted to each frame."""
    gains, offsets = fit_steady_light(frames, steady.photons, steady.clear_counts / steady.clear_counts.max(), model)
    return frames - gains * steady.photons - offsets


def fit_steady_light(frames: Stack, photons: Stack, pixel_weights: Stack, model: ForwardModel) -> tuple[Stack, Stack]:
    """Return the gain and offset of the image `photons` in each of `frames`, both with shape (frames, 1, 1)."""
    return _fit_gains(_blur_frames(frames, model.sigma), _blur_frames(photons, model.sigma), pixel_weights, model)


def remove_flat_part(photons: Stack, model: ForwardModel) -> Stack:
    """Return `photons` above their lowest level, which may bleach at another rate and is left to the knots.

    The knots cannot be negative, so a level that noise had lowered would limit the gain.
    """
    return np.asarray(
        np.maximum(photons - np.quantile(gaussian_filter(photons, model.sigma), np.float32(FLAT_QUANTILE)), 0)
    )


def _blur_frames(frames: Stack, sigma: float) -> Stack:
    return np.asarray(gaussian_filter(frames, BLUR_SIGMAS * sigma, axes=(-2, -1)))


def _compute_blurred_noise(photons: Stack, model: ForwardModel) -> Stack:
    blur_area = max(4 * np.pi * (BLUR_SIGMAS * model.sigma) ** 2, 1)
    return np.asarray(np.sqrt(model.compute_variance(np.maximum(photons, 1)) / np.float32(blur_area)))


def _average_clear(values: Stack, is_clear: NDArray[np.bool_]) -> Stack:
    return np.asarray(values.sum(axis=0, where=is_clear) / np.maximum(is_clear.sum(axis=0, dtype=np.float32), 1))


def _refit_backgrounds(blurred: Stack, steady: Stack, backgrounds: Stack, model: ForwardModel) -> Stack:
    """Return `steady` fitted to each frame, mainly on the pixels that the previous `backgrounds` often explained."""
    scatter = np.quantile(abs(blurred - backgrounds), 0.25, axis=0) / _compute_blurred_noise(steady, model)
    gains, offsets = _fit_gains(blurred, steady, 1 / np.maximum(scatter, 1) ** 2, model)
    return gains * steady + offsets


def _fit_gains(blurred: Stack, steady: Stack, pixel_weights: Stack, model: ForwardModel) -> tuple[Stack, Stack]:
    """Return the gain and offset of `steady` in each frame, by a regression that downweights pixels above the fit."""
    step = int(np.ceil(np.sqrt(steady.size / MAX_REGRESSION_PIXELS)))
    values, predictor = blurred[:, ::step, ::step].reshape(len(blurred), -1), steady[::step, ::step].ravel()
    noise = _compute_blurred_noise(predictor, model)
    design = np.column_stack([predictor, np.ones(len(predictor))]) / noise[:, None]
    products, excess = (design[:, :, None] * design[:, None]).reshape(-1, 4), (values - predictor) / noise
    pixel_weights = pixel_weights[::step, ::step].ravel()
    weights: NDArray[np.floating] = np.broadcast_to(pixel_weights, excess.shape)
    for _ in range(REGRESSION_ITERATIONS):
        # The ridge keeps the gain at 1 if `steady` is flat.
        normal = (weights @ products).reshape(-1, 2, 2) + np.diag([1, 1e-9])
        changes = np.linalg.solve(normal, ((weights * excess) @ design)[..., None])[..., 0]
        weights = pixel_weights / (1 + (np.maximum(excess - changes @ design.T, 0) / CLEAR_THRESHOLD) ** 4)
    gain_changes, offsets = changes.T[..., None, None].astype(np.float32)
    return 1 + gain_changes, offsets


def _interpolate_gaps(image: Stack, counts: Stack, sigma: float) -> Stack:
    """Return `image`, with the pixels whose `counts` are low completed from ever wider neighbourhoods."""
    result = np.full_like(image, np.average(image, weights=counts))
    for width in sigma * np.array([8, 4, 2, 1]):
        weight = gaussian_filter(counts, width)
        result = (gaussian_filter(image * counts, width) + 0.02 * result) / (weight + 0.02)
    missing_counts = np.maximum(MIN_CLEAR_COUNT - counts, 0)
    return np.asarray((image * counts + result * missing_counts) / (counts + missing_counts))

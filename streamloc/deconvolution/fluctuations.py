"""Estimate the PSF width, the on-state persistence and the noise from fluctuations, without isolated spots.

Emitters blink independently, so the spatial autocorrelation of a frame difference is that of the PSF, for any structure
and density. Constant intensity cancels. A clip is an array of photons with shape (frames, rows, columns).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamloc.deconvolution.forward_model import Stack
from streamloc.noise.poisson import Poisson

MIN_COVARIANCE_SIGMAS = 10.0  # covariance of neighbouring pixels that counts as blinking, in standard errors
PERSISTENCE_RANGE = (0.05, 0.95)


def _compute_covariance(clips: Sequence[Stack], frame_lag: int, distance: int) -> NDArray[np.float64]:
    """Return the spatial covariance at `distance` pixels of each difference between frames `frame_lag` apart."""
    products = []
    for clip in clips:
        difference = clip[frame_lag:] - clip[:-frame_lag]
        for oriented in (difference, difference.swapaxes(1, 2)):
            products.append((oriented[:, distance:] * oriented[:, : oriented.shape[1] - distance]).mean((1, 2), float))
    return np.concatenate(products)


def _has_blinking(clips: Sequence[Stack]) -> bool:
    if min(clips[0].shape) < 3:
        return False
    covariance, variance = (_compute_covariance(clips, 1, distance).mean() for distance in (1, 0))
    return bool(covariance > MIN_COVARIANCE_SIGMAS * variance / np.sqrt(sum(clip.size for clip in clips)))


def measure_width(clips: Sequence[Stack], sigma_range: tuple[float, float]) -> float | None:
    """Return the PSF's σ in pixels within `sigma_range`, or None if there is too little blinking.

    Distance 0 is excluded from the fit, since it contains the noise variance.
    """
    if not _has_blinking(clips) or min(clips[0].shape[1:]) < 8:
        return None
    distances = np.arange(1, min(min(clips[0].shape[1:]) // 2, round(4 * sigma_range[1])) + 1)
    measured = np.array([_compute_covariance(clips, 1, distance).mean() for distance in distances])
    sigmas = np.geomspace(*sigma_range, 1000)
    used_count = len(distances)
    for _ in range(3):  # narrow the fit to the PSF's core, where haze and flicker are a constant offset
        models = np.exp(-(distances[:used_count] ** 2) / (4 * (sigmas[:, None] ** 2 + 1 / 12)))
        models -= models.mean(axis=1, keepdims=True)
        sigma = float(sigmas[np.argmax(models @ measured[:used_count] / np.linalg.norm(models, axis=1))])
        used_count = max(round(3.5 * sigma), 4)
    return sigma


def measure_persistence(clips: Sequence[Stack]) -> float:
    """Return the probability p that an emitter stays on. The covariance at a lag of k frames is ∝ 1 − pᵏ."""
    if not _has_blinking(clips):
        return PERSISTENCE_RANGE[0]
    return float(
        np.clip(
            _compute_covariance(clips, 2, 1).mean() / _compute_covariance(clips, 1, 1).mean() - 1, *PERSISTENCE_RANGE
        )
    )


def measure_crowded_noise(clips: Sequence[Stack], nominal: Poisson) -> Poisson:
    """Return `nominal`, with its dark variance raised if `clips` have clearly more noise, as after background removal.

    Crowded frames have no empty pixels to measure, but a fourth difference along both axes suppresses the spots.
    """
    frames = np.concatenate([clip[:4] for clip in clips])
    if min(frames.shape[1:]) < 8:
        return nominal
    measured = np.mean(np.diff(np.diff(frames, 4, axis=1), 4, axis=2) ** 2, dtype=float) / 70**2
    shot_variance = nominal.excess_noise * max(float(frames[:, 2:-2, 2:-2].mean()), 0)
    return (
        Poisson(nominal.excess_noise, float(measured - shot_variance))
        if measured > 1.5 * (shot_variance + nominal.dark_variance)
        else nominal
    )

"""Estimate the width, elongation and photon count of 2D spots from sample frames."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamloc.backends.cpu.boxes import clamp_box_size
from streamloc.backends.cpu.emitter_columns import (
    ELONGATION_SQUARED,
    ELONGATION_VARIANCE,
    IS_ISOLATED,
    PRECISION,
    SIGMA,
    STATUS,
    Emitters,
)
from streamloc.core.frames import MAX_BOX_SIZE, Frame, Pixels
from streamloc.core.spots import SpotStatus
from streamloc.estimators.rejection import SHAPE_TESTS, is_round
from streamloc.localization.motion_blur import estimate_motion_elongation_std
from streamloc.localization.multi_emitter.grouping import find_isolated
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.spot_samples import (
    MAX_SAMPLE_SPOTS,
    MIN_ISOLATED_FRACTION,
    MIN_SAMPLE_SPOTS,
    SAMPLE_PIXEL_COUNT,
    SPARSE_ISOLATED_FRACTION,
    compute_quantile,
    estimate_photon_prior,
    select_sample_peaks,
)
from streamloc.localization.strategies.planar import PlanarStrategy
from streamloc.noise.poisson import AduNoise
from streamloc.psf.model import PHOTONS

SIGMA_RANGE = (0.5, MAX_BOX_SIZE / 5)  # pixels
BOX_RADIUS_SIGMAS = 2.5  # a larger box improves precision by under 2%, and includes more neighbours
MAX_CROWDED_SIGMA_SPREAD = 0.05  # in dense samples, neighbours inflate the measured spread of widths
MIN_SIGMA_SPREAD, SINGLE_SPOT_SIGMA_SPREAD = 0.03, 0.3  # relative spread of widths: minimum, and from a single spot
_KEEP_OVERLAPS, _LOW_THRESHOLD = Settings(overlaps="keep"), Settings(overlaps="keep", threshold=4)


def estimate_spot_statistics_2d(scene: Scene, samples: Sequence[Frame], settings: Settings) -> Scene:
    previous_spots = scene.sample_spots
    for _ in range(4):  # iterate, because a box sized for the wrong sigma biases the estimate
        new_spots = _collect_sample_spots(samples, scene)
        if not len(new_spots) and not len(previous_spots):  # spots much wider than their box do not converge
            new_spots = _collect_sample_spots(samples, set_psf_sigma(scene, 2.5 * scene.sigma, samples[0], settings))
        if not len(spots := np.concatenate((previous_spots, new_spots))[-MAX_SAMPLE_SPOTS:]):
            break
        previous_box_size, scene = scene.box_size, _update_from_spots(spots, scene, settings)
        scene = set_psf_sigma(scene, scene.sigma, samples[0], settings)
        if scene.box_size == previous_box_size:
            break
    return scene


def _update_from_spots(spots: Emitters, scene: Scene, settings: Settings) -> Scene:
    # In a dense sample, most apparently isolated spots are merged overlaps.
    isolated = spots[spots[:, IS_ISOLATED] > 0]
    has_enough_isolated = len(isolated) > MIN_ISOLATED_FRACTION * len(spots)
    elongation_std, candidates = (_estimate_elongation_std(isolated), isolated) if has_enough_isolated else (0.0, spots)
    singles = candidates[is_round(candidates.T, SHAPE_TESTS["reject"].widen_tolerance(elongation_std))]
    if len(singles) < MIN_SAMPLE_SPOTS:  # a small sample may be noise, so keep only highly significant spots
        singles = singles[singles[:, PRECISION] < 0.1 * singles[:, SIGMA]]
    if not len(singles):
        return replace(scene, sample_spots=spots, elongation_std=elongation_std)
    has_enough_singles, sigma_is_given = len(singles) >= MIN_SAMPLE_SPOTS, settings.psf_sigma_nm is not None
    sigma = scene.sigma if sigma_is_given else _estimate_sigma(singles)
    return replace(
        scene,
        sample_spots=spots,
        elongation_std=elongation_std,
        sigma=sigma,
        sigma_is_known=sigma_is_given or has_enough_singles,
        is_sparse=has_enough_singles and len(isolated) > SPARSE_ISOLATED_FRACTION * len(spots),
        sigma_spread=min(
            _estimate_sigma_spread(singles, sigma), math.inf if has_enough_isolated else MAX_CROWDED_SIGMA_SPREAD
        ),
        photon_prior=estimate_photon_prior(singles) if has_enough_singles else scene.photon_prior,
    )


def _estimate_sigma(spots: Emitters) -> float:
    """Return the median width without the upper tail, since overlaps and defocus can only widen a spot.

    For a Gaussian, the standard error of the width is about that of the position.
    """
    widths, errors = spots[:, SIGMA], spots[:, PRECISION]
    max_width = 1.2 * compute_quantile(widths, 1 / 3) + 3 * compute_quantile(errors, 1 / 3)
    return compute_quantile(widths[widths < max_width], 0.5)


def _estimate_sigma_spread(spots: Emitters, sigma: float) -> float:
    """Return the relative spread of the true widths, from their median absolute deviation minus the fit variance."""
    variances = ((spots[:, SIGMA] - sigma) / 0.674) ** 2 - spots[:, PRECISION] ** 2
    variance = compute_quantile(variances, 0.5) / sigma**2
    return math.sqrt(max(variance, 0) + MIN_SIGMA_SPREAD**2 + SINGLE_SPOT_SIGMA_SPREAD**2 / len(spots))


def _estimate_elongation_std(spots: Emitters) -> float:
    """Return the elongation of single molecules, caused by the optics or by motion.

    Overlaps are both elongated and brighter, so the estimate uses the roundest quartile of the dimmer half of `spots`.
    """
    spots = spots[spots[:, PHOTONS] <= compute_quantile(spots[:, PHOTONS], 0.5)]
    quartile = -2 * math.log(0.75)  # of χ² with 2 degrees of freedom
    excess = compute_quantile(spots[:, ELONGATION_SQUARED] / quartile - spots[:, ELONGATION_VARIANCE], 0.25)
    uncertainty = compute_quantile(spots[:, ELONGATION_VARIANCE], 0.5) * (0.5 + 4 / math.sqrt(len(spots)))
    return max(math.sqrt(max(excess - uncertainty, 0)), estimate_motion_elongation_std(spots))


def _collect_sample_spots(samples: Sequence[Frame], scene: Scene) -> Emitters:
    """Fit the spots in the latest frames if they are small, or in a central band of rows of one large frame."""
    height, width = samples[-1].shape
    row_count = max(SAMPLE_PIXEL_COUNT // width, 2 * MAX_BOX_SIZE)
    if row_count >= height:
        return _fit_sample_spots(np.stack(samples[-(row_count // height) :]), scene)
    band = slice((height - row_count) // 2, (height + row_count) // 2)
    background = scene.background.crop_rows(band, AduNoise.from_camera(scene.camera, scene.noise))
    extra_variance = None if scene.extra_variance is None else scene.extra_variance[band]
    new_spots = _fit_sample_spots(
        samples[-1][None, band], replace(scene, background=background, extra_variance=extra_variance)
    )
    return new_spots if len(new_spots) >= 3 * MIN_SAMPLE_SPOTS else _fit_sample_spots(samples[-1][None], scene)


def _fit_sample_spots(pixels: Pixels, scene: Scene) -> Emitters:
    """Return the accepted spots, fitted with a free width. Their `IS_ISOLATED` column is set."""
    peaks = select_sample_peaks(PlanarStrategy(pixels, scene, _KEEP_OVERLAPS).detect()[0])
    emitters = PlanarStrategy(pixels, replace(scene, sigma_is_known=False), _LOW_THRESHOLD).fit(peaks)
    emitters[:, IS_ISOLATED] = find_isolated(emitters, pixels.shape, scene.sigma)
    return emitters.compress(emitters[:, STATUS] == SpotStatus.ACCEPTED.value, axis=0)


def set_psf_sigma(scene: Scene, sigma: float, frame: Frame, settings: Settings) -> Scene:
    sigma = min(max(sigma, SIGMA_RANGE[0]), SIGMA_RANGE[1])
    box_size = settings.box or 2 * round(BOX_RADIUS_SIGMAS * sigma) + 1
    return replace(scene, sigma=sigma, box_size=clamp_box_size(box_size, frame.shape))

"""Estimate a 3D scene. The calibration defines the PSF; sample spots give the photon prior and the PSF mismatch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamloc.backends.cpu.boxes import clamp_box_size
from streamloc.backends.cpu.emitter_columns import BACKGROUND, IS_ISOLATED, MISFIT, STATUS
from streamloc.core.camera import Camera
from streamloc.core.frames import Frame, FrameChunk
from streamloc.core.spots import SpotStatus
from streamloc.localization.multi_emitter.grouping import find_isolated
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.spot_samples import (
    MAX_SAMPLE_SPOTS,
    MIN_SAMPLE_SPOTS,
    SAMPLE_PIXEL_COUNT,
    SPARSE_ISOLATED_FRACTION,
    compute_quantile,
    estimate_photon_prior,
    select_sample_peaks,
)
from streamloc.localization.strategies.depth.optics import build_optics
from streamloc.localization.strategies.depth.single_emitter import compute_significance_squared
from streamloc.localization.strategies.depth.strategy import DepthStrategy
from streamloc.localization.strategies.depth.templates import compute_filter_size
from streamloc.psf.calibration import read_psf
from streamloc.psf.model import PHOTONS

MIN_MISMATCH, MAX_MISMATCH = 0.001, 0.05  # a higher value is caused by neighbours, not by the PSF
_KEEP_OVERLAPS = Settings(overlaps="keep")


def attach_optics(scene: Scene, frame: Frame, settings: Settings) -> Scene:
    assert settings.psf
    optics = build_optics(read_psf(settings.psf), frame.shape, settings.box)
    if optics.registration:
        scene = replace(scene, background=optics.registration.estimate_flat_background(frame))
    box_size = clamp_box_size(compute_filter_size(optics.sigma), frame.shape)
    return replace(scene, optics=optics, sigma=optics.sigma, box_size=box_size, sigma_is_known=True)


def estimate_spot_statistics_3d(scene: Scene, samples: Sequence[Frame]) -> Scene:
    optics = scene.optics
    assert optics
    pixels = np.stack(samples[-max(SAMPLE_PIXEL_COUNT // samples[0].size, 1) :])
    strategy = DepthStrategy(pixels, scene, _KEEP_OVERLAPS)
    new_spots = strategy.fit(strategy.initialize(select_sample_peaks(strategy.detect()[0])))
    strategy.classify(new_spots)
    new_spots = new_spots[(new_spots[:, STATUS] != SpotStatus.FAINT) & (new_spots[:, STATUS] != SpotStatus.NARROW)]
    new_spots[:, IS_ISOLATED] = find_isolated(new_spots, pixels.shape, optics.box_sizes.extent)
    accepted = new_spots[new_spots[:, STATUS] == SpotStatus.ACCEPTED]
    spots = np.concatenate((scene.sample_spots, accepted))[-MAX_SAMPLE_SPOTS:]
    isolated = spots[spots[:, IS_ISOLATED] > 0]
    singles = isolated if len(isolated) >= MIN_SAMPLE_SPOTS else spots
    if len(singles):
        background = singles[:, BACKGROUND] + scene.noise.dark_variance / scene.noise.excess_noise
        optics = optics.adapt_to_background(compute_quantile(background / singles[:, PHOTONS], 0.5))
    min_mismatch = max(optics.astigmatic.mismatch if optics.astigmatic else 0, MIN_MISMATCH)
    scene = replace(scene, optics=optics, sample_spots=spots, psf_mismatch=max(scene.psf_mismatch, min_mismatch))
    if len(singles) < MIN_SAMPLE_SPOTS:
        return scene
    # Overlaps can only add deviance, so use the lower quartile, shifted up by the quartile of the noise.
    area = optics.get_psf(optics.box_sizes.single).count_views() * optics.box_sizes.single**2
    excess = singles[:, MISFIT] * area + 0.674 * math.sqrt(2 * area)
    mismatch = compute_quantile(excess / compute_significance_squared(singles.T), 0.25)
    return replace(
        scene,
        photon_prior=estimate_photon_prior(singles),
        psf_mismatch=max(min(mismatch, MAX_MISMATCH), min_mismatch),
        is_sparse=len(isolated) > SPARSE_ISOLATED_FRACTION * len(spots),
    )


def make_warm_up_frames(psf_path: str, frame_count: int) -> tuple[Camera, FrameChunk]:
    """Return a camera and frames that match the calibration at `psf_path`, and that exercise every kernel."""
    header = read_psf(psf_path).header
    pixels = np.zeros((frame_count, *(header.halves.shape if header.halves else (48, 48))), np.uint16)
    pixels[:, 10:14, 10:22] = 100
    return Camera(pixel_size_nm=header.pixel_size_nm, offset=0, electrons_per_adu=1), FrameChunk(0, pixels)

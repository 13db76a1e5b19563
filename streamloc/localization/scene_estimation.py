"""Estimate the scene from a few sample frames: noise, background, and the width and photon count of the spots."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import FIRST_BLOCK_FRAMES, MIN_BOX_SIZE, Frame, Pixels
from streamloc.core.placement import Placement
from streamloc.detection.background import Background, build_background, compute_steady_image
from streamloc.detection.masked_mean import compute_lower_quartile
from streamloc.detection.noise_floor import measure_noise
from streamloc.detection.saturation import FULL_SCALE_VALUES, estimate_saturation_level
from streamloc.detection.scmos import (
    check_fixed_pattern,
    compute_extra_variance,
    correct_offset_and_gain,
    downweight_noisy_pixels,
)
from streamloc.localization.moving_sources import downweight_moving_sources
from streamloc.localization.scene import Scene
from streamloc.localization.scene_estimation_2d import (
    SIGMA_RANGE,
    estimate_spot_statistics_2d,
    set_psf_sigma,
)
from streamloc.localization.scene_estimation_3d import attach_optics, estimate_spot_statistics_3d
from streamloc.localization.settings import Settings
from streamloc.localization.steady_sources import find_steady_sources
from streamloc.localization.strategies.depth.optics import check_pixel_size
from streamloc.localization.strategies.planar import PlanarStrategy
from streamloc.noise.emccd import Emccd
from streamloc.noise.poisson import AduNoise, Poisson
from streamloc.psf.calibration import read_psf

DEFAULT_SIGMA_NM = 135.0  # initial estimate: red emission through an oil objective
MIN_BACKGROUND_FRAMES = 6  # needed to separate background from molecules
MAX_STEADY_FRACTION = 0.02  # of the peaks in a short movie; above it, the movie gets a background map
SEARCH_PIXELS, BAND_ROWS = 1 << 17, 16
MAX_LOG_SIGMA_CHANGE = 0.2  # the first background is estimated again if the PSF is this far from the default
# The lower quartile has under half the noise of a frame, so this is 6 of its standard deviations.
_STEADY_PEAK_SETTINGS = Settings(threshold=3)
MAX_EXACT_NOISE_BACKGROUND = 1.5  # photons per pixel; below this, the slower exact EMCCD likelihood is more precise


def estimate_initial_scene(frame: Frame, camera: Camera, settings: Settings) -> Scene:
    """Estimate a scene from one frame. Its background is flat, so each box fits its own level."""
    scene, corrected = _create_default_scene(frame, camera, settings)
    return _estimate_spot_statistics(scene, [corrected], settings)


def estimate_first_scene(frames: Sequence[Frame], camera: Camera, settings: Settings) -> Scene:
    """Estimate the scene of a run's first block from its own `frames`, of which there are 1 to `FIRST_BLOCK_FRAMES`.

    The spots are measured only once the background is known, so that its edges and blotches cannot widen the PSF.
    """
    if len(frames) < FIRST_BLOCK_FRAMES:
        scene = estimate_initial_scene(frames[0], camera, settings)
        if len(frames) < MIN_BACKGROUND_FRAMES or not _has_steady_structure(scene, frames):
            return scene
    default_scene = _create_default_scene(frames[0], camera, settings)[0]
    scene = update_scene(default_scene, frames, settings)
    if abs(math.log(scene.sigma / default_scene.sigma)) < MAX_LOG_SIGMA_CHANGE:
        return scene
    return update_scene(replace(scene, sample_spots=default_scene.sample_spots), frames, settings)


def update_scene(scene: Scene, samples: Sequence[Frame], settings: Settings) -> Scene:
    """Return `scene` updated from `samples`, which are recent frames, oldest first."""
    if not scene.background.is_known:
        check_fixed_pattern(list(samples), scene.camera)
    scene, samples, downweighted = _estimate_camera_noise(scene, samples)
    if len(samples) >= MIN_BACKGROUND_FRAMES:
        noise = AduNoise.from_camera(scene.camera, scene.noise)
        steady = compute_steady_image(downweighted, noise, scene.sigma, scene.saturation_adu)
        sources = find_steady_sources(steady, scene)
        if len(sources.positions) and not scene.photon_prior.inverse_variance:
            # Sources are compared with the typical molecule, which no earlier scene has measured.
            background = build_background(steady, None, noise, scene.sigma, scene.camera.offset, follows_drift=False)
            blinking_scene = _estimate_spot_statistics(replace(scene, background=background), samples, settings)
            sources = find_steady_sources(steady, replace(scene, photon_prior=blinking_scene.photon_prior))
        steady = downweight_moving_sources(steady, sources, downweighted, noise)
        registration = scene.optics.registration if scene.optics else None
        is_mirrored = bool(registration and registration.flipped_axes)  # then the halves drift in opposite directions
        background = build_background(
            steady, sources.image_adu, noise, scene.sigma, scene.camera.offset, follows_drift=not is_mirrored
        )
        scene = replace(scene, background=background, steady_sources=sources.positions)
    return _estimate_spot_statistics(scene, samples, settings)


def update_spot_statistics(scene: Scene, samples: Sequence[Frame], settings: Settings) -> Scene:
    """Return `scene` updated from `samples` except for its background, for which `is_background_current` holds."""
    scene, samples, _ = _estimate_camera_noise(replace(scene, steady_sources=scene.steady_sources[:0]), samples)
    return _estimate_spot_statistics(scene, samples, settings)


def is_background_current(scene: Scene, samples: Sequence[Frame]) -> bool:
    """Return True if the background of `scene` is smooth, as bright as in `samples`, and lacks nothing steady."""
    if not scene.background.is_known or scene.background.structure is not None:
        return False
    quartile = correct_offset_and_gain(compute_lower_quartile(samples)[None], scene.camera, scene.saturation_adu)
    noise = AduNoise.from_camera(scene.camera, scene.noise)
    return scene.background.matches_brightness(quartile[0], noise) and not _count_peaks(quartile, scene)


def _has_steady_structure(scene: Scene, frames: Sequence[Frame]) -> bool:
    """Return True if more than a few of the peaks in `frames` are steady. Of large frames, only bands are searched."""
    height, width = frames[0].shape
    rows = np.flatnonzero(np.arange(height) % max(height * width // SEARCH_PIXELS * BAND_ROWS, 1) < BAND_ROWS)
    bands = [frame[rows] for frame in frames]
    scene = replace(scene, background=Background.make_flat(width), extra_variance=None)
    steady_count = _count_peaks(compute_lower_quartile(bands)[None], scene)
    return steady_count > MAX_STEADY_FRACTION * _count_peaks(bands[0][None], scene)


def _count_peaks(pixels: Pixels, scene: Scene) -> int:
    return sum(map(len, PlanarStrategy(pixels, scene, _STEADY_PEAK_SETTINGS).detect()))


def _create_default_scene(frame: Frame, camera: Camera, settings: Settings) -> tuple[Scene, Frame]:
    """Return the scene before any spot is measured, and `frame` with the camera's maps applied."""
    sigma_is_given = settings.psf_sigma_nm is not None
    sigma = (settings.psf_sigma_nm or DEFAULT_SIGMA_NM) / camera.pixel_size_nm
    check_fixed_pattern([frame], camera)
    scene = Scene(
        camera, Poisson.from_camera(camera), Background.make_flat(frame.shape[1]), sigma, MIN_BOX_SIZE, sigma_is_given
    )
    scene = replace(scene, saturation_adu=FULL_SCALE_VALUES[0], extra_variance=compute_extra_variance(camera))
    scene, (corrected,), _ = _estimate_camera_noise(scene, [frame])
    if settings.psf:
        return attach_optics(scene, corrected, settings), corrected
    return set_psf_sigma(scene, sigma, frame, settings), corrected


def _estimate_spot_statistics(scene: Scene, samples: Sequence[Frame], settings: Settings) -> Scene:
    if scene.optics:
        return estimate_spot_statistics_3d(scene, samples)
    return estimate_spot_statistics_2d(scene, samples, settings)


def _estimate_camera_noise(scene: Scene, samples: Sequence[Frame]) -> tuple[Scene, list[Frame], list[Frame]]:
    """Return `scene` with new noise and saturation estimates, and `samples` prepared for fitting and for detection."""
    camera = scene.camera
    saturation_adu = float(camera.saturation_adu or estimate_saturation_level(samples, scene.saturation_adu))
    corrected = [correct_offset_and_gain(frame[None], camera, saturation_adu)[0] for frame in samples]
    downweighted = [downweight_noisy_pixels(frame[None], camera, scene.extra_variance)[0] for frame in corrected]
    noise = measure_noise(downweighted, camera)
    use_exact = Emccd.supports_camera(camera) and _is_photon_starved(samples[-1], camera)
    exact_noise = Emccd.from_camera(camera) if use_exact else None
    return replace(scene, noise=noise, saturation_adu=saturation_adu, exact_noise=exact_noise), corrected, downweighted


def _is_photon_starved(frame: Frame, camera: Camera) -> bool:
    """Return True if many pixels received no photon, and their values match the camera's offset and read noise."""
    step = max(round(math.sqrt(frame.size) / 128), 1)
    photons = (frame[::step, ::step].astype(np.float32) - camera.offset) * camera.photons_per_adu
    negative = photons[photons < 0]  # half of the pixels that received no photon
    if len(negative) < max(0.5 * math.exp(-MAX_EXACT_NOISE_BACKGROUND) * photons.size, 8):
        return False
    return bool(abs(math.log(np.mean(negative**2) / camera.dark_variance)) < 0.7 + 4 / math.sqrt(len(negative)))


def check_psf_placement(placement: Placement, settings: Settings) -> None:
    """Raise `InputError` if `settings.psf` is a biplane calibration of another region of the chip than `placement`."""
    if not (settings.psf and placement.corner and (header := read_psf(settings.psf).header).halves):
        return
    if (calibrated_corner := header.about.get("corner")) not in (None, list(placement.corner)):
        raise InputError(
            f"the biplane PSF was calibrated on a region with its corner at {calibrated_corner}, but these frames "
            f"have theirs at {list(placement.corner)}: use the same region of the chip for beads and sample"
        )


def check_psf_settings(camera: Camera, settings: Settings) -> None:
    """Raise `InputError` if `settings.psf` or `settings.psf_sigma_nm` is incompatible with the camera's pixel size."""
    if settings.psf:
        check_pixel_size(read_psf(settings.psf).header, camera)
    low, high = (limit * camera.pixel_size_nm for limit in SIGMA_RANGE)
    if settings.psf_sigma_nm is not None and not low <= settings.psf_sigma_nm <= high:
        raise InputError(
            f"a PSF width of {settings.psf_sigma_nm:g} nm is outside the {low:g} to {high:g} nm that pixels of "
            f"{camera.pixel_size_nm:g} nm allow: give the Gaussian's sigma in nm, or leave it to be measured"
        )

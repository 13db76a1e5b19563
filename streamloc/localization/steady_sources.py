"""Find the point sources in a steady image: fiducials, and molecules that stayed on for all of the sample frames.

A fibre, a corner or a vesicle can be fitted as an emitter too. A true point source differs in that its fit leaves a
flat residual around it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import clamp_box_size
from streamloc.backends.cpu.emitter_columns import BACKGROUND, PRECISION, SIGMA, STATUS, Emitters
from streamloc.core.frames import Frame
from streamloc.core.spots import SpotStatus
from streamloc.detection.background import Background, SteadyImage
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.strategies.base import Stamps
from streamloc.localization.strategies.depth.strategy import DepthStrategy
from streamloc.localization.strategies.planar import PlanarStrategy
from streamloc.noise.poisson import AduNoise
from streamloc.psf.model import PHOTONS, X, Y

# Source width ÷ PSF width, in 2D. A bead may be defocused, but a dim wide spot is more likely a patch of background.
MAX_DIM_SIGMA_RATIO, MAX_BRIGHT_SIGMA_RATIO = 1.3, 1.7
BRIGHT_RELATIVE_PRECISION = 0.06  # a source is bright if its precision in one frame ÷ its width is below this
BRIGHT_CONTRAST = 3.0  # and if its peak is this many times its background, which a vesicle's seldom is
BOX_MARGIN = 2  # pixels added to each side of a 2D box, in which a blotch no longer resembles a source
# Squared residual ÷ squared source. It is 0.01 for a still bead, 0.13 for a small vesicle, and 0.4 where fibres cross.
MAX_DIM_RESIDUAL_FRACTION, MAX_BRIGHT_RESIDUAL_FRACTION = 0.1, 0.2
# In 3D, a width cannot exclude a vesicle, since it may be defocus. So a dim source must match the calibration closely,
# and a bright one must outshine the typical molecule or have this contrast.
MAX_DIM_RESIDUAL_FRACTION_3D, CONCLUSIVE_CONTRAST = 0.04, 10.0
MIN_DIM_PHOTON_FRACTION = 0.3  # of the typical molecule; a fainter source of low contrast is a small vesicle
WINDOW_RADIUS = 3.5  # of the residual that is tested, in units of the source's width
MAX_REJECTION_ROUNDS = 4
# A source below the usual threshold is still detected in some frames, which must see it above the background.
_SETTINGS = Settings(overlaps="keep", threshold=4)
_FITTED_STATUSES = [SpotStatus.ACCEPTED, SpotStatus.EDGE, SpotStatus.UNSETTLED]


class SteadySources(NamedTuple):
    positions: NDArray[np.float32]  # rows of x, y in pixels
    image_adu: NDArray[np.float32] | None  # None if there are none
    stamps: Stamps | None  # in ADU


def find_steady_sources(steady: SteadyImage, scene: Scene) -> SteadySources:
    emitters, stamps = (_fit_candidates_3d if scene.optics else _fit_candidates_2d)(steady.image, scene)
    if stamps is None:
        return SteadySources(emitters[:, [X, Y]], None, None)
    stamps = stamps._replace(photons=stamps.photons / np.float32(scene.camera.photons_per_adu))
    is_source = _select_point_sources(stamps, steady, scene)
    image_adu = _sum_stamps(stamps, is_source, steady.image.shape) if is_source.any() else None
    stamps = Stamps(indices=stamps.indices[is_source], photons=stamps.photons[is_source])
    return SteadySources(emitters[is_source][:, [X, Y]], image_adu, stamps)


def _fit_candidates_2d(image: Frame, scene: Scene) -> tuple[Emitters, Stamps | None]:
    scene = replace(scene, background=Background.make_flat(image.shape[1]), extra_variance=None, exact_noise=None)
    peaks = PlanarStrategy(image[None], scene, _SETTINGS).detect()[0]
    box_size = clamp_box_size(scene.box_size + 2 * BOX_MARGIN, image.shape)
    strategy = PlanarStrategy(image[None], replace(scene, box_size=box_size, sigma_is_known=False), _SETTINGS)
    emitters = strategy.fit(peaks)
    is_bright = emitters[:, PRECISION] < BRIGHT_RELATIVE_PRECISION * emitters[:, SIGMA]
    is_bright &= emitters[:, PHOTONS] > BRIGHT_CONTRAST * 2 * np.pi * emitters[:, SIGMA] ** 2 * emitters[:, BACKGROUND]
    max_sigmas = np.where(is_bright, MAX_BRIGHT_SIGMA_RATIO, MAX_DIM_SIGMA_RATIO) * scene.sigma
    emitters = emitters[np.isin(emitters[:, STATUS], _FITTED_STATUSES) & (emitters[:, SIGMA] < max_sigmas)]
    return emitters, strategy.render(emitters) if len(emitters) else None


def _fit_candidates_3d(image: Frame, scene: Scene) -> tuple[Emitters, Stamps | None]:
    assert scene.optics
    registration = scene.optics.registration
    background = registration.estimate_flat_background(image) if registration else Background.make_flat(image.shape[1])
    strategy = DepthStrategy(image[None], replace(scene, background=background, extra_variance=None), _SETTINGS)
    emitters = strategy.fit(strategy.initialize(strategy.detect()[0]))
    strategy.refine(emitters)
    emitters = emitters[np.isin(emitters[:, STATUS], _FITTED_STATUSES)]
    return emitters, strategy.render(emitters) if len(emitters) else None


def _sum_stamps(stamps: Stamps, selected: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.float32]:
    image = np.zeros(shape, np.float32)
    np.add.at(image.ravel(), stamps.indices[selected].ravel(), stamps.photons[selected].ravel())
    return image


def _select_point_sources(stamps: Stamps, steady: SteadyImage, scene: Scene) -> NDArray[np.bool_]:
    """Return a mask of the `stamps`, in ADU, whose surroundings are a plane once all selected ones are subtracted.

    A chain of candidates along a fibre explains its middle but not its ends. So each rejected candidate is put back
    into the residual of the others.
    """
    shape, size = steady.image.shape, stamps.photons.shape[-1]
    pixels = steady.image.ravel()[stamps.indices].astype(np.float32)
    noise = AduNoise.from_camera(scene.camera, scene.noise)
    frame_counts = steady.sums.weight[np.divmod(stamps.indices, shape[1])]
    variances = np.maximum(noise.slope * pixels + noise.intercept, noise.floor) / np.maximum(frame_counts, 1)
    weights = _compute_windows(stamps.photons) * (pixels != scene.saturation_adu)
    backgrounds = np.median(pixels - stamps.photons, axis=(1, 2, 3)) - scene.camera.offset
    max_residual_power = np.square(stamps.photons).sum(axis=(1, 2, 3))
    max_residual_power *= _compute_max_residual_fractions(stamps, backgrounds, scene)
    coordinates = np.linspace(-1, 1, size, dtype=np.float32)
    basis = np.stack(np.broadcast_arrays(np.float32(1), coordinates[:, None], coordinates), axis=-1)
    inverse_normal = np.linalg.pinv(np.einsum("nvyx,yxa,yxb->nvab", weights, basis, basis))
    is_source = np.ones(len(pixels), np.bool_)
    for _ in range(MAX_REJECTION_ROUNDS):
        residuals = pixels - _sum_stamps(stamps, is_source, shape).ravel()[stamps.indices]
        moments = np.einsum("nvyx,yxa->nva", weights * residuals, basis)
        residual_power = (weights * (residuals * residuals - variances)).sum(axis=(1, 2, 3))
        residual_power -= np.einsum("nva,nvab,nvb->n", moments, inverse_normal, moments)
        is_rejected = is_source & ~(residual_power < max_residual_power)
        if not is_rejected.any():
            break
        is_source &= ~is_rejected
    return is_source


def _compute_max_residual_fractions(
    stamps: Stamps, backgrounds: NDArray[np.float32], scene: Scene
) -> NDArray[np.float64]:
    """Return the residual that each of `stamps` may leave. They and their `backgrounds` are in ADU above the offset."""
    peaks, typical_photons = stamps.photons.max(axis=(1, 2, 3)), scene.photon_prior.median_photons
    photons = stamps.photons.sum(axis=(1, 2, 3)) * scene.camera.photons_per_adu
    is_bright = peaks > BRIGHT_CONTRAST * backgrounds
    is_faint = ~is_bright & (photons < MIN_DIM_PHOTON_FRACTION * typical_photons)
    if scene.optics:
        is_bright &= (photons > typical_photons) | (peaks > CONCLUSIVE_CONTRAST * backgrounds)
    dim_fraction = MAX_DIM_RESIDUAL_FRACTION_3D if scene.optics else MAX_DIM_RESIDUAL_FRACTION
    return np.select([is_faint, is_bright], [-np.inf, MAX_BRIGHT_RESIDUAL_FRACTION], dim_fraction)


def _compute_windows(stamps: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return 1 within `WINDOW_RADIUS` times each stamp's radius of gyration from its centroid, and 0 elsewhere."""
    power, (rows, columns) = np.square(stamps), np.indices(stamps.shape[-2:], np.float32)
    power /= np.maximum(power.sum(axis=(2, 3), keepdims=True), 1e-30)
    squared_distances = sum(
        np.square(axis - (power * axis).sum(axis=(2, 3), keepdims=True)) for axis in (rows, columns)
    )
    gyration = (power * squared_distances).sum(axis=(2, 3), keepdims=True)
    return np.asarray(squared_distances < WINDOW_RADIUS**2 * gyration, np.float32)

"""Sample a PSF's images over z and orientation, choose the detection filter, and build the matching templates."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use
from numpy.typing import NDArray

from streamloc.backends.cpu.templates import MAX_PATCH_PIXELS, MAX_TEMPLATES, Templates
from streamloc.psf.bounds import compute_dipole_weights
from streamloc.psf.dipole import compute_dipole_axis
from streamloc.psf.ellipses import Floats, crop_center
from streamloc.psf.model import EXTRA, MAX_PARAMETERS, PHOTONS, SHAPE, X, Y
from streamloc.simd import RUN_LENGTH

PLANE_CORRELATION, DIPOLE_PLANE_CORRELATION = 0.98, 0.9  # planes with a higher correlation share a template
# A fit does not converge from one template to another that differs by more: a fraction of the z range, or for dipoles
# a lateral offset.
DISTINCT_Z_FRACTION, DISTINCT_OFFSET_PX = 0.35, 1.5
RUNNER_UP_RATIO, DIPOLE_RUNNER_UP_RATIO = 0.95, 0.85
DIPOLE_ORIENTATIONS = ((0, 1), (15, 6), (35, 8), (60, 10), (90, 6))  # (polar angle in degrees, azimuth count)
MIN_LOBE_FRACTION = 0.6  # a local maximum above this fraction of the highest may be the detected peak
RIDGE_FRACTION = 0.97  # of the local maximum, since noise can put the peak anywhere on a dipole's ring
SPIKE_OFFSETS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
FILTER_SIGMAS = np.geomspace(0.6, 5, 23)
MIN_FILTER_EFFICIENCY_RATIO = 0.93  # relative to the most efficient filter
FILTER_RADIUS_SIGMAS = 2.5
OUT_OF_RANGE_WEIGHT = 0.98  # penalizes a template beyond the z range, which may mirror one within it


class TemplateImages(NamedTuple):
    images: Floats  # shape (image count, view count, rows, columns)
    parameters: Floats  # per image: an emitter of one photon at the origin
    usable: NDArray[np.bool_]  # per image: whether its z is in the usable range


def build_template_images(images: Floats, z_range: tuple[float, float], is_dipole: bool) -> TemplateImages:
    """Sample distinct PSF images from `images`, of shape (channels, planes, rows, columns). `z_range` is in planes."""
    flat = images.transpose(1, 0, 2, 3).reshape(images.shape[1], -1)
    flat = flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-30)
    planes, min_correlation = [0], DIPOLE_PLANE_CORRELATION if is_dipole else PLANE_CORRELATION
    for plane in range(1, len(flat)):
        if flat[plane] @ flat[planes[-1]] < min_correlation or plane > planes[-1] + len(flat) / 6:
            planes.append(plane)
    orientations = _sample_orientations() if is_dipole else np.zeros((1, 2))
    planes = planes[:: -(-len(planes) * len(orientations) // (MAX_TEMPLATES // 4))]
    parameters = np.zeros((len(planes) * len(orientations), MAX_PARAMETERS))
    parameters[:, PHOTONS], parameters[:, SHAPE] = 1, np.repeat(planes, len(orientations))
    parameters[:, EXTRA:] = np.tile(orientations, (len(planes), 1))
    sampled = images[:, planes].transpose(1, 0, 2, 3)
    if is_dipole:
        sampled = np.einsum("tc,zcyx->ztyx", compute_dipole_weights(_compute_directions(orientations)), sampled)
        sampled = (sampled / sampled.sum(axis=(2, 3)).max(axis=0)[:, None, None]).reshape(-1, 1, *sampled.shape[2:])
    return TemplateImages(
        sampled, parameters, (z_range[0] <= parameters[:, SHAPE]) & (parameters[:, SHAPE] <= z_range[1])
    )


def _sample_orientations() -> Floats:
    projections = np.concatenate(
        [
            math.tan(math.radians(polar) / 2) * np.exp((1j if polar == 90 else 2j) * np.pi * np.arange(count) / count)
            for polar, count in DIPOLE_ORIENTATIONS
        ]
    )
    return np.column_stack([projections.real, projections.imag])


def _compute_directions(orientations: Floats) -> Floats:
    axes = np.column_stack(compute_dipole_axis(*orientations.T))
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True))


def compute_filter_size(sigma: float) -> int:
    return 2 * max(round(FILTER_RADIUS_SIGMAS * sigma), 2) + 1


def _apply_filter(images: Floats, sigma: float) -> Floats:
    filter_size = compute_filter_size(sigma)
    blurred = scipy.ndimage.gaussian_filter(images, sigma, mode="constant", radius=filter_size // 2, axes=(-2, -1))
    return np.asarray(blurred - scipy.ndimage.uniform_filter(images, filter_size, mode="constant", axes=(-2, -1)))


def choose_filter_sigma(psf_images: TemplateImages, box_size: int, max_sigma: float) -> tuple[float, float]:
    """Return the sigma of the round detection filter, and its significance relative to that of a fit."""
    images = psf_images.images[:: -(-len(psf_images.images) // 16)]
    cropped = crop_center(images, box_size).reshape(len(images), -1)
    fit_significance = np.maximum(cropped.std(axis=1) * math.sqrt(cropped.shape[1]), 1e-30)
    efficiencies = []
    for sigma in FILTER_SIGMAS[: max(np.searchsorted(FILTER_SIGMAS, max_sigma), 1)]:
        weights = _apply_filter(crop_center(np.ones((1, 1)), compute_filter_size(sigma)), sigma)
        efficiencies.append(
            np.mean(_apply_filter(images, sigma).max(axis=(1, 2, 3)) / fit_significance) / np.linalg.norm(weights)
        )
    # The narrowest filter that is nearly optimal separates neighbours best.
    index = int(np.argmax(np.array(efficiencies) >= MIN_FILTER_EFFICIENCY_RATIO * max(efficiencies)))
    return float(FILTER_SIGMAS[index]), float(efficiencies[index])


def build_templates(psf_images: TemplateImages, box_size: int, sigma: float) -> Templates:
    """Build one template for each lobe of each image that may be detected as a peak, and templates for hot pixels."""
    is_dipole = psf_images.parameters[:, EXTRA:].any()
    ridge_fraction = RIDGE_FRACTION if is_dipole else 1.0
    filtered = _apply_filter(psf_images.images.sum(axis=1), sigma)
    is_peak = (filtered >= ridge_fraction * scipy.ndimage.maximum_filter(filtered, 3, axes=(1, 2))) & (filtered > 0)
    is_even_pixel = (np.indices(is_peak.shape[1:]) % 2 == 0).all(axis=0)
    is_peak &= (filtered == scipy.ndimage.maximum_filter(filtered, 3, axes=(1, 2))) | is_even_pixel
    height = np.where(is_peak, filtered, 0) / np.maximum(filtered.max(axis=(1, 2), keepdims=True), 1e-30)
    peaks = np.argwhere(height > MIN_LOBE_FRACTION)
    peaks = peaks[np.argsort(-height[tuple(peaks.T)], kind="stable")[: MAX_TEMPLATES - len(SPIKE_OFFSETS)]]
    image_indices, lobes = peaks[:, 0], peaks[:, 1:] - filtered.shape[-1] // 2
    view_count, margin = psf_images.images.shape[1], int(abs(lobes).max())
    size = min(box_size + 2 * margin, (math.isqrt(MAX_PATCH_PIXELS // view_count) - 1) // 2 * 2 + 1)

    boxed, window = (
        crop_center(crop_center(image, box_size), size + 2 * margin)
        for image in (psf_images.images, np.ones((box_size, box_size)))
    )
    template_count = len(image_indices) + len(SPIKE_OFFSETS)
    patches, parameters = np.zeros((template_count, view_count, size, size)), np.zeros((template_count, MAX_PARAMETERS))
    for k, (dy, dx) in enumerate(lobes):
        region = np.s_[..., margin + dy : margin + dy + size, margin + dx : margin + dx + size]
        patch = boxed[image_indices[k]][region]
        patches[k] = (patch - patch.sum() / (view_count * window[region].sum())) * window[region]
    for k, shift in enumerate(SPIKE_OFFSETS, len(image_indices)):  # hot pixels and cosmic rays, with 0 photons
        patches[k, 0] = np.roll(crop_center(crop_center(np.ones((1, 1)), 5) - 1 / 25, size), shift, (0, 1))
        parameters[k, [Y, X]] = shift
    norms = np.linalg.norm(patches.reshape(len(patches), -1), axis=1)
    parameters[: len(image_indices)] = psf_images.parameters[image_indices]
    parameters[: len(image_indices), Y], parameters[: len(image_indices), X] = -lobes.T
    parameters[:, PHOTONS] /= norms

    weights = np.zeros((view_count * size * size, -(-len(patches) // RUN_LENGTH) * RUN_LENGTH), np.float32)
    weights[:, : len(patches)] = patches.reshape(len(patches), -1).T / norms
    weights[:, : len(image_indices)] *= np.where(psf_images.usable[image_indices], 1, OUT_OF_RANGE_WEIGHT)
    z, offsets = parameters[:, SHAPE], parameters[:, X] + 1j * parameters[:, Y]
    if is_dipole:
        is_distinct = abs(offsets - offsets[:, None]) > DISTINCT_OFFSET_PX
    else:
        is_distinct = abs(z - z[:, None]) > DISTINCT_Z_FRACTION * np.ptp(z[: len(image_indices)])
    runner_up_ratio = DIPOLE_RUNNER_UP_RATIO if is_dipole else RUNNER_UP_RATIO
    return Templates(weights, parameters.astype(np.float32), is_distinct, runner_up_ratio, size)

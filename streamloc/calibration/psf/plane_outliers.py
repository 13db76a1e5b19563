"""Detect and repair planes that break the smooth change of a bead stack with defocus."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from streamloc.calibration.psf.stack import Floats, Images
from streamloc.core.errors import InputError

MAX_INTENSITY_STEP_FRACTION = 0.5  # of a bead's peak intensity, between consecutive planes
MAX_CURVATURE_POWER_FRACTION = 0.08  # of the images' power that linear interpolation along z leaves unexplained
# A change between normalized planes is abrupt if it exceeds both this factor times the local median and this minimum.
OUTLIER_CHANGE_FACTOR, MIN_OUTLIER_CHANGE = 3.0, 0.03


def is_blinking(box: Images, scale: float, excess_noise: float) -> bool:
    """Return True if the central intensity of `box` (planes, channels, rows, columns) changes abruptly."""
    profile = np.exp(-(((np.arange(box.shape[-1]) - box.shape[-1] // 2) / (1.5 * scale)) ** 2) / 2)
    window = np.outer(profile, profile)
    intensity = ((box - np.median(box, axis=(2, 3), keepdims=True)) * window).sum(axis=(1, 2, 3))
    noise = np.sqrt(2 * excess_noise * (abs(box).mean(axis=0) * window**2).sum())
    return bool(abs(np.diff(intensity)).max() > MAX_INTENSITY_STEP_FRACTION * intensity.max() + 4 * noise)


def find_outlier_planes(name: str, boxes: Images, scale: float, excess_noise: float) -> NDArray[np.bool_]:
    """Return a mask of the planes that are blank or were recorded while the stage moved, and warn about each.

    `boxes` are those of a few sample beads. Raise `InputError` if most of them blink.
    """
    smoothed = ndimage.gaussian_filter(boxes, scale / 2, axes=(-2, -1)).reshape(*boxes.shape[:2], -1)
    smoothed -= smoothed.mean(axis=2, keepdims=True)
    smoothed /= np.linalg.norm(smoothed, axis=2, keepdims=True) + 1e-12
    changes = np.median(np.linalg.norm(np.diff(smoothed, axis=1), axis=2), axis=0)
    is_abrupt = changes > np.maximum(
        OUTLIER_CHANGE_FACTOR * ndimage.median_filter(changes, 7, mode="mirror"), MIN_OUTLIER_CHANGE
    )
    is_outlier = np.r_[True, is_abrupt] & np.r_[is_abrupt, True]
    is_outlier[[0, -1]] &= ~is_outlier[[1, -2]]
    boxes = np.stack([repair_outlier_planes(box, is_outlier) for box in boxes])
    curvature_power = _compute_signal_power(np.diff(boxes, 2, axis=1))
    is_erratic = curvature_power > 6 * MAX_CURVATURE_POWER_FRACTION * _compute_signal_power(boxes)
    if np.mean(is_erratic | [is_blinking(box, scale, excess_noise) for box in boxes]) > 0.5:
        raise InputError(
            f"{name} looks like a movie of blinking molecules: pass a z-stack of steady beads, "
            "without blank frames, and in steps of 100 nm or less"
        )
    for plane in np.flatnonzero(is_outlier):
        warnings.warn(f"{name}: plane {plane}, counted from 0, is unlike its neighbours and is left out", stacklevel=2)
    for plane in np.flatnonzero(is_abrupt & ~is_outlier[1:] & ~is_outlier[:-1]):
        warnings.warn(f"{name}: the stage seems to jump after plane {plane}, which would bias z", stacklevel=2)
    return np.asarray(is_outlier)


def repair_outlier_planes[Planes: (Images, Floats)](planes: Planes, is_outlier: NDArray[np.bool_]) -> Planes:
    """Return `planes` with outliers dropped at either end, and elsewhere replaced by the mean of their neighbours."""
    repaired, interior = planes.copy(), np.flatnonzero(is_outlier[1:-1]) + 1
    repaired[interior] = (planes[interior - 1] + planes[interior + 1]) / 2
    return repaired[int(is_outlier[0]) : len(is_outlier) - int(is_outlier[-1])]


def _compute_signal_power(boxes: Images) -> Images:
    """Return each bead's power about its mean. Multiplying adjacent pixels cancels uncorrelated noise."""
    contrast = boxes - boxes.mean(axis=(3, 4), keepdims=True)
    return np.asarray((contrast[..., 1:] * contrast[..., :-1]).mean(axis=(1, 2, 3, 4)))

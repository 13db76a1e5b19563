"""Estimate the beads' photobleaching during a stack, so that it does not become part of the PSF."""

import numpy as np

from streamloc.calibration.psf.stack import Images
from streamloc.calibration.psf.subpixel_shift import compute_pixel_radii

MIN_LOG_LOSS, MIN_RESIDUAL_STD, SIGNIFICANCE_SIGMAS = 0.02, 0.005, 3
TAIL_RADIUS_FRACTIONS = (0.2, 0.35)  # radii ÷ image size, beyond which the PSF's tails are summed
SAMPLED_PLANE_COUNT = 12  # more would not help: neighbouring planes have correlated noise


def estimate_bleaching(planes: Images) -> float:
    """Return the log of the intensity fraction left in the last of `planes`, or 0 if the loss is not significant.

    Defocus also moves intensity out of the box, but first raises it in the tails, so these are regressors too.
    """
    indices = np.unique(np.linspace(0, len(planes) - 1, SAMPLED_PLANE_COUNT).round().astype(int))
    sampled = planes[indices].astype(float)
    intensity = sampled.sum(axis=(1, 2, 3))
    if len(indices) < SAMPLED_PLANE_COUNT // 2 or intensity.min() <= 0:
        return 0
    tails = [
        sampled[..., compute_pixel_radii(sampled.shape[-1]) > fraction * sampled.shape[-1]].sum(axis=(1, 2))
        for fraction in TAIL_RADIUS_FRACTIONS
    ]
    design = np.c_[indices / indices[-1], np.ones(len(indices)), np.transpose(tails / intensity)]
    coefficients = np.linalg.lstsq(design, np.log(intensity))[0]
    residual_std = max(
        float(np.linalg.norm(design @ coefficients - np.log(intensity))) / (len(intensity) - 4) ** 0.5, MIN_RESIDUAL_STD
    )
    slope_error = residual_std * np.sqrt(np.linalg.inv(design.T @ design + 1e-9 * np.eye(4))[0, 0])
    return float(coefficients[0]) if coefficients[0] < -max(MIN_LOG_LOSS, SIGNIFICANCE_SIGMAS * slope_error) else 0

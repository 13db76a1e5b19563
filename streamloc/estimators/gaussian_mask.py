"""The Gaussian mask (Thompson, Larson and Webb 2002): unweighted least squares that varies only x and y.

The mask has the PSF's width. It is moved until the masked, background-subtracted intensity is centred on it.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.estimators.moments import complete_estimate, compute_moments
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.bivariate import PIXEL_VARIANCE
from streamloc.psf.gaussian import X_PROFILE, Y_PROFILE, Gaussian, fill_profile, load_profile, step_position
from streamloc.psf.model import TABLE_SLOTS
from streamloc.simd import Lanes, allocate_scratch, any_lane, inlined, load, splat, where

MAX_ITERATIONS = 8
TOLERANCE = 0.02  # squared length of the last step, in standard errors


class GaussianMask(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        sigma, initial = self.psf.sigma, compute_moments(box, x, y, self.psf.sigma)
        # A spot that is wider than the mask gives too short a step, which `gain` corrects.
        gain = 0.5 + 0.5 * (initial.sigma * initial.sigma + PIXEL_VARIANCE) / (sigma * sigma + PIXEL_VARIANCE)
        x, y, variance, active = initial.x, initial.y, splat(box.signal, 0.0), initial.converged
        for _ in range(MAX_ITERATIONS):
            dx, dy, step_variance = _compute_step(box, noise, x, y, sigma, initial.background)
            x, y = where(active, step_position(x, gain * dx), x), where(active, step_position(y, gain * dy), y)
            variance = where(active, gain * gain * step_variance, variance)
            active = active & (dx * dx + dy * dy > TOLERANCE * step_variance)
            if not any_lane(active):
                break
        spot = complete_estimate(box, x, y, variance, sigma)
        converged = spot.converged & initial.converged & ~active
        return Estimate(x, y, spot.photons, spot.background, spot.sigma, variance, converged, 0.0, 0.0)


@inlined
def _compute_step(
    box: Box, noise: Poisson, x: Lanes, y: Lanes, sigma: float, background: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the x and y steps for a spot of the mask's width `sigma`, and the mean of their variances."""
    tables = allocate_scratch(box.signal, TABLE_SLOTS)
    fill_profile(tables, X_PROFILE, box.columns, x, splat(tables, sigma))
    fill_profile(tables, Y_PROFILE, box.rows, y, splat(tables, sigma))
    data_mask = data_x = data_y = mask_mask = mask_x = mask_y = x_x = y_y = variance_sum = splat(tables, 0.0)
    for row in range(box.rows):
        y_profile, y_slope, _ = load_profile(tables, Y_PROFILE + row)
        for column in range(box.columns):
            x_profile, x_slope, _ = load_profile(tables, X_PROFILE + column)
            pixel = row * box.columns + column
            mask = y_profile * x_profile
            dx = y_profile * x_slope
            dy = y_slope * x_profile
            signal = load(box.signal, pixel)
            data = signal - background
            data_mask, data_x, data_y = data_mask + mask * data, data_x + dx * data, data_y + dy * data
            mask_mask, mask_x, mask_y = mask_mask + mask * mask, mask_x + mask * dx, mask_y + mask * dy
            x_x, y_y = x_x + dx * dx, y_y + dy * dy
            variance_sum = variance_sum + (dx * dx + dy * dy) * compute_pixel_variance(
                noise, signal + load(box.pedestal, pixel)
            )
    photons = data_mask / mask_mask
    x_x, y_y = photons * x_x, photons * y_y
    return (data_x - photons * mask_x) / x_x, (data_y - photons * mask_y) / y_y, 0.5 * variance_sum / (x_x * y_y)

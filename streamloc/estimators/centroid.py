"""The centre of mass of the intensity above a threshold, as in QuickPALM (Henriques et al. 2010).

Background biases a centre of mass towards the centre of the box, and so does truncation of the spot at the box's edge.
The threshold removes both biases. Pixels are weighted by their excess over it, which keeps the estimate continuous.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.estimators.moments import complete_estimate, compute_moments, compute_peak_height
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, load, maximum, minimum, splat, sqrt

MIN_THRESHOLD_FRACTION, MAX_THRESHOLD_FRACTION = 0.06, 0.4  # bounds on the threshold, relative to the peak height
THRESHOLD_SIGNIFICANCE = 1.5  # the threshold, in standard deviations of the background


class Centroid(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        initial = compute_moments(box, x, y, self.psf.sigma)
        height = compute_peak_height(initial)
        noise_level = THRESHOLD_SIGNIFICANCE * sqrt(compute_pixel_variance(noise, initial.background))
        threshold = initial.background + minimum(
            maximum(noise_level, MIN_THRESHOLD_FRACTION * height), MAX_THRESHOLD_FRACTION * height
        )
        # The threshold clips part of the noise of a pixel that is close to it.
        inverse_std = 1.0 / sqrt(compute_pixel_variance(noise, threshold))
        mass = sum_x = sum_y = var_sum = var_x = var_y = var_r2 = splat(box.signal, 0.0)
        for row in range(box.rows):
            for column in range(box.columns):
                pixel, dx, dy = row * box.columns + column, column + 0.5 - x, row + 0.5 - y
                signal = load(box.signal, pixel)
                excess = maximum(signal - threshold, 0.0)
                mass, sum_x, sum_y = mass + excess, sum_x + excess * dx, sum_y + excess * dy
                variance = compute_pixel_variance(noise, signal + load(box.pedestal, pixel)) * minimum(
                    excess * inverse_std, 1.0
                )
                var_sum, var_x, var_y = var_sum + variance, var_x + variance * dx, var_y + variance * dy
                var_r2 = var_r2 + variance * (dx * dx + dy * dy)
        dx, dy = sum_x / mass, sum_y / mass
        # Error propagation: the centroid's derivative with respect to a pixel is the pixel's offset ÷ mass.
        moment_variance = var_r2 - 2.0 * (dx * var_x + dy * var_y) + (dx * dx + dy * dy) * var_sum
        return complete_estimate(box, x + dx, y + dy, 0.5 * moment_variance / (mass * mass), self.psf.sigma)

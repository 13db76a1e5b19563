"""fluoroBancroft (Andersson 2008): triangulation from the distance to the molecule that each pixel's intensity implies.

For a Gaussian of variance s², |p|² ÷ 2 + s² ln(intensity at p) = p · centre + constant, so the centre is the gradient
of an unweighted plane fit. Only pixels well above the noise have a usable logarithm. They are selected by their
expected intensity, since selecting by the observed intensity would favour pixels with positive noise.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.estimators.moments import complete_estimate, compute_moments, compute_peak_height
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.bivariate import PIXEL_VARIANCE
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, clip, exp_of_negative, load, log, maximum, splat, sqrt

# The cutoff is the expected intensity of the dimmest selected pixel.
MIN_CUTOFF_FRACTION, MAX_CUTOFF_FRACTION = 0.15, 0.5  # bounds on the cutoff, relative to the peak height
CUTOFF_SIGNIFICANCE = 3.0  # the cutoff, in standard deviations of the background
MIN_RADIUS = 1.2  # pixels


class FluoroBancroft(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        initial, s2 = compute_moments(box, x, y, self.psf.sigma), self.psf.sigma**2 + PIXEL_VARIANCE
        height = compute_peak_height(initial)
        cutoff = clip(
            CUTOFF_SIGNIFICANCE * sqrt(compute_pixel_variance(noise, initial.background)) / height,
            MIN_CUTOFF_FRACTION,
            MAX_CUTOFF_FRACTION,
        )
        radius = maximum(sqrt(-2.0 * s2 * log(cutoff)), MIN_RADIUS)
        falloff = -0.5 / (initial.sigma * initial.sigma + PIXEL_VARIANCE)
        inverse_height = 1.0 / height
        inverse_diameter = 0.5 / radius
        n = u = v = uu = uv = vv = w = wu = wv = variance = splat(box.signal, 0.0)
        for row in range(box.rows):
            for column in range(box.columns):
                pixel, du, dv = row * box.columns + column, column + 0.5 - initial.x, row + 0.5 - initial.y
                r2 = du * du + dv * dv
                # Pixels on the boundary of the circle get a fractional weight.
                weight = clip(0.5 + (radius * radius - r2) * inverse_diameter, 0.0, 1.0)
                expected = exp_of_negative(falloff * r2)
                intensity = maximum((load(box.signal, pixel) - initial.background) * inverse_height, 0.25 * expected)
                weighted_value = weight * (0.5 * r2 + s2 * log(intensity))
                n, u, v = n + weight, u + weight * du, v + weight * dv
                uu, uv, vv = uu + weight * du * du, uv + weight * du * dv, vv + weight * dv * dv
                w, wu, wv = w + weighted_value, wu + weighted_value * du, wv + weighted_value * dv
                pixel_variance = compute_pixel_variance(
                    noise, height * expected + initial.background + load(box.pedestal, pixel)
                )
                sensitivity = weight / expected
                variance = variance + sensitivity * sensitivity * pixel_variance * r2
        uu, uv, vv, wu, wv = uu - u * u / n, uv - u * v / n, vv - v * v / n, wu - u * w / n, wv - v * w / n
        inverse = 1.0 / (uu * vv - uv * uv)
        x, y = initial.x + (vv * wu - uv * wv) * inverse, initial.y + (uu * wv - uv * wu) * inverse
        variance = variance * (s2 * inverse_height) * (s2 * inverse_height) * 0.5 * inverse
        return complete_estimate(box, x, y, variance, self.psf.sigma)

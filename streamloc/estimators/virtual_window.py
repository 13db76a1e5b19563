"""The virtual window centre of mass (Berglund, McMahon, McClelland and Liddle 2008).

Background does not shift the centre of mass of a window that is centred on the spot. The box is therefore trimmed, by
fractions of a pixel, until its centre coincides with its centre of mass. The paper's fixed-point iteration needs
hundreds of steps on a high background. Newton's method reaches the same point in a few.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.estimators.moments import complete_estimate, compute_moments
from streamloc.estimators.projections import get_projection_noise, integrate_gaussian, project_box
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.gaussian import Gaussian, fill_profile, load_profile
from streamloc.psf.model import TABLE_SLOTS
from streamloc.simd import Lanes, allocate_scratch, clip, inlined, load, minimum, splat

NEWTON_ITERATIONS = 3


class VirtualWindow(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        box_size, initial = box.columns, compute_moments(box, x, y, self.psf.sigma)
        sums = Box(allocate_scratch(box.signal, MAX_BOX_SIZE), allocate_scratch(box.signal, MAX_BOX_SIZE), box_size, 1)
        variance = splat(box.signal, 0.0)
        for onto_x in (True, False):
            project_box(box, onto_x, sums)
            center, other_center = (initial.x, initial.y) if onto_x else (initial.y, initial.x)
            photons = initial.photons * integrate_gaussian(box.signal, box_size, other_center, initial.sigma)[0]
            axis_variance = variance
            for _ in range(NEWTON_ITERATIONS):
                radius = minimum(center, box_size - center)
                fraction, edge_term = integrate_gaussian(box.signal, 2.0 * radius, radius, initial.sigma)
                slope = photons * (
                    fraction + edge_term
                )  # the photons in the window, minus the flux through its moving edges
                moment, axis_variance = _compute_window_moment(
                    sums, get_projection_noise(noise, box_size), center, radius, photons, initial.sigma
                )
                center, axis_variance = center + clip(moment / slope, -1.0, 1.0), axis_variance / (slope * slope)
            x, y = (center, y) if onto_x else (x, center)
            variance = variance + 0.5 * axis_variance
        return complete_estimate(box, x, y, variance, self.psf.sigma)


@inlined
def _compute_window_moment(
    sums: Box, noise: Poisson, center: Lanes, radius: Lanes, photons: Lanes, sigma: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the first moment of `sums` within `radius` of `center`, and its variance.

    A trimmed pixel is assumed to be uniformly illuminated. The resulting bias for a centred Gaussian, about 1% of a
    pixel, is subtracted.
    """
    tables = allocate_scratch(sums.signal, TABLE_SLOTS)
    fill_profile(tables, 0, sums.columns, center, sigma)
    moment = variance = splat(sums.signal, 0.0)
    low = -radius
    for pixel in range(sums.columns):
        high = clip(pixel + 1.0 - center, -radius, radius)
        weight, signal = 0.5 * (high * high - low * low), load(sums.signal, pixel)
        moment = moment + weight * (signal - photons * load_profile(tables, pixel)[0])
        variance = variance + weight * weight * compute_pixel_variance(noise, signal + load(sums.pedestal, pixel))
        low = high
    return moment, variance

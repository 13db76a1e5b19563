"""The phase of the box's first Fourier coefficient along each axis (Yu, Chen, Qu and Niu 2011).

The phase is proportional to the spot's shift, for any spot shape, and a constant background does not affect it.
"""

import math
from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.estimators.moments import complete_estimate
from streamloc.estimators.projections import get_projection_noise, project_box
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, allocate_scratch, inlined, load, splat, sqrt


class FourierPhase(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        sums = Box(
            allocate_scratch(box.signal, MAX_BOX_SIZE), allocate_scratch(box.signal, MAX_BOX_SIZE), box.columns, 1
        )
        variance = splat(box.signal, 0.0)
        for onto_x in (True, False):
            project_box(box, onto_x, sums)
            center, axis_variance = _estimate_axis_position(sums, get_projection_noise(noise, box.columns))
            x, y = (center, y) if onto_x else (x, center)
            variance = variance + 0.5 * axis_variance
        return complete_estimate(box, x, y, variance, self.psf.sigma)


@inlined
def _compute_phase(real: Lanes, imaginary: Lanes) -> Lanes:
    """Return the argument of real + i·imaginary to 1e-5, by halving it three times and evaluating a short series."""
    for _ in range(3):
        real = real + sqrt(real * real + imaginary * imaginary)
    t = imaginary / real
    t2 = t * t
    return 8.0 * t * (1.0 - t2 * (1 / 3 - t2 * (1 / 5 - t2 * (1 / 7 - t2 * (1 / 9 - t2 * (1 / 11))))))


@inlined
def _estimate_axis_position(sums: Box, noise: Poisson) -> tuple[Lanes, Lanes]:
    """Return the position that the phase of the one-row box `sums` gives, and its variance."""
    box_size = sums.columns
    step = 2 * math.pi / box_size
    step_cos, step_sin = math.cos(step), math.sin(step)
    cos, sin = -math.cos(0.5 * step), -math.sin(0.5 * step)  # at the first pixel; the box's centre has phase 0
    real = imaginary = cos_cos = cos_sin = sin_sin = splat(sums.signal, 0.0)
    for pixel in range(box_size):
        signal = load(sums.signal, pixel)
        variance = compute_pixel_variance(noise, signal + load(sums.pedestal, pixel))
        real, imaginary = real + signal * cos, imaginary + signal * sin
        cos_cos = cos_cos + variance * cos**2
        cos_sin = cos_sin + variance * (cos * sin)
        sin_sin = sin_sin + variance * sin**2
        cos, sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
    power = real * real + imaginary * imaginary
    tangential_variance = (
        real * real * sin_sin - 2.0 * real * imaginary * cos_sin + imaginary * imaginary * cos_cos
    ) / power
    return 0.5 * box_size + _compute_phase(real, imaginary) / step, tangential_variance / (power * step**2)

"""Projections of a box onto one axis, for the estimators that find x and y separately."""

from streamloc.backends.cpu.boxes import Box
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import fill_profile, load_profile
from streamloc.simd import Lanes, Slots, allocate_scratch, inlined, load, store


@inlined
def _sum_onto_axis(pixels: Slots, box_size: int, onto_x: bool, sums: Slots) -> None:
    outer_stride, inner_stride = (1, box_size) if onto_x else (box_size, 1)
    for i in range(box_size):
        total = 0.0
        for j in range(box_size):
            total += load(pixels, i * outer_stride + j * inner_stride)
        store(sums, i, total)


@inlined
def project_box(box: Box, onto_x: bool, sums: Box) -> None:
    """Write the column sums of `box` (if `onto_x`) or its row sums to `sums`, a box of one row."""
    _sum_onto_axis(box.signal, box.columns, onto_x, sums.signal)
    _sum_onto_axis(box.pedestal, box.columns, onto_x, sums.pedestal)


@inlined
def get_projection_noise(noise: Poisson, box_size: int) -> Poisson:
    """Return the noise model of a sum of `box_size` pixels."""
    return Poisson(noise.excess_noise, noise.dark_variance * box_size)


@inlined
def integrate_gaussian(like: Slots, length: Lanes, center: Lanes, sigma: Lanes) -> tuple[Lanes, Lanes]:
    """Return the integral of a unit Gaussian from 0 to `length`, and its derivative with respect to log sigma."""
    tables = allocate_scratch(like, 3)
    fill_profile(tables, 0, 1, center / length, sigma / length)  # treat `length` as a single pixel
    fraction, _, dsigma = load_profile(tables, 0)
    return fraction, dsigma * sigma / length

"""The centre of radial symmetry: the point nearest to the lines along the image's gradients (Parthasarathy 2012).

It is non-iterative and assumes no PSF. It differs from the paper in three ways that reduce the sub-pixel bias of narrow
or dim spots: the smoothing is binomial, the centroid is weighted by the gradient's fourth power, and the bias from
noise is subtracted. The paper gives no precision; here it comes from propagating each pixel's variance.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.method import Estimate
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.estimators.moments import complete_estimate
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, Slots, allocate_scratch, inlined, load, splat, sqrt, store

# Gradients are defined on the corners between pixels: corner (column, row) is at x = column, y = row.
# A border of zeros around the inner corners lets the filters run without special cases.
GRID_STRIDE = MAX_BOX_SIZE + 1
GRID_SLOTS = GRID_STRIDE * GRID_STRIDE
DISTANCE_REGULARIZER = 0.1  # px²; without it, a corner exactly on the centroid would have infinite weight


class RadialSymmetry(NamedTuple):
    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        box_size = box.columns
        gradient_x = allocate_scratch(box.signal, GRID_SLOTS)
        gradient_y = allocate_scratch(box.signal, GRID_SLOTS)
        weights = allocate_scratch(box.signal, GRID_SLOTS)
        _fill_gradients(box, gradient_x, gradient_y)
        centroid_x, centroid_y = _compute_gradient_centroid(gradient_x, gradient_y, box_size)

        # Minimize Σ weight × (gradient × (corner − centre))², which favours strong gradients near the centroid.
        xx = xy = yy = rhs_x = rhs_y = 0.0
        for row in range(1, box_size):
            for column in range(1, box_size):
                corner, dx, dy = row * GRID_STRIDE + column, column - centroid_x, row - centroid_y
                gx, gy = load(gradient_x, corner), load(gradient_y, corner)
                weight = 1.0 / sqrt(dx * dx + dy * dy + DISTANCE_REGULARIZER)
                store(weights, corner, weight)
                residual = weight * (gy * dx - gx * dy)
                xx, xy, yy = xx + weight * gy * gy, xy - weight * gx * gy, yy + weight * gx * gx
                # Noise alone also produces gradients, which bias the centre towards that of the box. The noise estimate
                # averages two diagonally opposite pixels, since a single pixel would add a bias of its own.
                pixel = row * box_size + column
                photons = load(box.signal, pixel) + load(box.signal, pixel - box_size - 1)
                photons += load(box.pedestal, pixel) + load(box.pedestal, pixel - box_size - 1)
                noise_bias = weight * compute_pixel_variance(noise, 0.5 * photons)
                rhs_x += residual * gy - noise_bias * dx * _get_noise_gain(row, column, box_size)
                rhs_y -= residual * gx + noise_bias * dy * _get_noise_gain(column, row, box_size)
        trace = xx + yy  # normalize first, since the determinant of a bright spot would overflow
        xx, xy, yy = xx / trace, xy / trace, yy / trace
        inverse = 1.0 / ((xx * yy - xy * xy) * trace)
        x, y = centroid_x + (yy * rhs_x - xy * rhs_y) * inverse, centroid_y + (xx * rhs_y - xy * rhs_x) * inverse

        jacobian_x, jacobian_y = allocate_scratch(box.signal, GRID_SLOTS), allocate_scratch(box.signal, GRID_SLOTS)
        variance = splat(box.signal, 0.0)
        for gy_factor, gx_factor in ((yy, xy), (xy, xx)):  # the centre's x, then its y
            for row in range(1, box_size):
                for column in range(1, box_size):
                    corner = row * GRID_STRIDE + column
                    sensitivity = (
                        gy_factor * load(gradient_y, corner) + gx_factor * load(gradient_x, corner)
                    ) * inverse
                    sensitivity *= load(weights, corner)
                    store(jacobian_x, corner, sensitivity * (y - row))
                    store(jacobian_y, corner, sensitivity * (column - x))
            variance += 0.5 * _propagate_variance(box, noise, jacobian_x, jacobian_y)

        return complete_estimate(box, x, y, variance, self.psf.sigma)


@inlined
def _smooth_grid(grid: Slots, box_size: int) -> None:
    """Replace each inner corner of `grid` by the binomial sum of its 3×3 neighbourhood, and zero the border."""
    for step_stride, line_stride in ((1, GRID_STRIDE), (GRID_STRIDE, 1)):
        for line in range(1, box_size):
            store(grid, line * line_stride, 0.0)
            store(grid, line * line_stride + box_size * step_stride, 0.0)
            previous, current = 0.0, load(grid, line * line_stride + step_stride)
            for step in range(1, box_size):
                slot = line * line_stride + step * step_stride
                following = load(grid, slot + step_stride)
                store(grid, slot, previous + 2.0 * current + following)
                previous, current = current, following
    for corner in (0, box_size, box_size * GRID_STRIDE, box_size * GRID_STRIDE + box_size):
        store(grid, corner, 0.0)


@inlined
def _fill_gradients(box: Box, gradient_x: Slots, gradient_y: Slots) -> None:
    box_size = box.columns
    for row in range(1, box_size):
        for column in range(1, box_size):
            pixel = row * box_size + column
            diagonal = load(box.signal, pixel) - load(box.signal, pixel - box_size - 1)
            antidiagonal = load(box.signal, pixel - box_size) - load(box.signal, pixel - 1)
            store(gradient_x, row * GRID_STRIDE + column, diagonal + antidiagonal)
            store(gradient_y, row * GRID_STRIDE + column, diagonal - antidiagonal)
    _smooth_grid(gradient_x, box_size)
    _smooth_grid(gradient_y, box_size)


@inlined
def _get_noise_gain(parallel: int, normal: int, size: int) -> int:
    """Return the sum of the squared filter weights of a smoothed gradient. The filter is truncated at the border."""
    return (6 if parallel == 1 or parallel == size - 1 else 4) * (14 if normal == 1 or normal == size - 1 else 20)


@inlined
def _compute_gradient_centroid(gradient_x: Slots, gradient_y: Slots, box_size: int) -> tuple[Lanes, Lanes]:
    total = x = y = 0.0
    for row in range(1, box_size):
        for column in range(1, box_size):
            gx, gy = load(gradient_x, row * GRID_STRIDE + column), load(gradient_y, row * GRID_STRIDE + column)
            weight = (gx * gx + gy * gy) * 1e-6  # scaled, so that its square cannot overflow
            weight *= weight
            total, x, y = total + weight, x + weight * column, y + weight * row
    return x / total, y / total


@inlined
def _propagate_variance(box: Box, noise: Poisson, weights_x: Slots, weights_y: Slots) -> Lanes:
    """Return the variance of the gradients' sum with `weights_x` and `weights_y`, by the adjoint of their filter."""
    box_size = box.columns
    _smooth_grid(weights_x, box_size)
    _smooth_grid(weights_y, box_size)
    total = 0.0
    for row in range(box_size):
        for column in range(box_size):
            top, bottom, pixel = row * GRID_STRIDE + column, (row + 1) * GRID_STRIDE + column, row * box_size + column
            weight = (
                load(weights_x, top) + load(weights_x, bottom) - load(weights_x, top + 1) - load(weights_x, bottom + 1)
            )
            weight += (
                load(weights_y, top) + load(weights_y, top + 1) - load(weights_y, bottom) - load(weights_y, bottom + 1)
            )
            total += (
                weight * weight * compute_pixel_variance(noise, load(box.signal, pixel) + load(box.pedestal, pixel))
            )
    return total

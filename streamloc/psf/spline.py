"""A measured PSF of any shape, as a cubic spline in x, y and z (Babcock and Zhuang 2017; Li et al. 2018).

Knots are one pixel apart, so all pixels of a box share the same weights. The spline then reduces to three 4-tap
filters, applied along z, y and x row by row, whereas the papers' form needs 64 coefficients per pixel.
"""

from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use
from numpy.typing import NDArray

from streamloc.psf.bspline import (
    PADDING_KNOTS,
    WEIGHT_SLOTS,
    ZAxis,
    apply_step_3d,
    compute_z_knots,
    fill_weights,
    fill_z_weights,
    interpolate_in_z,
    interpolate_slope,
    interpolate_value,
)
from streamloc.psf.ellipses import crop_center
from streamloc.psf.model import (
    PHOTONS,
    SHAPE,
    Psf,
    X,
    Y,
)
from streamloc.simd import Lanes, Slots, clip, inlined, load, maximum, store

# Layout of the tables: the weights, each lane's first knot index, slots for a derived model (dipole or biplane), and
# one record per column of knots. A record holds the y derivative and then, for each image, its value in the current row
# and its last three rows of knots.
X_WEIGHTS, Y_WEIGHTS, Z_WEIGHTS, KNOT_STARTS = range(0, 4 * WEIGHT_SLOTS, WEIGHT_SLOTS)
MODEL_SLOTS, RECORDS = KNOT_STARTS + 1, 44
VALUE, Z_SLOPE = range(2)  # image indices


class _SplineFields(NamedTuple):
    axis: ZAxis
    knots: NDArray[np.float32]  # flattened (row, column, channel, z), zero-padded in row and column
    pitch: int  # the stride between columns of `knots`
    grid_size: int  # the number of rows, and of columns, of `knots`
    support_radius: float  # an emitter further than this outside a box contributes no photons to it


class Spline(_SplineFields, Psf):
    @classmethod
    def from_images(cls, axis: ZAxis, images: NDArray[np.float32], max_box_size: int) -> Spline:
        """Build the spline from `images` of shape (channels, planes, rows, columns), for boxes up to `max_box_size`."""
        radius = images.shape[-1] // 2 + 3
        knots = scipy.ndimage.spline_filter1d(
            scipy.ndimage.spline_filter1d(crop_center(images, 2 * radius - 1), axis=2), axis=3
        )
        knots = compute_z_knots(knots.transpose(2, 3, 0, 1)).astype(np.float32)
        knots = np.pad(knots, [(max_box_size + 4,) * 2] * 2 + [(0, 0)] * 2)
        return cls(axis, np.ascontiguousarray(knots).ravel(), knots[0, 0].size, len(knots), float(radius))

    def count_parameters(self) -> int:
        return 4

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        prepare_spline_box(self, emitter, load(emitter, X), load(emitter, Y), columns, 2, tables)

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        return evaluate_spline_pixel(emitter, tables, column, 2, jacobian)

    def prepare_row(self, emitter: Slots, tables: Slots, columns: int, row: int) -> None:
        prepare_spline_row(self, tables, columns, row, 0)

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_step_3d(self.axis, emitter, step, updated)


@inlined
def get_record_size(image_count: int) -> int:
    return 1 + 4 * image_count


@inlined
def prepare_spline_box(
    psf: Spline, emitter: Slots, x: Lanes, y: Lanes, box_size: int, image_count: int, tables: Slots
) -> None:
    """Initialize `tables` for a square box with the emitter at (`x`, `y`)."""
    origin = psf.grid_size // 2 - 0.5  # the first pixel's first knot, for an emitter at the box's corner
    column = fill_weights(tables[X_WEIGHTS:], origin - clip(x, -psf.support_radius, box_size + psf.support_radius))
    row = fill_weights(tables[Y_WEIGHTS:], origin - clip(y, -psf.support_radius, box_size + psf.support_radius))
    plane = fill_z_weights(psf.axis, tables[Z_WEIGHTS:], emitter)
    store(tables, KNOT_STARTS, (row * psf.grid_size + column) * psf.pitch + plane)
    for slot in range(RECORDS, RECORDS + (box_size + 3) * get_record_size(image_count)):
        store(tables, slot, 0.0)  # uninitialized stack memory may hold subnormal values, which are slow


@inlined
def push_knot(tables: Slots, record: Slots, image: int, newest: Lanes) -> None:
    """Append the knot `newest` to the sliding window of `image` in `record`, and interpolate the window along y."""
    window = record[1 + 4 * image :]
    knots = (load(window, 1), load(window, 2), load(window, 3), newest)
    store(window, 0, interpolate_value(tables[Y_WEIGHTS:], knots))
    store(window, 1, knots[1])
    store(window, 2, knots[2])
    store(window, 3, newest)
    if image == VALUE:
        store(record, 0, interpolate_slope(tables[Y_WEIGHTS:], knots))


@inlined
def _load_x_knots(tables: Slots, column: int, image_count: int, slot: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    size = get_record_size(image_count)
    first = RECORDS + column * size + slot
    return (
        load(tables, first),
        load(tables, first + size),
        load(tables, first + 2 * size),
        load(tables, first + 3 * size),
    )


@inlined
def interpolate_image(tables: Slots, column: int, image_count: int, image: int) -> Lanes:
    return interpolate_value(tables[X_WEIGHTS:], _load_x_knots(tables, column, image_count, 1 + 4 * image))


@inlined
def evaluate_spline_pixel(emitter: Slots, tables: Slots, column: int, image_count: int, jacobian: Slots) -> Lanes:
    """Implement `evaluate_pixel` for a row whose knots have been pushed."""
    photons, knots = load(emitter, PHOTONS), _load_x_knots(tables, column, image_count, 1)
    fraction = maximum(interpolate_value(tables[X_WEIGHTS:], knots), 0.0)
    store(jacobian, PHOTONS, fraction)
    store(jacobian, X, -photons * interpolate_slope(tables[X_WEIGHTS:], knots))
    store(jacobian, Y, -photons * interpolate_value(tables[X_WEIGHTS:], _load_x_knots(tables, column, image_count, 0)))
    store(jacobian, SHAPE, photons * interpolate_image(tables, column, image_count, Z_SLOPE))
    return photons * fraction


@inlined
def prepare_spline_row(psf: Spline, tables: Slots, columns: int, row: int, channel: int) -> None:
    """Interpolate `channel` along z and y for `row`. The first row pushes four rows of knots, and later rows one."""
    starts, channel_offset = load(tables, KNOT_STARTS), channel * (psf.axis.plane_count + PADDING_KNOTS)
    for knot_row in range(row + 3 if row else 0, row + 4):
        for column in range(columns + 3):
            offset = (knot_row * psf.grid_size + column) * psf.pitch + channel_offset
            value, slope = interpolate_in_z(psf.knots, starts, offset, tables[Z_WEIGHTS:])
            record = tables[RECORDS + column * get_record_size(2) :]
            push_knot(tables, record, VALUE, value)
            push_knot(tables, record, Z_SLOPE, slope)

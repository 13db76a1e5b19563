"""A dipole that does not rotate (Aguet et al. 2009; Mortensen et al. 2010): a weighted sum of six splines.

Its axis is parametrized by two stereographic coordinates, (a, b) = tan(polar ÷ 2) × (cos azimuth, sin azimuth). Unlike
the angles they have no singularity, and a small step rotates the axis by the same angle in any direction.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.bspline import PADDING_KNOTS, apply_step_3d, interpolate_in_z
from streamloc.psf.model import (
    EXTRA,
    PHOTONS,
    Psf,
    X,
    Y,
)
from streamloc.psf.spline import (
    KNOT_STARTS,
    MODEL_SLOTS,
    RECORDS,
    VALUE,
    Z_SLOPE,
    Z_WEIGHTS,
    Spline,
    evaluate_spline_pixel,
    get_record_size,
    interpolate_image,
    prepare_spline_box,
    push_knot,
)
from streamloc.simd import Lanes, Slots, clip, inlined, load, store

Vector = tuple[Lanes, Lanes, Lanes]

IMAGE_COUNT = 4  # the value, and its derivatives with respect to z, a and b
MAX_COORDINATE_STEP, MAX_COORDINATE = 0.2, 3.0  # for a and b; at a² + b² = 1 the dipole lies in the focal plane


class _DipoleFields(NamedTuple):
    spline: Spline
    axial_yield: float  # photons collected from an axial dipole, relative to a transverse one


class Dipole(_DipoleFields, Psf):
    def count_parameters(self) -> int:
        return 6

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        prepare_spline_box(self.spline, emitter, load(emitter, X), load(emitter, Y), columns, IMAGE_COUNT, tables)
        a, b = load(emitter, EXTRA), load(emitter, EXTRA + 1)
        axis = compute_dipole_axis(a, b)
        scale = 1.0 / (axis[0] * axis[0] + axis[1] * axis[1] + self.axial_yield * axis[2] * axis[2])
        zero = 0.0 * a
        _fill_products(tables[MODEL_SLOTS:], axis, axis, scale)
        _fill_weight_derivatives(self, tables[MODEL_SLOTS + 6 :], axis, (zero + 2.0, zero, -2.0 * a), scale)
        _fill_weight_derivatives(self, tables[MODEL_SLOTS + 12 :], axis, (zero, zero + 2.0, -2.0 * b), scale)

    def prepare_row(self, emitter: Slots, tables: Slots, columns: int, row: int) -> None:
        spline, starts = self.spline, load(tables, KNOT_STARTS)
        for knot_row in range(row + 3 if row else 0, row + 4):
            for column in range(columns + 3):
                offset = (knot_row * spline.grid_size + column) * spline.pitch
                value = dz = da = db = 0.0
                for channel in range(6):
                    channel_value, slope = interpolate_in_z(spline.knots, starts, offset, tables[Z_WEIGHTS:])
                    weight = load(tables, MODEL_SLOTS + channel)
                    value, dz = value + weight * channel_value, dz + weight * slope
                    da = da + load(tables, MODEL_SLOTS + 6 + channel) * channel_value
                    db = db + load(tables, MODEL_SLOTS + 12 + channel) * channel_value
                    offset += spline.axis.plane_count + PADDING_KNOTS
                record = tables[RECORDS + column * get_record_size(IMAGE_COUNT) :]
                push_knot(tables, record, VALUE, value)
                push_knot(tables, record, Z_SLOPE, dz)
                push_knot(tables, record, Z_SLOPE + 1, da)
                push_knot(tables, record, Z_SLOPE + 2, db)

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        for k in range(2):
            store(
                jacobian,
                EXTRA + k,
                load(emitter, PHOTONS) * interpolate_image(tables, column, IMAGE_COUNT, Z_SLOPE + 1 + k),
            )
        return evaluate_spline_pixel(emitter, tables, column, IMAGE_COUNT, jacobian)

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_step_3d(self.spline.axis, emitter, step, updated)
        for k in range(EXTRA, EXTRA + 2):
            store(
                updated,
                k,
                clip(
                    load(emitter, k) + clip(load(step, k), -MAX_COORDINATE_STEP, MAX_COORDINATE_STEP),
                    -MAX_COORDINATE,
                    MAX_COORDINATE,
                ),
            )


@inlined
def compute_dipole_axis(a: Lanes, b: Lanes) -> Vector:
    """Return the unnormalized axis, of length 1 + a² + b², for the stereographic coordinates `a` and `b`."""
    return 2.0 * a, 2.0 * b, 1.0 - a * a - b * b


def compute_dipole_angles(
    a: NDArray[np.float32], b: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the polar angle and the azimuth in degrees. The axis has no sign, so the polar angle is at most 90."""
    x, y, z = compute_dipole_axis(a, b)
    return np.degrees(np.arctan2(np.hypot(x, y), abs(z))), (np.degrees(np.arctan2(y, x)) + 180 * (z < 0)) % 360


@inlined
def _fill_products(weights: Slots, u: Vector, v: Vector, scale: Lanes) -> None:
    """Write the symmetrized outer product of `u` and `v`, times `scale`, to `weights` in channel order."""
    store(weights, 0, u[0] * v[0] * scale)
    store(weights, 1, u[1] * v[1] * scale)
    store(weights, 2, u[2] * v[2] * scale)
    store(weights, 3, (u[0] * v[1] + u[1] * v[0]) * 0.5 * scale)
    store(weights, 4, (u[0] * v[2] + u[2] * v[0]) * 0.5 * scale)
    store(weights, 5, (u[1] * v[2] + u[2] * v[1]) * 0.5 * scale)


@inlined
def _fill_weight_derivatives(psf: Dipole, weights: Slots, axis: Vector, tangent: Vector, scale: Lanes) -> None:
    """Write the derivatives of the channel weights as `axis` moves along `tangent`, at constant collected photons."""
    yield_change = (axis[0] * tangent[0] + axis[1] * tangent[1] + psf.axial_yield * axis[2] * tangent[2]) * scale
    direction = (
        tangent[0] - yield_change * axis[0],
        tangent[1] - yield_change * axis[1],
        tangent[2] - yield_change * axis[2],
    )
    _fill_products(weights, axis, direction, 2.0 * scale)

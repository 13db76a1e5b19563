"""Cubic B-splines through the planes of a calibration. An emitter's SHAPE is its z, as a fractional plane index."""

from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use
from numpy.typing import NDArray

from streamloc.psf.gaussian import step_magnitude, step_position
from streamloc.psf.model import PHOTONS, SHAPE, X, Y
from streamloc.simd import Lanes, Slots, clip, gather_four, inlined, load, store, truncate

FourKnots = tuple[Lanes, Lanes, Lanes, Lanes]
WEIGHT_SLOTS = 8
PADDING_KNOTS = 3  # one before the first plane, and two after the last
_EXTRAPOLATED_PLANES = 6  # linearly extrapolated at each end, so that the derivative there is correct


class ZAxis(NamedTuple):
    plane_count: int
    max_step: float  # the maximum step in z per iteration, in planes


def compute_z_knots(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the knots of the splines that interpolate `values` along its last axis, which is z."""
    padded = np.pad(
        values,
        [(0, 0)] * (values.ndim - 1) + [(_EXTRAPOLATED_PLANES, _EXTRAPOLATED_PLANES)],
        "reflect",
        reflect_type="odd",
    )
    return np.asarray(
        scipy.ndimage.spline_filter1d(padded, axis=-1)[..., _EXTRAPOLATED_PLANES - 1 : 2 - _EXTRAPOLATED_PLANES]
    )


@inlined
def fill_weights(weights: Slots, position: Lanes) -> Lanes:
    """Write the four knots' weights for the value, then for the derivative. Return the integer part of `position`."""
    index = truncate(position)
    t = position - index
    s = 1.0 - t
    store(weights, 0, s * s * s * (1 / 6))
    store(weights, 1, (0.5 * t - 1.0) * t * t + 2 / 3)
    store(weights, 2, (0.5 * s - 1.0) * s * s + 2 / 3)
    store(weights, 3, t * t * t * (1 / 6))
    store(weights, 4, -0.5 * s * s)
    store(weights, 5, (1.5 * t - 2.0) * t)
    store(weights, 6, (2.0 - 1.5 * s) * s)
    store(weights, 7, 0.5 * t * t)
    return index


@inlined
def fill_z_weights(axis: ZAxis, weights: Slots, emitter: Slots) -> Lanes:
    return fill_weights(weights, clip(load(emitter, SHAPE), 0.0, axis.plane_count - 1.0))


@inlined
def _combine_knots(weights: Slots, first_slot: int, knots: FourKnots) -> Lanes:
    partial_sum = load(weights, first_slot) * knots[0] + load(weights, first_slot + 1) * knots[1]
    return partial_sum + load(weights, first_slot + 2) * knots[2] + load(weights, first_slot + 3) * knots[3]


@inlined
def interpolate_value(weights: Slots, knots: FourKnots) -> Lanes:
    return _combine_knots(weights, 0, knots)


@inlined
def interpolate_slope(weights: Slots, knots: FourKnots) -> Lanes:
    return _combine_knots(weights, 4, knots)


@inlined
def interpolate_in_z(table: NDArray[np.float32], starts: Lanes, offset: int, weights: Slots) -> tuple[Lanes, Lanes]:
    """Return the value and the z derivative of the spline whose four knots are at `starts` + `offset` in `table`."""
    knots = gather_four(table, starts, offset)
    return interpolate_value(weights, knots), interpolate_slope(weights, knots)


@inlined
def apply_step_3d(axis: ZAxis, emitter: Slots, step: Slots, updated: Slots) -> None:
    """Implement `apply_step` for PHOTONS, X, Y and z, keeping z within `axis`."""
    store(updated, PHOTONS, step_magnitude(load(emitter, PHOTONS), load(step, PHOTONS)))
    store(updated, X, step_position(load(emitter, X), load(step, X)))
    store(updated, Y, step_position(load(emitter, Y), load(step, Y)))
    z = load(emitter, SHAPE) + clip(load(step, SHAPE), -axis.max_step, axis.max_step)
    store(updated, SHAPE, clip(z, 0.0, axis.plane_count - 1.0))

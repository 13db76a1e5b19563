"""The cost, score and Fisher matrix of one or more emitters on a flat background.

The parameter vector holds each emitter's parameters in turn, followed by the background.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.linear_algebra import MAX_EMITTERS, MAX_UNKNOWNS, get_slot
from streamloc.backends.cpu.photon_prior import PhotonPrior, evaluate_photon_prior
from streamloc.noise.model import Noise
from streamloc.psf.model import (
    PHOTONS,
    SHAPE,
    TABLE_SLOTS,
    Psf,
)
from streamloc.simd import Lanes, Slots, allocate_scratch, inlined, load, specialized, store

ALL_TABLE_SLOTS = MAX_EMITTERS * TABLE_SLOTS


class Model(NamedTuple):
    psf: Psf
    noise: Noise
    photon_prior: PhotonPrior


@specialized
def prepare_emitter_tables(psf: Psf, emitter_count: int, box: Box, parameters: Slots, tables: Slots) -> None:
    for k in range(emitter_count):
        psf.prepare_box(parameters[k * psf.count_parameters() :], box.columns, box.rows, tables[k * TABLE_SLOTS :])


@specialized
def prepare_emitter_rows(psf: Psf, emitter_count: int, box: Box, parameters: Slots, tables: Slots, row: int) -> None:
    for k in range(emitter_count):
        psf.prepare_row(parameters[k * psf.count_parameters() :], tables[k * TABLE_SLOTS :], box.columns, row)


@specialized
def compute_expected_signal(
    psf: Psf, emitter_count: int, parameters: Slots, tables: Slots, column: int, row: int, jacobian: Slots
) -> Lanes:
    stride = psf.count_parameters()
    expected = load(parameters, emitter_count * stride)
    for k in range(emitter_count):
        expected += psf.evaluate_pixel(
            parameters[k * stride :], tables[k * TABLE_SLOTS :], column, row, jacobian[k * stride :]
        )
    return expected


@inlined
def _add_to_slot(system: Slots, slot: int, amount: Lanes) -> None:
    store(system, slot, load(system, slot) + amount)


@specialized
def _add_pixel(psf: Psf, emitter_count: int, jacobian: Slots, slope: Lanes, weight: Lanes, system: Slots) -> None:
    """Add one pixel's terms to `system`. Iterating per emitter gives the inner loops a constant length to unroll."""
    stride = psf.count_parameters()
    background = stride * emitter_count
    n = background + 1
    for first in range(0, background, stride):
        for i in range(stride):
            weighted = load(jacobian, first + i) * weight
            for j in range(i, stride):
                _add_to_slot(system, get_slot(n, first + i, first + j), weighted * load(jacobian, first + j))
            _add_to_slot(system, get_slot(n, first + i, background), weighted)
            _add_to_slot(system, get_slot(n, first + i, n), load(jacobian, first + i) * slope)
        for second in range(first + stride, background, stride):
            for i in range(stride):
                weighted = load(jacobian, first + i) * weight
                for j in range(stride):
                    _add_to_slot(system, get_slot(n, first + i, second + j), weighted * load(jacobian, second + j))
    _add_to_slot(system, get_slot(n, background, background), weight)
    _add_to_slot(system, get_slot(n, background, n), slope)


@inlined
def _add_prior(prior: tuple[Lanes, Lanes, Lanes], parameter_index: int, n: int, system: Slots) -> Lanes:
    _add_to_slot(system, get_slot(n, parameter_index, n), prior[1])
    _add_to_slot(system, get_slot(n, parameter_index, parameter_index), prior[2])
    return prior[0]


@specialized
def _linearize_cost(model: Model, emitter_count: int, box: Box, parameters: Slots, system: Slots) -> Lanes:
    psf, noise = model.psf, model.noise
    stride = psf.count_parameters()
    n = stride * emitter_count + 1
    tables, jacobian = allocate_scratch(parameters, ALL_TABLE_SLOTS), allocate_scratch(parameters, MAX_UNKNOWNS)
    prepare_emitter_tables(psf, emitter_count, box, parameters, tables)
    for slot in range(n * (n + 1)):
        store(system, slot, 0.0)
    total_cost = 0.0
    for row in range(box.rows):
        prepare_emitter_rows(psf, emitter_count, box, parameters, tables, row)
        for column in range(box.columns):
            pixel = row * box.columns + column
            pedestal = load(box.pedestal, pixel)
            expected = compute_expected_signal(psf, emitter_count, parameters, tables, column, row, jacobian)
            cost, slope, weight = noise.compute_pixel_cost(load(box.signal, pixel) + pedestal, expected + pedestal)
            total_cost += cost
            _add_pixel(psf, emitter_count, jacobian, slope, weight, system)
    for first in range(0, emitter_count * stride, stride):
        total_cost += _add_prior(psf.evaluate_shape_prior(load(parameters, first + SHAPE)), first + SHAPE, n, system)
        photon_terms = evaluate_photon_prior(model.photon_prior, load(parameters, first + PHOTONS))
        total_cost += _add_prior(photon_terms, first + PHOTONS, n, system)
    return total_cost


@specialized
def linearize_cost(model: Model, emitter_count: int, box: Box, parameters: Slots, system: Slots) -> Lanes:
    """Return the cost at `parameters`, and write the Fisher matrix and the score into `system`."""
    if emitter_count == 1:  # common counts are specialized, so that their sums stay in registers
        return _linearize_cost(model, 1, box, parameters, system)
    if emitter_count == 2:
        return _linearize_cost(model, 2, box, parameters, system)
    return _linearize_cost(model, emitter_count, box, parameters, system)

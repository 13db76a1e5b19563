"""Fit several emitters in one box, with their neighbours held fixed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import (
    Box,
    BoxSource,
    count_box_slots,
    get_mean_pedestal,
    get_multi_view_box,
    get_peak_position,
)
from streamloc.backends.cpu.criteria import Criterion
from streamloc.backends.cpu.likelihood import Model
from streamloc.backends.cpu.linear_algebra import MAX_EMITTERS, MAX_UNKNOWNS
from streamloc.backends.cpu.residual_peaks import (
    NoTemplates,
    ResidualMatcher,
)
from streamloc.backends.cpu.residuals import (
    MAX_BOX_PIXELS,
    Residuals,
    compute_residual_elongation,
    fill_residuals,
    find_residual_peak,
)
from streamloc.backends.cpu.solver import Effort
from streamloc.backends.cpu.task import Blocks, run_task
from streamloc.psf.model import (
    EXTRA,
    MAX_PARAMETERS,
    PHOTONS,
    SHAPE,
    TABLE_SLOTS,
    Psf,
    X,
    Y,
)
from streamloc.simd import (
    LANE_COUNT,
    Lanes,
    Slots,
    allocate_scratch,
    any_lane,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    splat,
    store,
    to_uniform_int,
    where,
)

MAX_NEIGHBOURS, MAX_SORTED_NEIGHBOURS = 16, 3
# Few iterations per round: a group that converged before its neighbours were refined would absorb their photons.
JOINT_FIT_EFFORT = Effort(iterations=4, tolerance=0.5)

# Block slots after the box: the emitter count, the emitters' parameters, and the neighbours' parameters.
_EMITTERS_OFFSET = 1
_NEIGHBOURS_OFFSET = _EMITTERS_OFFSET + MAX_EMITTERS * MAX_PARAMETERS
_EXTRA_SLOTS = _NEIGHBOURS_OFFSET + MAX_NEIGHBOURS * MAX_PARAMETERS

# Result layout: `EMITTER_STRIDE` fields per emitter (its parameters, then these), followed by the fields of the box.
POSITION_VARIANCE, PHOTON_VARIANCE, SHAPE_VARIANCE, EXTRA_VARIANCE = range(MAX_PARAMETERS, MAX_PARAMETERS + 4)
ELONGATION_AXES, ELONGATION_DIAGONALS, ELONGATION_VARIANCE, RESIDUAL_EXCESS, EMITTER_STRIDE = range(
    MAX_PARAMETERS + 4, MAX_PARAMETERS + 9
)
COST, CONVERGED, BACKGROUND, MISFIT, RESIDUAL_PEAK_SCORE, RESIDUAL_PEAK = range(
    MAX_EMITTERS * EMITTER_STRIDE, MAX_EMITTERS * EMITTER_STRIDE + 6
)
FIELD_COUNT = RESIDUAL_PEAK + MAX_PARAMETERS  # the residual peak is stored as the parameters of a candidate emitter

Fits = NDArray[np.float32]  # shape (fit count, FIELD_COUNT)


class InitialParameters(NamedTuple):
    """Start values of joint fits. Positions are relative to each box's corner; unused neighbours have 0 photons."""

    box_centres: NDArray[np.int32]  # frame, row and column
    emitter_counts: NDArray[np.int32]
    emitters: NDArray[np.float32]
    neighbours: NDArray[np.float32]

    @classmethod
    def allocate(cls, fit_count: int) -> InitialParameters:
        return cls(
            np.empty((fit_count, 3), np.int32),
            np.empty(fit_count, np.int32),
            np.zeros((fit_count, MAX_EMITTERS, MAX_PARAMETERS), np.float32),
            np.zeros((fit_count, MAX_NEIGHBOURS, MAX_PARAMETERS), np.float32),
        )


class JointFit(NamedTuple):
    criterion: Criterion
    model: Model
    sigma: float  # of the matched filter that searches for additional emitters
    box_size: int
    search_residuals: bool  # whether to compute elongations and the residual peak
    effort: Effort = JOINT_FIT_EFFORT
    templates: ResidualMatcher = NoTemplates()

    def process_block(self, block: Slots, result: Slots) -> None:
        corner_x, corner_y = get_peak_position(block)
        model = Model(self.model.psf.bind_view_offset(corner_x, corner_y), self.model.noise, self.model.photon_prior)
        box = get_multi_view_box(block, self.box_size, model.psf.count_views())
        extra_slots = block[len(block) - _EXTRA_SLOTS :]
        emitter_count, stride = to_uniform_int(load(extra_slots, 0)), model.psf.count_parameters()
        parameters, variances = allocate_scratch(block, MAX_UNKNOWNS), allocate_scratch(block, MAX_UNKNOWNS)
        mean_pedestal = get_mean_pedestal(block)
        subtract_neighbours(model.psf, extra_slots[_NEIGHBOURS_OFFSET:], box)
        for k in range(emitter_count):
            for parameter in range(stride):
                store(
                    parameters,
                    k * stride + parameter,
                    load(extra_slots, _EMITTERS_OFFSET + k * MAX_PARAMETERS + parameter),
                )
        store(parameters, emitter_count * stride, _estimate_initial_background(box, emitter_count, stride, parameters))

        cost, converged = self.criterion.minimize_cost(model, emitter_count, box, parameters, variances, self.effort)
        store(result, COST, cost)
        store(result, CONVERGED, where(converged, 1.0, 0.0))
        store(result, BACKGROUND, load(parameters, emitter_count * stride) + mean_pedestal)
        store(result, MISFIT, (2.0 * cost + (emitter_count * stride + 1)) / (box.rows * box.columns) - 1.0)
        for k in range(emitter_count):
            emitter, emitter_variances = parameters[k * stride :], variances[k * stride :]
            fit_fields = result[k * EMITTER_STRIDE :]
            for parameter in range(MAX_PARAMETERS):
                store(fit_fields, parameter, load(emitter, parameter) if parameter < stride else 0.0)
            store(fit_fields, POSITION_VARIANCE, 0.5 * (load(emitter_variances, X) + load(emitter_variances, Y)))
            store(fit_fields, PHOTON_VARIANCE, load(emitter_variances, PHOTONS))
            store(fit_fields, SHAPE_VARIANCE, load(emitter_variances, SHAPE))
            store(
                fit_fields,
                EXTRA_VARIANCE,
                0.5 * (load(emitter_variances, EXTRA) + load(emitter_variances, stride - 1)) if stride > EXTRA else 0.0,
            )
            store(fit_fields, ELONGATION_AXES, 0.0)
            store(fit_fields, ELONGATION_DIAGONALS, 0.0)
        if self.search_residuals:
            _search_residuals(self, model, emitter_count, box, parameters, result)


@inlined
def subtract_neighbours(psf: Psf, neighbours: Slots, box: Box) -> None:
    """Move the expected photons of `neighbours` from `box.signal` to `box.pedestal`."""
    tables, jacobian = allocate_scratch(box.signal, TABLE_SLOTS), allocate_scratch(box.signal, MAX_PARAMETERS)
    for k in range(MAX_NEIGHBOURS):
        neighbour = neighbours[k * MAX_PARAMETERS :]
        present = load(neighbour, PHOTONS) > 0.0
        if not any_lane(present):
            break
        psf.prepare_box(neighbour, box.columns, box.rows, tables)
        for row in range(box.rows):
            psf.prepare_row(neighbour, tables, box.columns, row)
            for column in range(box.columns):
                pixel = row * box.columns + column
                photons = where(present, psf.evaluate_pixel(neighbour, tables, column, row, jacobian), 0.0)
                store(box.signal, pixel, load(box.signal, pixel) - photons)
                store(box.pedestal, pixel, load(box.pedestal, pixel) + photons)


@inlined
def _estimate_initial_background(box: Box, emitter_count: int, stride: int, parameters: Slots) -> Lanes:
    """Return the box's mean signal minus the emitters' photons per pixel, but at least its minimum pixel and 0."""
    total, min_signal = splat(parameters, 0.0), load(box.signal, 0)
    for pixel in range(box.rows * box.columns):
        total, min_signal = total + load(box.signal, pixel), minimum(min_signal, load(box.signal, pixel))
    for k in range(emitter_count):
        total -= load(parameters, k * stride + PHOTONS)
    return maximum(maximum(total / (box.rows * box.columns), min_signal), 0.0)


@inlined
def _search_residuals(
    task: JointFit, model: Model, emitter_count: int, box: Box, parameters: Slots, result: Slots
) -> None:
    slopes, weights = allocate_scratch(parameters, MAX_BOX_PIXELS), allocate_scratch(parameters, MAX_BOX_PIXELS)
    residuals = Residuals(slopes, weights, task.box_size)
    fill_residuals(model.psf, model.noise, emitter_count, box, parameters, residuals)
    for k in range(emitter_count):
        fit_fields = result[k * EMITTER_STRIDE :]
        elongation = compute_residual_elongation(
            residuals,
            load(fit_fields, X),
            load(fit_fields, Y),
            splat(parameters, task.sigma),
            load(fit_fields, PHOTONS),
        )
        store(fit_fields, ELONGATION_AXES, elongation[0])
        store(fit_fields, ELONGATION_DIAGONALS, elongation[1])
        store(fit_fields, ELONGATION_VARIANCE, elongation[2])
        excess = task.templates.compute_residual_excess_at(residuals, load(fit_fields, X), load(fit_fields, Y))
        store(fit_fields, RESIDUAL_EXCESS, excess)
    x, y, photons, score = find_residual_peak(residuals, model.psf.count_views(), task.sigma)
    for parameter in range(EXTRA, MAX_PARAMETERS):
        store(result, RESIDUAL_PEAK + parameter, load(result, parameter))
    store(result, RESIDUAL_PEAK + PHOTONS, photons)
    store(result, RESIDUAL_PEAK + X, x)
    store(result, RESIDUAL_PEAK + SHAPE, task.sigma)
    store(result, RESIDUAL_PEAK + Y, y)
    store(result, RESIDUAL_PEAK_SCORE, score)
    task.templates.match_residual_peak(residuals, result[RESIDUAL_PEAK_SCORE:], result[RESIDUAL_PEAK:])


def fit_jointly(task: JointFit, initial: InitialParameters, box_source: BoxSource) -> Fits:
    """Implement `Backend.fit_jointly`."""
    order = np.empty(len(initial.emitter_counts) + (MAX_EMITTERS + 1) * LANE_COUNT, np.int32)
    order = order[: _sort_into_blocks(initial, np.zeros(len(initial.emitter_counts), np.int8), order)]
    box_centres = initial.box_centres[order]
    box_slot_count = count_box_slots(task.box_size, task.model.psf.count_views())

    def fill_blocks(first_fit: int, blocks: Blocks) -> None:
        box_source.extract_boxes(box_centres[first_fit:], blocks)
        _fill_extra_slots(initial, order[first_fit:], box_slot_count, task.model.psf.count_parameters(), blocks)

    results = run_task(task, len(order), box_slot_count + _EXTRA_SLOTS, FIELD_COUNT, fill_blocks)
    fits = np.empty((len(initial.emitter_counts), FIELD_COUNT), np.float32)
    _scatter_results(results, order, fits)
    return fits


@kernel
def _scatter_results(results: Blocks, order: NDArray[np.int32], fits: Fits) -> None:
    for index, fit_index in enumerate(order):
        block, lane, fit = results[index // LANE_COUNT], index % LANE_COUNT, fits[fit_index]
        for field in range(FIELD_COUNT):
            fit[field] = block[field, lane]


@kernel
def _sort_into_blocks(initial: InitialParameters, sort_keys: NDArray[np.int8], order: NDArray[np.int32]) -> int:
    """Write the fit indices into `order`, sorted by emitter count and then by neighbour count; return its length.

    All lanes of a block must have the same emitter count, so the last index of each count is repeated as padding.
    A block evaluates as many neighbours as its largest lane has, so fits with few neighbours are kept together.
    """
    for index, emitter_count in enumerate(initial.emitter_counts):
        sort_keys[index] = emitter_count * (MAX_SORTED_NEIGHBOURS + 1)
        for k in range(MAX_SORTED_NEIGHBOURS):
            sort_keys[index] += initial.neighbours[index, k, PHOTONS] > 0
    length = 0
    for emitter_count in range(MAX_EMITTERS, -1, -1):
        for sort_key in range(
            emitter_count * (MAX_SORTED_NEIGHBOURS + 1), (emitter_count + 1) * (MAX_SORTED_NEIGHBOURS + 1)
        ):
            for index in range(len(sort_keys)):
                order[length] = index
                length += sort_keys[index] == sort_key
        while length % LANE_COUNT:
            order[length] = order[length - 1]
            length += 1
    return length


@kernel
def _fill_extra_slots(
    initial: InitialParameters, order: NDArray[np.int32], first_slot: int, parameter_count: int, blocks: Blocks
) -> None:
    for index in range(len(blocks)):
        extra_slots = blocks[index, first_slot:]
        for lane in range(LANE_COUNT):
            fit_index = order[index * LANE_COUNT + lane]
            extra_slots[0, lane] = initial.emitter_counts[fit_index]
            emitters, neighbours = initial.emitters[fit_index], initial.neighbours[fit_index]
            for parameter in range(parameter_count):
                for k in range(MAX_EMITTERS):
                    extra_slots[_EMITTERS_OFFSET + k * MAX_PARAMETERS + parameter, lane] = emitters[k, parameter]
                for k in range(MAX_NEIGHBOURS):
                    extra_slots[_NEIGHBOURS_OFFSET + k * MAX_PARAMETERS + parameter, lane] = neighbours[k, parameter]

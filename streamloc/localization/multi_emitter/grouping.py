"""Cluster overlapping emitters, closest pairs first, into groups that are small enough to fit jointly."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import compute_box_start
from streamloc.backends.cpu.emitter_columns import CHANGED, FIT_STATE, FRAME, GROUP, Emitters, ParameterColumns
from streamloc.backends.cpu.joint_fit import MAX_NEIGHBOURS, InitialParameters
from streamloc.backends.cpu.linear_algebra import MAX_EMITTERS
from streamloc.localization.multi_emitter.neighbour_grid import (
    FIXED,
    JOINT_CONVERGED,
    NEEDS_REFIT,
    SINGLE_FIT,
    NeighbourGrid,
    compute_distance,
    fill_grid,
    find_neighbours,
)
from streamloc.psf.model import MAX_PARAMETERS, PHOTONS, X, Y
from streamloc.simd import inlined, kernel

MAX_GROUP_SIZE = MAX_EMITTERS - 1  # so that a trial can add one emitter
LINK_DISTANCES_SIGMAS = (1.6, 2.2, 2.8, 3.4, 4.0)  # one merging pass per distance
INFLUENCE_RADIUS_SIGMAS = 5.0  # within this distance, one emitter biases the fit of another
TAIL_RADIUS_SIGMAS = 2.5  # an emitter this far outside a box still contributes photons to it
MAX_LINKS = 8  # candidate pairs per emitter

RowIndices = NDArray[np.int32]  # indices into the emitter array


class Groups(NamedTuple):
    members: NDArray[np.int32]  # emitter rows, shape (group count, MAX_GROUP_SIZE), padded with -1
    initial: InitialParameters  # current parameters of the members and their neighbours


def form_groups(
    emitters: Emitters,
    columns: ParameterColumns,
    shape: tuple[int, ...],
    sigma: float,
    single_box_size: int,
    group_box_size: int,
) -> Groups:
    """Return the groups to fit: those with a member that is `NEEDS_REFIT` or is near a changed emitter."""
    cell_size = max(group_box_size / 2 + TAIL_RADIUS_SIGMAS * sigma, INFLUENCE_RADIUS_SIGMAS * sigma)
    grid = NeighbourGrid.allocate(cell_size, shape, len(emitters))
    _mark_neighbours_for_refit(emitters, grid, sigma, 1.0)
    member_rows, group_ids = np.full((len(emitters), MAX_GROUP_SIZE), -1, np.int32), np.empty(len(emitters), np.int32)
    pairs = np.empty((MAX_LINKS * len(emitters), 2), np.int32)
    max_span = group_box_size - single_box_size + 1.0
    members = member_rows[: _link_emitters(emitters, grid, sigma, max_span, member_rows, group_ids, pairs)]
    initial = InitialParameters.allocate(len(members))
    _fill_initial_parameters(emitters, columns, grid, members, group_box_size, shape[1], shape[2], initial)
    return Groups(members, initial)


def find_isolated(emitters: Emitters, shape: tuple[int, ...], sigma: float) -> NDArray[np.bool_]:
    """Return a mask of the emitters that have no neighbour within `INFLUENCE_RADIUS_SIGMAS` × `sigma`."""
    emitters = emitters.copy()
    emitters[:, FIT_STATE], emitters[:, GROUP], emitters[:, CHANGED] = SINGLE_FIT, np.arange(len(emitters)), True
    grid = NeighbourGrid.allocate(INFLUENCE_RADIUS_SIGMAS * sigma, shape, len(emitters))
    _mark_neighbours_for_refit(emitters, grid, sigma, 0.0)
    return np.equal(emitters[:, FIT_STATE], SINGLE_FIT)


@kernel
def _mark_neighbours_for_refit(emitters: Emitters, grid: NeighbourGrid, sigma: float, dim_ratio: float) -> None:
    """Fill `grid`, and set `NEEDS_REFIT` on the emitters of other groups near each changed emitter.

    A changed emitter with at most `dim_ratio` times a neighbour's photons affects it only within the link distance.
    """
    fill_grid(grid, emitters)
    neighbour_rows, radius = grid.query_buffer, INFLUENCE_RADIUS_SIGMAS * sigma
    for emitter in emitters:
        if emitter[CHANGED]:
            neighbour_count = find_neighbours(grid, int(emitter[FRAME]), emitter[X], emitter[Y], radius, neighbour_rows)
            for other in neighbour_rows[:neighbour_count]:
                can_refit = emitters[other, FIT_STATE] != FIXED and emitters[other, GROUP] != emitter[GROUP]
                is_bright = emitter[PHOTONS] > dim_ratio * emitters[other, PHOTONS]
                radius_sigmas = INFLUENCE_RADIUS_SIGMAS if is_bright else LINK_DISTANCES_SIGMAS[-1]
                if can_refit and compute_distance(emitter, emitters[other]) < radius_sigmas * sigma:
                    emitters[other, FIT_STATE] = NEEDS_REFIT
            emitter[CHANGED] = 0


@inlined
def _merge_groups(
    emitters: Emitters, member_rows: RowIndices, group_ids: RowIndices, a: int, b: int, max_span: float
) -> None:
    """Move group `b` into group `a`, unless the result would exceed `MAX_GROUP_SIZE` or span over `max_span` pixels."""
    size = 0
    left = top = np.inf
    right = bottom = -np.inf
    for group in (a, b):
        for member in member_rows[group]:
            if member >= 0:
                x, y = emitters[member, X], emitters[member, Y]
                size, left, right, top, bottom = size + 1, min(left, x), max(right, x), min(top, y), max(bottom, y)
    if size <= MAX_GROUP_SIZE and max(right - left, bottom - top) <= max_span:
        for member_index in range(MAX_GROUP_SIZE):
            if member_rows[b, member_index] >= 0:
                size -= 1
                member = member_rows[b, member_index]
                member_rows[a, size], group_ids[member], member_rows[b, member_index] = member, a, -1


@inlined
def _find_pairs(
    emitters: Emitters, grid: NeighbourGrid, radius: float, is_reached: RowIndices, pairs: RowIndices
) -> int:
    """Fill `pairs` with the links within `radius` that lead to a `NEEDS_REFIT` emitter, and return their count.

    This is a breadth-first search with `pairs` as its queue, so that settled clusters cost nothing.
    """
    neighbour_rows, count, next_pair = grid.query_buffer[:MAX_LINKS], 0, 0
    is_reached[:] = 0
    for root in range(len(emitters)):
        if emitters[root, FIT_STATE] != NEEDS_REFIT:
            continue
        index = root
        while True:
            if not is_reached[index]:
                emitter, is_reached[index] = emitters[index], 1
                neighbour_count = find_neighbours(
                    grid, int(emitter[FRAME]), emitter[X], emitter[Y], radius, neighbour_rows
                )
                for other in neighbour_rows[:neighbour_count]:
                    if not is_reached[other] and emitters[other, FIT_STATE] >= JOINT_CONVERGED:
                        pairs[count, 0], pairs[count, 1] = index, other
                        count += 1
            if next_pair == count:
                break
            index, next_pair = pairs[next_pair, 1], next_pair + 1
    return count


@kernel
def _link_emitters(
    emitters: Emitters,
    grid: NeighbourGrid,
    sigma: float,
    max_span: float,
    member_rows: RowIndices,
    group_ids: RowIndices,
    pairs: RowIndices,
) -> int:
    """Merge nearby emitters into groups, starting from one group per emitter with its row as the ID.

    Move the groups that need fitting to the start of `member_rows`, and return their count.
    """
    count = _find_pairs(emitters, grid, LINK_DISTANCES_SIGMAS[-1] * sigma, group_ids, pairs)
    for index, emitter in enumerate(emitters):
        member_rows[index, 0] = group_ids[index] = emitter[GROUP] = index
    for link_distance in LINK_DISTANCES_SIGMAS:
        for a, b in pairs[:count]:
            if group_ids[a] != group_ids[b] and compute_distance(emitters[a], emitters[b]) < link_distance * sigma:
                _merge_groups(emitters, member_rows, group_ids, group_ids[a], group_ids[b], max_span)
    count = 0
    for index, group_rows in enumerate(member_rows):
        needs_fit = False
        if group_rows[1] >= 0 or emitters[index, FIT_STATE] == NEEDS_REFIT:
            for member in group_rows:
                needs_fit |= member >= 0 and emitters[member, FIT_STATE] == NEEDS_REFIT
        if needs_fit:
            for member_index in range(MAX_GROUP_SIZE):
                member_rows[count, member_index] = group_rows[member_index]
            count += 1
    return count


@inlined
def _copy_relative_to_box(
    emitter: NDArray[np.float32], columns: ParameterColumns, left: int, top: int, target: NDArray[np.float32]
) -> None:
    for parameter in range(MAX_PARAMETERS):
        target[parameter] = emitter[columns.parameters[parameter]]
    target[X], target[Y] = target[X] - left, target[Y] - top


@kernel
def _fill_initial_parameters(
    emitters: Emitters,
    columns: ParameterColumns,
    grid: NeighbourGrid,
    members: RowIndices,
    box_size: int,
    height: int,
    width: int,
    initial: InitialParameters,
) -> None:
    neighbour_rows = grid.query_buffer[: MAX_NEIGHBOURS + MAX_GROUP_SIZE]
    for group, group_rows in enumerate(members):
        member_count, left, right, top, bottom = 0, np.inf, -np.inf, np.inf, -np.inf
        while member_count < MAX_GROUP_SIZE and group_rows[member_count] >= 0:
            x, y = emitters[group_rows[member_count], X], emitters[group_rows[member_count], Y]
            member_count += 1
            left, right, top, bottom = min(left, x), max(right, x), min(top, y), max(bottom, y)
        frame = int(emitters[group_rows[0], FRAME])
        column = compute_box_start(int((left + right) / 2), box_size, width)
        row = compute_box_start(int((top + bottom) / 2), box_size, height)
        box_centre = initial.box_centres[group]
        box_centre[0], box_centre[1], box_centre[2] = frame, row + box_size // 2, column + box_size // 2
        initial.emitter_counts[group] = member_count
        for index in range(member_count):
            _copy_relative_to_box(emitters[group_rows[index]], columns, column, row, initial.emitters[group, index])
        index = 0
        centre_x, centre_y = column + box_size / 2, row + box_size / 2
        neighbour_count = find_neighbours(grid, frame, centre_x, centre_y, grid.cell_size, neighbour_rows)
        for other in neighbour_rows[:neighbour_count]:
            is_member = False
            for member_index in range(MAX_GROUP_SIZE):
                is_member |= group_rows[member_index] == other
            if not is_member and index < MAX_NEIGHBOURS:
                _copy_relative_to_box(emitters[other], columns, column, row, initial.neighbours[group, index])
                index += 1

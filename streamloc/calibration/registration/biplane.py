"""Find the layout and affine transform of the two halves of a biplane frame by matching their bead patterns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from streamloc.calibration.psf.bead_detection import BeadSpots
from streamloc.calibration.psf.stack import Floats
from streamloc.core.errors import InputError
from streamloc.psf.calibration import BiplaneLayout

Points = NDArray[np.complex128]  # x + iy
Indices = NDArray[np.intp]

MIN_PAIRS, MAX_POINTS_PER_HALF, VOTING_NEIGHBOUR_COUNT, ANCHOR_COUNT = 3, 200, 6, 8
MATCH_RADIUS_PX, MAX_REGISTRATION_ERROR_PX = 1.5, 0.5
MAX_RELATIVE_DISPLACEMENT = 0.12  # limit on a point's displacement by rotation and scaling, per unit of distance
STACK_OFFSET_PX = 1e6  # added to x per stack, so that one KD-tree serves all stacks
SHEAR_REGULARIZATION_PX = 1.0  # collinear beads do not constrain the transform perpendicular to their line


@dataclass(frozen=True)
class LayoutHypothesis:
    shape: tuple[int, int]
    stacked: bool
    mirrored: tuple[bool, bool]  # (in x, in y)

    @property
    def bounds(self) -> Floats:
        """The minimum and maximum (x, y) of each half, of shape (2, 2, 2)."""
        bounds, axis = np.array([[[0, 0], self.shape[::-1]]] * 2, float), int(self.stacked)
        bounds[0, 1, axis] = bounds[1, 0, axis] = self.shape[1 - axis] // 2
        bounds[:, 1] -= 1
        return bounds

    def is_in_second_half(self, xy: Floats) -> NDArray[np.bool_]:
        return np.asarray((xy > self.bounds[1, 0] - 0.5).all(axis=-1))

    def to_centered_points(self, xy: Floats, half: int) -> Points:
        """Return `xy` as complex points relative to the centre of `half`, with its mirroring undone."""
        signs = np.where(self.mirrored, -1, 1) ** half
        return np.asarray((xy - self.bounds[half].mean(axis=0)) * signs @ [1, 1j])

    def __str__(self) -> str:
        axes = " and ".join(axis for axis, mirrored in zip("xy", self.mirrored, strict=True) if mirrored)
        return ("one above the other" if self.stacked else "side by side") + (f", mirrored in {axes}" if axes else "")


def pair_spots(
    spots_by_stack: Sequence[BeadSpots], shape: tuple[int, int]
) -> tuple[LayoutHypothesis, list[list[Indices]]]:
    """Return the layout that pairs the most spots, and for each stack the spot indices of each bead.

    Raise `InputError` if no layout matches, or if two match about equally well.
    """
    xy = np.concatenate([spots.xy for spots in spots_by_stack])
    stack_indices = np.repeat(np.arange(len(spots_by_stack)), [len(spots.xy) for spots in spots_by_stack])
    order = np.argsort(-np.concatenate([spots.heights for spots in spots_by_stack]))
    order = order[np.concatenate([spots.varies_with_z for spots in spots_by_stack])[order]]
    candidates = []
    for stacked, *mirrored in product((False, True), repeat=3):
        layout = LayoutHypothesis(shape, stacked, (mirrored[0], mirrored[1]))
        by_half = [order[layout.is_in_second_half(xy[order]) == half][:MAX_POINTS_PER_HALF] for half in (0, 1)]
        if (min_count := min(map(len, by_half))) >= MIN_PAIRS:
            first, second = (layout.to_centered_points(xy[indices], half) for half, indices in enumerate(by_half))
            first_indices, second_indices, error = _match_point_sets(
                first, second, stack_indices[by_half[0]], stack_indices[by_half[1]]
            )
            if len(first_indices) >= max(MIN_PAIRS, 0.4 * min_count):
                # Chance pairs have errors up to MATCH_RADIUS_PX, and a similarity fits any two pairs exactly.
                score = (len(first_indices) - 2) * np.log(2 * MATCH_RADIUS_PX / max(error, 0.05))
                candidates.append((score, layout, np.c_[by_half[0][first_indices], by_half[1][second_indices]]))
    if not candidates:
        raise InputError(
            f"no two halves of the frame show the same pattern of {MIN_PAIRS} or more beads. Record both images "
            "side by side or one above the other, meeting in the middle; stacks at several positions are pooled"
        )
    (score, layout, pairs), *runners_up = sorted(candidates, key=lambda candidate: -candidate[0])
    if runners_up and runners_up[0][0] > score - 2:
        raise InputError(
            f"the beads' pattern is ambiguous: the halves may be {layout}, or {runners_up[0][1]}. "
            "Add a stack at another position"
        )
    pairs = _add_remaining_pairs(layout, pairs, xy, stack_indices, order)
    groups = [*pairs, *np.setdiff1d(np.arange(len(xy)), pairs)[:, None]]
    starts = np.searchsorted(stack_indices, np.arange(len(spots_by_stack)))
    return layout, [
        [group - start for group in groups if stack_indices[group[0]] == index] for index, start in enumerate(starts)
    ]


def _add_remaining_pairs(
    layout: LayoutHypothesis, pairs: Indices, xy: Floats, stack_indices: Indices, spot_indices: Indices
) -> Indices:
    """Return `pairs` plus the pairs among `spot_indices` that were too faint for the initial matching."""
    paired = [layout.to_centered_points(xy[pairs[:, half]], half) for half in (0, 1)]
    unpaired = np.setdiff1d(spot_indices, pairs)
    by_half = [unpaired[layout.is_in_second_half(xy[unpaired]) == half] for half in (0, 1)]
    first, second = (
        layout.to_centered_points(xy[indices], half) - paired[half].mean() for half, indices in enumerate(by_half)
    )
    tree = KDTree(_to_xy(second + STACK_OFFSET_PX * stack_indices[by_half[1]]))
    distances, partners = tree.query(
        _to_xy(_fit_similarity(paired[0], paired[1])[0] * first + STACK_OFFSET_PX * stack_indices[by_half[0]])
    )
    return np.concatenate(
        [pairs, np.c_[by_half[0][distances < MATCH_RADIUS_PX], by_half[1][partners[distances < MATCH_RADIUS_PX]]]]
    )


def _match_point_sets(
    first: Points, second: Points, first_stack: Indices, second_stack: Indices
) -> tuple[Indices, Indices, float]:
    """Return the matched indices into `first` and `second`, and their RMS error in pixels.

    A similarity transform is grown outward from each of the `ANCHOR_COUNT` candidate pairs whose neighbours agree
    best. The match with the most pairs is returned.
    """
    tree = KDTree(_to_xy(second + STACK_OFFSET_PX * second_stack))
    shifted = first + STACK_OFFSET_PX * first_stack
    by_distance = np.argsort(abs(shifted - shifted[:, None]), axis=1)
    first_indices, second_indices = np.nonzero(first_stack[:, None] == second_stack)
    offsets = shifted[by_distance[first_indices, 1 : VOTING_NEIGHBOUR_COUNT + 1]] - shifted[first_indices, None]
    distances = tree.query(_to_xy((second + STACK_OFFSET_PX * second_stack)[second_indices, None] + offsets))[0]
    votes = np.maximum(1 - distances / (MATCH_RADIUS_PX + MAX_RELATIVE_DISPLACEMENT * abs(offsets)), 0) * (
        abs(offsets) < STACK_OFFSET_PX / 2
    )
    best = np.zeros(0, np.intp), np.zeros(0, np.intp), np.inf
    for anchor in np.argsort(-votes.sum(axis=1))[:ANCHOR_COUNT]:
        pairs, factor = {first_indices[anchor]: second_indices[anchor]}, 1 + 0j
        for point in np.argsort(abs(first - first[first_indices[anchor]])):
            paired, partners = first[list(pairs)], second[list(pairs.values())]
            offset, extent = first[point] - paired.mean(), abs(paired - paired.mean()).max()
            distance, partner = tree.query(
                _to_xy(partners.mean() + factor * offset + STACK_OFFSET_PX * first_stack[point])
            )
            tolerance = MATCH_RADIUS_PX + abs(offset) * min(
                MAX_RELATIVE_DISPLACEMENT, MAX_REGISTRATION_ERROR_PX / (extent + 1e-9)
            )
            if point not in pairs and partner not in pairs.values() and distance < tolerance:
                new_factor, error = _fit_similarity(np.r_[paired, first[point]], np.r_[partners, second[partner]])
                if abs(new_factor - 1) < MAX_RELATIVE_DISPLACEMENT and error < MAX_REGISTRATION_ERROR_PX * 2:
                    pairs[point], factor = partner, new_factor
        error = _fit_similarity(first[list(pairs)], second[list(pairs.values())])[1]
        if (len(pairs), -error) > (len(best[0]), -best[2]):
            best = np.array(list(pairs)), np.array(list(pairs.values())), error
    return best


def _to_xy(points: Points) -> Floats:
    return np.stack([points.real, points.imag], axis=-1)


def _fit_similarity(first: Points, second: Points) -> tuple[complex, float]:
    """Return the complex factor (rotation and scale) that best maps `first` to `second`, and the RMS error."""
    first, second = first - first.mean(), second - second.mean()
    factor = np.vdot(first, second) / (np.vdot(first, first) + 1e-12)
    return complex(factor), float(np.sqrt(np.mean(abs(second - factor * first) ** 2)))


def register_halves(layout: LayoutHypothesis, xy: Floats) -> tuple[BiplaneLayout, float]:
    """Fit the affine transform to bead positions `xy` (beads, halves, 2). Return it and its RMS error in pixels."""
    if len(xy) < MIN_PAIRS:
        raise InputError(
            f"only {len(xy)} of the beads can be used, but registering the halves needs {MIN_PAIRS}: "
            "add a stack at another position"
        )
    factor, _ = _fit_similarity(layout.to_centered_points(xy[:, 0], 0), layout.to_centered_points(xy[:, 1], 1))
    similarity = np.array([[factor.real, factor.imag], [-factor.imag, factor.real]]) * np.where(layout.mirrored, -1, 1)
    centroids = xy.mean(axis=0)
    first, second = (xy - centroids).transpose(1, 0, 2)
    shear = np.linalg.solve(
        first.T @ first + SHEAR_REGULARIZATION_PX**2 * np.eye(2), first.T @ (second - first @ similarity)
    )
    linear = similarity + shear
    shift = centroids[1] + 0.5 - (centroids[0] + 0.5) @ linear  # the origin is the frame's corner, not a pixel centre
    halves = BiplaneLayout(shape=layout.shape, stacked=layout.stacked, transform=np.c_[linear.T, shift].tolist())
    return halves, float(np.sqrt(np.sum((second - first @ linear) ** 2) / max(len(xy) - 3, 1)))

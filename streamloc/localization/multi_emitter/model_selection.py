"""Select each group's emitter count: try adding and removing an emitter, and compare by likelihood ratio."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu import joint_fit
from streamloc.backends.cpu.emitter_columns import (
    BACKGROUND,
    CHANGED,
    COLUMN_COUNT,
    ELONGATION_SQUARED,
    FIT_STATE,
    FRAME,
    GROUP,
    MISFIT,
    PHOTON_VARIANCE,
    PRECISION,
    STATUS,
    Emitters,
    ParameterColumns,
)
from streamloc.backends.cpu.joint_fit import EMITTER_STRIDE, Fits, InitialParameters
from streamloc.core.spots import SpotStatus
from streamloc.localization.multi_emitter.grouping import Groups
from streamloc.localization.multi_emitter.neighbour_grid import (
    EXCLUDED,
    JOINT_CONVERGED,
    NEEDS_REFIT,
    REMOVED,
    compute_distance,
)
from streamloc.psf.model import MAX_PARAMETERS, PHOTONS, SHAPE, X, Y
from streamloc.simd import inlined, kernel

Row = NDArray[np.float32]

MAX_TRIALS = 4  # per group: split, refocus, residual peak and removal
MIN_LOG_LIKELIHOOD_GAIN = 7.0  # per added emitter: about the BIC penalty for its parameters
RING_FRACTION = 0.08  # a peak with under this fraction of a nearby spot's photons may be a diffraction ring


class SelectionThresholds(NamedTuple):
    sigma: float
    box_size: int
    min_added_photons: float  # of an emitter that a trial adds
    elongation_std: float  # of a single spot, caused by the optics or by motion
    focus_shape: float  # the in-focus SHAPE, from which both halves of a split start
    defocus_fraction: float = 0.0  # fraction of the parent's defocus that both halves keep
    anisotropy: NDArray[np.float32] = np.zeros((1, 2), np.float32)  # the PSF's xx − yy and 2xy at each integer SHAPE
    runner_up_ratio: float = 1.0  # a split or a residual peak is tried if it has this fraction of the other's score
    max_split_sigmas: float = 1.3  # maximum offset of each half from its parent
    min_separation: float = 0.0  # in pixels; a closer pair is attributed to PSF model error
    removal_photons: float = 0.0  # removal is tried for an emitter with fewer photons
    acceptable_misfit: float = -np.inf  # below this MISFIT, a group whose count changed is not refitted
    min_log_likelihood_gain: float = MIN_LOG_LIKELIHOOD_GAIN
    min_trial_score: float = 9.0  # residual χ² above which an addition is tried
    removal_significance: float = 5.0  # removal is tried if photons ÷ their standard error is below this


class Trials(NamedTuple):
    groups: NDArray[np.int32]
    penalties: NDArray[np.float64]  # cost reduction that each trial must achieve; negative for a removal
    initial: InitialParameters


def propose_trials(
    initial: InitialParameters, fits: Fits, thresholds: SelectionThresholds, allow_addition: bool
) -> Trials:
    trial_count = MAX_TRIALS * len(fits)
    groups, penalties = np.empty(trial_count, np.int32), np.empty(trial_count)
    emitter_counts = np.empty(trial_count, np.int32)
    emitters = np.zeros((trial_count, *initial.emitters.shape[1:]), np.float32)
    trial_count = _propose_trials(
        initial, fits, thresholds, allow_addition, groups, penalties, emitter_counts, emitters
    )
    groups = groups[:trial_count]
    trial_initial = InitialParameters(
        initial.box_centres[groups], emitter_counts[:trial_count], emitters[:trial_count], initial.neighbours[groups]
    )
    return Trials(groups, penalties[:trial_count], trial_initial)


@inlined
def _copy_parameters(source: Row, target: Row) -> None:
    for parameter in range(MAX_PARAMETERS):
        target[parameter] = source[parameter]


@inlined
def _should_add_peak(
    peak: Row, emitter_count: int, fit: Row, neighbours: NDArray[np.float32], thresholds: SelectionThresholds
) -> bool:
    """Return True if `peak` is bright enough, is no diffraction ring, and is closest to a member of this group."""
    min_distance, is_nearest_member = np.inf, False
    for k in range(emitter_count + len(neighbours)):
        other = fit[k * EMITTER_STRIDE :] if k < emitter_count else neighbours[k - emitter_count]
        distance = compute_distance(peak, other) if other[PHOTONS] > 0 else np.inf
        if peak[PHOTONS] < RING_FRACTION * other[PHOTONS] and distance < 6 * thresholds.sigma:
            return False
        if distance < min_distance:
            min_distance, is_nearest_member = distance, k < emitter_count
    # The limit is halved, because the fit has absorbed part of the peak's photons.
    return is_nearest_member and peak[PHOTONS] > 0.5 * thresholds.min_added_photons


@inlined
def _compute_emitter_penalty(fit: Row, emitter_count: int, thresholds: SelectionThresholds) -> float:
    """Return the cost reduction required to add an emitter. It grows with brightness, as PSF model errors do."""
    information = 0.0
    for k in range(emitter_count):
        information = max(information, 1 / fit[k * EMITTER_STRIDE + joint_fit.ELONGATION_VARIANCE])
    return thresholds.min_log_likelihood_gain * (1 + thresholds.elongation_std**2 * information)


@inlined
def _copy_emitters(fit: Row, emitter_count: int, trial: NDArray[np.float32]) -> None:
    for k in range(emitter_count):
        _copy_parameters(fit[k * EMITTER_STRIDE :], trial[k])


@inlined
def _find_split_candidate(fit: Row, emitter_count: int, thresholds: SelectionThresholds) -> tuple[int, float]:
    """Return the index of the emitter that is most likely to be an unresolved pair, and its χ² score."""
    best_index, best_score = 0, 0.0
    for k in range(emitter_count):
        fields = fit[k * EMITTER_STRIDE :]
        variance = fields[joint_fit.ELONGATION_VARIANCE] + thresholds.elongation_std**2
        score = (fields[joint_fit.ELONGATION_AXES] ** 2 + fields[joint_fit.ELONGATION_DIAGONALS] ** 2) / variance
        model_excess = thresholds.elongation_std**2 / fields[joint_fit.ELONGATION_VARIANCE]
        score += max(fields[joint_fit.RESIDUAL_EXCESS] - model_excess, 0.0) ** 2
        if score > best_score:
            best_index, best_score = k, score
    return best_index, best_score


@inlined
def _split_emitter(parent: Row, thresholds: SelectionThresholds, first: Row, second: Row) -> None:
    """Split `parent` into two emitters that reproduce its elongation, whether residual or fitted as defocus."""
    first[SHAPE] = thresholds.focus_shape + thresholds.defocus_fraction * (parent[SHAPE] - thresholds.focus_shape)
    max_index = len(thresholds.anisotropy) - 1
    parent_anisotropy = thresholds.anisotropy[min(int(parent[SHAPE] + 0.5), max_index)]
    child_anisotropy = thresholds.anisotropy[min(int(first[SHAPE] + 0.5), max_index)]
    scale = 2 * thresholds.sigma**2
    axes_moment = scale * parent[joint_fit.ELONGATION_AXES] + parent_anisotropy[0] - child_anisotropy[0]
    diagonal_moment = scale * parent[joint_fit.ELONGATION_DIAGONALS] + parent_anisotropy[1] - child_anisotropy[1]
    angle = 0.5 * math.atan2(diagonal_moment, axes_moment)
    offset = min(math.sqrt(math.hypot(axes_moment, diagonal_moment)), thresholds.max_split_sigmas * thresholds.sigma)
    dx, dy = offset * math.cos(angle), offset * math.sin(angle)
    first[PHOTONS] = 0.5 * parent[PHOTONS]
    _copy_parameters(first, second)
    first[X], first[Y], second[X], second[Y] = parent[X] - dx, parent[Y] - dy, parent[X] + dx, parent[Y] + dy


@inlined
def _propose_refocus(
    split: NDArray[np.float32],
    emitter_count: int,
    split_index: int,
    thresholds: SelectionThresholds,
    trial: NDArray[np.float32],
) -> bool:
    """Fill `trial` with the group, replacing the split emitter by its half that is farther from another member.

    A fit can defocus an emitter to absorb a neighbour's photons. Return False if neither half is near a member.
    """
    min_distance, kept_index = 2 * thresholds.sigma, -1
    for k in range(emitter_count):
        _copy_parameters(split[k], trial[k])
        for added in (False, True):
            half, other_half = emitter_count if added else split_index, split_index if added else emitter_count
            if k != split_index and compute_distance(split[half], split[k]) < min_distance:
                min_distance, kept_index = compute_distance(split[half], split[k]), other_half
    _copy_parameters(split[max(kept_index, 0)], trial[split_index])
    return kept_index >= 0


@inlined
def _is_spurious(fit: Row, k: int, min_photons: float, min_separation: float) -> bool:
    """Return True if emitter `k` has under `min_photons`, or is within `min_separation` of an earlier emitter."""
    violation_count = int(fit[k * EMITTER_STRIDE + PHOTONS] < min_photons)
    for other in range(k):
        violation_count += compute_distance(fit[k * EMITTER_STRIDE :], fit[other * EMITTER_STRIDE :]) < min_separation
    return violation_count > 0


@inlined
def _propose_removal(fit: Row, emitter_count: int, thresholds: SelectionThresholds, trial: NDArray[np.float32]) -> bool:
    """Fill `trial` with the group minus its least significant emitter, whose photons go to a close member, if any.

    Return True if the trial should be fitted.
    """
    removed_index, min_significance = 0, np.inf
    _copy_emitters(fit, emitter_count, trial)
    for k in range(emitter_count):
        fields = fit[k * EMITTER_STRIDE :]
        significance = fields[PHOTONS] / math.sqrt(abs(fields[joint_fit.PHOTON_VARIANCE]))
        # The photon prior inflates the significance of a spurious emitter.
        if _is_spurious(fit, k, thresholds.removal_photons, 2 * thresholds.min_separation):
            significance = min(
                significance, fields[PHOTONS] / thresholds.removal_photons, thresholds.removal_significance
            )
        if not significance > min_significance:
            removed_index, min_significance = k, significance
    removed = fit[removed_index * EMITTER_STRIDE :]
    _copy_parameters(trial[emitter_count - 1], trial[removed_index])
    merge_target, min_distance = -1, 2.5 * thresholds.sigma
    for k in range(emitter_count - 1):
        if compute_distance(removed, trial[k]) < min_distance:
            merge_target, min_distance = k, compute_distance(removed, trial[k])
    if merge_target >= 0:
        trial[merge_target, PHOTONS] += removed[PHOTONS]
        for axis in (X, Y):
            trial[merge_target, axis] += (
                (removed[axis] - trial[merge_target, axis]) * removed[PHOTONS] / trial[merge_target, PHOTONS]
            )
    return not min_significance > thresholds.removal_significance


@kernel
def _propose_trials(
    initial: InitialParameters,
    fits: Fits,
    thresholds: SelectionThresholds,
    allow_addition: bool,
    groups: NDArray[np.int32],
    penalties: NDArray[np.float64],
    emitter_counts: NDArray[np.int32],
    trials: NDArray[np.float32],
) -> int:
    trial_index = 0
    for group in range(len(fits)):
        fit, emitter_count = fits[group], initial.emitter_counts[group]
        penalty = _compute_emitter_penalty(fit, emitter_count, thresholds)
        split_index, shape_score = _find_split_candidate(fit, emitter_count, thresholds)
        can_add_peak = _should_add_peak(
            fit[joint_fit.RESIDUAL_PEAK :], emitter_count, fit, initial.neighbours[group], thresholds
        )
        # The offset corrects for taking the maximum over many positions.
        peak_score = fit[joint_fit.RESIDUAL_PEAK_SCORE] - 4.0 if can_add_peak else 0.0
        for is_split, score, other_score in ((True, shape_score, peak_score), (False, peak_score, shape_score)):
            if (
                allow_addition
                and score > thresholds.min_trial_score
                and score > thresholds.runner_up_ratio * other_score
            ):
                _copy_emitters(fit, emitter_count, trials[trial_index])
                _copy_parameters(fit[joint_fit.RESIDUAL_PEAK :], trials[trial_index, emitter_count])
                if is_split:
                    _split_emitter(
                        fit[split_index * EMITTER_STRIDE :],
                        thresholds,
                        trials[trial_index, split_index],
                        trials[trial_index, emitter_count],
                    )
                groups[trial_index], penalties[trial_index] = group, penalty
                emitter_counts[trial_index] = emitter_count + 1
                trial_index += 1
                if (
                    is_split
                    and thresholds.defocus_fraction > 0
                    and _propose_refocus(
                        trials[trial_index - 1], emitter_count, split_index, thresholds, trials[trial_index]
                    )
                ):
                    groups[trial_index], penalties[trial_index], emitter_counts[trial_index] = group, 1.0, emitter_count
                    trial_index += 1
        if _propose_removal(fit, emitter_count, thresholds, trials[trial_index]):
            # The hysteresis of 1 prevents alternating additions and removals.
            groups[trial_index], penalties[trial_index] = group, 1 - penalty
            emitter_counts[trial_index] = emitter_count - 1
            trial_index += 1
    return trial_index


def select_best_fits(
    emitters: Emitters,
    columns: ParameterColumns,
    groups: Groups,
    fits: Fits,
    trials: Trials,
    trial_fits: Fits,
    thresholds: SelectionThresholds,
) -> Emitters:
    """Return a new emitter array in which each group is replaced by its best fit or trial."""
    selected = np.empty((len(emitters) + len(fits), COLUMN_COUNT), np.float32)
    selected[: len(emitters)] = emitters
    return selected[: _select_best_fits(selected, len(emitters), columns, groups, fits, trials, trial_fits, thresholds)]


@inlined
def _has_spurious_emitter(fit: Row, emitter_count: int, min_photons: float, min_separation: float) -> bool:
    violation_count = 0
    for k in range(emitter_count):
        violation_count += _is_spurious(fit, k, min_photons, min_separation)
    return violation_count > 0


@inlined
def _is_acceptable_fit(fit: Row, emitter_count: int, thresholds: SelectionThresholds) -> bool:
    if not fit[joint_fit.MISFIT] < thresholds.acceptable_misfit:
        return False
    return not _has_spurious_emitter(fit, emitter_count, thresholds.removal_photons, 2 * thresholds.min_separation)


@inlined
def _has_changed(before: Row, after: Row, sigma: float) -> bool:
    """Return True if an emitter moved or changed its photon count enough to affect its neighbours' fits."""
    return (
        compute_distance(before, after) > 0.25 * sigma or abs(after[PHOTONS] - before[PHOTONS]) > 0.25 * before[PHOTONS]
    )


@inlined
def record_emitter(
    fit: Row, k: int, box_centre: NDArray[np.int32], box_size: int, columns: ParameterColumns, emitter: Row
) -> None:
    """Copy emitter `k` of `fit` into the row `emitter`, converting from box to frame coordinates."""
    fields = fit[k * EMITTER_STRIDE :]
    for parameter in range(MAX_PARAMETERS):
        emitter[columns.parameters[parameter]] = fields[parameter]
    emitter[FRAME] = box_centre[0]
    emitter[Y] = fields[Y] + (box_centre[1] - box_size // 2)
    emitter[X] = fields[X] + (box_centre[2] - box_size // 2)
    emitter[BACKGROUND], emitter[PRECISION] = fit[joint_fit.BACKGROUND], np.sqrt(fields[joint_fit.POSITION_VARIANCE])
    emitter[PHOTON_VARIANCE] = fields[joint_fit.PHOTON_VARIANCE]
    emitter[columns.shape_variance] = fields[joint_fit.SHAPE_VARIANCE]
    emitter[columns.extra_variance], emitter[MISFIT] = fields[joint_fit.EXTRA_VARIANCE], fit[joint_fit.MISFIT]
    emitter[ELONGATION_SQUARED] = fields[joint_fit.ELONGATION_AXES] ** 2 + fields[joint_fit.ELONGATION_DIAGONALS] ** 2


@kernel
def _select_best_fits(
    emitters: Emitters,
    row_count: int,
    columns: ParameterColumns,
    groups: Groups,
    fits: Fits,
    trials: Trials,
    trial_fits: Fits,
    thresholds: SelectionThresholds,
) -> int:
    trial = 0
    for group in range(len(fits)):
        fit, initial_count, best_gain = fits[group], groups.initial.emitter_counts[group], 0.0
        emitter_count, member_rows = initial_count, groups.members[group]
        group_id = emitters[member_rows[0], GROUP]
        while trial < len(trial_fits) and trials.groups[trial] == group:
            gain = fits[group, joint_fit.COST] - trial_fits[trial, joint_fit.COST] - trials.penalties[trial]
            is_addition = trials.initial.emitter_counts[trial] > initial_count
            if gain > best_gain and not (
                is_addition
                and _has_spurious_emitter(
                    trial_fits[trial], initial_count + 1, thresholds.min_added_photons, thresholds.min_separation
                )
            ):
                fit, emitter_count, best_gain = trial_fits[trial], trials.initial.emitter_counts[trial], gain
            trial += 1
        if emitter_count == 0:  # no member remains to mark the neighbours, whose fits assumed this emitter's photons
            emitter = emitters[member_rows[0]]
            emitter[FIT_STATE], emitter[STATUS], emitter[CHANGED] = EXCLUDED, SpotStatus.FAINT.value, True
            continue
        converged = fit[joint_fit.CONVERGED] and (
            emitter_count == initial_count or _is_acceptable_fit(fit, emitter_count, thresholds)
        )
        for k in range(max(emitter_count, initial_count)):
            fields, emitter = fit[k * EMITTER_STRIDE :], emitters[member_rows[k] if k < initial_count else row_count]
            row_count += k >= initial_count
            record_emitter(fit, k, groups.initial.box_centres[group], thresholds.box_size, columns, emitter)
            emitter[GROUP] = group_id
            emitter[FIT_STATE] = REMOVED if k >= emitter_count else JOINT_CONVERGED if converged else NEEDS_REFIT
            emitter[CHANGED] = emitter_count != initial_count or _has_changed(
                groups.initial.emitters[group, k], fields, thresholds.sigma
            )
    kept_count = 0
    for index in range(row_count):
        if emitters[index, FIT_STATE] != REMOVED and np.isfinite(emitters[index, X] + emitters[index, Y]):
            for column in range(COLUMN_COUNT):
                emitters[kept_count, column] = emitters[index, column]
            kept_count += 1
    return kept_count

"""Rounds of joint fits over a list of emitters, as in 3D-DAOSTORM (Babcock, Sigal and Zhuang 2012).

Each round clusters overlapping emitters into small groups, and fits each group with all other emitters held fixed. It
then tries each group with one emitter added and one removed. Only groups that changed, or whose neighbours did, enter
the next round. A single list ensures that no emitter is reported twice, and the round limit bounds the work per frame.
"""

from streamloc.backends.cpu.boxes import BoxSource
from streamloc.backends.cpu.emitter_columns import Emitters, ParameterColumns
from streamloc.backends.cpu.joint_fit import JointFit
from streamloc.backends.interface import Backend
from streamloc.localization.multi_emitter.grouping import form_groups
from streamloc.localization.multi_emitter.model_selection import SelectionThresholds, propose_trials, select_best_fits

MIN_ELONGATION_STD = 0.014  # accounts for the mismatch between a Gaussian and even an aberration-free PSF
MIN_ADDED_PHOTON_FRACTION = 0.2  # minimum photons of an added emitter, relative to the median emitter


def refine_groups(
    emitters: Emitters,
    columns: ParameterColumns,
    round_count: int,
    single_box_size: int,
    extent: float,
    thresholds: SelectionThresholds,
    task: JointFit,
    box_source: BoxSource,
    backend: Backend,
) -> Emitters:
    """Run up to `round_count` rounds on `emitters`, whose `FIT_STATE` must be set, and return the new array.

    `extent` is the sigma, in pixels, of a Gaussian with the same radius as the PSF.
    """
    for rounds_left in reversed(range(round_count)):
        allow_addition = rounds_left > 0
        groups = form_groups(emitters, columns, box_source.shape, extent, single_box_size, task.box_size)
        if not len(groups.members):
            break
        fits = backend.fit_jointly(task, groups.initial, box_source)
        trials = propose_trials(groups.initial, fits, thresholds, allow_addition)
        trial_task = task._replace(search_residuals=False)
        trial_fits = backend.fit_jointly(trial_task, trials.initial, box_source) if len(trials.groups) else fits[:0]
        emitters = select_best_fits(emitters, columns, groups, fits, trials, trial_fits, thresholds)
    return emitters

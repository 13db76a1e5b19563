"""Convert between a 2D emitter's status and its state in the multi-emitter fit."""

import numpy as np

from streamloc.backends.cpu.emitter_columns import CHANGED, FIT_STATE, GROUP, SIGMA, STATUS, Emitters
from streamloc.core.spots import SpotStatus
from streamloc.estimators.rejection import Limits, classify_emitter, is_diffuse, is_merged_cluster
from streamloc.localization.multi_emitter.neighbour_grid import (
    EXCLUDED,
    FIXED,
    JOINT_CONVERGED,
    NEEDS_REFIT,
    SINGLE_FIT,
)
from streamloc.psf.model import PHOTONS
from streamloc.simd import kernel


@kernel
def initialize_states(emitters: Emitters, sigma: float, limits: Limits) -> None:
    """Set the bookkeeping columns of single-emitter fits, and reset those to be refitted to the width `sigma`."""
    for index, emitter in enumerate(emitters):
        status, state = emitter[STATUS], SINGLE_FIT
        if status == SpotStatus.NARROW.value or not 0 < emitter[PHOTONS] * emitter[SIGMA] < np.inf:
            state = EXCLUDED
        elif is_diffuse(emitter, limits):
            state = FIXED if status == SpotStatus.ACCEPTED.value else EXCLUDED
        elif status != SpotStatus.ACCEPTED.value or is_merged_cluster(emitter, limits):
            # A wide spot may be several emitters: reset its width and preserve its peak height, not its photon count.
            emitter[PHOTONS] *= min(sigma / emitter[SIGMA], 1.0) ** 2
            emitter[SIGMA] = sigma
            if status != SpotStatus.EDGE.value and status != SpotStatus.FAINT.value:
                state = NEEDS_REFIT
        emitter[FIT_STATE], emitter[GROUP], emitter[CHANGED] = state, index, state != EXCLUDED


@kernel
def classify_joint_fits(emitters: Emitters, limits: Limits) -> None:
    for emitter in emitters:
        if emitter[FIT_STATE] >= JOINT_CONVERGED:
            emitter[STATUS] = classify_emitter(emitter, limits)

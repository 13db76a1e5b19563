"""Levenberg-Marquardt on Fisher scoring, for any number of emitters, any PSF and any noise model.

A converged lane is frozen, so a spot's result does not depend on the other spots in its block.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.likelihood import Model, linearize_cost
from streamloc.backends.cpu.linear_algebra import (
    MAX_UNKNOWNS,
    SYSTEM_SLOTS,
    compute_inverse_diagonal,
    eliminate_forward,
    get_slot,
    substitute_backward,
)
from streamloc.simd import (
    Lanes,
    Mask,
    Slots,
    allocate_scratch,
    any_lane,
    inlined,
    load,
    maximum,
    specialized,
    splat,
    store,
    where,
)

MIN_DAMPING = 1e-5
FINAL_STEP_TOLERANCE = 0.5  # at the iteration limit, a fit counts as converged if its squared step is below this


class Effort(NamedTuple):
    iterations: int
    tolerance: float  # on the squared step length, in standard errors; the remaining error is much smaller


# An isolated spot converges in two or three iterations. A higher limit would let one overlap delay its whole block.
DEFAULT_EFFORT = Effort(8, 0.1)


@inlined
def _copy_masked(mask: Mask, source: Slots, target: Slots, slot_count: int) -> None:
    for slot in range(slot_count):
        store(target, slot, where(mask, load(source, slot), load(target, slot)))


@inlined
def _eliminate_damped(system: Slots, n: int, damping: Lanes, eliminated: Slots) -> None:
    for slot in range(n * (n + 1)):
        store(eliminated, slot, load(system, slot))
    for i in range(n):
        store(eliminated, get_slot(n, i, i), load(system, get_slot(n, i, i)) * (1.0 + damping))
    eliminate_forward(eliminated, n)


@specialized
def fit_emitters(
    model: Model, emitter_count: int, box: Box, parameters: Slots, variances: Slots, effort: Effort
) -> tuple[Lanes, Mask]:
    """Refine `emitter_count` emitters and the background in `parameters`, in place.

    Write their Cramér-Rao bounds into `variances`. Return the cost, and a mask of the lanes that converged.
    """
    psf, noise, (iterations, tolerance) = model.psf, model.noise, effort
    stride = psf.count_parameters()
    n = stride * emitter_count + 1
    best_system, work = allocate_scratch(parameters, SYSTEM_SLOTS), allocate_scratch(parameters, SYSTEM_SLOTS)
    trial, step = allocate_scratch(parameters, MAX_UNKNOWNS), allocate_scratch(parameters, MAX_UNKNOWNS)
    for i in range(n):
        store(trial, i, load(parameters, i))
    for slot in range(n * (n + 1)):
        store(best_system, slot, 0.0)
    best_cost, damping = splat(parameters, 1e30), splat(parameters, MIN_DAMPING)
    active = converged = damping > 0.0
    for _ in range(iterations):
        cost = linearize_cost(model, emitter_count, box, trial, work)
        accepted = active & (cost <= best_cost + 0.5 * tolerance)
        best_cost = where(accepted, cost, best_cost)
        damping = where(accepted, maximum(0.1 * damping, MIN_DAMPING), maximum(10.0 * damping, 0.3))
        _copy_masked(accepted, trial, parameters, n)
        _copy_masked(accepted, work, best_system, n * (n + 1))

        _eliminate_damped(best_system, n, damping, work)
        substitute_backward(work, n, step)
        for k in range(emitter_count):
            psf.apply_step(parameters[k * stride :], step[k * stride :], trial[k * stride :])
        store(trial, n - 1, maximum(load(parameters, n - 1) + load(step, n - 1), noise.get_min_expected()))
        squared_step = 0.0
        for i in range(n):
            squared_step += (load(trial, i) - load(parameters, i)) * load(best_system, get_slot(n, i, n))
        finished = active & (abs(squared_step) < tolerance)
        _copy_masked(finished, trial, parameters, n)
        best_cost -= where(finished, 0.5 * squared_step, 0.0)  # predicted cost reduction of the last step
        active &= ~finished
        converged = ~active | (abs(squared_step) < FINAL_STEP_TOLERANCE)
        if not any_lane(active):
            break
    _eliminate_damped(best_system, n, splat(parameters, MIN_DAMPING), work)
    compute_inverse_diagonal(work, n, variances)
    return best_cost, converged

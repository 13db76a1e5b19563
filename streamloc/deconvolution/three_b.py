"""3B (Cox et al., Nat. Methods 9, 195, 2012): Bayesian analysis of blinking and bleaching.

The movie is modelled as molecules at fixed positions. A Markov chain adds, removes and moves them. The likelihood of a
position is marginalized over all blinking histories of a molecule there. The image is the mean of the chain's samples.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.deconvolution.blinking_hmm import (
    Dye,
    Trace,
    compute_log_evidence,
    create_initial_dye,
    sample_history,
    update_transitions,
)
from streamloc.deconvolution.compressed_sensing import run_compressed_sensing
from streamloc.deconvolution.emitter_extraction import MIN_SIGNIFICANCE, extract_emitters
from streamloc.deconvolution.forward_model import PSF_RADIUS_SIGMAS, Floats, ForwardModel, Stack, integrate_pixel
from streamloc.simd import RUN_LENGTH, any_lane, inlined, kernel, load_run, store_run

COOLING_SWEEPS, SAMPLED_SWEEPS = 120, 60
INITIAL_LOG_LIKELIHOOD = 40.0  # annealing starts with a typical emitter's log-likelihood per frame scaled to this
MODEL_ERROR = 0.02  # tolerated deviation of the real PSF from a Gaussian, as a fraction of a pixel's signal
MAX_MOLECULES_PER_PIXEL = 16
STEP_RANGE_SIGMAS = (0.02, 0.5)  # range of the proposal step size, in PSF widths


class ChainState(NamedTuple):
    """The current molecules, and the residuals of the frames after subtracting them, under Gaussian noise."""

    sigma: float
    margin: float
    weights: Stack  # 1 / variance
    residuals: Stack  # multiplied by `weights`
    positions: Floats  # [molecule, (y, x)]
    photons: Stack  # [molecule, frame]
    pixel_fractions: NDArray[np.float32]  # scratch: [axis, pixel]


def run_three_b(model: ForwardModel, photons: Stack, seed: tuple[int, ...]) -> Stack:
    """Run one Markov chain, and return its mean photons in each cell, summed over all frames."""
    sparse = run_compressed_sensing(model, photons)  # for the background, the noise and the dye's brightness
    background, expected = sparse.compute_background(), sparse.compute_expected_photons()
    emitter_photons = extract_emitters(sparse).photons
    min_photons = MIN_SIGNIFICANCE * float(model.compute_photon_noise(background.mean()))
    median_photons = (
        float(np.quantile(emitter_photons, 0.5, method="inverted_cdf", weights=emitter_photons))
        if len(emitter_photons)
        else min_photons
    )
    dye = create_initial_dye(median_photons, model.persistence)
    weights = 1 / (model.compute_variance(expected) + (MODEL_ERROR * (expected - background)) ** 2)
    rows, columns, padded_count = weights.shape
    capacity = MAX_MOLECULES_PER_PIXEL * (rows + 2 * model.margin) * (columns + 2 * model.margin)
    state = ChainState(
        model.sigma,
        float(model.margin),
        weights,
        weights * (sparse.photons - background),
        np.empty((capacity, 2)),
        np.zeros((capacity, padded_count), np.float32),
        np.empty((2, max(rows, columns)), np.float32),
    )
    traces = Trace.allocate(len(photons), padded_count), Trace.allocate(len(photons), padded_count)
    edges = [
        np.append(centres, centres[-1] + 1 / model.zoom) - 0.5 / model.zoom
        for centres in map(model.compute_cell_centres, (rows, columns))
    ]
    image, count = np.zeros([len(axis) - 1 for axis in edges]), 0

    # Bright spots make the posterior strongly multimodal, so the likelihood is annealed with inverse temperature β.
    typical_log_likelihood = 0.5 * dye.photons**2 * float(weights.mean()) / model.spot_area
    betas = np.append(
        np.geomspace(min(INITIAL_LOG_LIKELIHOOD / typical_log_likelihood, 1), 1, COOLING_SWEEPS),
        np.ones(SAMPLED_SWEEPS),
    )
    for sweep, sweep_seed in enumerate(np.random.default_rng(seed).integers(2**31, size=len(betas))):
        count = _run_sweep(state, dye, *traces, count, betas[sweep], sweep_seed)
        update_transitions(dye)
        if sweep >= COOLING_SWEEPS:
            image += np.histogramdd(state.positions[:count], edges, weights=state.photons[:count].sum(axis=1))[0]
    return model.crop_margin((image / SAMPLED_SWEEPS).astype(np.float32))


@inlined
def _compute_footprint(state: ChainState, axis: int, position: float) -> tuple[int, int]:
    """Return the pixel range that a molecule at `position` covers along `axis`, and fill `state.pixel_fractions`."""
    radius = PSF_RADIUS_SIGMAS * state.sigma
    first, stop = max(int(position - radius), 0), min(int(position + radius) + 1, state.weights.shape[axis])
    for pixel in range(first, stop):
        state.pixel_fractions[axis, pixel] = integrate_pixel(pixel + 0.5 - position, state.sigma)
    return first, stop


@kernel
def _add_emitter_image(state: ChainState, molecule: int, sign: float) -> None:
    """Add the image of `molecule` to the model if `sign` is 1, or remove it if -1, by updating `state.residuals`."""
    top, bottom = _compute_footprint(state, 0, state.positions[molecule, 0])
    left, right = _compute_footprint(state, 1, state.positions[molecule, 1])
    for start in range(0, state.weights.shape[2], RUN_LENGTH):
        photons = sign * load_run(state.photons[molecule], start)
        if not any_lane(abs(photons) > 0.0):
            continue
        for y in range(top, bottom):
            for x in range(left, right):
                weighted_photons = (
                    state.pixel_fractions[0, y]
                    * state.pixel_fractions[1, x]
                    * photons
                    * load_run(state.weights[y, x], start)
                )
                store_run(state.residuals[y, x], start, load_run(state.residuals[y, x], start) - weighted_photons)


@kernel
def _compute_log_odds(
    state: ChainState, dye: Dye, trace: Trace, position_y: float, position_x: float, beta: float
) -> float:
    """Return the log odds of an additional molecule at (`position_y`, `position_x`), and fill `trace`."""
    rows, columns, padded_count = state.weights.shape
    if not (-state.margin < position_y < rows + state.margin and -state.margin < position_x < columns + state.margin):
        return -math.inf
    (top, bottom), (left, right) = _compute_footprint(state, 0, position_y), _compute_footprint(state, 1, position_x)
    for start in range(0, padded_count, RUN_LENGTH):
        slope = curvature = 0.0 * load_run(state.weights[0, 0], start)
        for y in range(top, bottom):
            for x in range(left, right):
                fraction = state.pixel_fractions[0, y] * state.pixel_fractions[1, x]
                slope = slope + fraction * load_run(state.residuals[y, x], start)
                curvature = curvature + fraction * fraction * load_run(state.weights[y, x], start)
        store_run(trace.slope, start, beta * slope)
        store_run(trace.curvature, start, beta * curvature)
    return compute_log_evidence(dye, trace)


@inlined
def _is_accepted(log_odds: float) -> bool:
    return log_odds > -np.random.standard_exponential()


@kernel
def _insert_molecule(state: ChainState, dye: Dye, trace: Trace, molecule: int, y: float, x: float) -> None:
    state.positions[molecule, 0], state.positions[molecule, 1] = y, x
    sample_history(dye, trace, state.photons[molecule])
    _add_emitter_image(state, molecule, 1.0)


@kernel
def _run_sweep(state: ChainState, dye: Dye, current: Trace, proposed: Trace, count: int, beta: float, seed: int) -> int:
    """Propose births and deaths, then a move of every molecule, and return the new molecule count.

    The priors on position and count are uniform, so the acceptance odds of a birth or a death are the evidence ratio.
    """
    np.random.seed(seed)
    rows, columns, padded_count = state.weights.shape
    for _ in range(rows * columns):
        if np.random.random() < 0.5:
            y = np.random.uniform(-state.margin, rows + state.margin)
            x = np.random.uniform(-state.margin, columns + state.margin)
            if count < len(state.positions) and _is_accepted(_compute_log_odds(state, dye, current, y, x, beta)):
                _insert_molecule(state, dye, current, count, y, x)
                count += 1
        elif count:
            molecule = np.random.randint(count)
            _add_emitter_image(state, molecule, -1.0)
            y, x = state.positions[molecule, 0], state.positions[molecule, 1]
            if _is_accepted(-_compute_log_odds(state, dye, current, y, x, beta)):
                count -= 1
                state.positions[molecule, 0] = state.positions[count, 0]
                state.positions[molecule, 1] = state.positions[count, 1]
                for start in range(0, padded_count, RUN_LENGTH):
                    store_run(state.photons[molecule], start, load_run(state.photons[count], start))
            else:
                _insert_molecule(state, dye, current, molecule, y, x)
    for molecule in range(count):
        _add_emitter_image(state, molecule, -1.0)
        y, x = state.positions[molecule, 0], state.positions[molecule, 1]
        step = state.sigma * STEP_RANGE_SIGMAS[0] * (STEP_RANGE_SIGMAS[1] / STEP_RANGE_SIGMAS[0]) ** np.random.random()
        new_y, new_x = np.random.normal(y, step), np.random.normal(x, step)
        if _is_accepted(
            _compute_log_odds(state, dye, proposed, new_y, new_x, beta)
            - _compute_log_odds(state, dye, current, y, x, beta)
        ):
            _insert_molecule(state, dye, proposed, molecule, new_y, new_x)
        else:
            _insert_molecule(state, dye, current, molecule, y, x)
    return count

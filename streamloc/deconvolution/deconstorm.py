"""deconSTORM (Mukamel et al., Biophys. J. 102, 2391, 2012): Richardson-Lucy with a prior from the other frames.

A cell's photons have an exponential prior, whose rate is −log of the probability that an emitter is on there. That
probability is high if one was on in neighbouring frames, and is raised wherever one is on in any frame.
"""

import numpy as np

from streamloc.deconvolution.forward_model import BandMatrix, ForwardModel, Stack, multiply_banded
from streamloc.deconvolution.richardson_lucy import Deconvolution

# Penalties are in standard deviations of the gradient noise.
BASE_PENALTY = 0.9  # applies to all cells, so that they do not absorb the background
PRIOR_PENALTY = 0.8  # added in full where no emitter is ever on
REACTIVATION_WEIGHT = 0.1  # weight of the mean over all frames, relative to that of the neighbouring frames
MIN_ON_PROBABILITY = 1e-4
CERTAIN_ON_THRESHOLD = 10.0  # photons per cell at which the probability is 1, in standard errors of a faint emitter's
PRIOR_BLUR_SIGMAS = 0.15  # blur of the probability in PSF widths; without it, lines break up into dots
ROUNDS, ITERATIONS = 10, 25


def run_deconstorm(model: ForwardModel, photons: Stack) -> Deconvolution:
    solution = Deconvolution(model, photons)
    temporal_weights = _build_temporal_weights(model.persistence, solution.frame_count, solution.photons.shape[2])
    gradient_noise = solution.compute_gradient_noise()
    smooth = model.build_smoothing_operator(solution.photons.shape, PRIOR_BLUR_SIGMAS)
    for _ in range(ROUNDS):
        probability = smooth(_average_over_frames(solution.cells.values, temporal_weights))
        probability *= gradient_noise  # converts photons to standard errors, times the excess noise
        probability *= 1 / (CERTAIN_ON_THRESHOLD * model.noise.excess_noise)
        rate = np.log(np.clip(probability, MIN_ON_PROBABILITY, 1, out=probability), out=probability)
        solution.cells.penalty = gradient_noise * (
            BASE_PENALTY + rate * np.float32(PRIOR_PENALTY / np.log(MIN_ON_PROBABILITY))
        )
        solution.iterate(ITERATIONS)
    solution.finish()
    return solution


def _build_temporal_weights(persistence: float, frame_count: int, padded_count: int) -> Stack:
    """Return the weight of each frame (row) in the prior of each frame (column): persistence plus reactivation."""
    time = np.arange(padded_count)
    decay = persistence ** abs(time[:frame_count, None] - np.minimum(time, frame_count - 1))
    return np.asarray(decay / decay.sum(axis=0) + REACTIVATION_WEIGHT / frame_count, np.float32)


def _average_over_frames(values: Stack, temporal_weights: Stack) -> Stack:
    result = np.empty_like(values)
    by_cell = np.ascontiguousarray(values[..., : len(temporal_weights)]).reshape(-1, len(temporal_weights))
    multiply_banded(
        BandMatrix(np.zeros(len(by_cell), np.intp), by_cell),
        temporal_weights[None],
        result.reshape(1, len(by_cell), -1),
    )
    return result

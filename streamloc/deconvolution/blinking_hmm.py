"""The hidden Markov model of one molecule: unactivated, then alternating between on and dark, then bleached.

The photon count varies between on frames. A frame's log-likelihood is quadratic in it: `a` photons add
slope × a − curvature × a² / 2.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.deconvolution.forward_model import Floats, Stack
from streamloc.simd import inlined, kernel

ON, DARK, BLEACHED, UNACTIVATED = range(4)
RELATIVE_PHOTON_STD = 0.6  # σ / mean of the photons per frame, whose prior is a normal distribution truncated at zero
_PRIOR_AT_ZERO = math.exp(-0.5 / RELATIVE_PHOTON_STD**2) / (
    math.sqrt(2 * math.pi) * 0.5 * math.erfc(-math.sqrt(0.5) / RELATIVE_PHOTON_STD)
)
_MAX_EXPONENT = 30.0  # any excess of a log-likelihood ratio over this is accumulated in log space


class Dye(NamedTuple):
    photons: float
    transitions: Floats  # [state, next state]: probabilities
    transition_counts: Floats  # [state, next state]: counts in the sampled histories


class Trace(NamedTuple):
    """The per-frame likelihood terms and forward variables of a molecule at one position."""

    slope: NDArray[np.float32]
    curvature: NDArray[np.float32]
    odds: Floats  # [frame, state], given the frames so far; each frame has its own scale

    @classmethod
    def allocate(cls, frame_count: int, padded_count: int) -> Trace:
        return cls(np.empty(padded_count, np.float32), np.empty(padded_count, np.float32), np.empty((frame_count, 4)))


@inlined
def _compute_photon_posterior(dye: Dye, trace: Trace, frame: int) -> tuple[float, float]:
    """Return (mean / σ, σ) of the untruncated posterior of the photons in `frame`, given that the molecule is on."""
    prior_precision = 1 / (RELATIVE_PHOTON_STD * dye.photons) ** 2
    sigma = 1 / math.sqrt(trace.curvature[frame] + prior_precision)
    return (trace.slope[frame] + dye.photons * prior_precision) * sigma, sigma


@kernel
def compute_log_evidence(dye: Dye, trace: Trace) -> float:
    """Return the log odds of a molecule that is ever on against no molecule, summed over all histories.

    This is the forward algorithm. It stores its forward variables in `trace.odds`.
    """
    transitions, frame_count = dye.transitions, len(trace.odds)
    on, dark, bleached, unactivated, log_scale = 0.0, 0.0, 0.0, 1 / frame_count, 0.0
    for frame in range(frame_count):
        z, sigma = _compute_photon_posterior(dye, trace, frame)
        integral = math.pi / ((math.pi - 1) * abs(z) + math.sqrt(z * z + 2 * math.pi))  # Mills' ratio, to 1%
        if z > 0:
            log_scale += max(0.5 * z * z - _MAX_EXPONENT, 0.0)
            integral = math.sqrt(2 * math.pi) * math.exp(min(0.5 * z * z, _MAX_EXPONENT)) - integral
        ratio = integral * sigma * (_PRIOR_AT_ZERO / (RELATIVE_PHOTON_STD * dye.photons))
        on, dark, bleached = (
            (on * transitions[ON, ON] + dark * transitions[DARK, ON] + unactivated) * ratio,
            on * transitions[ON, DARK] + dark * transitions[DARK, DARK],
            on * transitions[ON, BLEACHED] + bleached,
        )
        if on > 1e100:
            on, dark, bleached, unactivated = on * 1e-100, dark * 1e-100, bleached * 1e-100, unactivated * 1e-100
            log_scale += math.log(1e100)
        odds = trace.odds[frame]
        odds[ON], odds[DARK], odds[BLEACHED], odds[UNACTIVATED] = on, dark, bleached, unactivated
    return log_scale + math.log(on + dark + bleached)


@inlined
def _sample_positive_normal(mean: float) -> float:
    """Sample a normal variate with `mean` and unit variance, truncated at zero. The tail uses Robert (1995)."""
    rate = (math.sqrt(mean * mean + 4) - mean) / 2
    while True:
        if mean > 0:
            value = mean + np.random.standard_normal()
            if value > 0:
                return value
        else:
            value = np.random.standard_exponential() / rate
            if np.random.standard_exponential() > 0.5 * (value - mean - rate) ** 2:
                return value


@kernel
def sample_history(dye: Dye, trace: Trace, photons: Stack) -> None:
    """Sample the `photons` in each frame, backwards through the `trace.odds` that `compute_log_evidence` stored."""
    next_state, last_frame = ON, len(trace.odds) - 1
    for frame in range(last_frame, -1, -1):
        odds, transitions = trace.odds[frame], dye.transitions
        if frame == last_frame:
            on, dark, bleached, unactivated = odds[ON], odds[DARK], odds[BLEACHED], 0.0
        else:
            on, dark = odds[ON] * transitions[ON, next_state], odds[DARK] * transitions[DARK, next_state]
            bleached, unactivated = odds[BLEACHED] * (next_state == BLEACHED), odds[UNACTIVATED] * (next_state == ON)
        state = UNACTIVATED
        if next_state != UNACTIVATED:
            draw = np.random.random() * (on + dark + bleached + unactivated)
            state = (
                ON
                if draw < on
                else DARK
                if draw < on + dark
                else BLEACHED
                if draw < on + dark + bleached
                else UNACTIVATED
            )
        dye.transition_counts[state, next_state] += frame < last_frame
        photons[frame], next_state = 0.0, state
        if state == ON:
            z, sigma = _compute_photon_posterior(dye, trace, frame)
            photons[frame] = sigma * _sample_positive_normal(z)


def create_initial_dye(photons: float, persistence: float) -> Dye:
    dye = Dye(photons, np.zeros((4, 4)), np.zeros((4, 4)))
    dye.transition_counts[ON, :UNACTIVATED] = 100 * np.array(
        [persistence, (1 - persistence) / 2, (1 - persistence) / 2]
    )
    dye.transition_counts[DARK, DARK] = 100
    update_transitions(dye)
    return dye


def update_transitions(dye: Dye) -> None:
    """Set `dye.transitions` to their posterior means given `dye.transition_counts`, and reset the counts."""
    counts = dye.transition_counts[:BLEACHED] + np.array([[1, 1, 1, 0], [1, 10, 0, 0]])
    dye.transitions[:BLEACHED] = counts / counts.sum(axis=1, keepdims=True)
    dye.transition_counts[:] = 0

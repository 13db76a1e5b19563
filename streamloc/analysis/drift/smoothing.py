"""Penalized smoothing of the drift along one axis. The first knot is fixed at zero."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_KNOTS, MIN_FRAMES_PER_KNOT = 400, 8
MIN_DRIFT_NM = 0.25  # RMS; smaller drift is not corrected
PENALTY_WEIGHTS = np.logspace(-4, 8, 37)
ERROR_MARGIN = 1.5  # on the posterior error, which one run's true error exceeds about half of the time
EVIDENCE_MARGIN = 1.0  # random walks within this of the highest log-evidence are plausible
CHI2_PER_DEGREE_OF_FREEDOM = 3.0  # required χ² gain; above Akaike's 2, which occasionally overfits noise


class SmoothedCurve(NamedTuple):
    shifts: Floats
    penalty: Floats
    chi2: float  # relative to zero drift
    degrees_of_freedom: float
    variance: float  # mean over the knots, excluding a common offset

    @property
    def is_significant(self) -> bool:
        """Whether correcting removes more error than it adds. Pure noise gives a χ² near `degrees_of_freedom`."""
        return bool(self.chi2 > 4 * self.degrees_of_freedom + 16 and self.shifts.var() > 3 * self.variance)


def choose_knot_frames(times: Floats, knot_count: int, frame_span: tuple[int, int], jumps: tuple[int, ...]) -> Floats:
    """Return up to `knot_count` frames, denser where there are more `times`, and one on each side of each jump."""
    knot_count = max(min(knot_count, MAX_KNOTS, (frame_span[1] - frame_span[0]) // MIN_FRAMES_PER_KNOT), 3)
    grid = np.linspace(*frame_span, 8 * MAX_KNOTS)
    progress = np.searchsorted(np.sort(times), grid) / len(times) + np.linspace(0, 0.5, len(grid))
    knot_frames = np.interp(np.linspace(progress[0], progress[-1], knot_count), progress, grid).round()
    return np.unique(np.r_[knot_frames, jumps, np.subtract(jumps, 1)])


def build_roughness_penalties(frames: Floats, jumps: list[int]) -> list[Floats]:
    """Return penalty matrices on the first, second and third derivative over the knots at `frames`.

    They suit drift that ranges from a random walk to a slow creep. The steps at `jumps` are not penalized.
    """
    intervals, is_continuous = np.diff(frames), ~np.isin(frames[1:], jumps)
    derivative = np.diff(np.eye(len(frames)), axis=0)[is_continuous] / intervals[is_continuous, None]
    times, widths, penalties = (frames[1:] - intervals / 2)[is_continuous], intervals[is_continuous], []
    for _ in range(min(3, len(times))):
        penalties.append((derivative.T * widths @ derivative)[1:, 1:])
        widths = np.diff(times)
        derivative, times = np.diff(derivative, axis=0) / widths[:, None], times[1:] - widths / 2
    return penalties


def solve_penalized(information: Floats, target: Floats, penalty: Floats) -> Floats:
    """Return the shifts d that maximize target·d − d·(information + penalty)·d / 2."""
    return np.append(0.0, np.linalg.solve(_regularize_matrix(information[1:, 1:] + penalty), target[1:]))


def fit_smoothed_curve(information: Floats, target: Floats, penalties: list[Floats]) -> SmoothedCurve:
    """Solve as `solve_penalized` does, choosing the one of `penalties` and the weight with the least expected error."""
    information, curves = information[1:, 1:], []
    for penalty in penalties:
        penalty = penalty * np.trace(information) / np.trace(penalty)
        eigenvalues, modes, gains = _diagonalize(information, penalty)
        projections = modes.T @ target[1:]
        dof = gains @ eigenvalues
        chi2 = (2 * gains - eigenvalues * gains**2) @ projections**2
        best = int((chi2 - CHI2_PER_DEGREE_OF_FREEDOM * dof).argmax())
        shifts, variance = np.r_[0, modes @ (gains[best] * projections)], modes.var(axis=0) @ gains[best]
        curves.append(SmoothedCurve(shifts, PENALTY_WEIGHTS[best] * penalty, chi2[best], dof[best], variance))
    return max(curves, key=lambda curve: curve.chi2 - CHI2_PER_DEGREE_OF_FREEDOM * curve.degrees_of_freedom)


def estimate_error_variance(
    information: Floats, target: Floats, shifts: Floats, frames: Floats, jumps: tuple[int, ...]
) -> float:
    """Return an upper estimate of the squared error of `shifts` over all frames, excluding a common offset.

    A smoothed curve's own variance assumes that the drift is as smooth as the curve. This is the posterior error for
    a cubic trend plus the strongest random walk that the data allow, which also moves between the knots at `frames`.
    """
    times = (frames - frames[0]) / (frames[-1] - frames[0])
    basis = np.column_stack([times, times**2, times**3, *(frames >= jump for jump in jumps)])
    trend = basis @ np.linalg.lstsq(basis, shifts)[0]
    target, information = (target - information @ trend)[1:], information[1:, 1:]
    penalty = build_roughness_penalties(frames, list(jumps))[0]
    scale = np.trace(information) / np.trace(penalty)
    eigenvalues, modes, gains = _diagonalize(information, scale * penalty)
    projections, is_penalized = modes.T @ target, eigenvalues < 1 - 1e-9
    log_evidence = (gains @ projections**2 + np.log((1 - eigenvalues * gains).clip(1e-300)) @ is_penalized) / 2
    weakest = int(np.argmax(log_evidence > log_evidence.max() - EVIDENCE_MARGIN))
    walk = np.r_[0, modes @ (gains[weakest] * projections)]
    step_variance, intervals = 1 / (PENALTY_WEIGHTS[weakest] * scale), np.diff(frames)
    bridge_variance = step_variance * np.average(intervals, weights=intervals) / 6
    knot_variance = np.vstack([0 * modes[0], modes]).var(axis=0) @ gains[weakest]
    return float(ERROR_MARGIN**2 * (knot_variance + bridge_variance + (trend + walk - shifts).var()))


def _diagonalize(information: Floats, penalty: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the generalized eigenvalues and modes, and each mode's posterior variance for each of PENALTY_WEIGHTS."""
    # Whitening reduces the generalized eigenproblem to NumPy's eigh. SciPy's is slow to import.
    whitening = np.linalg.inv(np.linalg.cholesky(_regularize_matrix(information + penalty)))
    eigenvalues, modes = np.linalg.eigh(whitening @ information @ whitening.T)
    eigenvalues = eigenvalues.clip(0, 1)
    gains = 1 / (eigenvalues + PENALTY_WEIGHTS[:, None] * (1 - eigenvalues).clip(1e-12))
    return eigenvalues, whitening.T @ modes, gains


def _regularize_matrix(matrix: Floats) -> Floats:
    return np.asarray(matrix + np.diag(1e-12 * np.diag(matrix) + 1e-12))

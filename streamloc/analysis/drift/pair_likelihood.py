"""The likelihood of a drift curve, from pairs of blinks that are close in space but separated in time.

The estimate maximizes the sum of a Gaussian of the pair distances. Its gradient and curvature, scaled by the empirical
variance of the gradient, form a quasi-likelihood, which weights beads and molecules by their actual scatter.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.simd import kernel

Floats = NDArray[np.float64]
Indices = NDArray[np.int32]

MAX_PARTNERS = 16  # candidates sampled per blink
MIN_PAIR_COUNT = 20
MIN_VARIANCE_NM2 = 0.5**2  # lower limit of a blink's position variance
MIN_CONTRAST = 0.07  # uniformly distributed partners give up to 0.05, because of the radius cut-off
MIN_SEPARATION_FRACTION = 1 / 10  # minimum time between the blinks of a pair, as a fraction of the knot count


class QuadraticLikelihood(NamedTuple):
    """Along axis a, adding s to the knots changes the log-likelihood by gradient[a]·s − s·information[a]·s / 2."""

    information: Floats
    gradient: Floats


class BlinkPairs:
    """The pairs of neighbouring blinks at one kernel width, `blur_nm`.

    `positions` has one column per axis, approximately drift-corrected. `times` are fractional knot indices.
    """

    def __init__(self, positions: Floats, variances: Floats, times: Floats, knot_count: int, blur_nm: float) -> None:
        self._blur_variance, self._knot_count = blur_nm**2, knot_count
        self._min_separation = max(MIN_SEPARATION_FRACTION * knot_count, 1.0)
        radius = 3 * np.sqrt(self._blur_variance + 2 * np.median(variances)) if len(positions) else 1.0
        strip_stride = np.abs(positions[:, 0]).max(initial=0) * 2 + 4 * radius
        keys = np.floor(positions[:, 1] / radius) * strip_stride + positions[:, 0]
        self._order = np.argsort(keys)
        self._variances, self._times = variances[self._order], times[self._order]
        pairs = np.empty((MAX_PARTNERS * len(positions), 2), np.int32)
        self._pairs = pairs[: _find_pairs(keys[self._order], positions[self._order], strip_stride, radius, pairs)]

    def compute_likelihood(
        self, positions: Floats, fitted_axes: slice, min_contrast: float = MIN_CONTRAST
    ) -> QuadraticLikelihood:
        """Return the likelihood along `fitted_axes`. The other axes only affect the pair weights.

        It is zero if there are too few pairs, or if their contrast is not significantly above `min_contrast`.
        """
        (blink_count, axis_count), knot_count = positions.shape, self._knot_count
        gradients = np.zeros((blink_count, axis_count))
        totals = np.zeros((2, axis_count))
        couplings = np.zeros((knot_count, knot_count))
        density, curvatures, weights = np.ones(blink_count), np.zeros(blink_count), np.empty(len(self._pairs))
        positions, times = positions[self._order], self._times
        _compute_pair_weights(
            positions, self._variances, times, self._min_separation, self._pairs, self._blur_variance, weights, density
        )
        _accumulate_derivatives(
            positions,
            self._variances,
            times,
            self._pairs,
            self._blur_variance,
            weights,
            density,
            gradients,
            curvatures,
            couplings,
            totals,
        )
        gradients = np.ascontiguousarray(gradients[:, fitted_axes])
        totals = np.ascontiguousarray(totals[:, fitted_axes])
        axis_count = gradients.shape[1]
        zero_likelihood = QuadraticLikelihood(
            np.zeros((axis_count, knot_count, knot_count)), np.zeros((axis_count, knot_count))
        )
        if np.count_nonzero(weights > 0.1) < MIN_PAIR_COUNT:
            return zero_likelihood
        _accumulate_burst_covariance(self._pairs, times, self._min_separation, gradients, totals[1])
        # Uniformly distributed partners, as along a filament or on a featureless sample, do not constrain the drift.
        contrast = 1 - 2 * totals[0] / curvatures.sum()
        contrast_noise = 2 / np.sqrt(np.count_nonzero(curvatures))
        if contrast.max() < min_contrast + contrast_noise:
            return zero_likelihood
        contrast = contrast.clip(MIN_CONTRAST)
        min_scatter = contrast**2 * (curvatures**2 * np.maximum(self._variances, MIN_VARIANCE_NM2)).sum()
        scatter = np.maximum(np.einsum("ij,ij->j", gradients, gradients) + totals[1].clip(0), min_scatter)
        scale = contrast * curvatures.sum() / scatter
        knot_indices = times.astype(np.intp)
        fraction = times - knot_indices
        knot_gradients = [
            np.bincount(knot_indices, (1 - fraction) * gradient, knot_count)
            + np.bincount(knot_indices + 1, fraction * gradient, knot_count)
            for gradient in gradients.T
        ]
        couplings -= np.diag(np.bincount(knot_indices, curvatures * fraction * (1 - fraction), knot_count - 1), 1)
        couplings += couplings.T
        laplacian = np.diag(couplings.sum(axis=1)) - couplings
        return QuadraticLikelihood(
            (scale * contrast)[:, None, None] * laplacian, scale[:, None] * np.array(knot_gradients)
        )


@kernel
def _find_pairs(keys: Floats, positions: Floats, strip_stride: float, radius: float, pairs: Indices) -> int:
    """Fill `pairs` with indices of blinks within `radius`, and return the pair count.

    `keys` sorts the blinks by horizontal strip and then by x, with strips `strip_stride` apart. Each blink samples
    up to MAX_PARTNERS evenly spaced candidates from the rest of its own strip and from the next strip.
    """
    pair_count = own_stop = next_start = next_stop = 0
    for i in range(len(keys)):
        while own_stop < len(keys) and keys[own_stop] <= keys[i] + radius:
            own_stop += 1
        while next_start < len(keys) and keys[next_start] < keys[i] + strip_stride - radius:
            next_start += 1
        while next_stop < len(keys) and keys[next_stop] <= keys[i] + strip_stride + radius:
            next_stop += 1
        own_count = own_stop - i - 1
        candidate_count = own_count + next_stop - next_start
        stride, phase = max(candidate_count / MAX_PARTNERS, 1.0), i * 0.6180339887 % 1
        for sample in range(min(candidate_count, MAX_PARTNERS)):
            k = int((sample + phase) * stride)
            j = i + 1 + k if k < own_count else next_start + k - own_count
            pairs[pair_count, 0], pairs[pair_count, 1] = i, j
            pair_count += (positions[i, 0] - positions[j, 0]) ** 2 + (
                positions[i, 1] - positions[j, 1]
            ) ** 2 < radius * radius
    return pair_count


@kernel
def _compute_pair_weights(
    positions: Floats,
    variances: Floats,
    times: Floats,
    min_separation: float,
    pairs: Indices,
    blur_variance: float,
    weights: Floats,
    density: Floats,
) -> None:
    """Fill `weights` with each pair's Gaussian weight, and add it to the `density` of both blinks.

    Pairs less than `min_separation` apart in time get 0: they are often one molecule's burst, which does not
    constrain slow drift.
    """
    for k in range(len(pairs)):
        i, j, distance2 = pairs[k, 0], pairs[k, 1], 0.0
        for axis in range(positions.shape[1]):
            distance2 += (positions[i, axis] - positions[j, axis]) ** 2
        weight = np.exp(np.float32(-0.5 * distance2 / (blur_variance + variances[i] + variances[j])))
        weights[k] = weight * (abs(times[i] - times[j]) >= min_separation)
        density[i] += weights[k]
        density[j] += weights[k]


@kernel
def _accumulate_derivatives(
    positions: Floats,
    variances: Floats,
    times: Floats,
    pairs: Indices,
    blur_variance: float,
    weights: Floats,
    density: Floats,
    gradients: Floats,
    curvatures: Floats,
    couplings: Floats,
    totals: Floats,
) -> None:
    """Accumulate the per-blink `gradients` and `curvatures`, the `couplings` between knots, and `totals[0]`.

    `totals[0]` is the weighted sum of squared normalized distances along each axis. Dividing by `density` gives
    every blink about the same total weight, regardless of its partner count.
    """
    for k in range(len(pairs)):
        i, j = pairs[k, 0], pairs[k, 1]
        inverse_variance = 1 / (blur_variance + variances[i] + variances[j])
        curvature = weights[k] * inverse_variance / (density[i] + density[j] - 2 * weights[k])
        for axis in range(positions.shape[1]):
            difference = positions[i, axis] - positions[j, axis]
            gradients[i, axis] += curvature * difference
            gradients[j, axis] -= curvature * difference
            totals[0, axis] += curvature * difference * difference * inverse_variance
        curvatures[i] += curvature
        curvatures[j] += curvature
        a, b = int(times[i]), int(times[j])
        u, v = times[i] - a, times[j] - b
        couplings[a, b] += curvature * (1 - u) * (1 - v)
        couplings[a, b + 1] += curvature * (1 - u) * v
        couplings[a + 1, b] += curvature * u * (1 - v)
        couplings[a + 1, b + 1] += curvature * u * v


@kernel
def _accumulate_burst_covariance(
    pairs: Indices, times: Floats, min_separation: float, gradients: Floats, total: Floats
) -> None:
    """Add to `total` the gradient covariance of pairs close in time: the blinks of one burst are correlated."""
    for k in range(len(pairs)):
        i, j = pairs[k, 0], pairs[k, 1]
        if abs(times[i] - times[j]) < min_separation:
            for axis in range(gradients.shape[1]):
                total[axis] += 2 * gradients[i, axis] * gradients[j, axis]

"""Add the errors that crowding causes to the variances of a fit, which assume that its model is exact and complete.

Neither holds among neighbours. The PSF model's errors are symmetric about an isolated spot, but those of a neighbour
displace it. And a row may be two molecules that were too close to resolve, in which case it lies between them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import (
    ELONGATION_SQUARED,
    FIT_STATE,
    FRAME,
    MISFIT,
    PRECISION,
    STATUS,
    Z_VARIANCE,
    Emitters,
)
from streamloc.backends.cpu.photon_prior import PhotonPrior
from streamloc.core.spots import SpotStatus
from streamloc.localization.multi_emitter.neighbour_grid import (
    JOINT_CONVERGED,
    SINGLE_FIT,
    NeighbourGrid,
    compute_distance,
    fill_grid,
    find_neighbours,
)
from streamloc.psf.model import PHOTONS, X, Y
from streamloc.simd import inlined, kernel

DENSITY_RADIUS_SIGMAS = 8.0  # neighbours within this distance give the local density
OVERLAP_RADIUS_SIGMAS = 5.5  # neighbours within this distance contribute to a row's misfit
# Weights of a neighbour's model error in 3D, where a wider PSF overlaps more. They are calibrated on simulations.
LATERAL_NEIGHBOUR_WEIGHT, Z_NEIGHBOUR_WEIGHT = 3.0, 8.0
ELONGATION_VARIANCE_RATIO = 1.5  # variance of a spot's elongation ÷ (precision ÷ sigma)²
# A pair at distance d whose dimmer molecule has the fraction f of the photons has an elongation of f(1 − f)d² ÷ 2σ²,
# and lies fd from the brighter one.
TYPICAL_PAIR_FRACTION = 0.3
PHOTON_DOF = 8.0  # of a Student's t distribution of log photons, so that a bright outlier is not taken for a pair


class PairModel(NamedTuple):
    """What distinguishes an unresolved pair from a single molecule."""

    photon_prior: PhotonPrior
    elongation_std: float  # of a single spot, caused by the optics or by motion


def widen_planar_precisions(
    emitters: Emitters, shape: tuple[int, ...], sigma: float, pairs: PairModel, is_sparse: bool
) -> None:
    """Raise `PRECISION` of the accepted `emitters`. If `is_sparse`, skip those that were never fitted jointly."""
    grid = NeighbourGrid.allocate(DENSITY_RADIUS_SIGMAS * sigma, shape, len(emitters))
    _widen_planar_precisions(emitters, grid, sigma, pairs, JOINT_CONVERGED if is_sparse else SINGLE_FIT)


def widen_depth_precisions(emitters: Emitters, shape: tuple[int, ...], extent: float) -> None:
    """Raise `PRECISION` and `Z_VARIANCE` of the accepted `emitters`, whose PSF has the radius of sigma `extent`."""
    grid = NeighbourGrid.allocate(OVERLAP_RADIUS_SIGMAS * extent, shape, len(emitters))
    _widen_depth_precisions(emitters, grid, extent)


@inlined
def _measure_crowding(emitters: Emitters, index: int, grid: NeighbourGrid, sigma: float) -> tuple[float, float]:
    """Return the other emitters per pixel within `grid.cell_size`, and their fraction of the overlapping photons."""
    emitter, radius = emitters[index], grid.cell_size
    found_count = find_neighbours(grid, int(emitter[FRAME]), emitter[X], emitter[Y], radius, grid.query_buffer)
    neighbour_count, neighbour_photons = 0, 0.0
    for other in grid.query_buffer[:found_count]:
        if other != index:
            distance = compute_distance(emitter, emitters[other])
            neighbour_count += distance < radius
            neighbour_photons += emitters[other, PHOTONS] * (distance < OVERLAP_RADIUS_SIGMAS * sigma)
    return neighbour_count / (math.pi * radius**2), neighbour_photons / (neighbour_photons + emitter[PHOTONS])


@inlined
def _evaluate_t_density(deviation: float, variance: float) -> float:
    return float((1 + deviation**2 / (PHOTON_DOF * variance)) ** (-0.5 * (PHOTON_DOF + 1)) / math.sqrt(variance))


@inlined
def _compute_pair_photon_odds(photons: float, prior: PhotonPrior) -> float:
    """Return the likelihood of `photons` for two molecules ÷ that for one, or 1 without a prior."""
    if prior.inverse_variance == 0:
        return 1.0
    log_ratio, variance = math.log(photons / prior.median_photons), 1 / prior.inverse_variance
    pair_density = _evaluate_t_density(log_ratio - math.log(2) - variance / 4, variance / 2)
    return pair_density / _evaluate_t_density(log_ratio, variance)


@inlined
def _compute_pair_variance(emitter: NDArray[np.float32], density: float, sigma: float, pairs: PairModel) -> float:
    """Return the posterior mean squared error, along one axis, that an unresolved neighbour causes.

    At `density` molecules per pixel, d² and so a pair's elongation are uniformly distributed. The measured elongation
    is Rice-distributed about it, which gives both integrals over the elongation in closed form.
    """
    fraction = TYPICAL_PAIR_FRACTION
    squared_distance_per_elongation = 2 * sigma**2 / (fraction * (1 - fraction))
    prior_odds = math.pi * density * squared_distance_per_elongation  # per unit of elongation
    prior_odds *= _compute_pair_photon_odds(emitter[PHOTONS], pairs.photon_prior)
    variance = ELONGATION_VARIANCE_RATIO * (emitter[PRECISION] / sigma) ** 2 + pairs.elongation_std**2
    quarter_chi_squared = 0.25 * emitter[ELONGATION_SQUARED] / variance
    # I₀(x) exp(−x), to within 2%.
    scaled_bessel = (1 + 2 * math.pi * quarter_chi_squared**2 / (quarter_chi_squared + 0.8)) ** -0.5
    evidence = math.exp(-2 * quarter_chi_squared) + prior_odds * math.sqrt(0.5 * math.pi * variance) * scaled_bessel
    mean_elongation = prior_odds * variance / evidence
    return float(0.5 * fraction**2 * squared_distance_per_elongation * mean_elongation)


@kernel
def _widen_planar_precisions(
    emitters: Emitters, grid: NeighbourGrid, sigma: float, pairs: PairModel, min_fit_state: int
) -> None:
    fill_grid(grid, emitters)
    for index, emitter in enumerate(emitters):
        if emitter[FIT_STATE] < min_fit_state or emitter[STATUS] != SpotStatus.ACCEPTED.value:
            continue
        density, neighbour_fraction = _measure_crowding(emitters, index, grid, sigma)
        if density > 0:
            misfit = max(emitter[MISFIT], 0.0) if emitter[FIT_STATE] >= JOINT_CONVERGED else 0.0
            variance = emitter[PRECISION] ** 2 * (1 + neighbour_fraction * misfit)
            pair_variance = _compute_pair_variance(emitter, density, sigma, pairs)
            # A pair that is farther apart is resolved. The comparison also excludes NaN.
            emitter[PRECISION] = math.sqrt(variance + (pair_variance if pair_variance < sigma**2 else 0.0))


@kernel
def _widen_depth_precisions(emitters: Emitters, grid: NeighbourGrid, extent: float) -> None:
    fill_grid(grid, emitters)
    for index, emitter in enumerate(emitters):
        if emitter[STATUS] == SpotStatus.ACCEPTED.value and emitter[MISFIT] > 0:
            neighbour_fraction = _measure_crowding(emitters, index, grid, extent)[1]
            emitter[PRECISION] *= math.sqrt(1 + LATERAL_NEIGHBOUR_WEIGHT * neighbour_fraction * emitter[MISFIT])
            emitter[Z_VARIANCE] *= 1 + Z_NEIGHBOUR_WEIGHT * neighbour_fraction * emitter[MISFIT]

"""Extract emitters from a sparse grid: each cluster of active cells gives one emitter at its centre of mass."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from streamloc.deconvolution.forward_model import Floats
from streamloc.deconvolution.richardson_lucy import Deconvolution

MERGE_BLUR_SIGMAS = 0.2  # smoothing in PSF widths, so that an emitter's fragments form one peak
CELL_THRESHOLD = 0.01  # minimum photons of an active cell, in standard errors of a faint emitter's photons
MIN_SIGNIFICANCE = 6.0  # an emitter's photons over their standard error, which includes its neighbours' light
# An emitter is rejected as a possible Airy ring if it has under this fraction of a neighbour's photons within this
# radius in PSF widths.
AIRY_RING_FRACTION, AIRY_RING_RADIUS_SIGMAS = 0.08, 6.0


class Emitters(NamedTuple):
    """Emitter columns. `x`, `y` and `precision` are in pixels."""

    frame: NDArray[np.intp]
    x: Floats
    y: Floats
    photons: Floats
    background: NDArray[np.float32]
    precision: Floats


def extract_emitters(solution: Deconvolution) -> Emitters:
    model, values = solution.model, solution.cells.values
    y_centres, x_centres = (model.compute_cell_centres(size) for size in solution.photons.shape[:2])
    smoothed = model.build_smoothing_operator(solution.photons.shape, MERGE_BLUR_SIGMAS)(values)
    background, expected = solution.compute_background(), solution.compute_expected_photons()

    is_active = values[..., : solution.frame_count] > CELL_THRESHOLD * model.compute_photon_noise(background.mean())
    row, column, frame = np.nonzero(is_active)
    # Frames are 4σ apart along the third axis, so that no cluster spans two frames.
    cells = np.column_stack([x_centres[column], y_centres[row], 4 * model.sigma * frame])
    is_peak = np.ones(len(cells), bool)
    for dy, dx in np.ndindex(3, 3):
        neighbour = np.clip(row + dy - 1, 0, len(y_centres) - 1), np.clip(column + dx - 1, 0, len(x_centres) - 1), frame
        is_peak &= smoothed[row, column, frame] >= smoothed[neighbour] * is_active[neighbour]
    labels = KDTree(cells[is_peak]).query(cells, distance_upper_bound=model.sigma)[1]
    weights, peak_count = values[row, column, frame].astype(float), int(is_peak.sum())
    sums = np.array(
        [np.bincount(labels, weights * factor, peak_count + 1)[:peak_count] for factor in (1, *cells.T[:2])], float
    )
    photons, (x, y), frame = sums[0], sums[1:] / sums[0], frame[is_peak]

    pixel = (
        *(np.clip(position.astype(int), 0, size - 1) for position, size in zip((y, x), expected.shape, strict=False)),
        frame,
    )
    spot_variance = model.spot_area / (4 * np.pi)  # the variance of a spot's profile
    other_photons = np.maximum(expected[pixel] - photons / (2 * np.pi * spot_variance), background[pixel])
    noise = model.compute_photon_noise(other_photons)
    accepted = (photons > MIN_SIGNIFICANCE * noise) & (
        photons > AIRY_RING_FRACTION * _find_max_nearby_photons(x, y, frame, photons, model.sigma)
    )
    # Thompson, Larson and Webb's formula, with the neighbours' light as background.
    precision = (
        np.sqrt(spot_variance * (model.noise.excess_noise * photons + 2 * noise**2))[accepted] / photons[accepted]
    )
    return Emitters(
        frame[accepted], x[accepted], y[accepted], photons[accepted], background[pixel][accepted], precision
    )


def _find_max_nearby_photons(x: Floats, y: Floats, frame: NDArray[np.intp], photons: Floats, sigma: float) -> Floats:
    radius, max_photons = AIRY_RING_RADIUS_SIGMAS * sigma, photons.copy()
    pairs = KDTree(np.column_stack([x, y, 2 * radius * frame])).query_pairs(radius, output_type="ndarray")
    np.maximum.at(max_photons, pairs.ravel(), photons[pairs[:, ::-1].ravel()])
    return max_photons

"""Goodness of fit: the p-value of the deviance in each spot's box."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import BoxExtractor, count_box_slots, get_box, get_mean_pedestal
from streamloc.backends.cpu.emitter_columns import BACKGROUND, FRAME, Emitters
from streamloc.backends.cpu.joint_fit import MAX_NEIGHBOURS, subtract_neighbours
from streamloc.backends.cpu.task import Blocks, run_task
from streamloc.noise.model import MASKED_PEDESTAL
from streamloc.noise.poisson import Poisson
from streamloc.psf.bivariate import PIXEL_VARIANCE
from streamloc.psf.gaussian import Gaussian
from streamloc.psf.model import MAX_PARAMETERS, PHOTONS, SHAPE, X, Y
from streamloc.simd import LANE_COUNT, Slots, load, maximum, minimum, splat, sqrt, store, where

# A Gaussian differs from a real PSF by nearly this fraction of the peak height, so it is each pixel's minimum error.
MODEL_ERROR_FRACTION = 0.03
TAIL_RADIUS_SIGMAS = 3.0  # an emitter this far outside a box still contributes photons to it

_BACKGROUND_SLOT = MAX_NEIGHBOURS * MAX_PARAMETERS  # slots after the box: the spot, its neighbours, its background
_DEVIANCE, _PIXEL_COUNT, _FIELD_COUNT = range(3)


class DevianceTask(NamedTuple):
    psf: Gaussian
    noise: Poisson
    box_size: int

    def process_block(self, block: Slots, result: Slots) -> None:
        box, spots = get_box(block, self.box_size), block[len(block) - _BACKGROUND_SLOT - 1 :]
        subtract_neighbours(self.psf, spots, box)
        sigma, background = load(spots, SHAPE), load(spots, _BACKGROUND_SLOT) - get_mean_pedestal(block)
        model_error = MODEL_ERROR_FRACTION / (2 * np.pi) * load(spots, PHOTONS) / (sigma * sigma + PIXEL_VARIANCE)
        for _ in range(3):  # refit the background, because a joint fit estimated it in a larger box
            background = maximum(background, self.noise.get_min_expected())
            deviance = pixel_count = score = information = splat(block, 0.0)
            for pixel in range(self.box_size * self.box_size):
                pedestal = load(box.pedestal, pixel)
                cost, slope, weight = self.noise.compute_pixel_cost(
                    load(box.signal, pixel) + pedestal, background + pedestal
                )
                variance_ratio = model_error * model_error * weight  # model ÷ noise; the larger variance dominates
                attenuation = where(
                    pedestal < 0.5 * MASKED_PEDESTAL, 1.0 / sqrt(1.0 + variance_ratio * variance_ratio), 0.0
                )
                # At low photon counts a pixel's expected deviance exceeds 1, especially when read noise dominates.
                expected_deviance = 1.0 + minimum(weight * (1 / 6 + self.noise.dark_variance / 3 * weight), 0.15)
                deviance = deviance + 2.0 * attenuation * cost / expected_deviance
                pixel_count = pixel_count + where(attenuation > 0.0, 1.0, 0.0)
                score, information = score + attenuation * slope, information + attenuation * weight
            background = background + score / information
            store(result, _DEVIANCE, deviance)
            store(result, _PIXEL_COUNT, pixel_count)


def compute_p_values(
    task: DevianceTask, spots: Emitters, all_emitters: Emitters, extractor: BoxExtractor
) -> NDArray[np.float64]:
    """Return the p-value of each of `spots`, with the nearby rows of `all_emitters` included in the model.

    `all_emitters` must either contain `spots` or be empty.
    """
    from scipy.special import chdtrc

    _, height, width = extractor.pixels.shape
    box_centres = np.ascontiguousarray(spots[:, [FRAME, Y, X]], np.int32)
    corners = np.clip(box_centres[:, 1:] - task.box_size // 2, 0, (height - task.box_size, width - task.box_size))
    radius = 0.5 * task.box_size + TAIL_RADIUS_SIGMAS * task.psf.sigma
    neighbour_rows = _find_nearest_rows(spots, all_emitters, radius) if len(all_emitters) else None

    def fill_blocks(first_spot: int, blocks: Blocks) -> None:
        extractor.extract_boxes(box_centres[first_spot:], blocks)
        rows = np.minimum(first_spot + np.arange(len(blocks) * LANE_COUNT), len(spots) - 1)
        parameters = np.zeros((len(rows), MAX_NEIGHBOURS, MAX_PARAMETERS), np.float32)
        if neighbour_rows is not None:
            parameters[:] = all_emitters[:, :MAX_PARAMETERS].take(neighbour_rows[rows], axis=0, mode="clip")
            parameters[neighbour_rows[rows] == len(all_emitters), PHOTONS] = 0
        parameters[:, 0] = spots[rows, :MAX_PARAMETERS]
        parameters[:, :, [Y, X]] -= corners[rows, None]
        extras = np.c_[parameters.reshape(len(rows), -1), spots[rows, BACKGROUND]]
        blocks[:, count_box_slots(task.box_size) :] = extras.reshape(len(blocks), LANE_COUNT, -1).transpose(0, 2, 1)

    results = run_task(
        task, len(spots), count_box_slots(task.box_size) + _BACKGROUND_SLOT + 1, _FIELD_COUNT, fill_blocks
    )
    deviance, pixel_count = results.transpose(1, 0, 2).reshape(_FIELD_COUNT, -1)[:, : len(spots)].astype(float)
    return np.asarray(chdtrc(np.maximum(pixel_count - task.psf.count_parameters() - 1, 1), np.maximum(deviance, 0)))


def _find_nearest_rows(spots: Emitters, all_emitters: Emitters, radius: float) -> NDArray[np.intp]:
    """Return each spot's rows of `all_emitters` within `radius`, nearest first, padded with `len(all_emitters)`."""
    from scipy.spatial import KDTree

    spot_points, emitter_points = (
        rows[:, [FRAME, Y, X]] * np.array([2 * radius, 1, 1]) for rows in (spots, all_emitters)
    )
    return np.asarray(
        KDTree(emitter_points).query(spot_points, MAX_NEIGHBOURS, p=np.inf, distance_upper_bound=radius)[1]
    )

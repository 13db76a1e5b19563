"""The task that runs an estimator on each box and measures the spot's elongation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import (
    SATURATED_COUNT,
    BoxExtractor,
    count_box_slots,
    get_box,
    get_mean_pedestal,
    get_peak_position,
)
from streamloc.backends.cpu.emitter_columns import (
    BACKGROUND,
    ELONGATION_SQUARED,
    ELONGATION_VARIANCE,
    FITTED_ELONGATION_DIAGONAL,
    FITTED_ELONGATION_XY,
    PRECISION,
)
from streamloc.backends.cpu.method import Method, store_parameters
from streamloc.backends.cpu.residuals import MAX_BOX_PIXELS, Residuals, compute_residual_elongation, fill_residuals
from streamloc.backends.cpu.task import Blocks, run_task
from streamloc.noise.model import Noise
from streamloc.simd import Slots, allocate_scratch, load, sqrt, store, where

# A result begins with the same columns as an emitter's row, with positions relative to the outer corner of the box.
CONVERGED, SATURATED_PIXELS, RESULT_SLOTS = range(ELONGATION_VARIANCE + 1, ELONGATION_VARIANCE + 4)

# Overwrites the peak positions in blocks of boxes with its own estimates, and returns their precisions.
SpotLocator = Callable[[Blocks], NDArray[np.float32]]


class MeasureTask(NamedTuple):
    method: Method
    noise: Noise  # `Poisson`, unless the method is `Mle`
    box_size: int
    include_fitted_elongation: bool = True  # add an elliptical PSF's fitted elongation to the residual elongation

    def process_block(self, block: Slots, result: Slots) -> None:
        method, noise, box_size, include_fitted_elongation = self
        box = get_box(block, box_size)
        x, y = get_peak_position(block)
        spot = method.estimate_spot(noise, box, x, y)  # type: ignore[arg-type]
        store_parameters(spot, method.psf, result)

        residuals = Residuals(
            allocate_scratch(block, MAX_BOX_PIXELS), allocate_scratch(block, MAX_BOX_PIXELS), box_size
        )
        fill_residuals(method.psf, noise, 1, box, result, residuals)
        elongation_xy, elongation_diagonal, variance = compute_residual_elongation(
            residuals, spot.x, spot.y, spot.sigma, spot.photons
        )
        if include_fitted_elongation:
            elongation_xy = elongation_xy + spot.elongation_xy
            elongation_diagonal = elongation_diagonal + spot.elongation_diagonal
        store(result, FITTED_ELONGATION_XY, spot.elongation_xy)  # the solver's order had the background here
        store(result, FITTED_ELONGATION_DIAGONAL, spot.elongation_diagonal)
        store(result, BACKGROUND, spot.background + get_mean_pedestal(block))
        store(result, PRECISION, sqrt(spot.variance))
        store(result, ELONGATION_SQUARED, elongation_xy * elongation_xy + elongation_diagonal * elongation_diagonal)
        store(result, ELONGATION_VARIANCE, variance)
        store(result, CONVERGED, where(spot.converged, 1.0, 0.0))
        store(result, SATURATED_PIXELS, load(block, SATURATED_COUNT))


def measure(
    task: MeasureTask, extractor: BoxExtractor, box_centres: NDArray[np.int32], locate_spots: SpotLocator | None = None
) -> Blocks:
    """Implement `Backend.measure`."""
    precisions = []

    def fill_blocks(first_spot: int, blocks: Blocks) -> None:
        extractor.extract_boxes(box_centres[first_spot:], blocks)
        if locate_spots:
            precisions.append(locate_spots(blocks))

    results = run_task(task, len(box_centres), count_box_slots(task.box_size), RESULT_SLOTS, fill_blocks)
    if precisions:
        results[:, PRECISION] = np.concatenate(precisions)
    return results

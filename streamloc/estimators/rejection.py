"""Classification of estimates as accepted or rejected.

Overlaps are detected by their elongation (after Starr, Stahlheber and Small 2012). For a single molecule, the squared
elongation divided by its variance is χ² with 2 degrees of freedom, for any brightness and background.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import compute_box_start
from streamloc.backends.cpu.emitter_columns import (
    BACKGROUND,
    COLUMN_COUNT,
    ELONGATION_SQUARED,
    ELONGATION_VARIANCE,
    FRAME,
    PRECISION,
    SIGMA,
    STATUS,
    Emitters,
)
from streamloc.backends.cpu.measure import CONVERGED, SATURATED_PIXELS
from streamloc.backends.cpu.task import Blocks
from streamloc.core.spots import Peaks, SpotStatus
from streamloc.psf.model import PHOTONS, X, Y
from streamloc.simd import LANE_COUNT, inlined, kernel


class ShapeTest(NamedTuple):
    max_chi_squared: float
    # Added to the elongation's standard error. Real optics are slightly astigmatic, so bright spots would fail.
    elongation_tolerance: float

    def widen_tolerance(self, elongation_std: float) -> ShapeTest:
        """Return the test with `elongation_std`, the measured elongation of the optics, added in quadrature."""
        return self._replace(elongation_tolerance=math.hypot(self.elongation_tolerance, elongation_std))


SHAPE_TESTS = {
    "reject": ShapeTest(-2 * math.log(0.001), 0.04),  # passes 99.9% of single emitters, and axis ratios up to 1.15
    "fit": ShapeTest(-2 * math.log(0.01), 0.02),  # a spot that fails is only refitted
    "keep": ShapeTest(math.inf, 1.0),
}


class Limits(NamedTuple):
    """Thresholds for accepting an estimate. Lengths are in pixels."""

    height: int  # of the frame
    width: int
    min_border_distance: float
    min_sigma: float
    narrow_sigma: float  # below this, `precision_limit` is reduced in proportion
    max_sigma: float
    wide_sigma: float  # a wider spot is not a single molecule in focus
    typical_height: float  # photons ÷ sigma² of a typical molecule
    keeps_diffuse: bool  # whether spots for which `is_diffuse` holds are accepted
    precision_limit: float
    max_displacement: float  # from the detected position, along each axis
    masks_saturation: bool  # whether the estimator excludes saturated pixels


def classify_estimates(
    results: Blocks, peaks: Peaks, box_centres: Peaks, box_size: int, limits: Limits, test: ShapeTest
) -> Emitters:
    """Convert `results`, from the boxes around `box_centres`, to emitters with frame coordinates and a status.

    An overlap, or an estimate that moved beyond `limits.max_displacement`, is reset to its position in `peaks`.
    """
    emitters = np.empty((len(peaks), COLUMN_COUNT), np.float32)
    _classify_estimates(results, peaks, box_centres, box_size, limits, test, emitters)
    return emitters


def find_retry_rows(emitters: Emitters, peaks: Peaks, limits: Limits, overlaps: str) -> NDArray[np.intp]:
    """Return the indices of the `UNSETTLED` emitters that should be estimated again in a recentred box.

    This excludes those that were reset to their peak, and those that a joint fit will recentre and refine.
    """
    rows = np.flatnonzero(emitters[:, STATUS] == SpotStatus.UNSETTLED.value)
    if not len(rows):
        return rows
    columns = emitters[rows].T
    not_reset = (columns[X] != peaks[rows, 2] + 0.5) | (columns[Y] != peaks[rows, 1] + 0.5)
    return rows.compress(not_reset & is_diffuse(columns, limits) if overlaps == "fit" else not_reset)


@inlined
def is_round(emitter: NDArray[np.float32], test: ShapeTest) -> Any:
    """Return whether `emitter` passes `test`. `emitter` is one row, or the columns of many emitters."""
    return emitter[ELONGATION_SQUARED] <= test.max_chi_squared * (
        emitter[ELONGATION_VARIANCE] + test.elongation_tolerance**2
    )


@inlined
def is_diffuse(emitter: NDArray[np.float32], limits: Limits) -> Any:
    """Return whether `emitter` is both wider and lower than a typical molecule.

    Such a spot is defocused or is background, since overlapping molecules would add up to a higher peak.
    """
    return (emitter[SIGMA] > limits.wide_sigma) & (emitter[PHOTONS] < 0.5 * limits.typical_height * emitter[SIGMA] ** 2)


@inlined
def is_merged_cluster(emitter: NDArray[np.float32], limits: Limits) -> bool:
    """Return True if `emitter` is both wider and higher than a typical molecule: several molecules, even if round."""
    return bool(emitter[SIGMA] > limits.wide_sigma and emitter[PHOTONS] > limits.typical_height * emitter[SIGMA] ** 2)


@inlined
def classify_emitter(emitter: NDArray[np.float32], limits: Limits) -> int:
    """Return the `SpotStatus` value of `emitter` under `limits`. An emitter with NaN values is rejected."""
    x, y = emitter[X], emitter[Y]
    if min(x, y, limits.width - x, limits.height - y) < limits.min_border_distance:
        return SpotStatus.EDGE.value
    if emitter[SIGMA] < limits.min_sigma:
        return SpotStatus.NARROW.value
    # Noise peaks tend to be narrow, and a narrow spot has a better precision at the same significance.
    precision_limit = limits.precision_limit * min(emitter[SIGMA] / limits.narrow_sigma, 1.0)
    if not (emitter[PRECISION] < precision_limit and emitter[PHOTONS] + emitter[BACKGROUND] < np.inf):
        return SpotStatus.FAINT.value
    if not emitter[SIGMA] < limits.max_sigma or (is_diffuse(emitter, limits) and not limits.keeps_diffuse):
        return SpotStatus.WIDE.value
    return SpotStatus.ACCEPTED.value


@kernel
def _classify_estimates(
    results: Blocks,
    peaks: Peaks,
    box_centres: Peaks,
    box_size: int,
    limits: Limits,
    test: ShapeTest,
    emitters: Emitters,
) -> None:
    for index in range(len(peaks)):
        result = results[index // LANE_COUNT, :, index % LANE_COUNT]
        emitter = emitters[index]
        frame, row, column = peaks[index]
        for field in range(CONVERGED):
            emitter[field] = result[field]
        emitter[X] += compute_box_start(box_centres[index, 2], box_size, limits.width)
        emitter[Y] += compute_box_start(box_centres[index, 1], box_size, limits.height)
        status = classify_emitter(emitter, limits)
        near_peak = (
            abs(emitter[X] - column - 0.5) < limits.max_displacement
            and abs(emitter[Y] - row - 0.5) < limits.max_displacement
        )
        is_centred = (
            max(abs(emitter[X] - box_centres[index, 2] - 0.5), abs(emitter[Y] - box_centres[index, 1] - 0.5)) <= 1
        )
        if status == SpotStatus.ACCEPTED.value or status == SpotStatus.WIDE.value:
            if not is_round(emitter, test):
                status = SpotStatus.WIDE.value if is_diffuse(emitter, limits) else SpotStatus.OVERLAP.value
            elif status == SpotStatus.ACCEPTED.value and not (near_peak and is_centred and result[CONVERGED]):
                status = SpotStatus.UNSETTLED.value
        if result[SATURATED_PIXELS] and not limits.masks_saturation:
            status = SpotStatus.SATURATED.value
        if not near_peak or status == SpotStatus.OVERLAP.value:
            emitter[X], emitter[Y] = column + 0.5, row + 0.5
        emitter[FRAME], emitter[STATUS] = frame, status

"""Template matching, which gives the initial parameters of a 3D fit.

A peak may be one lobe of a double helix, or an arc of a defocused dipole. There is one template for each such peak in
each sampled PSF image, centred on that peak. Matching all of them keeps a fit from converging on the wrong side of
focus.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import (
    BackgroundMaps,
    get_background_row,
    get_background_value,
    load_background_run,
)
from streamloc.backends.cpu.blur import Row
from streamloc.backends.cpu.residuals import Residuals, compute_residual_excess
from streamloc.core.frames import Pixels
from streamloc.psf.model import MAX_PARAMETERS, PHOTONS, X, Y
from streamloc.simd import (
    RUN_LENGTH,
    Lanes,
    Slots,
    allocate_scratch,
    inlined,
    kernel,
    load_run,
    prefetch,
    splat,
    store_run,
)

MAX_TEMPLATES, MAX_PATCH_PIXELS = 1024, 2048  # patch pixels are summed over all views
MIN_MATCH_SCORE = 9.0  # minimum squared significance of a residual peak for template matching
_PADDED_PATCH_SIZE = MAX_PATCH_PIXELS + RUN_LENGTH


class Templates(NamedTuple):
    weights: NDArray[np.float32]  # (pixels, templates), padded to a multiple of RUN_LENGTH; zero mean and unit norm
    initial_parameters: NDArray[np.float32]  # per template: position relative to the peak, photons per unit score
    is_distinct: NDArray[np.bool_]  # per pair of templates: whether a fit cannot converge from one to the other
    runner_up_ratio: float  # fraction of the best score above which a distinct template is fitted too
    box_size: int

    def compute_residual_excess_at(self, residuals: Residuals, x: Lanes, y: Lanes) -> Lanes:
        view_count = len(self.weights) // self.box_size**2
        return compute_residual_excess(residuals, view_count, x, y, splat(residuals.slope, self.box_size / 5))

    def match_residual_peak(self, residuals: Residuals, scores: Slots, peak: Slots) -> None:
        like, box_size, radius = scores[0], residuals.box_size, self.box_size // 2
        patch = allocate_scratch(like, MAX_PATCH_PIXELS)
        best, runner_up = allocate_scratch(like, MAX_PARAMETERS), allocate_scratch(like, MAX_PARAMETERS)
        for lane in range(len(like)):
            if not scores[0, lane] > MIN_MATCH_SCORE:
                continue
            x, y, pixel = int(peak[X, lane]), int(peak[Y, lane]), 0
            for view in range(len(self.weights) // self.box_size**2):
                for row in range(y - radius, y + radius + 1):
                    for column in range(x - radius, x + radius + 1):
                        patch[pixel] = 0.0
                        if 0 <= row < box_size and 0 <= column < box_size:
                            slot = (view * box_size + row) * box_size + column
                            patch[pixel] = residuals.slope[slot, lane] / residuals.weight[slot, lane]
                        pixel += 1
            match_patch(self, patch, best, runner_up)
            best[X], best[Y] = best[X] + peak[X, lane], best[Y] + peak[Y, lane]
            for parameter in range(MAX_PARAMETERS):
                peak[parameter, lane] = best[parameter]
            scores[0, lane] *= best[PHOTONS] > 0  # hot-pixel templates have no photons


@inlined
def match_patch(templates: Templates, patch: Row, best: Row, runner_up: Row) -> float:
    """Write the parameters of the two best distinct templates to `best` and `runner_up`, and return the best score.

    If no distinct template scores high enough, `runner_up` gets 0 photons.
    """
    scores, box_size = allocate_scratch(patch, MAX_TEMPLATES), templates.box_size
    for first_template in range(0, templates.weights.shape[1], RUN_LENGTH):
        total = 0.0
        for start in range(0, len(templates.weights), box_size):
            row_sum = 0.0
            for pixel in range(start, start + box_size):
                row_sum += load_run(templates.weights[np.uintp(pixel)], first_template) * patch[np.uintp(pixel)]
            total += row_sum
        store_run(scores, first_template, total)
    best_index, best_score = 0, scores[0]
    for k in range(len(templates.initial_parameters)):
        if scores[k] > best_score:
            best_index, best_score = k, scores[k]
    min_score, second_index = templates.runner_up_ratio * scores[best_index], best_index
    for k in range(len(templates.initial_parameters)):
        if scores[k] > min_score and templates.is_distinct[best_index, k]:
            min_score, second_index = scores[k], k
    for parameter in range(MAX_PARAMETERS):
        best[parameter] = templates.initial_parameters[best_index, parameter]
        runner_up[parameter] = templates.initial_parameters[second_index, parameter]
    best[PHOTONS] *= max(scores[best_index], 1.0)
    runner_up[PHOTONS] *= max(scores[second_index], 1.0) * (second_index != best_index)
    return float(scores[best_index])


@kernel
def match_peaks(
    templates: Templates,
    pixels: Pixels,
    background: BackgroundMaps,
    photons_per_adu: float,
    peaks: NDArray[np.int32],
    initial_parameters: NDArray[np.float32],
    scores: Row,
) -> None:
    """Match each of `peaks`, which holds (frame, row, column) for each view.

    Write the best and the runner-up parameters to `initial_parameters`, and the best score to `scores`.
    """
    patch, box_size, (_, height, width) = allocate_scratch(scores, _PADDED_PATCH_SIZE), templates.box_size, pixels.shape
    scale = np.float32(photons_per_adu)
    for index in range(len(peaks)):
        for frame, y, x in peaks[min(index + 2, len(peaks) - 1)]:
            for row in range(max(y - box_size // 2, 0), min(y + box_size // 2 + 1, height)):
                prefetch(pixels[frame, row], min(max(x, 0), width - 1))
        pixel = 0
        for frame, y, x in peaks[index]:
            left = x - box_size // 2
            for patch_row in range(y - box_size // 2, y + box_size // 2 + 1):
                row = min(max(patch_row, 0), height - 1)
                raw, background_row = pixels[frame, row], get_background_row(background, frame, row)
                if left >= 0 and left + (box_size + RUN_LENGTH - 1) // RUN_LENGTH * RUN_LENGTH <= width:
                    for k in range(0, box_size, RUN_LENGTH):
                        store_run(
                            patch,
                            pixel + k,
                            (load_run(raw, left + k) - load_background_run(background_row, left + k)) * scale,
                        )
                else:
                    for k in range(box_size):
                        column = min(max(left + k, 0), width - 1)
                        patch[pixel + k] = (
                            np.float32(raw[column]) - get_background_value(background_row, column)
                        ) * scale
                pixel += box_size
        scores[index] = match_patch(templates, patch, initial_parameters[index, 0], initial_parameters[index, 1])

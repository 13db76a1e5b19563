"""Scan frames for the local maxima of a matched filter that are significant against the local noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import BackgroundMaps, get_background_row, get_gain
from streamloc.backends.cpu.blur import (
    MARGIN,
    Blur,
    Row,
    allocate_padded_rows,
    compute_blurred_run,
    move_to_row,
)
from streamloc.core.frames import Pixels, as_read_only
from streamloc.core.spots import Peaks
from streamloc.noise.poisson import AduNoise
from streamloc.simd import (
    RUN_LENGTH,
    any_lane,
    find_first_set_bit,
    inlined,
    kernel,
    load_run,
    maximum,
    prefetch,
    store_run,
    to_bitmask,
    where,
)


class Cutoff(NamedTuple):
    """A score is significant if (score − skew)² exceeds the variance that `noise` gives for the local intensity."""

    skew: float
    noise: AduNoise


def find_peaks(pixels: Pixels, background: BackgroundMaps, taps: NDArray[np.float32], cutoff: Cutoff) -> Peaks:
    """Implement `Backend.find_peaks`."""
    blur, scores = Blur.from_taps(taps, pixels.shape[2]), allocate_padded_rows(3, pixels.shape[2])
    active_runs = np.empty((2, pixels.shape[2] // RUN_LENGTH + 1), np.intp)
    peaks = np.empty((pixels.size // 32, 3), np.int32)
    while (
        count := _scan_frames(as_read_only(pixels), background, blur.unroll_taps(), cutoff, scores, active_runs, peaks)
    ) > len(peaks):
        peaks = np.empty((count, 3), np.int32)
    return peaks[:count]


@inlined
def _score_row(
    blur: Blur,
    background: BackgroundMaps,
    frame: int,
    y: int,
    cutoff: Cutoff,
    width: int,
    scores: Row,
    active_runs: NDArray[np.intp],
) -> int:
    """Write row `y` to `scores`, with 0 where it is not significant.

    Store the first column of each run that has a significant score in `active_runs`, and return the number of runs.
    """
    inverse_area, noise, count = 1 / len(blur.ring_indices) ** 2, cutoff.noise, 0
    noise_row, gain = background.noise_level[min(y, len(background.level) - 1)], get_gain(background, frame)
    prefetch_row = get_background_row(background, frame, y + len(blur.taps)).level
    for x in range(0, width, RUN_LENGTH):
        prefetch(prefetch_row, x)
        prefetch(prefetch_row, x + RUN_LENGTH // 2)
        gaussian_mean, box_sum = compute_blurred_run(blur, x)
        mean = box_sum * inverse_area
        score = gaussian_mean - mean - cutoff.skew
        squared_threshold = maximum((mean + load_run(noise_row, x) * gain) * noise.slope + noise.intercept, noise.floor)
        significant = score * abs(score) > squared_threshold
        store_run(scores, MARGIN + x, where(significant, score, 0.0))
        active_runs[np.uintp(count)] = x
        count += any_lane(significant)
    scores[MARGIN + width] = 0.0
    return count


@inlined
def _find_local_maxima(above: Row, current: Row, below: Row, x: int) -> int:
    """Return a bitmask of the local maxima among `RUN_LENGTH` pixels from `x`. In a tie, the first pixel is chosen."""
    score = load_run(current, x)
    before, after = load_run(current, x - 1), load_run(current, x + 1)
    for shift in (-1, 0, 1):
        before, after = maximum(before, load_run(above, x + shift)), maximum(after, load_run(below, x + shift))
    return to_bitmask((score > before) & (score >= after))


@kernel
def _scan_frames(
    pixels: Pixels,
    background: BackgroundMaps,
    blur: Blur,
    cutoff: Cutoff,
    scores: NDArray[np.float32],
    active_runs: NDArray[np.intp],
    peaks: Peaks,
) -> int:
    """Fill `peaks` and return the number found. If that exceeds `len(peaks)`, the excess peaks were not stored."""
    frame_count, height, width = pixels.shape
    count = 0
    for frame in range(frame_count):
        above, current, below = scores[0], scores[1], scores[2]
        below[:] = 0.0
        run_count_below = 0
        for y in range(height + 1):
            above, current, below, run_count = current, below, above, run_count_below
            if y < height:
                move_to_row(blur, pixels[frame], background, frame, y)
                run_count_below = _score_row(blur, background, frame, y, cutoff, width, below, active_runs[y % 2])
            else:
                below[:] = 0.0
            for x in active_runs[1 - y % 2, :run_count]:
                bits = _find_local_maxima(above, current, below, MARGIN + x)
                while bits and x + find_first_set_bit(bits) < width:
                    if count < len(peaks):
                        peaks[count, 0], peaks[count, 1], peaks[count, 2] = frame, y - 1, x + find_first_set_bit(bits)
                    count, bits = count + 1, bits & (bits - 1)
    return count

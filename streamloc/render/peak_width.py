"""The FWHM of a histogram's highest peak, with a bootstrap interval over blinks. Lengths are in bins."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.core.evidence import MEASURED, NOT_ENOUGH_DATA

Floats = NDArray[np.float64]

NO_PEAK = "no peak falls to half its height on both sides"
BIN_COUNT, GROUP_COUNT, RESAMPLE_COUNT = 4096, 64, 100
SIGMAS_PER_FWHM = math.sqrt(8 * math.log(2))
BANDWIDTH_FACTOR = 0.42  # smoothing σ = BANDWIDTH_FACTOR × FWHM / (blinks in the peak)^(1/5)
BANDWIDTHS = np.geomspace(BIN_COUNT / 8, 0.5, 56)
MIN_PEAK_BLINKS = 30  # between the half-maximum points
MIN_SUBPEAK_BLINKS = 100  # for a peak that appears within a wider one under less smoothing
MAX_RANGE_RATIO = 3.0  # of the interval's ends
# Rows in one cell along the line are one blink if they are at most MAX_FRAME_STEP apart, and in one block of frames.
CELL_NM, MAX_FRAME_STEP, BLOCK_FRAMES = 200.0, 2, 200


class Peak(NamedTuple):
    start: float  # this and `stop` are the half-maximum points of the smoothed histogram
    stop: float
    fwhm: float  # corrected for the smoothing
    fwhm_range: tuple[float, float]  # 95% interval


class GroupedHistogram:
    """A histogram in `GROUP_COUNT` independent parts. The rows of a blink are correlated, so they share a part."""

    def __init__(self) -> None:
        self.row_counts = np.zeros((GROUP_COUNT, BIN_COUNT))
        self.blink_counts = np.zeros(BIN_COUNT)

    def add(self, positions: NDArray[Any], frames: NDArray[Any], distances_nm: NDArray[Any]) -> None:
        """Add rows at `positions`, in bins. `frames` and `distances_nm` along the line link them into blinks."""
        inside = np.flatnonzero((positions >= 0) & (positions < BIN_COUNT))
        keys = (distances_nm[inside] // CELL_NM).astype(np.int64) << 32 | frames[inside].astype(np.int64)
        order = keys.argsort()
        keys, bins = keys[order], positions[inside[order]].astype(np.intp)
        frame_steps = np.diff(keys, prepend=keys[:1])
        is_first = (frame_steps == 0) | (frame_steps > MAX_FRAME_STEP) | (keys % BLOCK_FRAMES < frame_steps)
        cells = is_first.cumsum() % GROUP_COUNT * BIN_COUNT + bins
        self.row_counts += np.bincount(cells, minlength=self.row_counts.size).reshape(self.row_counts.shape)
        self.blink_counts += np.bincount(bins[is_first], minlength=BIN_COUNT)


def measure_peak(histogram: GroupedHistogram) -> tuple[Floats, Peak | None, str]:
    """Return the smoothed counts, their highest peak if the data support its width, and the status."""
    counts = histogram.row_counts.sum(axis=0)
    if not (bandwidth := _select_bandwidth(counts, histogram.blink_counts)):
        curve = _smooth_counts(counts, BIN_COUNT / 100)
        is_flat = not _find_half_maximum(curve) and histogram.blink_counts.sum() >= MIN_PEAK_BLINKS
        return curve, None, NO_PEAK if is_flat else NOT_ENOUGH_DATA
    curve = _smooth_counts(counts, bandwidth)
    if not (crossings := _find_half_maximum(curve)) or not (
        fwhm_range := _bootstrap_fwhm(histogram.row_counts, bandwidth, crossings)
    ):
        return curve, None, NOT_ENOUGH_DATA
    return curve, Peak(*crossings, _deconvolve_width(crossings, bandwidth), fwhm_range), MEASURED


def _select_bandwidth(counts: Floats, blink_counts: Floats) -> float | None:
    """Return the smoothing σ that suits the width and blink count of the peak that it shows, or None.

    The search runs from wide to narrow, since any noise spike is the highest peak under little enough smoothing.
    """
    selected, was_suitable = None, False
    for bandwidth in BANDWIDTHS.tolist():
        is_suitable = False
        if crossings := _find_half_maximum(_smooth_counts(counts, bandwidth)):
            blink_count = blink_counts[int(crossings[0]) : int(crossings[1]) + 1].sum()
            target = BANDWIDTH_FACTOR * _deconvolve_width(crossings, bandwidth) / max(blink_count, 1) ** 0.2
            is_suitable = bandwidth <= max(target, BANDWIDTHS[-1])
            if (
                is_suitable
                and not was_suitable
                and blink_count >= (MIN_SUBPEAK_BLINKS if selected else MIN_PEAK_BLINKS)
            ):
                selected = bandwidth
        was_suitable = is_suitable
    return selected


def _bootstrap_fwhm(row_counts: Floats, bandwidth: float, crossings: tuple[float, float]) -> tuple[float, float] | None:
    """Return the 95% interval of the FWHM of the peak between `crossings`, or None if it is too wide to be of use."""
    weights = np.random.default_rng(0).exponential(size=(RESAMPLE_COUNT, GROUP_COUNT))  # the Bayesian bootstrap
    curves = np.einsum("rg,gb->rb", weights, _smooth_counts(row_counts, bandwidth))
    peak_bins = slice(int(crossings[0]), int(crossings[1]) + 1)
    resampled = [_find_half_maximum(curve, peak_bins) or (0, BIN_COUNT) for curve in curves]
    log_widths = np.log([max(_deconvolve_width(pair, bandwidth), 1e-3) for pair in resampled])
    fwhm, (low, high) = _deconvolve_width(crossings, bandwidth), np.percentile(log_widths, [2.5, 97.5])
    error = math.exp((high - low) / 2)
    # The correction for smoothing is exact for a Gaussian, but too large for a peak with steep edges.
    fwhm_range = min(fwhm / error, math.exp(low)), (crossings[1] - crossings[0]) * error
    return fwhm_range if fwhm_range[1] <= MAX_RANGE_RATIO * fwhm_range[0] else None


def _deconvolve_width(crossings: tuple[float, float], bandwidth: float) -> float:
    return math.sqrt(max((crossings[1] - crossings[0]) ** 2 - (SIGMAS_PER_FWHM * bandwidth) ** 2, 0))


def _smooth_counts(counts: Floats, bandwidth: float) -> Floats:
    """Convolve the last axis of `counts` with a Gaussian of σ = `bandwidth`, reflecting at both ends."""
    transfer = np.exp(-2 * (np.pi * bandwidth * np.fft.rfftfreq(2 * BIN_COUNT)) ** 2)
    spectrum = np.fft.rfft(np.concatenate([counts, counts[..., ::-1]], axis=-1))
    return np.fft.irfft(spectrum * transfer)[..., :BIN_COUNT].clip(0)


def _find_half_maximum(curve: Floats, peak_bins: slice = slice(0, None)) -> tuple[float, float] | None:
    """Return the half-maximum crossings on both sides of the maximum in `peak_bins`, from the first edge, or None."""
    peak = peak_bins.start + int(curve[peak_bins].argmax())
    below_half = np.flatnonzero(curve < curve[peak] / 2)
    if not len(below_half) or not below_half[0] < peak < below_half[-1]:
        return None
    left, right = below_half[below_half < peak][-1], below_half[below_half > peak][0]
    start, stop = (np.interp(curve[peak] / 2, curve[pair], pair) for pair in ([left, left + 1], [right, right - 1]))
    return float(start + 0.5), float(stop + 0.5)

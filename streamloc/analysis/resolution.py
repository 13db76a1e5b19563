"""Resolution by Fourier ring correlation of two halves of the data (Nieuwenhuizen et al. 2013)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy  # its submodules load on first use, and `localize` needs none
from numpy.typing import NDArray

from streamloc.analysis.blinks import BlinkMerger
from streamloc.analysis.fiducials import remove_fiducials
from streamloc.analysis.tables import iter_frame_chunks, select_position_columns
from streamloc.core.localizations import Localizations, TableLike
from streamloc.simd import kernel

Floats = NDArray[np.float64]

# Positions wrap modulo one tile, which samples the field's Fourier transform on a coarser grid without altering it.
TILE_SIZE, PIXEL_NM = 2048, 2.0
THRESHOLD = 1 / 7
BLOCK_FRAMES = 50  # consecutive frames assigned to the same half, so that a burst of blinks is not in both
SMOOTHING_FRACTION = 0.06  # width of the curve's smoothing kernel, as a fraction of the frequency
MAX_RESOLUTION_NM = 400.0
FIRST_CHECKPOINT_BLINKS, CHECKPOINT_GROWTH_FACTOR = 2000, 1.4  # blink counts at which `course` gets a point
MIN_CHECKPOINT_FRAMES = 2 * BLOCK_FRAMES  # in fewer frames, only one half gains blinks
MIN_HALF_FRACTION = 0.25  # of the blinks, in the smaller half
CONFIDENCE_SIGMAS = 2.0  # half-width of the curve's confidence band
MAX_FORECAST_FACTOR = 4.0  # on the blink count; beyond it, the curve's noise dominates the forecast


@dataclass(frozen=True)
class Frc:
    frequency: Floats  # per nm
    curve: Floats
    smoothed: Floats
    standard_error: Floats  # of `smoothed`; infinite while the halves are too unequal to compare
    blinks: int
    course: tuple[tuple[int, int, float], ...] = ()  # (frame, blink count, resolution in nm) at each checkpoint

    @property
    def resolution_nm(self) -> float | None:
        """The inverse of the frequency at which the curve falls below 1/7, or None if there is not enough data."""
        return self.forecast(0)

    @property
    def resolution_range_nm(self) -> tuple[float, float] | None:
        """The 95% interval of `resolution_nm`: where both edges of the curve's confidence band fall below 1/7."""
        low, high = (self.find_crossing_nm(1, sigmas) for sigmas in (CONFIDENCE_SIGMAS, -CONFIDENCE_SIGMAS))
        return (low, high) if low and high else None

    def forecast(self, more_blinks: float) -> float | None:
        """Return the predicted resolution in nm after `more_blinks` additional blinks, up to four times the total."""
        return self.find_crossing_nm(min(1 + more_blinks / max(self.blinks, 1), MAX_FORECAST_FACTOR))

    def find_crossing_nm(self, snr_factor: float, offset_sigmas: float = 0) -> float | None:
        """Return the resolution at `snr_factor` times the signal-to-noise ratio, or None if there is not enough data.

        `offset_sigmas` standard errors are added to the curve first.
        """
        # Start at the first significant ring: periodic structure, or noise in the small rings, can cause an early dip.
        is_significant = (self.frequency >= 1 / MAX_RESOLUTION_NM) & (
            self.smoothed > THRESHOLD + CONFIDENCE_SIGMAS * self.standard_error
        )
        if not is_significant.any():
            return None
        # FRC = S / (S + 1), where the signal-to-noise ratio S is proportional to the blink count.
        excess = self.smoothed + offset_sigmas * self.standard_error - 1 / (1 + (1 / THRESHOLD - 1) * snr_factor)
        start = int(is_significant.argmax())
        if not (is_below := excess[start:] < 0).any():
            return 2 * PIXEL_NM
        bracket = [start + int(is_below.argmax()) - k for k in (0, 1)]
        return float(1 / np.interp(0, excess[bracket], self.frequency[bracket]))


class FrcTracker:
    """Incremental FRC, in 32 MB for two images. Call `add` with drift-corrected, unmerged tables in frame order."""

    def __init__(self) -> None:
        self._merger, self._half_images = BlinkMerger(), np.zeros((2, TILE_SIZE, TILE_SIZE), np.float32)
        self._blink_count, self._next_checkpoint, self._checkpoint_frame = 0, FIRST_CHECKPOINT_BLINKS, 0
        self._history: list[tuple[int, int, float]] = []

    def add(self, table: Localizations) -> None:
        self.add_blinks(self._merger.add(select_position_columns(table, "fiducial").select_molecules()))

    def add_blinks(self, blinks: Localizations) -> None:
        """Add `blinks` that the caller has already merged. Use either this or `add`."""
        if self._blink_count + len(blinks) >= self._next_checkpoint:
            blinks = blinks[np.argsort(blinks["last_frame"], kind="stable")]
        while (remaining := self._next_checkpoint - self._blink_count) <= len(blinks):
            self._blink_count += _accumulate_blinks(blinks[:remaining], self._half_images)
            if (frame := int(blinks["last_frame"][remaining - 1])) >= self._checkpoint_frame + MIN_CHECKPOINT_FRAMES:
                self._checkpoint_frame = frame
                if resolution := _compute_frc(self._half_images, self._blink_count, ()).resolution_nm:
                    self._history.append((frame, self._blink_count, resolution))
            blinks, self._next_checkpoint = blinks[remaining:], int(self._next_checkpoint * CHECKPOINT_GROWTH_FACTOR)
        self._blink_count += _accumulate_blinks(blinks, self._half_images)

    def result(self) -> Frc:
        """Return the FRC of all blinks so far. This costs two 2D FFTs, so call it every few seconds at most."""
        open_blinks = self._merger.unfinished()
        halves = self._half_images.copy() if len(open_blinks) else self._half_images
        return _compute_frc(halves, self._blink_count + _accumulate_blinks(open_blinks, halves), tuple(self._history))


def frc(table: TableLike) -> Frc:
    """Return the Fourier ring correlation of the molecules in a drift-corrected, unmerged `table`."""
    tracker = FrcTracker()
    for chunk in iter_frame_chunks(remove_fiducials(select_position_columns(table, "fiducial"))):
        tracker.add(chunk)
    return tracker.result()


def _accumulate_blinks(blinks: Localizations, halves: NDArray[np.float32]) -> int:
    """Add each blink to one of the two images in `halves`, and return the blink count."""
    # The Thue-Morse sequence assigns blocks evenly and is aperiodic, so it cannot synchronize with a pulsed laser.
    half = np.bitwise_count(blinks["frame"] // BLOCK_FRAMES).astype(np.intp) & 1
    row, column = (np.floor(blinks[name] / PIXEL_NM).astype(np.intp) & (TILE_SIZE - 1) for name in ("y_nm", "x_nm"))
    np.add.at(halves.reshape(-1), (half * TILE_SIZE + row) * TILE_SIZE + column, np.float32(1))
    return len(blinks)


@cache
def _build_smoothing_matrix() -> Floats:
    """Return the matrix that smooths a curve over neighbouring rings."""
    radii = np.arange(1, TILE_SIZE // 2)
    weights = np.exp(-0.5 * (np.subtract.outer(radii, radii) / (1 + SMOOTHING_FRACTION * radii[:, None])) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@cache
def _build_pair_density_matrix() -> Floats:
    """Return the matrix that turns the rings' cross-power into the excess of pairs at the lags of each smoothed ring.

    Smoothing over σ rings weights pairs at lag d by exp(−(2πσd)²) / d, whose Fourier transform is each row.
    """
    radii = np.arange(1, TILE_SIZE // 2)
    return np.asarray(scipy.special.i0e((radii / (1 + SMOOTHING_FRACTION * radii[:, None])) ** 2 / 8))


@cache
def _compute_uniform_variance() -> Floats:
    """Return the variance of the smoothed curve for uniformly random points: a ring has 2πr independent values."""
    return np.asarray((_build_smoothing_matrix() ** 2 / (2 * np.pi * np.arange(1, TILE_SIZE // 2))).sum(axis=1))


@kernel
def _sum_rings(first: NDArray[np.complex64], second: NDArray[np.complex64], sums: Floats) -> None:
    """Accumulate the cross-power of `first` and `second`, and the power of each, into one row of `sums` per ring."""
    for row in range(TILE_SIZE):
        ky = min(row, TILE_SIZE - row)
        for kx in range(first.shape[1]):
            ring = int(np.sqrt(np.float32(ky * ky + kx * kx)) + np.float32(0.5))
            if ring >= len(sums):
                break
            a, b = first[row, kx], second[row, kx]
            sums[ring, 0] += a.real * b.real + a.imag * b.imag
            sums[ring, 1] += a.real * a.real + a.imag * a.imag
            sums[ring, 2] += b.real * b.real + b.imag * b.imag


def _compute_frc(halves: NDArray[np.float32], blink_count: int, history: tuple[tuple[int, int, float], ...]) -> Frc:
    sums = np.zeros((TILE_SIZE // 2, 3))
    spectra = scipy.fft.rfft2(halves[0]), scipy.fft.rfft2(halves[1])
    _sum_rings(*spectra, sums)
    cross_power, first_power, second_power = sums[1:].T
    curve = cross_power / np.sqrt(first_power * second_power + 1e-30)
    smoothed = np.einsum("ij,j", _build_smoothing_matrix(), curve)
    half_counts = [float(spectrum[0, 0].real) for spectrum in spectra]
    standard_error = np.full(len(curve), np.inf)
    if min(half_counts) > MIN_HALF_FRACTION * blink_count:
        # A structure that fills only part of the tile has more close pairs, and fewer independent values per ring.
        pair_density = 1 + 2 * np.einsum("ij,j", _build_pair_density_matrix(), cross_power) / np.prod(half_counts)
        standard_error = (1 - smoothed**2) * np.sqrt(_compute_uniform_variance() * pair_density.clip(1))
    frequency = np.arange(1, TILE_SIZE // 2) / (TILE_SIZE * PIXEL_NM)
    return Frc(frequency, curve, smoothed, standard_error, blink_count, history)

"""Measure the density of active emitters, about ten times a second."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from streamloc.core.camera import Camera
from streamloc.core.spots import Spots, SpotStatus
from streamloc.detection.saturation import FULL_SCALE_VALUES
from streamloc.live.feedback.structure import BeadDetector, LabelledAreaEstimator, Positions
from streamloc.localization.result import ChunkResult
from streamloc.wire.goal import Region

WINDOW_S = 0.1
MAX_WINDOW_SPOTS = 1000  # the oldest chunks of a window are discarded once the rest have this many spots
OVERLAP_SIGMAS = 3.0  # a neighbour within this many σ is an overlap
RESOLVED_SIGMAS = 2.0  # effective merging distance when overlaps are fitted
MAX_CORRECTED_COVERAGE = 0.9  # the correction for merged spots diverges as the coverage approaches 1
DEFOCUS_WIDTH_RATIO = 1.2  # learned σ / in-focus σ
BLURRED_WIDTH_RATIO = 1.4  # one spot's σ / in-focus σ
BLURRED_PHOTON_RATIO = 0.2  # one spot's photons / those of a typical in-focus spot
PHOTONS_TIME_CONSTANT_S = 1.5
OUT_OF_RANGE_WEIGHT = 0.5  # how much a spot outside the z range adds to `blurred_count`
MIN_WIDTH_SAMPLES = 30
WIDTH_ADAPTATION_DELAY_S = 30.0
MAX_SAMPLED_PIXELS = 1 << 14


@dataclass(frozen=True)
class Reading:
    """Measurements over one window of frames. The counts exclude beads and hot pixels."""

    frame: int  # the window's last frame
    time_s: float  # timestamp of that frame
    duration_s: float
    frame_interval_s: float
    dropped_fraction: float  # of the frames
    frame_count: int  # frames that the counts cover
    spot_count: int
    covered_fraction: float  # of the labelled area, in which a new emitter would merge with a spot
    overlap_count: int
    unresolved_count: int
    blurred_count: float
    area_um2: float  # of the labelled structure
    overlap_um2: float  # area of the disc around an emitter in which another one is an overlap
    brightness: float  # mean photons per pixel
    saturated_fraction: float  # of the pixels

    @property
    def emitter_count(self) -> float:
        """The spot count corrected for merging: a density ρ covers 1 − exp(−ρ × merging area) of the structure."""
        covered = min(self.covered_fraction, MAX_CORRECTED_COVERAGE)
        return self.spot_count * -math.log1p(-covered) / covered if covered else 0.0

    @property
    def emitters_per_frame(self) -> float:
        return self.emitter_count / self.frame_count


def _compute_disc_area_um2(radius_nm: float) -> float:
    return math.pi * radius_nm**2 / 1e6


class DensityMeter:
    def __init__(self, camera: Camera, shape: tuple[int, int], region: Region | None, fits_overlaps: bool) -> None:
        self._merge_sigmas = RESOLVED_SIGMAS if fits_overlaps else OVERLAP_SIGMAS
        self.region, self.fits_overlaps = region, fits_overlaps
        self._camera = camera
        field_nm = np.array(shape[::-1]) * camera.pixel_size_nm
        self._min_corner_nm, self._max_corner_nm = np.zeros(2), field_nm
        if region:
            self._min_corner_nm = np.array([region.left_nm, region.top_nm])
            self._max_corner_nm = np.minimum(
                self._min_corner_nm + np.array([region.width_nm, region.height_nm]), field_nm
            )
        width, height = self._max_corner_nm - self._min_corner_nm
        self._bead_detector = BeadDetector((width, height), camera.pixel_size_nm)
        self._area_estimator = LabelledAreaEstimator((width, height))
        self._sigmas_nm: deque[float] = deque(maxlen=100)
        self._focused_photons = 0.0  # of a typical in-focus spot
        self._dimmed_s = 0.0  # the time spent far below `_focused_photons`
        self._defocused_s = 0.0
        self._window: deque[tuple[Spots, int]] = deque()
        self._window_spot_count = self._analyzed_frame_count = 0
        self._window_start: tuple[int, float] | None = None  # the frame before the window, and its timestamp

    def add(self, result: ChunkResult, sent_s: NDArray[np.float64], crowded: bool = False) -> Reading | None:
        """Add the next result in frame order, with its timestamps `sent_s`. Return a reading when a window is complete.

        `crowded` frames bias the PSF width and the labelled area, so both are then estimated from a short history.
        """
        self._window_start = self._window_start or (result.chunk.first_frame - 1, float(sent_s[0]))
        previous_frame, previous_s = self._window_start
        self._analyzed_frame_count += len(result.chunk)
        self._window.append((result.spots, len(result.chunk)))
        self._window_spot_count += len(result.spots.frame)
        while (
            self._window_spot_count - len(self._window[0][0].frame) >= MAX_WINDOW_SPOTS
            or len(self._window) > MAX_WINDOW_SPOTS
        ):
            self._window_spot_count -= len(self._window.popleft()[0].frame)
        last_frame, time_s = result.chunk.first_frame + len(result.chunk) - 1, float(sent_s[-1])
        if (duration_s := abs(time_s - previous_s)) < 0.95 * WINDOW_S:
            return None
        while crowded and len(self._sigmas_nm) > 2:
            self._sigmas_nm.popleft()
        sigma_nm = self._estimate_focused_sigma_nm(result.psf_sigma_nm, duration_s)
        positions, statuses, neighbour_nm = self._select_molecules(last_frame, sigma_nm, "z_nm" in result.localizations)
        if self._bead_detector.is_ready:
            self._area_estimator.add(positions, short_memory=crowded)
        elliptical, unresolved = statuses == SpotStatus.OVERLAP.value, statuses == SpotStatus.DENSE.value
        brightness, saturated = self._measure_intensity(result)
        if crowded:  # merged spots are too bright
            self._focused_photons = 0
        elif self._bead_detector.is_ready:
            self._update_focused_photons(result, duration_s)
        frame_count, area_um2 = sum(count for _, count in self._window), self._area_estimator.area_um2
        merge_area_um2 = _compute_disc_area_um2(self._merge_sigmas * sigma_nm)
        reading = Reading(
            frame=last_frame,
            time_s=time_s,
            duration_s=duration_s,
            frame_interval_s=duration_s / (last_frame - previous_frame),
            dropped_fraction=1 - self._analyzed_frame_count / (last_frame - previous_frame),
            frame_count=frame_count,
            spot_count=len(positions),
            covered_fraction=len(positions) / frame_count / area_um2 * merge_area_um2,
            overlap_count=int(np.sum(elliptical | unresolved | (neighbour_nm < OVERLAP_SIGMAS * sigma_nm))),
            unresolved_count=int(unresolved.sum()),
            blurred_count=self._count_blurred(result, statuses, sigma_nm),
            area_um2=area_um2,
            overlap_um2=_compute_disc_area_um2(OVERLAP_SIGMAS * sigma_nm),
            brightness=brightness,
            saturated_fraction=saturated,
        )
        self._window.clear()
        self._window_spot_count, self._analyzed_frame_count, self._window_start = 0, 0, (last_frame, time_s)
        return reading

    def _estimate_focused_sigma_nm(self, latest_nm: float, duration_s: float) -> float:
        """Return the in-focus PSF width. Unlike `latest_nm`, it ignores defocus for `WIDTH_ADAPTATION_DELAY_S`."""
        has_baseline = len(self._sigmas_nm) >= MIN_WIDTH_SAMPLES
        is_defocused = has_baseline and latest_nm > DEFOCUS_WIDTH_RATIO * statistics.median(self._sigmas_nm)
        self._defocused_s = self._defocused_s + duration_s if is_defocused else 0
        if not 0 < self._defocused_s < WIDTH_ADAPTATION_DELAY_S:
            self._sigmas_nm.append(latest_nm)
        return statistics.median(self._sigmas_nm)

    def _update_focused_photons(self, result: ChunkResult, duration_s: float) -> None:
        """Follow the median photons of a spot, but ignore a collapse for `WIDTH_ADAPTATION_DELAY_S`."""
        molecules = result.localizations.select_molecules()
        positions = (np.column_stack([molecules["x_nm"], molecules["y_nm"]]) - self._min_corner_nm).astype(np.float32)
        if not len(photons := molecules["photons"][~self._bead_detector.find_beads(positions)]):
            return
        median = float(np.median(photons))
        is_dimmed = median < BLURRED_PHOTON_RATIO * self._focused_photons
        self._dimmed_s = self._dimmed_s + duration_s if is_dimmed else 0
        if not 0 < self._dimmed_s < WIDTH_ADAPTATION_DELAY_S:
            weight = 1 - math.exp(-duration_s / PHOTONS_TIME_CONSTANT_S)
            self._focused_photons += weight * (median - self._focused_photons)

    def _select_molecules(
        self, last_frame: int, sigma_nm: float, has_z: bool
    ) -> tuple[Positions, NDArray[np.uint8], NDArray[np.float64]]:
        """Return the positions, statuses and nearest-neighbour distances of the region's spots, except beads."""
        frame, x, y, statuses, is_fiducial = (
            np.concatenate([getattr(spots, name) for spots, _ in self._window])
            for name in ("frame", "x_nm", "y_nm", "status", "is_fiducial")
        )
        positions = (np.column_stack([x, y]) - self._min_corner_nm).astype(np.float32)
        in_region = ((positions >= 0) & (positions < self._max_corner_nm - self._min_corner_nm)).all(axis=1)
        selected = in_region & (statuses != SpotStatus.NARROW.value)
        if has_z:  # 3D detection yields many noise peaks, which would mask a loss of focus
            selected &= statuses != SpotStatus.FAINT.value
        self._bead_detector.add_frame(positions[selected & (frame == last_frame)])
        selected &= ~(is_fiducial | self._bead_detector.find_beads(positions))
        radius_nm = OVERLAP_SIGMAS * sigma_nm
        # The third coordinate puts spots of different frames beyond the search radius.
        points = np.column_stack([positions[selected], 2 * radius_nm * (last_frame - frame[selected])])
        distances, _ = KDTree(points, balanced_tree=False).query(points, [2], distance_upper_bound=radius_nm)
        return positions[selected], statuses[selected], distances[:, 0]

    def _count_blurred(self, result: ChunkResult, statuses: NDArray[np.uint8], sigma_nm: float) -> float:
        """Return the number of spots that are too wide, or so dim that they are fragments of a blur.

        In 3D the width encodes z, so it is not used; a thick sample has many out-of-range spots even when in focus.
        """
        wide_count = np.count_nonzero(statuses == SpotStatus.WIDE.value)
        if "z_nm" in result.localizations:
            return float(wide_count + OUT_OF_RANGE_WEIGHT * np.count_nonzero(statuses == SpotStatus.OUT_OF_RANGE.value))
        molecules = result.localizations.select_molecules()
        is_blurred = molecules["photons"] < BLURRED_PHOTON_RATIO * self._focused_photons
        if "sigma_nm" in molecules:
            is_blurred |= molecules["sigma_nm"] > BLURRED_WIDTH_RATIO * sigma_nm
        blurred_fraction = np.count_nonzero(is_blurred) / max(len(molecules), 1)
        return float(wide_count + blurred_fraction * (len(statuses) - wide_count))

    def _measure_intensity(self, result: ChunkResult) -> tuple[float, float]:
        """Return the mean photons per pixel and the saturated fraction, from a subsample of the last frame's region."""
        camera = self._camera
        left, top = self._min_corner_nm // camera.pixel_size_nm
        right, bottom = -(-self._max_corner_nm // camera.pixel_size_nm)
        pixels = result.chunk.pixels[-1, int(top) : int(bottom), int(left) : int(right)]
        step = math.ceil(math.sqrt(pixels.size / MAX_SAMPLED_PIXELS))
        pixels = pixels[::step, ::step]
        max_adu = float(pixels.max())
        saturation_adu = camera.saturation_adu or (max_adu if max_adu in FULL_SCALE_VALUES else math.inf)
        saturated_count = np.count_nonzero(pixels >= saturation_adu)
        brightness = (float(pixels.mean(dtype=float)) - camera.offset) * camera.photons_per_adu
        return brightness, float(saturated_count - 1) / pixels.size if saturated_count else 0.0

"""Detect beads in a stack's mean image, so that each has one position and one box at every z."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from streamloc.calibration.psf.stack import Floats, Images, StackStatistics

SCALES_NM = (180, 300, 480, 720, 1000)  # candidate σ of the detection filter; lobed PSFs need the larger ones
MIN_LOBED_SCALE_NM = 480
DOG_SIGMA_RATIO = 2.5  # outer σ ÷ inner σ of the difference of Gaussians
MIN_PEAK_SNR, MAX_SPOTS = 10, 3000
# A peak below this fraction of a brighter peak's height, and within this radius of it, is its side lobe.
SIDE_LOBE_HEIGHT_RATIO, SIDE_LOBE_RADIUS_NM = 0.1, 1500
MAX_CENTROID_OFFSET = 0.15  # in units of the filter's σ
MIN_SHAPE_CHANGE, MIN_SHAPE_CHANGE_SNR = 0.03, 2.5  # second singular value ÷ the largest, and ÷ the smallest


@dataclass(frozen=True)
class BeadSpots:
    """The spots detected in one stack, brightest first."""

    xy: Floats  # in pixels; (0, 0) is the centre of the first pixel
    heights: Floats
    saturated: NDArray[np.bool_]
    varies_with_z: NDArray[np.bool_]  # whether the spot's shape changes with z


def convert_scale_to_pixels(scale_nm: float, pixel_size_nm: float) -> float:
    """Convert `scale_nm` to pixels of at most 150 nm: larger pixels imply a low aperture, and so wider spots."""
    return scale_nm / min(pixel_size_nm, 150)


def estimate_bead_scale(statistics: StackStatistics, pixel_size_nm: float, *, lobed: bool) -> float | None:
    """Return the smallest filter σ, in pixels, whose peaks lie at the beads' centroids at every z; None without beads.

    If σ is too small, the peaks of a double helix lie on the ring that its lobes trace.
    """
    offsets = {}
    for scale_nm in SCALES_NM[SCALES_NM.index(MIN_LOBED_SCALE_NM) * lobed :]:
        scale = convert_scale_to_pixels(scale_nm, pixel_size_nm)
        xy, _ = _find_peaks(statistics, scale, pixel_size_nm)
        if not len(xy):
            break
        offsets[scale] = np.median([_compute_centroid_offset(statistics.slabs, position, scale) for position in xy[:9]])
        if offsets[scale] < MAX_CENTROID_OFFSET:
            break
    return min(offsets, key=offsets.__getitem__, default=None)


def find_spots(statistics: StackStatistics, scale: float, pixel_size_nm: float) -> BeadSpots:
    xy, heights = _find_peaks(statistics, scale, pixel_size_nm)
    saturated = [_crop_around(statistics.saturated_mask, position, 2.5 * scale).any() for position in xy]
    varies_with_z = [_has_shape_change(_crop_around(statistics.slabs, position, 3 * scale)) for position in xy]
    return BeadSpots(xy, heights, np.array(saturated, bool), np.array(varies_with_z, bool))


def _find_peaks(statistics: StackStatistics, scale: float, pixel_size_nm: float) -> tuple[Floats, Floats]:
    """Return the subpixel (x, y) and heights of the difference-of-Gaussians peaks, without their side lobes."""
    filtered = ndimage.gaussian_filter(statistics.mean, scale) - ndimage.gaussian_filter(
        statistics.mean, DOG_SIGMA_RATIO * scale
    )
    noise = statistics.noise_std / (2 * np.sqrt(np.pi) * scale)
    rows, columns = np.nonzero((filtered == ndimage.maximum_filter(filtered, 3)) & (filtered > MIN_PEAK_SNR * noise))
    order = np.argsort(-filtered[rows, columns], kind="stable")[:MAX_SPOTS]
    rows, columns, padded = rows[order], columns[order], np.pad(filtered.astype(float), 1, mode="reflect")
    heights = padded[rows + 1, columns + 1]
    before = np.c_[padded[rows + 1, columns], padded[rows, columns + 1]]
    after = np.c_[padded[rows + 1, columns + 2], padded[rows + 2, columns + 1]]
    xy = np.c_[columns, rows] + (after - before) / np.maximum(4 * heights[:, None] - 2 * (after + before), 1e-12)
    brighter, fainter = KDTree(xy).query_pairs(SIDE_LOBE_RADIUS_NM / pixel_size_nm + 2 * scale, output_type="ndarray").T
    is_duplicate = np.hypot(*(xy[brighter] - xy[fainter]).T) < 1.5  # two equal adjacent pixels give the same peak twice
    retained = np.delete(
        np.arange(len(xy)), fainter[is_duplicate | (heights[fainter] < SIDE_LOBE_HEIGHT_RATIO * heights[brighter])]
    )
    return xy[retained], heights[retained]


def _get_clipped_slice(center: float, radius: float, size: int) -> slice:
    return slice(max(round(center - radius), 0), min(round(center + radius) + 1, size))


def _crop_around(images: NDArray[np.generic], position: Floats, radius: float) -> Images:
    rows, columns = (
        _get_clipped_slice(position[1], radius, images.shape[-2]),
        _get_clipped_slice(position[0], radius, images.shape[-1]),
    )
    return images[..., rows, columns].astype(np.float32)


def _compute_centroid_offset(slabs: Images, position: Floats, scale: float) -> float:
    """Return the RMS distance over `slabs` from `position` to the intensity centroid, in units of `scale`."""
    y, x = np.ogrid[
        _get_clipped_slice(position[1], 3 * scale, slabs.shape[1]),
        _get_clipped_slice(position[0], 3 * scale, slabs.shape[2]),
    ]
    offsets = (x - position[0] + 1j * (y - position[1])) / scale
    background = np.quantile(_crop_around(slabs, position, 6 * scale), 0.25, axis=(1, 2), keepdims=True)
    intensity = (_crop_around(slabs, position, 3 * scale) - background) * np.exp(-(abs(offsets) ** 2) / 2)
    return float(np.linalg.norm((intensity * offsets).sum(axis=(1, 2))) / np.linalg.norm(intensity.sum(axis=(1, 2))))


def _has_shape_change(slabs: Images) -> bool:
    """Return True if `slabs` differ by more than amplitude, background and noise."""
    rows = slabs.reshape(len(slabs), -1)
    singular_values = np.linalg.svd(rows - rows.mean(axis=1, keepdims=True), compute_uv=False)
    return len(singular_values) > 2 and bool(
        singular_values[1] > max(MIN_SHAPE_CHANGE * singular_values[0], MIN_SHAPE_CHANGE_SNR * singular_values[-1])
    )

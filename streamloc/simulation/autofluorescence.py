"""A cell's in-focus autofluorescence: cytoplasm with a sharp rim, a darker nucleus, fibres and vesicles."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from streamloc.simulation.optics import Floats
from streamloc.simulation.scene import Scene
from streamloc.simulation.structures import Points

# Brightness is relative to the cytoplasm's, and before the blur of the PSF.
CELL_RADIUS = 0.42  # as a fraction of the field's width and height
NUCLEUS_RADIUS, NUCLEUS_BRIGHTNESS = 0.35, 0.6  # the radius is a fraction of the cell's
RIM_WIDTH_NM, RIM_BRIGHTNESS = 150.0, 2.0
FIBRE_SPACING_NM, FIBRE_WIDTH_NM, FIBRE_BRIGHTNESS_RANGE = 2000.0, 150.0, (1.0, 4.0)
VESICLES_PER_UM2, VESICLE_RADIUS_RANGE_NM, VESICLE_BRIGHTNESS_RANGE = 0.1, (150.0, 450.0), (1.0, 4.0)
MARGIN = 0.1  # of the field, on each side: the outline may extend beyond the field, and drift into it


class Autofluorescence:
    """A random pattern that is attached to the sample. It does not depend on z."""

    def __init__(self, rng: Generator, scene: Scene) -> None:
        self._pixel_nm, self._shape = scene.camera.pixel_size_nm, scene.field_shape
        sigma_px = scene.focused_sigma_nm / self._pixel_nm
        self._margin_px = int(MARGIN * max(self._shape) + 4 * sigma_px) + 3
        y_nm, x_nm = (
            (np.arange(-self._margin_px, size + self._margin_px) + 0.5 - size / 2) * self._pixel_nm
            for size in self._shape
        )
        pattern = _generate_pattern(rng, x_nm + 1j * y_nm[:, None], scene.size_nm, self._pixel_nm)
        self._photons = scene.autofluorescence * gaussian_filter(pattern, sigma_px)

    def compute_photons(self, drift_nm: complex) -> Floats:
        """Return the unbleached photons per pixel, with the sample displaced by `drift_nm` = x + iy."""
        photons = self._photons
        for axis, shift_nm in enumerate((drift_nm.imag, drift_nm.real)):
            photons = _resample_axis(photons, axis, self._margin_px - shift_nm / self._pixel_nm, self._shape[axis])
        return np.asarray(np.maximum(photons, 0))


def _generate_pattern(rng: Generator, points: Points, size_nm: tuple[float, float], pixel_nm: float) -> Floats:
    """Return the relative brightness at `points`, which are pixel centres in nm from the centre of the field."""

    def compute_coverage(depth_nm: Floats) -> Floats:  # the fraction of a pixel whose centre is `depth_nm` inside
        return np.clip(0.5 + depth_nm / pixel_nm, 0, 1)

    def compute_band_coverage(distance_nm: Floats, width_nm: float) -> Floats:
        return compute_coverage(distance_nm + width_nm / 2) - compute_coverage(distance_nm - width_nm / 2)

    normalized = (points.real / size_nm[0] + 1j * points.imag / size_nm[1]) / CELL_RADIUS
    outline = 1 + sum(
        rng.uniform(0.5, 1) * 0.25 / order * np.cos(order * np.angle(normalized) + rng.uniform(0, 2 * np.pi))
        for order in (2, 3, 5, 7)
    )
    radius_nm = CELL_RADIUS * min(size_nm)
    depth_nm = (outline - abs(normalized)) * radius_nm
    nucleus_depth_nm = (NUCLEUS_RADIUS - abs(normalized - (0.19 + 0.14j))) * radius_nm
    pattern = 1 - (1 - NUCLEUS_BRIGHTNESS) * compute_coverage(nucleus_depth_nm)

    for _ in range(round(2 * radius_nm / FIBRE_SPACING_NM) + 1):  # circular arcs of low curvature
        curvature_radius_nm = rng.uniform(2, 8) * radius_nm
        centre = (curvature_radius_nm + rng.uniform(-0.8, 0.8) * radius_nm) * np.exp(2j * np.pi * rng.random())
        distance_nm = abs(points - centre) - curvature_radius_nm
        pattern += rng.uniform(*FIBRE_BRIGHTNESS_RANGE) * compute_band_coverage(distance_nm, FIBRE_WIDTH_NM)

    inside = np.argwhere(depth_nm >= min(depth_nm.max(), 0))
    extent_px = int(VESICLE_RADIUS_RANGE_NM[1] / pixel_nm) + 2
    for row, column in rng.choice(inside, round(VESICLES_PER_UM2 * len(inside) * pixel_nm**2 / 1e6) + 1):
        box = np.s_[max(row - extent_px, 0) : row + extent_px + 1, max(column - extent_px, 0) : column + extent_px + 1]
        centre = points[row, column] + pixel_nm * complex(*rng.uniform(-0.5, 0.5, 2))
        coverage = compute_coverage(rng.uniform(*VESICLE_RADIUS_RANGE_NM) - abs(points[box] - centre))
        pattern[box] += rng.uniform(*VESICLE_BRIGHTNESS_RANGE) * coverage

    rim = RIM_BRIGHTNESS * compute_band_coverage(depth_nm - RIM_WIDTH_NM / 2, RIM_WIDTH_NM)
    return np.asarray(pattern * compute_coverage(depth_nm) + rim)


def _resample_axis(image: Floats, axis: int, start: float, count: int) -> Floats:
    """Return `count` samples along `axis` from the fractional index `start`, by cubic convolution (Keys, 1981)."""
    first, t = divmod(start, 1)
    weights = (-t * (1 - t) ** 2, 2 - t**2 * (5 - 3 * t), t * (1 + t * (4 - 3 * t)), -(t**2) * (1 - t))
    indices: NDArray[np.intp] = int(first) - 1 + np.arange(count + 3)
    samples = np.moveaxis(image.take(indices, axis, mode="clip"), axis, 0)
    resampled = sum(weight / 2 * samples[tap : tap + count] for tap, weight in enumerate(weights))
    return np.moveaxis(np.asarray(resampled), 0, axis)

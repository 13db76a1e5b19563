"""A z-stack of beads. It is read twice, to detect beads and to extract their boxes, and is never fully in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.detection.saturation import estimate_saturation_level
from streamloc.detection.scmos import correct_offset_and_gain
from streamloc.io.movies import Movie

Floats = NDArray[np.float64]
Images = NDArray[np.float32]

MIN_STACK_PLANES, MAX_STACK_PLANES = 7, 1001
SLAB_COUNT = 9
NEIGHBOUR_KERNEL = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32) / 4


@dataclass(frozen=True)
class StackStatistics:
    """Summary images of a stack, in photons per plane."""

    slabs: Images  # means over groups of consecutive planes
    mean: Images
    saturated_mask: NDArray[np.bool_]  # in any plane
    hot_mask: NDArray[np.bool_]
    noise_std: float  # of a background pixel in `mean`


@dataclass(frozen=True)
class BeadStack:
    name: str
    movie: Movie
    camera: Camera
    frames_per_step: int = 1

    def __post_init__(self) -> None:
        frame_count = len(self.movie)
        if frame_count % self.frames_per_step:
            raise InputError(
                f"{self.name} has {frame_count} frames, "
                f"which is not a multiple of --frames-per-step {self.frames_per_step}"
            )
        if len(self) < MIN_STACK_PLANES:
            raise InputError(
                f"{self.name} has too few planes: {len(self)}, but the minimum is {MIN_STACK_PLANES}. "
                "Step the focus through the beads, typically over 1,600 nm in steps of 20 nm"
            )
        if len(self) > MAX_STACK_PLANES:
            raise InputError(
                f"{self.name} has {len(self):,} planes, but the maximum is {MAX_STACK_PLANES:,}. Pass a z-stack of "
                "beads rather than a movie; if it has several frames at each z, add --frames-per-step"
            )

    def __len__(self) -> int:
        return len(self.movie) // self.frames_per_step

    def _iter_planes(self, max_adu: Images | None = None) -> Iterator[Images]:
        """Yield each plane in photons. If given, `max_adu` is updated in place with each pixel's maximum raw value."""
        for plane in range(len(self)):
            total = np.zeros(self.movie.shape, np.float32)
            for frame in range(plane * self.frames_per_step, (plane + 1) * self.frames_per_step):
                raw = self.movie.read(frame, frame + 1).pixels
                if max_adu is not None:
                    np.maximum(max_adu, raw[0], out=max_adu)
                total += correct_offset_and_gain(raw, self.camera, math.inf)[0]
            total -= self.frames_per_step * self.camera.offset
            yield total * np.float32(self.camera.photons_per_adu / self.frames_per_step)

    def compute_statistics(self) -> StackStatistics:
        slab_indices = np.arange(len(self)) * min(SLAB_COUNT, len(self)) // len(self)
        counts = np.bincount(slab_indices).astype(np.float32)
        slabs, max_adu = np.zeros((len(counts), *self.movie.shape), np.float32), np.zeros(self.movie.shape, np.float32)
        for slab, plane in zip(slab_indices, self._iter_planes(max_adu), strict=True):
            slabs[slab] += plane / counts[slab]
        mean, background = slabs.mean(axis=0), float(np.quantile(slabs[len(slabs) // 2], 0.25))
        neighbour_mean = _average_neighbours(mean)
        variance = (max(background, 0) * self.camera.excess_noise + self.camera.dark_variance) / len(self.movie)
        # The measured term includes the chip's fixed-pattern noise.
        noise = max(math.sqrt(variance), 1.33 * float(np.median(abs(mean - neighbour_mean))))
        # A diffraction-limited spot's peak is never three times as bright as its adjacent pixels.
        hot_mask = mean - neighbour_mean > 2 * np.maximum(neighbour_mean - background, 0) + 8 * noise
        for image in (*slabs, mean):
            image[hot_mask] = _average_neighbours(image)[hot_mask]
        max_adu[hot_mask] = 0
        saturation_adu = self.camera.saturation_adu
        return StackStatistics(
            slabs,
            mean,
            max_adu >= saturation_adu if saturation_adu else max_adu == estimate_saturation_level([max_adu], 0),
            hot_mask,
            noise,
        )

    def extract_boxes(self, xy: Floats, radius: int, hot_mask: NDArray[np.bool_]) -> Images:
        """Return boxes (beads, planes, channels, rows, columns) at `xy`, without hot pixels and cosmic rays."""
        centers = np.rint(xy).astype(int).reshape(-1, 2)
        offsets, (height, width) = np.arange(-radius, radius + 1), self.movie.shape
        rows = np.clip(centers[:, 1, None] + offsets, 0, height - 1)[:, :, None]
        columns = np.clip(centers[:, 0, None] + offsets, 0, width - 1)[:, None, :]
        boxes = np.stack([plane[rows, columns] for plane in self._iter_planes()], axis=1)
        for box, is_hot in zip(boxes, hot_mask[rows, columns], strict=True):
            box[:, is_hot] = _average_neighbours(box)[:, is_hot]
            padded = np.pad(box, ((1, 1), (0, 0), (0, 0)), mode="reflect")
            adjacent_max, neighbour_mean = np.maximum(padded[2:], padded[:-2]), _average_neighbours(box)
            photons = np.maximum(adjacent_max, 0)
            limit = photons + 10 * np.sqrt(photons * self.camera.excess_noise + self.camera.dark_variance + 1)
            is_cosmic_ray = (box - adjacent_max > limit) & (box > 1.5 * neighbour_mean)
            box[is_cosmic_ray] = ((padded[2:] + padded[:-2]) / 2)[is_cosmic_ray]
        return boxes.reshape(*xy.shape[:2], *boxes.shape[1:]).swapaxes(1, 2)


def _average_neighbours(images: Images) -> Images:
    """Return the mean of each pixel's four neighbours."""
    return np.asarray(ndimage.correlate(images, NEIGHBOUR_KERNEL, mode="mirror", axes=(-2, -1)))

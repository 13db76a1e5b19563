"""The interface of the steps that `localize_chunk` runs, and the parts of them that 2D and 3D share."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.backend import CpuBackend
from streamloc.backends.cpu.boxes import BoxExtractor
from streamloc.backends.cpu.emitter_columns import FRAME, Emitters, ParameterColumns
from streamloc.backends.interface import Backend
from streamloc.core.frames import Pixels, as_read_only
from streamloc.core.spots import Peaks
from streamloc.detection.dense_regions import find_dense_peaks
from streamloc.detection.peaks import build_peak_filter
from streamloc.detection.scmos import DOWNWEIGHT_BATCH_PIXELS, downweight_noisy_pixels
from streamloc.estimators import find_estimator
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.noise.model import Noise
from streamloc.psf.model import X, Y

JOINT_FIT_ROUNDS = 6
SPARSE_JOINT_FIT_ROUNDS = 3  # resolves three emitters; larger overlaps are rare in a sparse sample
# A spot between pixel centres scores lower in the scan, so the full threshold is applied to its fit instead.
SCAN_THRESHOLD_FRACTION = 0.9


class Stamps(NamedTuple):
    """The expected image of each emitter. Both arrays have the shape (emitters, views, rows, columns)."""

    photons: NDArray[np.float32]
    indices: NDArray[np.intp]  # of the pixels in the flattened frame


class Strategy[Initial](ABC):
    """The steps for one chunk of `pixels`, whose offset and gain maps are already applied.

    `Initial` is what `initialize` passes to `fit`.
    """

    scan_efficiency: float  # significance of a spot in the detection filter ÷ its significance in a fit
    min_resolved_skewness: float  # a tile with many peaks and a lower skewness is too dense to fit
    single_box_size: int  # of the first fit of each spot

    def __init__(self, pixels: Pixels, scene: Scene, settings: Settings, backend: Backend | None = None) -> None:
        self.pixels, self.scene, self.settings = as_read_only(pixels), scene, settings
        self.backend = backend or CpuBackend()
        self.background = scene.background.fit_frames(self.pixels)
        self.estimator = find_estimator(settings.method)
        self.fit_noise: Noise = scene.exact_noise if scene.exact_noise and settings.method == "mle" else scene.noise
        self.round_count = SPARSE_JOINT_FIT_ROUNDS if scene.is_sparse else JOINT_FIT_ROUNDS

    def detect(self) -> tuple[Peaks, Peaks]:
        """Return the peaks to fit, and the peaks in regions that are too dense to fit."""
        if self.scene.box_size > min(self.pixels.shape[1:]):
            return np.empty((0, 3), np.int32), np.empty((0, 3), np.int32)
        if self.scene.extra_variance is None:
            return self._detect_batch(slice(None))
        batch_size = max(DOWNWEIGHT_BATCH_PIXELS // self.pixels[0].size, 1)
        batches = [
            [
                peaks + np.array([start, 0, 0], np.int32)
                for peaks in self._detect_batch(slice(start, start + batch_size))
            ]
            for start in range(0, len(self.pixels), batch_size)
        ]
        peaks, dense_peaks = map(np.concatenate, zip(*batches, strict=True))
        return peaks, dense_peaks

    @abstractmethod
    def initialize(self, peaks: Peaks) -> Initial:
        """Return the starting points of the fits at `peaks`."""

    @abstractmethod
    def fit(self, initial: Initial) -> Emitters:
        """Fit one emitter per starting point, and set its provisional `STATUS`."""

    @abstractmethod
    def resolve_overlaps(self, emitters: Emitters) -> Emitters:
        """Fit overlapping `emitters` jointly, adding and removing some. Return the new array, in any order."""

    @abstractmethod
    def refine(self, emitters: Emitters) -> None:
        """Refit, in place, the emitters that their box was too small for."""

    @abstractmethod
    def classify(self, emitters: Emitters) -> None:
        """Set the final `STATUS` of `emitters`."""

    @abstractmethod
    def widen_precisions(self, emitters: Emitters) -> None:
        """Add, in place, the errors that the fit's variances omit: model errors and unresolved neighbours."""

    @abstractmethod
    def build_columns(self, columns: NDArray[np.float32], rows: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        """Return the table columns that depend on the PSF model, for `rows` of the transposed emitters `columns`."""

    @abstractmethod
    def render(self, emitters: Emitters) -> Stamps:
        """Return the expected image of each of `emitters`."""

    def build_extractor(self, box_size: int) -> BoxExtractor:
        scene, camera = self.scene, self.scene.camera
        return BoxExtractor(
            self.pixels,
            self.background,
            box_size,
            camera.offset,
            camera.photons_per_adu,
            scene.saturation_adu,
            scene.extra_variance,
        )

    def _detect_batch(self, frames: slice) -> tuple[Peaks, Peaks]:
        scene, threshold = self.scene, SCAN_THRESHOLD_FRACTION * self.settings.threshold * self.scan_efficiency
        pixels = downweight_noisy_pixels(self.pixels[frames], scene.camera, scene.extra_variance, reuse=True)
        taps, cutoff = build_peak_filter(scene.camera, scene.noise, scene.sigma, scene.box_size, threshold)
        peaks = self.backend.find_peaks(
            pixels, self.background._replace(stencils=self.background.stencils[frames]), taps, cutoff
        )
        is_dense = find_dense_peaks(pixels, peaks, scene.sigma, self.min_resolved_skewness)
        return (peaks[~is_dense], peaks[is_dense]) if is_dense.any() else (peaks, peaks[:0])


def place_boxes(
    emitters: Emitters, columns: ParameterColumns, box_size: int, shape: tuple[int, ...]
) -> tuple[Peaks, NDArray[np.float32]]:
    """Return the centres of boxes around `emitters` in frames of `shape`, and their parameters within those boxes."""
    box_centres = np.ascontiguousarray(emitters[:, [FRAME, Y, X]], np.int32)
    box_centres[:, 1:] = box_centres[:, 1:].clip(box_size // 2, np.subtract(shape[1:], box_size // 2 + 1))
    parameters = emitters[:, columns.parameters]
    parameters[:, [Y, X]] -= box_centres[:, 1:] - box_size // 2
    return box_centres, parameters


def get_box_indices(box_centres: Peaks, box_size: int, width: int) -> NDArray[np.intp]:
    """Return the indices of each box's pixels in a flattened frame of `width` columns."""
    offsets = np.arange(box_size) - box_size // 2
    return np.asarray(
        (box_centres[:, 1, None, None] + offsets[:, None]) * width + box_centres[:, 2, None, None] + offsets
    )

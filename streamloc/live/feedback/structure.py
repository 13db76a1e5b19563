"""Estimate the sample's bead positions and labelled area from the spots of earlier frames."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.float32]  # rows of (x, y) in nm

BEAD_CELL_NM = 100.0
BEAD_SAMPLE_LIMITS = (8, 32)  # sampled frames: the minimum to identify a bead, and the maximum retained
MIN_BEAD_FRACTION = 0.75  # of the sampled frames
AREA_CELL_NM = 700.0  # about the distance within which two spots overlap
AREA_MEMORY_SPOTS, SHORT_MEMORY_SPOTS = 20_000, 500  # decay constants of the area's statistics
PRIOR_COINCIDENCES = 3.0  # pseudo-count for a uniform distribution, which damps the noise of the first spots


class BeadDetector:
    """Classifies a grid cell as a bead if it has a spot nearby in `MIN_BEAD_FRACTION` of the sampled frames.

    The localizer confirms a fiducial that appears, or jumps, only after a thousand frames. A laser needs it in seconds.
    """

    def __init__(self, size_nm: tuple[float, float], pixel_nm: float) -> None:
        self._cell_nm = max(BEAD_CELL_NM, pixel_nm)
        # For each cell, the number of sampled frames with a spot in its 3 × 3 neighbourhood.
        self._hit_counts = np.zeros([int(extent_nm / self._cell_nm) + 3 for extent_nm in size_nm], np.uint8)
        self._sampled_cells: deque[NDArray[np.intp]] = deque()  # the cells that each sampled frame incremented

    @property
    def is_ready(self) -> bool:
        return len(self._sampled_cells) >= BEAD_SAMPLE_LIMITS[0]

    def add_frame(self, positions: Positions) -> None:
        """Sample one frame's spots. Empty frames are ignored, so that beads persist through a loss of focus."""
        if len(positions):
            x, y = self._compute_cell_indices(positions)
            offsets, hit_counts = np.arange(-1, 2), self._hit_counts.reshape(-1)
            cells = (x[:, None, None] + offsets[:, None]) * self._hit_counts.shape[1] + y[:, None, None] + offsets
            hit_counts[cells] += 1  # a repeated index is incremented only once
            self._sampled_cells.append(cells)
            if len(self._sampled_cells) > BEAD_SAMPLE_LIMITS[1]:
                hit_counts[self._sampled_cells.popleft()] -= 1

    def find_beads(self, positions: Positions) -> NDArray[np.bool_]:
        """Return a mask of the `positions` that are beads."""
        x, y = self._compute_cell_indices(positions)
        return np.asarray(
            self._hit_counts[x, y] >= MIN_BEAD_FRACTION * max(len(self._sampled_cells), BEAD_SAMPLE_LIMITS[0])
        )

    def _compute_cell_indices(self, positions: Positions) -> NDArray[np.intp]:
        return np.clip((positions / self._cell_nm).astype(np.intp) + 1, 1, np.array(self._hit_counts.shape) - 2).T


class LabelledAreaEstimator:
    """Estimates the area over which uniformly distributed emitters would have the observed coincidence rate.

    That is the cell area divided by the probability that two emitters are in the same cell. The two spots of a pair
    come from different windows, so the probability depends neither on the density nor on the merging of spots.
    """

    def __init__(self, size_nm: tuple[float, float]) -> None:
        self._shape = np.array([max(round(extent_nm / AREA_CELL_NM), 1) for extent_nm in size_nm])
        self._cell_nm = np.array(size_nm) / self._shape
        self._counts = np.zeros(self._shape.prod())
        # The previous window's spots are counted one window late, since many of those emitters are still on.
        self._pending_cells = np.empty(0, np.intp)
        self._coincidence_count, self._pair_count = 0.0, 0.0

    @property
    def area_um2(self) -> float:
        probability = (self._coincidence_count + PRIOR_COINCIDENCES) / (
            self._pair_count + PRIOR_COINCIDENCES * len(self._counts)
        )
        return float(self._cell_nm.prod() / 1e6 / max(probability, 1 / len(self._counts)))

    def add(self, positions: Positions, short_memory: bool) -> None:
        cells = np.ravel_multi_index(
            tuple((positions / self._cell_nm).astype(np.intp).T), tuple(self._shape), mode="clip"
        )
        decay = math.exp(-len(cells) / (SHORT_MEMORY_SPOTS if short_memory else AREA_MEMORY_SPOTS))
        self._coincidence_count = decay * self._coincidence_count + self._counts[cells].sum()
        self._pair_count = decay * self._pair_count + len(cells) * self._counts.sum()
        self._counts *= decay
        np.add.at(self._counts, self._pending_cells, 1)
        self._pending_cells = np.asarray(cells)

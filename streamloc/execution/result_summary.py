"""A chunk's result without pixels and rejected spots, which is cheap to transfer from a cluster."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from streamloc.core.camera import Camera
from streamloc.core.localizations import Localizations
from streamloc.core.spots import SpotStatus
from streamloc.localization.result import ChunkResult

if TYPE_CHECKING:
    from streamloc.analysis.health import Statistics


@dataclass(frozen=True)
class ChunkSummary:
    frame_count: int
    localizations: Localizations
    psf_sigma_nm: float
    box_size: int
    status_counts: NDArray[np.intp]  # indexed by `SpotStatus`
    statistics: Statistics

    @classmethod
    def from_result(cls, result: ChunkResult, camera: Camera, detailed: bool) -> Self:
        """Summarize `result`. `statistics` is empty unless `detailed`."""
        status_counts = np.bincount(result.spots.status, minlength=len(SpotStatus))
        statistics: Statistics = {}
        if detailed:
            # Imported lazily, because it loads pyarrow.
            from streamloc.execution.frame_statistics import compute_frame_statistics

            statistics = compute_frame_statistics(result, camera)
        return cls(
            len(result.chunk), result.localizations, result.psf_sigma_nm, result.box_size, status_counts, statistics
        )

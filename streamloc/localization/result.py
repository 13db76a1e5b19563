"""The result of localizing a chunk of frames."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import FrameChunk
from streamloc.core.localizations import Localizations
from streamloc.core.spots import Spots, SpotStatus


@dataclass(frozen=True)
class ChunkResult:
    chunk: FrameChunk
    localizations: Localizations
    spots: Spots
    psf_sigma_nm: float  # this and `box_size` are the values used for this chunk
    box_size: int

    def get_status_counts(self, mask: NDArray[np.bool_] | slice = slice(None)) -> NDArray[np.intp]:
        """Return the counts of the spots in `mask`, by default all, with shape (frame count, len(SpotStatus))."""
        flat_indices = (self.spots.frame - self.chunk.first_frame) * len(SpotStatus) + self.spots.status
        return np.bincount(flat_indices[mask], minlength=len(self.chunk) * len(SpotStatus)).reshape(-1, len(SpotStatus))

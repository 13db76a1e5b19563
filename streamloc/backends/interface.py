"""The three entry points through which localization runs its expensive steps."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.background_maps import BackgroundMaps
from streamloc.backends.cpu.boxes import BoxExtractor, BoxSource
from streamloc.backends.cpu.joint_fit import Fits, InitialParameters, JointFit
from streamloc.backends.cpu.measure import MeasureTask, SpotLocator
from streamloc.backends.cpu.peak_scan import Cutoff
from streamloc.backends.cpu.task import Blocks
from streamloc.core.frames import Pixels
from streamloc.core.spots import Peaks


class Backend(Protocol):
    """A spot's result must not depend on the other spots of a call, so that the chunk size cannot change a table."""

    def find_peaks(
        self, pixels: Pixels, background: BackgroundMaps, taps: NDArray[np.float32], cutoff: Cutoff
    ) -> Peaks:
        """Return the significant local maxima of the filtered `pixels` − `background`, sorted by frame, row and column.

        The filter is the Gaussian of `taps` minus the mean over its box, which must fit into a frame.
        """

    def measure(
        self, task: MeasureTask, extractor: BoxExtractor, box_centres: Peaks, locate_spots: SpotLocator | None = None
    ) -> Blocks:
        """Estimate one emitter in the box around each of `box_centres`, and return the result blocks.

        If `locate_spots` is given, it supplies the positions and precisions.
        """

    def fit_jointly(self, task: JointFit, initial: InitialParameters, box_source: BoxSource) -> Fits:
        """Fit each group of `initial` in its box from `box_source`, and return one row per group, in the same order."""

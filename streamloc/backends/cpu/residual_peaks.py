"""The part of the residual search that depends on whether the PSF's image changes with z."""

from typing import NamedTuple, Protocol

from streamloc.backends.cpu.residuals import Residuals
from streamloc.simd import Lanes, Slots, kernel_protocol, splat


@kernel_protocol
class ResidualMatcher(Protocol):
    def compute_residual_excess_at(self, residuals: Residuals, x: Lanes, y: Lanes) -> Lanes:
        """Return the z-score of the squared residuals around (`x`, `y`), or 0 if it is not needed.

        In 3D a change of z can absorb the elongation of an overlap, so elongation alone does not detect it.
        """

    def match_residual_peak(self, residuals: Residuals, scores: Slots, peak: Slots) -> None:
        """Replace the round-spot parameters in `peak` by those of the best template, if there are templates.

        `scores[0]` is the peak's squared significance. It is set to 0 if the peak matches a hot pixel.
        """


class NoTemplates(NamedTuple):
    """Used in 2D, where all emitters have the same shape."""

    placeholder: int = 0  # see `kernel_protocol`

    def compute_residual_excess_at(self, residuals: Residuals, x: Lanes, y: Lanes) -> Lanes:
        return splat(residuals.slope, 0.0)

    def match_residual_peak(self, residuals: Residuals, scores: Slots, peak: Slots) -> None:
        pass

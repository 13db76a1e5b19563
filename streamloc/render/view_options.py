"""A viewer's filter options, and the logarithmic scales on which columns are quantized, counted and filtered."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from streamloc.core.localizations import Localizations
from streamloc.core.model import Model

CODE_COUNT = 256  # code 0 represents a missing value
OUTLIER_FRACTION = 2e-4  # this fraction at each end of a histogram is merged into the outermost bin


class LogScale(NamedTuple):
    """Quantize values from `low` to `high` into 255 logarithmically spaced bins, so that a value fits in one byte."""

    low: float
    high: float

    def to_position(self, values: ArrayLike) -> NDArray[np.float32]:
        """Return the continuous position of `values` on the scale. Code k covers the positions from k to k + 1."""
        codes_per_log = np.float32((CODE_COUNT - 1) / math.log(self.high / self.low))
        return np.asarray(np.log(np.clip(values, self.low, self.high) / np.float32(self.low)) * codes_per_log + 1)

    def encode(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        return np.fmin(np.fmax(self.to_position(values), 0), CODE_COUNT - 1).astype(np.uint8)

    def to_value(self, position: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(
            self.low * np.power(self.high / self.low, (np.asarray(position, float) - 1) / (CODE_COUNT - 1))
        )

    def build_histogram(self, counts: NDArray[np.int64]) -> dict[str, list[float]]:
        """Return the edges and counts of the occupied range of the scale, given the `counts` per code."""
        cumulative = np.r_[0, counts[1:].cumsum()]  # at each edge
        if not cumulative[-1]:
            return {"edges": [], "counts": []}
        first, last = np.searchsorted(
            cumulative, [OUTLIER_FRACTION * cumulative[-1], (1 - OUTLIER_FRACTION) * cumulative[-1]]
        )
        bin_counts = np.diff(np.r_[0, cumulative[first:last], cumulative[-1]])
        return {"edges": self.to_value(np.arange(first, last + 2)).tolist(), "counts": bin_counts.tolist()}


SCALES = {
    "photons": LogScale(10, 1e6),
    "background": LogScale(0.1, 1e5),
    "sigma_nm": LogScale(20, 1000),
    "precision_nm": LogScale(0.2, 200),
    "z_precision_nm": LogScale(0.5, 500),
}


class ViewOptions(Model):
    """Which rows of a run to show or export, and whether to correct their drift. Limits are inclusive."""

    drift: bool = Field(default=True, description="Measure and correct the sample's drift")
    merged: bool = Field(default=False, description="Merge a molecule's rows in consecutive frames, before filtering")
    remove_fiducials: bool = Field(
        default=False, description="Leave beads out of tables and images, after drift correction has used them"
    )
    photons_min: float | None = Field(default=None, description="Lowest photon count to keep")
    photons_max: float | None = Field(default=None, description="Highest photon count to keep")
    background_min: float | None = Field(default=None, description="Lowest background per pixel to keep")
    background_max: float | None = Field(default=None, description="Highest background per pixel to keep")
    sigma_nm_min: float | None = Field(default=None, description="Lowest spot width to keep")
    sigma_nm_max: float | None = Field(default=None, description="Highest spot width to keep")
    precision_nm_min: float | None = Field(default=None, description="Lowest precision in x and y to keep")
    precision_nm_max: float | None = Field(default=None, description="Highest precision in x and y to keep")
    z_precision_nm_min: float | None = Field(default=None, description="Lowest precision in z to keep")
    z_precision_nm_max: float | None = Field(default=None, description="Highest precision in z to keep")
    z_nm_min: float | None = Field(default=None, description="Lowest z to keep")
    z_nm_max: float | None = Field(default=None, description="Highest z to keep")

    def get_filter_ranges(self) -> dict[str, tuple[float, float]]:
        """Return (minimum, maximum) for each column that has a limit."""
        limits = {name: (getattr(self, f"{name}_min"), getattr(self, f"{name}_max")) for name in (*SCALES, "z_nm")}
        return {
            name: (-math.inf if low is None else low, math.inf if high is None else high)
            for name, (low, high) in limits.items()
            if (low, high) != (None, None)
        }

    def build_code_mask(self) -> NDArray[np.bool_]:
        """Return a mask of shape (scales, codes) that is True for the codes that pass the filters."""
        mask, centres = np.ones((len(SCALES), CODE_COUNT), bool), np.arange(CODE_COUNT) + 0.5
        for name, limits in self.get_filter_ranges().items():
            if name in SCALES:
                low, high = SCALES[name].to_position(limits)
                mask[list(SCALES).index(name)] = (low <= centres) & (centres <= high)
        return mask

    def get_z_range(self) -> tuple[float, float]:
        return self.get_filter_ranges().get("z_nm", (-math.inf, math.inf))

    def filter_table(self, table: Localizations) -> Localizations:
        """Return the rows within the limits. As in rendering, z limits do not filter a 2D table."""
        masks = [
            (low <= table[name]) & (table[name] <= high)
            for name, (low, high) in self.get_filter_ranges().items()
            if name in table
        ]
        return table[np.flatnonzero(np.all(masks, axis=0))] if masks else table

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        for name, (low, high) in self.get_filter_ranges().items():
            if low > high:
                raise ValueError(f"{name}_min ({low:g}) must not exceed {name}_max ({high:g})")
        return self

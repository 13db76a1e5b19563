"""The distribution of a run's localizations in z, estimated from a bounded sample."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamloc.core.localizations import Localizations
from streamloc.render.raster import ShiftFunction, get_zero_shift
from streamloc.render.view_options import OUTLIER_FRACTION

MAX_SAMPLE_ROWS = 1 << 15
COLOUR_CLIP_FRACTION = 0.02  # this fraction at each end is clipped to the end of the colour scale
MAX_BINS = 128


@dataclass(frozen=True)
class ZDistribution:
    """An immutable sample: `rows` holds the frame and uncorrected z of every `stride`th of `row_count` rows."""

    rows: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 2)))
    stride: int = 1
    row_count: int = 0

    def __bool__(self) -> bool:
        return self.row_count > 0

    def merge_table(self, table: Localizations) -> Self:
        if "z_nm" not in table:
            return self
        sampled = slice(-self.row_count % self.stride, None, self.stride)
        rows, stride = np.r_[self.rows, np.c_[table["frame"][sampled], table["z_nm"][sampled]]], self.stride
        while len(rows) > MAX_SAMPLE_ROWS:
            rows, stride = rows[::2], 2 * stride
        return type(self)(rows, stride, self.row_count + len(table))

    def compute_span_nm(
        self, shift: ShiftFunction = get_zero_shift, tail_fraction: float = COLOUR_CLIP_FRACTION
    ) -> tuple[float, float]:
        """Return the rounded, drift-corrected z range that excludes `tail_fraction` of the rows at each end."""
        return _compute_rounded_span(self._compute_corrected_z(shift), tail_fraction)

    def build_histogram(self, shift: ShiftFunction = get_zero_shift) -> dict[str, list[float]]:
        if not self.row_count:
            return {"edges": [], "counts": []}
        span = _compute_rounded_span(z := self._compute_corrected_z(shift), OUTLIER_FRACTION)
        step = next(
            candidate for candidate in (1, 2, 5, 10, 20, 50, 100, math.inf) if candidate * MAX_BINS >= span[1] - span[0]
        )
        bin_count = MAX_BINS if math.isinf(step) else round((span[1] - span[0]) / step)
        counts, edges = np.histogram(z.clip(*span), bin_count, span)
        return {"edges": edges.tolist(), "counts": (counts * self.stride).tolist()}

    def _compute_corrected_z(self, shift: ShiftFunction) -> NDArray[np.float64]:
        return np.asarray(self.rows[:, 1] - shift(self.rows[:, 0])[:, 2:].sum(axis=1))


def _compute_rounded_span(z_nm: NDArray[np.float64], tail_fraction: float) -> tuple[float, float]:
    low, high = np.quantile(z_nm, [tail_fraction, 1 - tail_fraction]) if len(z_nm) else (0, 0)
    step = 50.0 if high - low > 300 else 10.0
    low, high = step * math.floor(low / step), step * math.ceil(high / step)
    return (low, high) if high > low else (low - step, high + step)

"""The drift of a run as a piecewise linear curve."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.analysis.tables import AXES
from streamloc.core.localizations import Localizations, TableLike, as_localizations

MAX_KNOTS = 4096
MAX_STILL_ERROR_NM = 20.0  # a larger error does not show that the sample is still

DriftSource = Literal["auto", "fiducials", "image"]
MeasuredSource = Literal["fiducials", "image"]


@dataclass(frozen=True)
class Drift:
    """Shifts at knot `frames`, interpolated linearly between knots and constant outside them. The default is zero."""

    frames: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))
    shifts_nm: NDArray[np.float64] = field(default_factory=lambda: np.zeros((1, 2)))  # x, y and, in 3D, z
    error_nm: float | None = (
        None  # upper estimate of the RMS error in x and y; None if their drift could not be measured
    )
    beads: int = 0  # number of beads that contributed
    jumps: tuple[int, ...] = ()  # the first frame after each jump
    lost: tuple[tuple[int, int], ...] = ()  # (first, last) frame of each range that matched no earlier frames
    z_error_nm: float | None = None
    source: MeasuredSource = "image"  # what x and y were estimated from
    disagreement_nm: float | None = None  # range of the difference between both sources; None unless both measured
    z_source: MeasuredSource = "image"
    z_disagreement_nm: float | None = None

    @property
    def applied(self) -> bool:
        return bool(self.shifts_nm.any())

    @property
    def is_complete(self) -> bool:
        """Whether the drift was measured along every axis and in every frame."""
        has_z = self.shifts_nm.shape[1] > 2
        return self.error_nm is not None and not (has_z and self.z_error_nm is None) and not self.lost

    def at(self, frames: ArrayLike) -> NDArray[np.float64]:
        """Return the shift in nm at `frames`, relative to the first frame, with a last axis of (x, y) or (x, y, z)."""
        return np.stack([np.interp(np.asarray(frames), self.frames, shifts) for shifts in self.shifts_nm.T], axis=-1)

    def apply(self, table: TableLike) -> Localizations:
        """Return `table` with the drift subtracted. `table` is not modified, and shares its other columns."""
        table = as_localizations(table)
        if not self.applied:
            return table
        shifts = zip(AXES, self.at(table.middle_frames).T, strict=False)
        return Localizations(table.columns | {name: table[name] - shift for name, shift in shifts if name in table})

    def select_axes(self, is_selected: Sequence[bool]) -> Drift:
        """Return a copy with zero shifts along each axis that is not selected. The error includes what that omits.

        If nothing is selected and the error exceeds MAX_STILL_ERROR_NM, the drift counts as not measured.
        """
        omitted_variance = self.shifts_nm.var(axis=0) @ np.logical_not(is_selected)
        error_nm = self.error_nm and float(np.sqrt(self.error_nm**2 + omitted_variance))
        if not any(is_selected) and (error_nm or 0) > MAX_STILL_ERROR_NM:
            return Drift(shifts_nm=0 * self.shifts_nm[:1], source=self.source)
        return replace(self, shifts_nm=np.where(is_selected, self.shifts_nm, 0), error_nm=error_nm)

    def merge_z_drift(self, z_drift: Drift) -> Drift:
        """Return this lateral drift with `z_drift`, whose only axis is z, as a third axis."""
        frames = np.union1d(self.frames, z_drift.frames)
        jumps = tuple(sorted({*self.jumps, *z_drift.jumps}))
        shifts = np.c_[self.at(frames), z_drift.at(frames)]
        return replace(
            self,
            frames=frames,
            shifts_nm=shifts,
            beads=self.beads or z_drift.beads,
            jumps=jumps,
            z_error_nm=z_drift.error_nm,
            z_source=z_drift.source,
            z_disagreement_nm=z_drift.disagreement_nm,
        )

    def __str__(self) -> str:
        clauses = [self._describe_axes(slice(0, 2), self.error_nm, self.source, self.disagreement_nm)]
        if self.shifts_nm.shape[1] > 2 and (self.applied or (self.error_nm is None) != (self.z_error_nm is None)):
            clauses = [
                f"in x and y, {clauses[0]}",
                f"in z, {self._describe_axes(slice(2, 3), self.z_error_nm, self.z_source, self.z_disagreement_nm)}",
            ]
        if self.jumps:
            clauses.append(
                f"the sample jumped at frame {_format_truncated_list([f'{frame:,}' for frame in self.jumps])}"
            )
        if self.lost:
            spans = _format_truncated_list([f"{first:,} to {last:,}" for first, last in self.lost])
            cause = "have no bead" if self.source == "fiducials" else "match nothing before them"
            clauses.append(f"frames {spans} {cause}, so they and later ones may be misplaced")
        return "; ".join(clauses)

    def _describe_axes(
        self, axes: slice, error_nm: float | None, source: MeasuredSource, disagreement_nm: float | None
    ) -> str:
        if error_nm is None and source == "fiducials":
            return "not corrected: no beads that stay on and agree with each other, to measure it from"
        if error_nm is None:
            return "not corrected: too few localizations or too little structure to measure it"
        used, other = "the image", "the beads differ"
        if source == "fiducials":
            used, other = f"{self.beads} bead{'s' * (self.beads > 1)}", "the image differs"
        basis = f"to within {max(error_nm, 0.1):.1f} nm, from {used}"
        basis += "" if disagreement_nm is None else f" ({other} by {disagreement_nm:.1f} nm)"
        if not self.shifts_nm[:, axes].any():
            return f"none that is significant, so none was corrected; measured {basis}"
        return f"corrected, up to {np.linalg.norm(self.shifts_nm[:, axes], axis=1).max():.1f} nm, {basis}"


def decimate_knots[Knot: (NDArray[np.float64], tuple[float, float, float])](
    knots: list[Knot], jumps: list[int]
) -> list[Knot]:
    """Return every second knot if there are over MAX_KNOTS, keeping those on both sides of each of `jumps`.

    The first element of a knot is its frame.
    """
    if len(knots) <= MAX_KNOTS + 2 * len(jumps):
        return knots
    jump_frames = {frame - offset for frame in jumps for offset in (0, 1)}
    return [knot for k, knot in enumerate(knots) if k % 2 == 0 or knot[0] in jump_frames]


def estimate_online_error(knots: NDArray[np.float64], first_frame: int, jumps: list[int], min_error_nm: float) -> float:
    """Return the RMS error of an online estimate. `knots` has rows of (frame, a shift per axis, error of the match).

    Besides the error of each match, it has the knots' scatter and the motion before the first knot, which is not seen.
    """
    frames, shifts = knots[:, 0], knots[:, 1:-1]
    steps = np.diff(shifts, axis=0)[~np.isin(frames[1:], jumps)]
    scatter_variance = (np.diff(steps, axis=0) ** 2).sum() / max(len(steps) - 1, 1) / 4
    early_steps = steps[:4]
    unseen_nm = (
        np.linalg.norm(early_steps.sum(axis=0))
        * (frames[0] - first_frame)
        / max(frames[len(early_steps)] - frames[0], 1)
    )
    return float(np.sqrt(np.median(knots[:, -1]) ** 2 + scatter_variance + unseen_nm**2 + min_error_nm**2))


def _format_truncated_list(items: list[str]) -> str:
    return ", ".join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")

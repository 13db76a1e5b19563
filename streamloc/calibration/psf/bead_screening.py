"""Select the beads to average, and record why each of the others is rejected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from streamloc.calibration.psf.bead_detection import BeadSpots
from streamloc.calibration.psf.stack import Floats
from streamloc.core.errors import InputError

MAX_BEADS = 48  # more would take longer without a useful reduction in noise
MIN_BRIGHTNESS_RATIO, AGGREGATE_BRIGHTNESS_RATIO = 0.15, 1.6  # relative to the third brightest bead, and to the median
MAX_NEIGHBOUR_DISTANCE_FRACTION = 0.6  # a bead's usable radius, as a fraction of the distance to its nearest neighbour
MAX_OVERHANG_FRACTION = 0.3  # fraction of a box's radius that may lie outside the frame


class BeadRejection(Enum):
    """Why a bead is rejected: (description, advice to give if no bead is usable and this is the commonest reason)."""

    CONSTANT_IN_Z = "does not change with z", "Check that the focus moved between planes; if it did, use more light"
    UNPAIRED = "seen in one half only", "Bring more beads into the middle of the field"
    SATURATED = "saturated", "Lower the laser power or the exposure time"
    FAINT = "faint", "Clean the coverslip, or use brighter beads"
    BORDER = "at the border", "Move the beads to the middle, or record a larger region"
    CROWDED = "close to another", "Dilute the beads; for a PSF with two lobes, pass --model double-helix"
    AGGREGATE = "too bright for one bead", "Sonicate the beads"
    BLINKING = "blinks", "Let the beads settle on the coverslip"
    SHAPE_OUTLIER = "unlike the rest", "Sonicate the beads, and let them settle on the coverslip"
    OVER_LIMIT = "not needed", ""

    def __str__(self) -> str:
        return self.value[0]


@dataclass(eq=False)
class Bead:
    """A bead with one spot per channel: two for biplane, otherwise one."""

    stack_index: int
    xy: Floats  # (channels, 2), in pixels; (0, 0) is the centre of the first pixel
    brightness: float
    bounds: Floats  # each channel's minimum and maximum (x, y)
    rejection: BeadRejection | None = None
    neighbours: list[Floats] = field(default_factory=list)  # per channel: rows of (dx, dy, relative brightness)
    z_nm: float = 0.0  # stage z at which the bead is in focus, relative to the mean over beads
    relative_residual: float = 0.0  # RMS difference from the average beyond noise, relative to the average
    z_errors: Floats = field(default_factory=lambda: np.zeros((0, 2)))  # rows of (stage z, fitted z error), in nm

    @property
    def border_distance(self) -> int:
        """Distance to the nearest border, in pixels."""
        return round(float(min((self.xy - self.bounds[:, 0]).min(), (self.bounds[:, 1] - self.xy).min())))

    @property
    def neighbour_distance(self) -> float:
        """Distance in pixels to the nearest neighbour whose relative brightness exceeds `MIN_BRIGHTNESS_RATIO`."""
        others = np.concatenate(self.neighbours)
        return float(np.hypot(*others[others[:, 2] > MIN_BRIGHTNESS_RATIO, :2].T).min(initial=np.inf))


def build_beads(
    stack_index: int, spots: BeadSpots, groups: Sequence[NDArray[np.intp]], bounds: Floats, neighbour_radius: float
) -> list[Bead]:
    """Return a bead for each group of spot indices, with its neighbours within `neighbour_radius` pixels."""
    beads = []
    for group in groups:
        bead = Bead(stack_index, spots.xy[group], float(spots.heights[group].sum()), bounds)
        beads.append(bead)
        if not spots.varies_with_z[group].any():
            bead.rejection = BeadRejection.CONSTANT_IN_Z
        elif len(group) < len(bounds):
            bead.rejection = BeadRejection.UNPAIRED
        elif spots.saturated[group].any():
            bead.rejection = BeadRejection.SATURATED
        else:
            for spot in group:
                offsets = spots.xy - spots.xy[spot]
                is_neighbour = spots.varies_with_z & (abs(offsets).max(axis=1) < neighbour_radius) & offsets.any(axis=1)
                bead.neighbours.append(np.c_[offsets[is_neighbour], spots.heights[is_neighbour] / spots.heights[spot]])
    return beads


def select_valid_beads(beads: Sequence[Bead]) -> list[Bead]:
    """Return the beads without a `rejection`. Raise `InputError`, with advice, if there are none."""
    if valid := [bead for bead in beads if not bead.rejection]:
        return valid
    most_common = Counter(
        bead.rejection for bead in beads if bead.rejection not in (BeadRejection.FAINT, BeadRejection.OVER_LIMIT)
    ).most_common(1)
    advice = (most_common[0][0] or BeadRejection.FAINT).value[1]
    raise InputError(f"no bead can be used ({format_rejection_counts(beads)}). {advice}")


def format_rejection_counts(beads: Sequence[Bead]) -> str:
    counts = Counter(bead.rejection for bead in beads if bead.rejection)
    return ", ".join(f"{rejection}: {count}" for rejection, count in counts.most_common())


def screen_beads(beads: Sequence[Bead], min_separation: float, min_radius: int, max_radius: int) -> int:
    """Set the rejections that depend only on position and brightness, and return the box radius, all in pixels."""
    brightnesses = sorted(
        (bead.brightness for bead in beads if bead.rejection is not BeadRejection.CONSTANT_IN_Z), reverse=True
    )
    for bead in select_valid_beads(beads):
        if bead.brightness < MIN_BRIGHTNESS_RATIO * brightnesses[min(2, (len(brightnesses) - 1) // 2)]:
            bead.rejection = BeadRejection.FAINT
        elif bead.border_distance < min_radius:
            bead.rejection = BeadRejection.BORDER
        elif bead.neighbour_distance < min_separation:
            bead.rejection = BeadRejection.CROWDED
    usable_radii = np.sort(
        [
            min(bead.border_distance, max(MAX_NEIGHBOUR_DISTANCE_FRACTION * bead.neighbour_distance, min_radius))
            for bead in select_valid_beads(beads)
        ]
    )
    radius = int(min(max_radius, usable_radii[3 * len(usable_radii) // 4]))
    log_brightness = np.log([bead.brightness for bead in select_valid_beads(beads)])
    median = np.quantile(log_brightness, 0.5, method="higher")
    limit = median + max(np.log(AGGREGATE_BRIGHTNESS_RATIO), 4 * float(np.median(abs(log_brightness - median))))
    for bead in select_valid_beads(beads):
        if bead.border_distance < (1 - MAX_OVERHANG_FRACTION) * radius:
            bead.rejection = BeadRejection.BORDER
        elif np.log(bead.brightness) > limit:
            bead.rejection = BeadRejection.AGGREGATE
    for bead in sorted(select_valid_beads(beads), key=lambda bead: (-bead.neighbour_distance, -bead.brightness))[
        MAX_BEADS:
    ]:
        bead.rejection = BeadRejection.OVER_LIMIT
    return radius

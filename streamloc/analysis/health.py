"""Monitor a run's per-frame statistics and report acquisition problems as findings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.health_checks import BlockStatistics, HealthBaseline, run_health_checks
from streamloc.core.camera import Camera

Statistics = Mapping[str, NDArray[Any]]

# Spots and rows of fiducials are excluded.
STATISTICS = {
    "frame": "the frame index",
    "detections": "spots, accepted or not",
    "crowded": "spots that were rejected as overlapping, or as in too dense a region",
    "faint": "spots that were not significant once measured",
    "wide": "spots that were rejected as too wide",
    "out_of_range": "spots that lay beyond the z range of the PSF's calibration",
    "localizations": "rows in the table",
    **dict.fromkeys(("photons", "background", "sigma_nm", "precision_nm"), "mean over the rows; 0 if there are none"),
    **dict.fromkeys(("z_nm", "z_precision_nm"), "mean over the rows; 0 if there are none, and in 2D"),
    "brightest_adu": "the maximum of the spots' centre pixels",
    "at_brightest": "spots whose centre pixel equals brightest_adu",
    "level_adu": "mean of the darker half of the frame",
    "variance_adu": "pixel variance in the darker half of the frame",
    "lag_s": "latency from camera to result; absent for a saved movie",
    "laser_fraction": "the activation laser's level, from 0 (safe) to 1 (ceiling); NaN or absent if it is not reported",
}

MAX_BLOCK_FRAMES, MIN_BLOCK_FRAMES = 100, 20
TARGET_BLOCK_SPOTS = 2000  # a block ends before MAX_BLOCK_FRAMES once it has this many detections


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    action: str
    first_frame: int  # the range from the first to the last block that triggered the finding
    last_frame: int

    def __str__(self) -> str:
        return f"{self.message} (frames {self.first_frame:,} to {self.last_frame:,}). {self.action}."


class HealthMonitor:
    """Run the health checks on blocks of frames, in constant memory. Call `add` with statistics in frame order."""

    def __init__(self, camera: Camera, shape: tuple[int, ...]) -> None:
        self._camera, self._area_um2 = camera, shape[0] * shape[1] * (camera.pixel_size_nm / 1000) ** 2
        self._pending: Statistics = {}
        self._baseline = HealthBaseline()
        self._current_findings: dict[str, Finding] = {}
        self._all_findings: dict[str, Finding] = {}

    def add(self, statistics: Statistics) -> None:
        rows = {
            name: np.concatenate([self._pending.get(name, column[:0]), column]) for name, column in statistics.items()
        }
        while True:
            target_length = int(np.searchsorted(rows["detections"][:MAX_BLOCK_FRAMES].cumsum(), TARGET_BLOCK_SPOTS)) + 1
            if (length := min(max(target_length, MIN_BLOCK_FRAMES), MAX_BLOCK_FRAMES)) > len(rows["frame"]):
                break
            findings, self._baseline = self._evaluate_block({name: column[:length] for name, column in rows.items()})
            self._current_findings = {
                kind: _extend_finding(self._current_findings.get(kind), finding) for kind, finding in findings.items()
            }
            self._all_findings |= {
                kind: _extend_finding(self._all_findings.get(kind), finding) for kind, finding in findings.items()
            }
            rows = {name: column[length:] for name, column in rows.items()}
        self._pending = rows

    @property
    def has_complete_block(self) -> bool:
        """Whether at least one complete block has been evaluated."""
        return self._baseline.frame_count > 0

    def current(self) -> list[Finding]:
        """Return the findings of the latest block."""
        return list(self._current_findings.values())

    def overall(self) -> list[Finding]:
        """Return the findings of all blocks so far, each with its latest message.

        If no block is complete yet, evaluate the pending frames as one block.
        """
        if not self.has_complete_block and len(self._pending.get("frame", ())):
            return list(self._evaluate_block(self._pending)[0].values())
        return list(self._all_findings.values())

    def _evaluate_block(self, rows: Statistics) -> tuple[dict[str, Finding], HealthBaseline]:
        texts, baseline = run_health_checks(
            BlockStatistics.from_statistics(rows, self._area_um2), self._baseline, self._camera
        )
        frame_span = int(rows["frame"][0]), int(rows["frame"][-1])
        return {kind: Finding(kind, *text, *frame_span) for kind, text in texts.items()}, baseline


def _extend_finding(earlier: Finding | None, finding: Finding) -> Finding:
    return replace(finding, first_frame=earlier.first_frame) if earlier else finding


def diagnose(statistics: Statistics, camera: Camera, shape: tuple[int, ...]) -> list[Finding]:
    """Return the findings of a complete run from its per-frame `statistics`. `shape` is a frame's (height, width)."""
    monitor = HealthMonitor(camera, shape)
    monitor.add(statistics)
    return monitor.overall()

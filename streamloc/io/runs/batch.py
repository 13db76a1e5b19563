"""The unit of run storage: the statistics of some frames, and all their localizations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.core.localizations import Columns, Localizations
from streamloc.core.spots import SpotStatus
from streamloc.io.runs.laser_log import LaserLevelReader

STATUS_COLUMNS = tuple(status.name.lower() for status in SpotStatus)
COUNT_STATISTICS = ("detections", "crowded", "faint", "wide", "out_of_range", "localizations")
FIDUCIAL_COLUMNS = tuple(f"fiducial_{name}" for name in COUNT_STATISTICS)
MEAN_COLUMNS = ("photons", "background", "sigma_nm", "precision_nm", "z_nm", "z_precision_nm")

FRAME_COLUMNS: dict[str, type[np.generic]] = {
    "frame": np.int64,
    "sent_s": np.float64,  # Unix time
    "analyzed_s": np.float64,  # Unix time
    "psf_sigma_nm": np.float32,
    "box": np.int32,
    **dict.fromkeys(STATUS_COLUMNS, np.int32),  # spot counts, including fiducials
    **dict.fromkeys(MEAN_COLUMNS, np.float32),  # 0 if the frame has no molecules, or they lack the column
    "brightest_adu": np.float32,  # these four are described in `analysis.health.STATISTICS`
    "at_brightest": np.int32,
    "level_adu": np.float32,
    "variance_adu": np.float32,
    **dict.fromkeys(FIDUCIAL_COLUMNS, np.int32),
}
OMITTED_COLUMN = "omitted_frames"  # only in an imported table: the empty frames after this one, which have no row


def build_frame_table(frame_count: int, **values: ArrayLike) -> Columns:
    """Return `FRAME_COLUMNS` with `frame_count` rows. Each of `values` is an array, or a scalar for all rows."""
    return {name: np.full(frame_count, values[name], dtype) for name, dtype in FRAME_COLUMNS.items()}


def count_frames(frames: Columns) -> int:
    """Return the number of frames that the frame table `frames` covers."""
    return len(frames["frame"]) + int(np.sum(frames.get(OMITTED_COLUMN, 0)))


def compute_frame_means(table: Localizations, frame_indices: NDArray[np.intp], frame_count: int) -> Columns:
    """Return the per-frame means of `MEAN_COLUMNS`. `frame_indices` assigns each row of `table` to a frame."""
    row_counts = np.maximum(np.bincount(frame_indices, minlength=frame_count), 1)
    return {
        name: np.bincount(frame_indices, table[name], frame_count) / row_counts if name in table else 0 * row_counts
        for name in MEAN_COLUMNS
    }


def concatenate_frame_tables(tables: Sequence[Columns]) -> Columns:
    parts = tables or [build_frame_table(0, **dict.fromkeys(FRAME_COLUMNS, 0))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def group_status_counts(counts: NDArray[np.integer], prefix: str = "") -> Columns:
    """Return `COUNT_STATISTICS`, with `prefix` before each name, from `counts` of shape (frames, len(SpotStatus))."""
    columns = {
        "detections": counts.sum(axis=1),
        "crowded": counts[:, SpotStatus.OVERLAP] + counts[:, SpotStatus.DENSE],
        "faint": counts[:, SpotStatus.FAINT],
        "wide": counts[:, SpotStatus.WIDE],
        "out_of_range": counts[:, SpotStatus.OUT_OF_RANGE],
        "localizations": counts[:, SpotStatus.ACCEPTED],
    }
    return {prefix + name: columns[name] for name in COUNT_STATISTICS}


def to_statistics(frames: Columns, laser_levels: LaserLevelReader) -> Columns:
    """Return `frames` with the derived columns that the health checks require. Their counts exclude fiducials."""
    counts = group_status_counts(np.column_stack([frames[name] for name in STATUS_COLUMNS]))
    molecule_counts = {name: count - frames[f"fiducial_{name}"] for name, count in counts.items()}
    lag_s, laser_fraction = frames["analyzed_s"] - frames["sent_s"], laser_levels.read_fractions(frames["sent_s"])
    return frames | molecule_counts | {"lag_s": lag_s, "laser_fraction": laser_fraction}


@dataclass(frozen=True)
class Batch:
    frames: Columns  # one row per analyzed frame; never empty
    localizations: Localizations

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Self:
        return cls(
            concatenate_frame_tables([batch.frames for batch in batches]),
            Localizations.concatenate(batch.localizations for batch in batches),
        )

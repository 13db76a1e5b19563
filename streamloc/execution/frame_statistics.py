"""Per-frame statistics for the health checks. `streamloc.analysis.health.STATISTICS` lists the columns."""

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.health import Statistics
from streamloc.core.camera import Camera
from streamloc.core.frames import Pixels
from streamloc.io.runs.batch import compute_frame_means, group_status_counts
from streamloc.localization.result import ChunkResult

MIN_CELLS_PER_AXIS, MAX_CELL_SPACING_PX = 8, 48


def compute_frame_statistics(result: ChunkResult, camera: Camera) -> Statistics:
    """Return a row per frame. Reads a few hundred pixels of each, so `result.chunk.pixels` must still be valid."""
    chunk, table, spots = result.chunk, result.localizations.select_molecules(), result.spots
    is_molecule = ~spots.is_fiducial
    spot_frames = spots.frame[is_molecule] - chunk.first_frame
    rows, columns = ((nm[is_molecule] / camera.pixel_size_nm).astype(np.intp) for nm in (spots.y_nm, spots.x_nm))
    peak_adu = chunk.pixels[
        spot_frames, rows.clip(0, chunk.pixels.shape[1] - 1), columns.clip(0, chunk.pixels.shape[2] - 1)
    ]
    brightest = np.zeros(len(chunk), peak_adu.dtype)
    np.maximum.at(brightest, spot_frames, peak_adu)
    level, variance = _measure_dark_half(chunk.pixels)
    return {
        "frame": chunk.first_frame + np.arange(len(chunk)),
        **group_status_counts(result.get_status_counts(is_molecule)),
        **compute_frame_means(table, table["frame"] - chunk.first_frame, len(chunk)),
        "brightest_adu": brightest,
        "at_brightest": np.bincount(spot_frames[peak_adu == brightest[spot_frames]], minlength=len(chunk)),
        "level_adu": level,
        "variance_adu": variance,
    }


def _measure_dark_half(pixels: Pixels) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Return each frame's mean and pixel variance, over the darker half of a sparse grid of 2×2 cells.

    The variance comes from each cell's diagonal difference, which cancels linear gradients.
    """
    if min(pixels.shape[1:]) < 2:
        return pixels.mean(axis=(1, 2)), np.zeros(len(pixels), np.float32)
    row_slice, column_slice = (
        slice(0, size - 1, min(max(2, size // MIN_CELLS_PER_AXIS), MAX_CELL_SPACING_PX)) for size in pixels.shape[1:]
    )
    a, b, c, d = (pixels[:, y:, x:][:, row_slice, column_slice].astype(np.float32) for y in (0, 1) for x in (0, 1))
    level, diagonal = ((a + b + c + d) / 4).reshape(len(a), -1), ((a - b - c + d) / 2).reshape(len(a), -1)
    is_dark = level <= np.sort(level)[:, [level.shape[1] // 2]]
    dark_count = is_dark.sum(axis=1, dtype=np.float32)
    return (level * is_dark).sum(axis=1) / dark_count, (diagonal**2 * is_dark).sum(axis=1) / dark_count

"""Import a localization table as a finished run, so that every view, analysis and export works on it."""

import math
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np

from streamloc.analysis.fiducials import mark_fiducials
from streamloc.analysis.tables import DEFAULT_PRECISION_NM, is_merged, sort_by_frame
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.export.table_source import build_nominal_camera, fit_field
from streamloc.io.output import retry_while_locked
from streamloc.io.runs.batch import FRAME_COLUMNS, OMITTED_COLUMN, Batch, build_frame_table, compute_frame_means
from streamloc.io.runs.info import RunInfo
from streamloc.io.runs.writer import RunWriter, create_run
from streamloc.io.tables import read_contents
from streamloc.io.tables.column_mapping import ColumnMapping
from streamloc.io.tables.info import TableContents
from streamloc.localization.settings import Settings

NOMINAL_FRAME_INTERVAL_S = 0.01
TARGET_BATCH_COUNT = 300
MAX_FRAMES = 20_000_000


def import_table(
    path: Path,
    runs_directory: Path,
    name: str,
    pixel_size_nm: float | None = None,
    microscope: str | None = None,
    mapping: ColumnMapping | None = None,
) -> RunInfo:
    """Store the table at `path` as a new run and return its info.

    `source` records any warnings, and the shift if negative coordinates were moved into the field, which exports undo.
    """
    contents = read_contents(path, pixel_size_nm, mapping)
    return import_contents(contents, runs_directory, name, pixel_size_nm, microscope)


def import_contents(
    contents: TableContents,
    runs_directory: Path,
    name: str,
    pixel_size_nm: float | None = None,
    microscope: str | None = None,
) -> RunInfo:
    """Like `import_table`, for a table that has been read."""
    table = Localizations(contents.columns)
    if not len(table):
        raise InputError(f"{name} has no localizations")
    table = mark_fiducials(sort_by_frame(table)).with_columns(["fiducial"])
    first_frame, last_frame = (int(frame) for frame in table["frame"][[0, -1]])
    if last_frame >= MAX_FRAMES:
        raise InputError(f"{name} extends past frame {MAX_FRAMES:,}: check its columns, and delete outlying rows")
    camera = build_nominal_camera(pixel_size_nm or contents.pixel_size_nm)
    shift_nm, (height, width) = fit_field(table, camera.pixel_size_nm, contents.shape)
    table = table.translate(*shift_nm)
    warnings = [*contents.warning_messages, *_describe_missing_columns(table)]
    metadata = {"moved_nm": list(shift_nm) * any(shift_nm), "warnings": warnings}
    info = RunInfo(
        id=secrets.token_hex(8),
        name=name,
        kind="table",
        microscope=microscope,
        started=datetime.now().astimezone(),
        width=width,
        height=height,
        camera=camera,
        settings=Settings().model_dump(mode="json"),
        source={"table": name} | {key: value for key, value in metadata.items() if value},
        state="finished",
        frames_offered=last_frame + 1 - first_frame,
        frames_analyzed=last_frame + 1 - first_frame,
        localizations=len(table),
    )
    # The run is written one level deeper, so that it is not listed until it is complete.
    staging_directory = runs_directory / f".{info.id}"
    try:
        directory = create_run(staging_directory, info)
        with closing(RunWriter(directory)) as writer:
            step = math.ceil(info.frames_analyzed / TARGET_BATCH_COUNT)
            for start in range(first_frame, last_frame + 1, step):
                writer.append(_build_batch(table, start, min(start + step, last_frame + 1), info))
        retry_while_locked(directory.rename, runs_directory / directory.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return info


def _describe_missing_columns(table: Localizations) -> Iterator[str]:
    """Yield a warning for each missing column that the image or the analysis depends on."""
    if table["frame"][0] == table["frame"][-1]:
        yield "the table has no frame numbers, or only one, so drift, blinks and resolution cannot be measured"
    if is_merged(table):
        yield "the rows are merged blinks, so NeNA cannot be measured"
    for name, axes in (("precision_nm", "x and y"), ("z_precision_nm", "z"))[: 1 + ("z_nm" in table)]:
        if name not in table or not (table[name] > 0).any():
            yield f"the table has no precision in {axes}, so {DEFAULT_PRECISION_NM[name]:g} nm is assumed"


def _build_batch(table: Localizations, start: int, stop: int, info: RunInfo) -> Batch:
    """Return frames `start:stop`. Empty frames but the first and last are omitted, so that a gap needs no storage."""
    rows = table[slice(*np.searchsorted(table["frame"], [start, stop]))]
    frames = np.union1d(rows["frame"], [start, stop - 1])
    index = np.searchsorted(frames, rows["frame"])
    time_s = info.started.timestamp() + NOMINAL_FRAME_INTERVAL_S * (frames + 1)
    known_columns = {
        "frame": frames,
        "sent_s": time_s,
        "analyzed_s": time_s,
        "accepted": np.bincount(index, None, len(frames)),
        **dict.fromkeys(
            ("fiducial_detections", "fiducial_localizations"), np.bincount(index[rows["fiducial"]], None, len(frames))
        ),
    }
    means = compute_frame_means(rows.select_molecules(), index[~rows["fiducial"]], len(frames))
    columns = dict.fromkeys(FRAME_COLUMNS, np.zeros(())) | known_columns | means
    return Batch(build_frame_table(len(frames), **columns) | {OMITTED_COLUMN: np.diff(frames, append=stop) - 1}, rows)

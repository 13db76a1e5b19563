"""Compute a localized chunk's frame statistics and widefield sample, on the worker thread that localized it."""

import time
from concurrent.futures import Future

from streamloc.core.camera import Camera
from streamloc.execution.frame_statistics import compute_frame_statistics
from streamloc.io.runs.batch import STATUS_COLUMNS, Batch, build_frame_table, group_status_counts
from streamloc.live.ingest.frame_receiver import ReceivedChunk
from streamloc.live.runs.display import WidefieldAccumulator
from streamloc.localization.result import ChunkResult


class ChunkPostprocessor:
    def __init__(self, camera: Camera) -> None:
        self.widefield = WidefieldAccumulator()
        self._camera = camera

    def chain_to_task(
        self, task: Future[ChunkResult], received: ReceivedChunk, recorded: bool
    ) -> Future[tuple[ChunkResult, Batch]]:
        """Return a future for the result of `task` and its batch, computed in a callback when `task` completes."""
        future: Future[tuple[ChunkResult, Batch]] = Future()

        def postprocess(task: Future[ChunkResult]) -> None:
            try:
                result = task.result()
                if recorded:
                    self.widefield.sample_frames(result.chunk.pixels)
                    if (is_fiducial := result.spots.is_fiducial).any():  # includes beads too bright to be fitted
                        self.widefield.add_fiducials(result.spots.x_nm[is_fiducial], result.spots.y_nm[is_fiducial])
                future.set_result((result, self._build_batch(result, received)))
            except Exception as error:
                future.set_exception(error)

        task.add_done_callback(postprocess)
        return future

    def _build_batch(self, result: ChunkResult, received: ReceivedChunk) -> Batch:
        first_frame, frame_count, table = result.chunk.first_frame, len(result.chunk), result.localizations
        columns = {
            **compute_frame_statistics(result, self._camera),
            **dict(zip(STATUS_COLUMNS, result.get_status_counts().T, strict=True)),
            **group_status_counts(result.get_status_counts(result.spots.is_fiducial), "fiducial_"),
        }
        frames = build_frame_table(
            frame_count,
            sent_s=received.sent_s[first_frame - received.chunk.first_frame :][:frame_count],
            analyzed_s=time.time(),
            psf_sigma_nm=result.psf_sigma_nm,
            box=result.box_size,
            **columns,
        )
        return Batch(frames, table)

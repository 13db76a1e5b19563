"""Submit a run's received chunks to its pipeline, and queue the pending results for its collector in frame order."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from streamloc.execution.pipeline import Pipeline
from streamloc.live.ingest.frame_receiver import ReceivedChunk
from streamloc.live.runs.collector import ChunkJob, HeldChunkJob
from streamloc.live.runs.postprocessing import ChunkPostprocessor
from streamloc.localization.result import ChunkResult
from streamloc.localization.settings import Settings


class JobSubmitter:
    """A chunk that `pipeline` holds gets a provisional `ChunkJob` at once, and a `HeldChunkJob` when the block ends.

    The pipeline holds a copy, so the `ChunkJob` frees the chunk's buffer and credit as usual.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        postprocessor: ChunkPostprocessor,
        enqueue_job: Callable[[ChunkJob | HeldChunkJob], None],
    ) -> None:
        self._pipeline, self._postprocessor, self._enqueue_job = pipeline, postprocessor, enqueue_job
        self._held_jobs: list[ChunkJob] = []  # one for each chunk that the pipeline holds

    def submit(self, received: ReceivedChunk, recorded: bool) -> None:
        """Queue the job of `received`, after those of the held chunks if it ends the first block."""
        tasks = self._pipeline.submit(received.chunk)
        if self._pipeline.is_holding:
            self._submit_provisional(received, recorded)
            return
        held_count = len(self._held_jobs)
        self._enqueue_held_jobs(tasks[:held_count])
        results = [self._postprocessor.chain_to_task(task, received, recorded) for task in tasks[held_count:]]
        self._enqueue_job(ChunkJob(received, results, recorded, time.monotonic()))

    def update_settings(self, settings: Settings) -> None:
        if tasks := self._pipeline.update_settings(settings):
            self._enqueue_held_jobs(tasks)

    def flush(self) -> None:
        """Queue the jobs of the held chunks. Call at the end of the run."""
        self._enqueue_held_jobs(self._pipeline.flush())

    def _submit_provisional(self, received: ReceivedChunk, recorded: bool) -> None:
        task = self._pipeline.submit_provisional(received.chunk)
        result = self._postprocessor.chain_to_task(task, received, recorded=False)
        # A previewed chunk needs no other result, but it cannot be acknowledged before an earlier recorded one.
        is_provisional = recorded or any(job.is_provisional for job in self._held_jobs)
        self._held_jobs.append(job := ChunkJob(received, [result], recorded, time.monotonic(), is_provisional))
        self._enqueue_job(job)

    def _enqueue_held_jobs(self, tasks: Sequence[Future[ChunkResult]]) -> None:
        jobs, self._held_jobs = self._held_jobs, []
        for job, task in zip(jobs, tasks, strict=True):
            if job.is_provisional:
                result = self._postprocessor.chain_to_task(task, job.received_chunk, job.recorded)
                self._enqueue_job(HeldChunkJob(job, result))
            else:
                task.cancel()

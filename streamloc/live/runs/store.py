"""Write a live run's results and sync them to the disk. It runs off the collector, so a slow disk delays only acks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from streamloc.io.runs.batch import Batch
from streamloc.io.runs.info import RunInfo, write_info
from streamloc.io.runs.laser_log import LaserEvent, append_events
from streamloc.io.runs.writer import RunWriter
from streamloc.live.runs.live_run import LiveRun, StoredProgress


@dataclass(frozen=True)
class PendingBatch:
    batch: Batch | None  # None if its frames were only previewed
    progress: StoredProgress  # the run's progress once it is stored


class RunStore:
    """Advances `run.stored`, and so the acks, only over what is on the disk. One thread at a time may use it."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._writer = RunWriter(run.directory)
        self._written_info: RunInfo | None = None

    def write(self, pending_batches: Sequence[PendingBatch], events: Sequence[LaserEvent]) -> None:
        """Store `pending_batches` in frame order, so that a crash at any point leaves a prefix of the run."""
        run = self._run
        if run.info is not self._written_info:
            self._write_info(run.stored)
        if events:
            append_events(run.directory, events)
        for _, group in groupby(pending_batches, lambda pending: pending.batch is None):
            consecutive = list(group)
            if batches := [pending.batch for pending in consecutive if pending.batch]:
                self._writer.append(Batch.concatenate(batches))
            else:
                self._write_info(consecutive[-1].progress)
            run.mark_stored(consecutive[-1].progress)

    def check_files(self) -> None:
        self._writer.check_files()

    def close(self) -> None:
        self._writer.close()

    def _write_info(self, progress: StoredProgress) -> None:
        info = self._run.info
        write_info(self._run.directory, progress.apply_counts(info))
        self._written_info = info

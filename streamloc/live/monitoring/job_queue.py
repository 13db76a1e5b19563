"""Limit concurrent analyses of closed runs, which bounds memory when runs end faster than they are analyzed."""

import threading
from typing import Protocol


class Job(Protocol):
    last_access_s: float  # when a client last requested its results

    def resume(self) -> None:
        """Restart the job, which now has a slot. Must not block."""


class JobQueue:
    """A queued job has no thread. The most recently accessed job gets the next free slot."""

    def __init__(self, max_active_jobs: int) -> None:
        self._max_active_jobs = max_active_jobs
        self._active_jobs: set[Job] = set()
        self._queued_jobs: list[Job] = []
        self._lock = threading.Lock()

    def try_acquire_slot(self, job: Job) -> bool:
        """Return True if `job` has or gets a slot.

        Otherwise queue it: the caller frees its memory, and `job.resume()` is called when a slot is free.
        """
        with self._lock:
            if job in self._active_jobs or len(self._active_jobs) < self._max_active_jobs:
                self._active_jobs.add(job)
                return True
            self._queued_jobs.append(job)
            return False

    def release_slot(self, job: Job) -> None:
        with self._lock:
            self._active_jobs.discard(job)
            if not self._queued_jobs or len(self._active_jobs) >= self._max_active_jobs:
                return
            self._queued_jobs.remove(
                next_job := max(self._queued_jobs, key=lambda queued_job: queued_job.last_access_s)
            )
            self._active_jobs.add(next_job)
        next_job.resume()

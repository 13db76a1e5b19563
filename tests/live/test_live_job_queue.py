"""Queueing of analyses when runs end faster than they are analyzed."""

import threading

import streamloc
from streamloc.live.monitoring import analysis_worker
from streamloc.live.monitoring.job_queue import JobQueue


def test_queued_analyses_have_no_thread_and_give_identical_reports(analyzer, camera, movie, monkeypatch, wait_until):
    unblocked, threads, refined = threading.Event(), [], analysis_worker.DriftTracker.refined
    monkeypatch.setattr(
        analysis_worker.DriftTracker, "refined", lambda tracker: unblocked.wait(60) and refined(tracker)
    )
    try:
        for _ in range(analysis_worker.MAX_ACTIVE_JOBS + 2):
            with streamloc.Client(analyzer.address, camera) as client:
                for frame in movie:
                    client.send(frame, wait=True)
            threads += analyzer.get_run(client.run_id).reader._threads
        wait_until(lambda: sum(thread.is_alive() for thread in threads) == analysis_worker.MAX_ACTIVE_JOBS)
    finally:
        unblocked.set()
    workers = [run.analysis_worker for run in analyzer.list_runs()]
    assert all(worker.done.wait(60) for worker in workers)
    reports = {
        (worker.report["final"], worker.report["frames"], worker.report["blinks"]["count"]) for worker in workers
    }
    assert reports == {(True, len(movie), workers[0].report["blinks"]["count"])}


def test_most_recently_accessed_job_gets_the_next_slot():
    resumed = []

    class Job:
        def __init__(self, last_access_s):
            self.last_access_s = last_access_s

        def resume(self):
            resumed.append(self)

    job_queue, jobs = JobQueue(max_active_jobs=1), [Job(last_access_s) for last_access_s in (0, 1, 3, 2)]
    assert [job_queue.try_acquire_slot(job) for job in jobs] == [True, False, False, False]
    job_queue.release_slot(jobs[0])
    assert resumed == [jobs[2]] and job_queue.try_acquire_slot(jobs[2])
    job_queue.release_slot(jobs[2])
    assert resumed == [jobs[2], jobs[3]]

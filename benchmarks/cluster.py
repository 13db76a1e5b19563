"""Compare two single-threaded Dask workers with two local threads, and measure each process's cost per task.

    python benchmarks/cluster.py [--gigapixels 4] [--case sparse]

Each movie is written to the temporary directory, at 2 GB per gigapixel. Costs are CPU times.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from local_cluster import LocalCluster

import streamloc
from streamloc.execution.dask_cluster import Cluster
from streamloc.execution.dask_movie_job import ClusterJob
from streamloc.simulation import SCMOS, simulate

IDLE_S = 1
# Frame size in pixels, emitters per µm², and fraction of --gigapixels.
CASES = {"sparse": (512, 0.1, 1), "dense": (256, 2.0, 0.02), "small": (128, 0.1, 0.5), "full-chip": (2048, 0.1, 1)}


def write_movie(path, clip, pixel_count):
    repeat_count = max(round(pixel_count / clip.size), 1)
    with path.open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": (repeat_count * len(clip), *clip.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(repeat_count):
            clip.tofile(file)
    return repeat_count * clip.size


def measure_times(local_cluster, work):
    """Return the result of `work`, its wall time, and the CPU times of this process, the scheduler and the workers.

    The idle CPU usage of the Dask processes is subtracted.
    """

    def get_cpu_times():
        dask_times = [
            sum(psutil.Process(process.pid).cpu_times()[:2])
            for process in (local_cluster.scheduler, *local_cluster.workers)
        ]
        return np.array([time.process_time(), dask_times[0], sum(dask_times[1:])])

    before, started = get_cpu_times(), time.perf_counter()
    result = work()
    cpu, seconds = get_cpu_times() - before, time.perf_counter() - started
    time.sleep(IDLE_S)
    return result, seconds, cpu - (get_cpu_times() - before - cpu) * seconds / IDLE_S


def print_task_costs(local_cluster, megabytes, task_count):
    with Cluster(local_cluster.address) as cluster:
        cluster.wait_for_workers()
        cluster.submit(len, b"").result()
        payload = bytes(int(megabytes * 1e6))

        def submit_tasks():
            for _ in range(task_count // 4):
                for task in [cluster.submit(len, payload) for _ in range(4)]:
                    task.result()

        client, scheduler, workers = 1000 * measure_times(local_cluster, submit_tasks)[2] / task_count
    print(f"A task with {megabytes} MB: {client:.1f} ms client, {scheduler:.1f} scheduler, {workers:.1f} worker")


def compare_with_threads(local_cluster, name, gigapixels):
    frame_size, density, fraction = CASES[name]
    clip = simulate(61, shape=(min(frame_size, 256),) * 2, density_per_um2=density)[0]
    clip = np.tile(clip, (1, max(frame_size // 256, 1), max(frame_size // 256, 1)))
    path = local_cluster.directory / f"{name}.npy"
    pixel_count, tasks = write_movie(path, clip, fraction * gigapixels * 1e9), []

    def measure_best_run(**options):
        """Return the faster of two runs, since the first may compile."""
        runs = [
            measure_times(local_cluster, lambda: streamloc.localize(path, SCMOS, progress=False, **options))
            for _ in range(2)
        ]
        return min(runs, key=lambda run: run[1])

    table, threads_s, threads_cpu = measure_best_run(workers=2)
    submit = ClusterJob._submit
    with patch.object(ClusterJob, "_submit", lambda *arguments: tasks.append(None) or submit(*arguments)):
        cluster_table, cluster_s, cpu = measure_best_run(scheduler=local_cluster.address)
    assert cluster_table == table
    path.unlink()
    client, scheduler, workers = cpu / pixel_count * 1e9
    print(
        f"{name}: {pixel_count / 1e6:,.0f} Mpx, {len(table):,} rows, {len(tasks) // 2} tasks\n"
        f"  threads {threads_s:.1f} s, cluster {cluster_s:.1f} s: {threads_s / cluster_s:.0%}, "
        f"or {threads_cpu[0] / cpu.sum():.0%} by CPU time\n"
        f"  CPU s per Gpx: {threads_cpu[0] / pixel_count * 1e9:.2f} on threads; "
        f"{client:.3f} client, {scheduler:.3f} scheduler, {workers:.2f} workers"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigapixels", type=float, default=4)
    parser.add_argument("--case", choices=CASES, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, LocalCluster(Path(directory)) as local_cluster:
        local_cluster.add_workers(2)
        print_task_costs(local_cluster, 0, 400)
        print_task_costs(local_cluster, 8, 40)
        for name in options.case or ("sparse", "dense"):
            compare_with_threads(local_cluster, name, options.gigapixels)


if __name__ == "__main__":
    main()

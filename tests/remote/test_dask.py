"""A real scheduler and worker processes, on loopback."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest
import tifffile
from local_cluster import LocalCluster

import streamloc
from streamloc.cli import main
from streamloc.execution import dask_cluster, dask_movie_job, dask_offload
from streamloc.execution.dask_cluster import Cluster
from streamloc.execution.movie import summarize_movie
from streamloc.io.movies import open_movie
from streamloc.live.analyzer import Analyzer
from streamloc.simulation import SCMOS, simulate

CAMERA_ARGUMENTS = ["--pixel-size", "100", "--offset", "100", "--electrons-per-adu", "0.5"]


@pytest.fixture(scope="module")
def movie():
    return simulate(300, shape=(40, 56), density_per_um2=1)[0]


@pytest.fixture(scope="module")
def table(movie):
    """The local result. It is computed first, so that the workers load the kernels from the cache."""
    return streamloc.localize(movie, SCMOS)


@pytest.fixture(scope="module")
def dask(tmp_path_factory, table):
    with LocalCluster(tmp_path_factory.mktemp("dask")) as dask:
        dask.add_workers(2)
        yield dask


@pytest.fixture
def movie_path(movie, tmp_path, monkeypatch):
    monkeypatch.setattr(
        dask_movie_job, "MAX_TASK_PIXELS", 23 * movie[0].size
    )  # so that task and epoch boundaries do not align
    tifffile.imwrite(tmp_path / "movie.tif", movie)
    return tmp_path / "movie.tif"


def concatenate_tables(summaries):
    return streamloc.Localizations.concatenate(summary.localizations for summary in summaries)


@pytest.mark.filterwarnings("error")
def test_a_cluster_gives_the_same_table_as_threads(dask, movie_path, movie, table, monkeypatch):
    assert streamloc.localize(movie, SCMOS, scheduler=dask.address) == table
    monkeypatch.setattr(dask_movie_job.Movie, "iter_chunks", None)  # so that only the workers can read chunks
    assert streamloc.localize(movie_path, SCMOS, scheduler=dask.address) == table
    processes = [psutil.Process(process.pid) for process in (dask.scheduler, *dask.workers)]
    assert {connection.laddr.ip for process in processes for connection in process.net_connections()} == {"127.0.0.1"}


def test_commands_write_the_same_files_with_threads_and_dask(dask, movie_path, tmp_path, capsys):
    outputs = []
    for name, scheduler_arguments in (("threads", []), ("dask", ["--scheduler", dask.address])):
        (output_directory := tmp_path / name).mkdir()
        deconvolve_arguments = ["--frames", "0", "2", "--emitters", str(output_directory / "emitters.csv")]
        for arguments in (
            ["localize", "-o", str(output_directory / "t.csv")],
            ["deconvolve", "-o", str(output_directory / "i.tif"), *deconvolve_arguments],
        ):
            with pytest.raises(SystemExit, match="0"):
                main([*arguments, str(movie_path), *CAMERA_ARGUMENTS, *scheduler_arguments])
        report = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("Rej", "PSF", "Find"))]
        image = tifffile.imread(output_directory / "i.tif").tobytes()
        outputs.append(
            (report, image, (output_directory / "t.csv").read_text(), (output_directory / "emitters.csv").read_text())
        )
    assert outputs[0] == outputs[1]


def test_pixels_are_sent_if_the_workers_file_differs(dask, movie, table, tmp_path):
    np.save(tmp_path / "other.npy", movie[::-1])
    with open_movie(tmp_path / "other.npy") as other_movie, Cluster(dask.address) as cluster:
        local_movie = open_movie(movie)
        local_movie.origin, local_movie.files = other_movie.origin, other_movie.files
        with pytest.warns(UserWarning, match=r"does not have .*other\.npy"):
            assert (
                concatenate_tables(summarize_movie(local_movie, SCMOS, streamloc.Settings(), cluster, detailed=False))
                == table
            )


def test_calibration_is_sent_to_workers_with_the_scene(dask, astigmatic_dataset, monkeypatch):
    """The workers run in another directory, so they cannot open the relative path."""
    path, frames = astigmatic_dataset
    monkeypatch.chdir(path.parent)
    table = streamloc.localize(frames, SCMOS, psf=path.name)
    assert "z_nm" in table
    assert streamloc.localize(frames, SCMOS, psf=path.name, scheduler=dask.address) == table


def test_a_worker_of_another_version_is_refused(dask, movie, monkeypatch):
    monkeypatch.setattr(dask_cluster, "get_installed_version", lambda: "0.0")
    with pytest.raises(streamloc.StreamlocError, match=r"install 0\.0 on every one"):
        streamloc.localize(movie, SCMOS, scheduler=dask.address)


def test_killed_worker_neither_loses_nor_duplicates_rows(dask, movie_path, table):
    worker = dask.workers[0]
    with open_movie(movie_path) as opened_movie, Cluster(dask.address) as cluster:
        summaries = summarize_movie(opened_movie, SCMOS, streamloc.Settings(), cluster, detailed=False)
        first = next(summaries)
        worker.send_signal(signal.SIGSTOP)  # so that it dies with pending tasks, scenes and results
        with ThreadPoolExecutor(1) as thread:
            remaining = thread.submit(list, summaries)
            try:
                assert not wait([remaining], timeout=1).done
            finally:
                worker.kill()
            assert concatenate_tables([first, *remaining.result()]) == table


def test_live_fits_are_offloaded_and_fall_back_to_local_on_cluster_failure(
    dask, movie_path, movie, table, tmp_path, wait_until, monkeypatch, caplog
):
    """This kills the module's cluster, so it must be the last test that uses it."""
    for name, value in {"TRANSFER_OVERHEAD_S": -1, "TIMEOUT_S": 60, "RECONNECT_INTERVAL_S": 0.1}.items():
        monkeypatch.setattr(dask_offload, name, value)
    dask.workers[0].kill()
    worker = dask.workers[1]
    with Analyzer("tcp://127.0.0.1:0", tmp_path / "runs", streamloc.Settings(), 1, scheduler=dask.address) as analyzer:
        monitor = analyzer.cluster_monitor

        def record_run(outcome=None):
            """Record a run, check it against the local table, and return the total of chunks with `outcome`."""
            with streamloc.Client(analyzer.address, SCMOS, timeout_s=120) as client:
                for frame in movie:
                    client.send(frame)
            assert streamloc.open_run(client.totals.folder).localizations() == table
            return monitor.chunk_counts[outcome]

        wait_until(lambda: monitor.cluster.thread_count == 1)
        wait_until(lambda: record_run("fitted"))
        monkeypatch.setattr(dask_offload, "TIMEOUT_S", 0.1)
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: record_run("taken-back"))

        with open_movie(movie_path) as opened_movie, Cluster(dask.address) as cluster:
            threading.Timer(0.5, dask.scheduler.kill).start()
            with pytest.raises(streamloc.StreamlocError, match=f"lost the Dask scheduler at {dask.address}"):
                concatenate_tables(summarize_movie(opened_movie, SCMOS, streamloc.Settings(), cluster, detailed=False))
        record_run()
        wait_until(lambda: "all fits are done on this computer" in caplog.text)

        worker.kill()
        with LocalCluster(tmp_path, int(dask.address.rpartition(":")[2])) as restarted_cluster:
            wait_until(lambda: monitor._last_status.endswith("offers 0 threads"))
            monkeypatch.setattr(dask_cluster, "NO_WORKERS_TIMEOUT_S", 0.1)
            with pytest.raises(streamloc.StreamlocError, match="has had no worker"):
                streamloc.localize(movie, SCMOS, scheduler=restarted_cluster.address)


def test_unreachable_or_unencrypted_remote_scheduler_raises(movie, monkeypatch):
    monkeypatch.setattr(dask_cluster, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for scheme in ("", "tcp://", "tls://"):
            with pytest.raises(streamloc.StreamlocError, match="no Dask scheduler answers"):
                streamloc.localize(movie, SCMOS, scheduler=f"{scheme}127.0.0.1:{unused_socket.getsockname()[1]}")
    assert [thread.name for thread in threading.enumerate()].count("IO loop") == 1
    for address, expected_message in [
        ("tcp://lab.invalid:8786", "tls://"),
        ("lab.invalid:1", "tls://"),
        ("", "not a Dask"),
    ]:
        with pytest.raises(streamloc.InputError, match=expected_message):
            Cluster(address)

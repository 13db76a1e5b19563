"""The `kind` and `transport` of live, archived and imported runs, and read-only access to archived ones."""

import json
import logging
import sys

import httpx
import pytest

import streamloc
from streamloc.live.runs.archived_run import ArchivedRun
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.table_import import import_table
from streamloc.simulation import SCMOS
from streamloc.wire.memory import create_shared_memory

requires_shared_memory = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs Linux or Windows")


def record_run(analyzer, frames, camera=SCMOS, **options):
    with streamloc.Client(analyzer.address, camera, **options) as client:
        for frame in frames:
            client.send(frame)
    return analyzer.get_run(client.run_id)


def remove_stored_kind(run):
    """Rewrite `run.json` as the first release wrote it."""
    path = run.directory / "run.json"
    fields = json.loads(path.read_bytes())
    del fields["kind"]
    path.write_text(json.dumps(fields | {"format": 1}))


def restart(server):
    server.close()
    server.start()


@pytest.fixture
def http(server):
    with httpx.Client(
        base_url=f"{server.url}/api/runs/", headers=server.headers, trust_env=False, timeout=120
    ) as client:
        yield client


def test_table_key_in_a_senders_source_does_not_make_the_run_an_import(server, http, movie):
    wrong_camera = SCMOS.model_copy(update={"electrons_per_adu": 4 * SCMOS.electrons_per_adu})
    run = record_run(server.analyzer, movie, wrong_camera, source={"table": "optical table 2"})

    def assert_is_acquisition():
        summary = http.get(run.id).json()
        assert (summary["kind"], summary["source"]) == ("acquisition", {"table": "optical table 2"})
        worker = server.analyzer.get_run(run.id).analysis_worker
        assert worker.done.wait(60)
        assert worker.report["findings"]  # only an acquisition gets the health checks
        assert "were read from" not in http.get(f"{run.id}/download/report.html").raise_for_status().text

    assert isinstance(run, LiveRun)
    assert_is_acquisition()
    for has_stored_kind in (True, False):
        server.close()
        (run.directory / "analysis.json").unlink()
        if not has_stored_kind:
            remove_stored_kind(run)
        server.start()
        assert isinstance(server.analyzer.get_run(run.id), ArchivedRun)
        assert_is_acquisition()


@pytest.mark.parametrize("has_stored_kind", [True, False])
def test_imported_table_is_an_archived_run_of_kind_table(server, http, tmp_path, has_stored_kind):
    (path := tmp_path / "cell.csv").write_text("frame,x [nm],y [nm]\n1,100,200\n2,300,400\n")
    run_id = import_table(path, server.runs_directory, path.name).id
    server.analyzer.registry.scan_directory()
    if not has_stored_kind:
        remove_stored_kind(server.analyzer.get_run(run_id))
        restart(server)
    assert isinstance(server.analyzer.get_run(run_id), ArchivedRun)
    summary = http.get(run_id).json()
    assert (summary["kind"], summary["source"]["table"], summary["transport"]) == ("table", "cell.csv", None)
    assert "were read from cell.csv" in http.get(f"{run_id}/download/report.html").text


def test_archived_run_has_the_summary_and_history_of_the_closed_live_run(server, http, movie, wait_until):
    run = record_run(server.analyzer, movie, goal=streamloc.Goal(unit="per_frame", set_point=3))
    live_summary, live_history = http.get(run.id).json(), http.get(f"{run.id}/history").json()
    restart(server)
    wait_until(lambda: http.get(f"{run.id}/history").json()["frame"][-1:] == [len(movie) - 1])
    history = http.get(f"{run.id}/history").json()
    assert (history.keys(), history["level"]) == (live_history.keys(), live_history["level"])
    no_reading = dict.fromkeys(["set_points", "density", "area_um2", "overlap_share"])
    archived_values = {"recording": False, "transport": None, "feedback": live_summary["feedback"] | no_reading}
    assert http.get(run.id).json() == live_summary | archived_values


def test_archived_run_rejects_changes(server, http, movie):
    run = record_run(server.analyzer, movie[:2])
    restart(server)
    summary = http.get(run.id).json()
    for method, route, body in [
        ("POST", "arm", None),
        ("PUT", "goal", {"set_point": 0.2}),
        ("PATCH", "goal", {"set_point": 0.2}),
        ("PUT", "settings", {"threshold": 9}),
    ]:
        response = http.request(method, f"{run.id}/{route}", json=body)
        assert response.status_code == 422
        assert "archived" in response.json()["detail"]
    assert http.get(run.id).json() == summary


@pytest.mark.parametrize("transport", [pytest.param("shared-memory", marks=requires_shared_memory), "socket"])
def test_summary_and_start_log_name_the_transport(analyzer, movie, caplog, transport):
    caplog.set_level(logging.INFO, "streamloc")
    run = record_run(analyzer, movie[:2], share_memory=transport == "shared-memory")
    assert run.get_summary()["transport"] == transport
    expected = f"run {run.directory.name} begun by this computer at frame 0, 56 x 40 pixels, transport {transport}"
    assert caplog.messages.count(expected) == 1


@requires_shared_memory
def test_transport_follows_the_latest_connection(analyzer, connect_sender, movie, caplog):
    caplog.set_level(logging.INFO, "streamloc")
    handle, _memory = create_shared_memory(movie[0].nbytes)
    connect_sender(analyzer.address, "secret").send_hello(memory=handle.model_dump())
    (run,) = analyzer.list_runs()
    assert run.get_summary()["transport"] == "shared-memory"
    connect_sender(analyzer.address, "secret").send_hello()
    assert run.get_summary()["transport"] == "socket"
    assert caplog.text.count("begun by") == 1

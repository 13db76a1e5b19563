"""Preview ends with the runs that it covers, and previewed frames never count as dropped."""

import shutil

import pytest

import streamloc
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs import microscope_state


@pytest.fixture
def send_until_stored(wait_until):
    def send_frames(client, frames):
        for frame in frames:
            client.send(frame)
        wait_until(lambda: client.stored == client.offered)

    return send_frames


@pytest.mark.parametrize("is_closed_first", [True, False])
def test_preview_left_on_does_not_discard_the_next_run(
    analyzer, camera, movie, send_until_stored, caplog, is_closed_first
):
    analyzer.registry.set_previewing(True)
    with streamloc.Client(analyzer.address, camera) as live_client:
        send_until_stored(live_client, movie[:20])
        if is_closed_first:
            live_client.close()
        assert analyzer.registry.setups.get_state(None).previewing != is_closed_first
        with streamloc.Client(analyzer.address, camera) as client:
            send_until_stored(client, movie[:20])
    assert (live_client.totals.analyzed, client.totals.analyzed) == (0, 20)
    warning_sources = [record.name for record in caplog.records if "not being recorded" in record.getMessage()]
    assert warning_sources == ["streamloc.live.ingest.session", "streamloc.wire.connection"]


def test_unused_preview_expires(analyzer, camera, movie, monkeypatch):
    monkeypatch.setattr(microscope_state, "PREVIEW_START_TIMEOUT_S", 0)
    analyzer.registry.set_previewing(True)
    with streamloc.Client(analyzer.address, camera) as client:
        client.send(movie[0])
    assert client.totals.analyzed == 1


def test_previewed_frames_are_not_dropped_after_a_crash(analyzer, camera, movie, send_until_stored, tmp_path):
    with streamloc.Client(analyzer.address, camera) as client:
        for is_previewing in (True, False, True):
            analyzer.registry.set_previewing(is_previewing)
            send_until_stored(client, movie[:20])
        shutil.copytree(tmp_path / "runs", tmp_path / "crashed", ignore=shutil.ignore_patterns(".lock"))
    with Analyzer("tcp://127.0.0.1:0", tmp_path / "crashed", streamloc.Settings(), 1) as restarted:
        summary = restarted.get_run(client.run_id).get_summary()
    assert [summary[f"frames_{kind}"] for kind in ("offered", "previewed", "analyzed", "dropped")] == [60, 40, 20, 0]


def test_run_that_only_previewed_resumes_with_its_count_and_in_preview(make_analyzer, camera, movie, send_until_stored):
    with make_analyzer() as first:
        first.registry.set_previewing(True)
        send_until_stored(client := streamloc.Client(first.address, camera), movie[:20])
    with make_analyzer(first.address) as second, client:
        send_until_stored(client, movie[20:40])
        second.registry.set_previewing(False)
        send_until_stored(client, movie[40:60])
    summary = second.get_run(client.run_id).get_summary()
    assert [summary[f"frames_{kind}"] for kind in ("previewed", "analyzed", "dropped")] == [40, 20, 0]

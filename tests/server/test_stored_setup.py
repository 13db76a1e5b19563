"""A microscope's set-up is stored in the runs directory, and restored after a restart."""

import json
import shutil

import httpx
import pytest

import streamloc
from streamloc import Client, Goal, InputError, Settings, StreamlocError
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs import setup_store
from streamloc.server.access import AccessPolicy, Grant
from streamloc.simulation import SCMOS

REGION = {"left_nm": 1000, "top_nm": 1000, "width_nm": 2000, "height_nm": 2000}


def restart_server(server):
    address = server.analyzer.address
    server.close()
    server.start(address)


def get_run_summary(server, run_id):
    return server.analyzer.get_run(run_id).get_summary()


def test_new_run_after_a_restart_has_the_same_setup_and_is_not_armed(
    server, http_client, put_json, make_acquisition, blinking_movie, wait_until
):
    put_json("settings", preset="PALM", box=9)
    with make_acquisition(server) as acquisition:
        path = f"/api/runs/{acquisition.client.run_id}"
        wait_until(lambda: http_client.post(f"{path}/arm").is_success)
        http_client.patch(f"{path}/goal", json={"set_point": 0.2, "region": REGION}).raise_for_status()
    expected_settings = http_client.get("/api/settings").json()
    restart_server(server)
    assert http_client.get("/api/settings").json() == expected_settings
    with make_acquisition(server) as acquisition:
        wait_until(lambda: acquisition.client.stored)
        run = get_run_summary(server, acquisition.client.run_id)
    assert (run["settings"]["threshold"], run["settings"]["box"], run["feedback"]["armed"]) == (4.5, 9, False)
    assert run["feedback"]["goal"] == Goal(set_point=0.2, region=REGION).model_dump()

    cropped_run = get_run_summary(server, server.record_run(blinking_movie[:2, :32]))
    assert cropped_run["feedback"]["goal"] == Goal(set_point=0.2).model_dump()
    with Client(server.analyzer.address, SCMOS, goal=Goal(set_point=0.05)) as client:
        client.send(blinking_movie[0])
    assert get_run_summary(server, client.run_id)["feedback"]["goal"]["set_point"] == 0.05


def test_change_is_on_the_disk_when_its_request_returns(server, put_json, send_frames, blinking_movie):
    with server.create_client() as client:
        directory = send_frames(client, blinking_movie[:17])["folder"]
        put_json(f"settings?run={client.run_id}", threshold=7).raise_for_status()
        (change,) = streamloc.open_run(directory).info.changes
    assert (change.frame, change.settings["threshold"]) == (17, 7)


def test_change_after_the_last_stored_frame_is_listed_from_the_resumed_frame(
    server, put_json, send_frames, blinking_movie
):
    with server.create_client() as client:
        directory = send_frames(client, blinking_movie[:17])["folder"]
        put_json(f"runs/{client.run_id}/settings", threshold=7)
        address = server.analyzer.address
        server.close()
        info_path = server.runs_directory / directory / "run.json"
        info = json.loads(info_path.read_text())
        info["changes"][0]["frame"] = 25  # as if frames 17 to 24 had arrived, and a crash had lost them
        info_path.write_text(json.dumps(info))
        server.start(address)
        for frame in blinking_movie[17:]:
            client.send(frame)
    assert [change.frame for change in streamloc.open_run(directory).info.changes] == [17]


def test_flag_overrides_the_stored_setting_only_when_it_changes(server, put_json):
    def launch(**flags):
        with Analyzer("tcp://127.0.0.1:0", server.runs_directory, Settings(**flags), 1) as analyzer:
            state = analyzer.registry.setups.get_state(None)
            launched_settings = state.settings
            state.settings = launched_settings.replace_fields({"threshold": 7})
            analyzer.registry.setups.save()
        return launched_settings.threshold, launched_settings.box

    put_json("settings", threshold=7, box=9)
    server.close()
    assert [launch(), launch(threshold=5), launch(threshold=5), launch()] == [(7, 9), (5, 9), (7, 9), (5, 9)]


def test_calibration_moves_with_the_directory_and_never_falls_back_to_2d(
    server, http_client, put_json, astigmatic_dataset, tmp_path
):
    path, movie = astigmatic_dataset
    name = http_client.post("/api/psfs?name=beads.psf", content=path.read_bytes()).json()["file"]
    put_json("settings", psf_sigma_nm=130)
    put_json("settings", psf=name).raise_for_status()
    server.close()
    server.runs_directory = server.runs_directory.rename(tmp_path / "moved")
    server.start()
    assert get_run_summary(server, server.record_run(movie[:3]))["psf"]["file"] == name

    shutil.rmtree(server.runs_directory / "calibrations")
    restart_server(server)
    assert server.analyzer.registry.list_unreadable_psfs(None)
    with pytest.raises(StreamlocError, match=name):
        server.record_run(movie[:3])
    put_json("settings", psf=None).raise_for_status()
    assert not server.analyzer.registry.list_unreadable_psfs(None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}", "", "setup.json cannot be read"),
        ('"PALM"', '"STED"', "setup.json cannot be read"),
        ('"format": 1', '"format": 2', "update streamloc"),
        ('"threshold": 4.5', '"threshold": 0', "setup.json are invalid.*threshold"),
    ],
)
def test_unusable_file_stops_the_launch_and_is_kept(server, put_json, old, new, message):
    put_json("settings", preset="PALM")
    server.close()
    path = server.runs_directory / "setup.json"
    path.write_text(content := path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        server.start()
    assert path.read_text() == content


def test_failed_save_keeps_the_change_and_is_reported(server, put_json, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(setup_store, "write_setup", raise_disk_full)
        assert put_json("settings", threshold=7).json()["settings"]["threshold"] == 7
    assert "No space" in server.analyzer.registry.setups.save_error
    put_json("settings", threshold=8)
    assert server.analyzer.registry.setups.save_error is None


def test_restored_preview_never_discards_a_new_run(server, put_json, send_frames, blinking_movie):
    put_json("preview", on=True)
    restart_server(server)
    client = server.create_client()
    assert send_frames(client, blinking_movie[:16])["frames_previewed"] == 16
    server.close()
    client._connection.stop()
    server.start()
    assert server.analyzer.registry.setups.get_state(None).previewing
    assert get_run_summary(server, server.record_run(blinking_movie[:3]))["frames_analyzed"] == 3


def test_psf_width_in_pixels_is_refused_before_any_run(put_json):
    assert "nm, not in pixels" in put_json("settings", psf_sigma_nm=1.3).json()["detail"]


def test_change_for_a_run_applies_whole_and_only_to_its_microscope(secured_server, make_acquisition, wait_until):
    def put_settings(microscope, query="", **fields):
        token = AccessPolicy(secured_server.keyring).create_token(Grant(microscope, can_write=True))
        url, headers = f"{secured_server.url}/api/settings{query}", {"Authorization": f"Bearer {token}"}
        return httpx.put(url, json=fields, headers=headers, trust_env=False, timeout=300).status_code

    with make_acquisition(secured_server, secured_server.keys["a"]) as acquisition:
        wait_until(lambda: acquisition.client.stored)
        query = f"?run={acquisition.client.run_id}"
        assert put_settings("b", query, threshold=9) == 404
        assert put_settings("a", min_photons=500) == 200
        assert put_settings(None, query, max_photons=400) == 422  # valid for the run, but not for future runs
        assert get_run_summary(secured_server, acquisition.client.run_id)["changes"] == []
        assert put_settings(None, query, threshold=7) == 200
    restart_server(secured_server)
    assert [secured_server.analyzer.registry.setups.get_state(name).settings.threshold for name in "ab"] == [7, 5]

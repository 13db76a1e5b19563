"""Change a run's settings and preview state while it receives frames."""

import numpy as np
import pytest

import streamloc
from streamloc.analysis import diagnose
from streamloc.simulation import SCMOS, simulate

VIEW = {"left_nm": 0, "top_nm": 0, "pixel_nm": 100, "width": 64, "height": 48}


def test_settings_apply_from_the_recorded_frame(server, put_json, send_frames, blinking_movie):
    with server.create_client() as client:
        send_frames(client, blinking_movie[:17])
        path = f"runs/{client.run_id}/settings"
        for invalid_fields in [{"threshold": 0}, {"box": 8}, {"preset": "STED"}, {"speed": 1}, {"psf_sigma_nm": 1e5}]:
            assert put_json(path, **invalid_fields).status_code == 422
        assert put_json(path, threshold=1000).json()["changes"][0]["frame"] == 17
        send_frames(client, blinking_movie[17:25])
        summary = put_json(path, preset="DNA-PAINT", box=9, threshold=5).json()
        assert summary["feedback"]["goal"]["paint"]
        for frame in blinking_movie[25:]:  # the new box size starts a first block, which is held until the run ends
            client.send(frame)
    stored = streamloc.open_run(client.totals.folder)
    assert [(change.frame, change.settings["threshold"]) for change in stored.info.changes] == [(17, 1000), (25, 5)]
    table = stored.localizations()
    assert table[table["frame"] < 25] == streamloc.localize(blinking_movie[:17], SCMOS)
    assert set(stored.frames()["box"][25:]) == {9} and table["frame"].max() == 39
    assert "over" in put_json(path, threshold=6).json()["detail"]


def test_method_shape_and_limits_apply_live_and_rejections_are_counted(
    server, http_client, put_json, send_frames, blinking_movie
):
    changes = [
        {"method": "fourier-phase", "min_photons": 1900.0, "max_photons": 2100.0},
        {"method": "mle", "psf_shape": "rotated-elliptical", "min_p_value": 0.3},
    ]
    # This also compiles the kernels, so that no request waits for compilation.
    expected_tables = [
        streamloc.localize(blinking_movie, SCMOS, **settings) for settings in (changes[0], changes[0] | changes[1])
    ]
    with server.create_client() as client:
        path = f"runs/{client.run_id}/settings"
        send_frames(client, blinking_movie[:16])
        assert put_json(path, **changes[0]).json()["changes"][-1]["settings"]["overlaps"] == "reject"
        assert "fits no PSF" in put_json(path, psf_shape="airy").json()["detail"]
        send_frames(client, blinking_movie[16:25])
        assert put_json(path, **changes[1]).json()["changes"][-1]["settings"]["overlaps"] == "fit"
        rejected = send_frames(client, blinking_movie[25:])["rejected"]
    stored = streamloc.open_run(client.totals.folder)
    assert all(stored.frames()[name].sum() == rejected[name] > 0 for name in ("too_dim", "too_bright", "misfit"))
    table = stored.localizations()
    for frames, expected_table in zip((range(16, 25), range(25, 40)), expected_tables, strict=True):
        live_x, expected_x = (source["x_nm"][np.isin(source["frame"], frames)] for source in (table, expected_table))
        np.testing.assert_array_equal(live_x, expected_x)


def test_future_runs_use_the_selected_preset(server, http_client, put_json, blinking_movie):
    assert http_client.put("/api/settings", json={"threshold": 9}, headers={"Authorization": ""}).status_code == 403
    response = put_json("settings", preset="PALM").json()
    assert response == http_client.get("/api/settings").json()
    run, preset = (
        http_client.get(f"/api/runs/{server.record_run(blinking_movie[:2])}").json(),
        response["presets"]["PALM"],
    )
    assert preset["settings"].items() <= run["settings"].items() and run["feedback"]["goal"] == preset["goal"]


def test_preview_only_run_serves_frames_and_stores_nothing(server, http_client, put_json, send_frames, blinking_movie):
    assert http_client.put("/api/preview", json={"on": True}, headers={"Authorization": ""}).status_code == 403
    put_json("preview", on=True)
    with server.create_client() as client:
        assert send_frames(client, blinking_movie)["localizations"] == 0
        assert http_client.get(f"/api/runs/{client.run_id}/frame", params=VIEW).status_code == 200
    assert http_client.get("/api/runs").json() == list(server.runs_directory.glob("*/")) == []


def test_recording_begins_where_preview_ends(server, http_client, put_json, send_frames, blinking_movie):
    put_json("preview", on=True)
    with server.create_client() as client:
        send_frames(client, blinking_movie[:10])
        put_json("preview", on=False)
        send_frames(client, blinking_movie[10:])
    run = http_client.get(f"/api/runs/{client.run_id}").json()
    assert [run[f"frames_{kind}"] for kind in ["previewed", "analyzed", "dropped"]] == [10, 30, 0]
    expected = streamloc.localize(blinking_movie, SCMOS)
    assert streamloc.open_run(run["folder"]).localizations() == expected[expected["frame"] >= 10]
    body = http_client.get(f"/api/runs/{client.run_id}/widefield", params=VIEW).content
    mean = (blinking_movie[10:].mean(axis=0) - SCMOS.offset) * SCMOS.photons_per_adu
    np.testing.assert_allclose(np.frombuffer(body, "<f4")[-mean.size :], mean.ravel(), atol=0.01)


def test_preview_turns_off_an_armed_laser(server, acquisition, http_client, put_json, wait_until):
    path = f"/api/runs/{acquisition.client.run_id}"
    wait_until(lambda: http_client.post(f"{path}/arm", headers={"Authorization": f"Bearer {server.token}"}).is_success)
    put_json("preview", on=True)
    assert wait_until(lambda: acquisition.level == 0)
    assert "during Preview" in http_client.post(f"{path}/arm").json()["detail"]


def test_findings_are_reported_during_a_live_run(server, http_client, send_frames, wait_until):
    dark = np.random.default_rng(0).normal(SCMOS.offset + 20, 7, (120, 48, 64)).astype(np.uint16)
    with server.create_client() as client:
        send_frames(client, dark)
        findings = wait_until(lambda: http_client.get(f"/api/runs/{client.run_id}/analysis").json()["findings"])
    assert {"kind": "too_sparse", "current": True}.items() <= findings[0].items()
    stored = streamloc.open_run(client.totals.folder)
    assert diagnose(stored.statistics(), SCMOS, dark.shape[1:])[0].message == findings[0]["message"]


def test_drift_is_corrected_during_a_run_and_refined_at_its_end(server, http_client, send_frames, wait_until):
    movie = simulate(600, shape=(48, 64), structure="pores", density_per_um2=0.5)[0]
    with server.create_client() as client:
        path = f"/api/runs/{client.run_id}/analysis"
        send_frames(client, [*movie[:200], *np.roll(movie[200:], 2, axis=2)])
        live = wait_until(lambda: (drift := http_client.get(path).json()["drift"])["applied"] and drift)
        assert not live["refined"] and live["largest_nm"] == pytest.approx(200, abs=15)
    final = wait_until(lambda: (analysis := http_client.get(path).json())["final"] and analysis)
    assert final["drift"]["curve"]["x_nm"][-1] == pytest.approx(200, abs=3)
    assert final["frc"]["forecast"][0]["resolution_nm"] <= max(final["frc"]["resolution_nm"], final["frc"]["limit_nm"])

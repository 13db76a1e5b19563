"""Arm feedback, set its goal and turn it off over HTTP, against a real `Client` with a laser."""

import time

import pytest

import streamloc


@pytest.fixture
def run_path(acquisition, server, wait_until):
    """The API path of the acquisition's run, once it has a density reading."""
    wait_until(
        lambda: server.analyzer.list_runs() and server.analyzer.list_runs()[0].get_summary()["feedback"]["density"]
    )
    return f"/api/runs/{acquisition.client.run_id}"


def test_laser_level_changes_only_while_armed_and_every_command_is_logged(
    http_client, acquisition, run_path, wait_until
):
    def get_feedback_status():
        return http_client.get(run_path).json()["feedback"]

    assert http_client.put(f"{run_path}/goal", json={"unit": "per_frame", "set_point": 3}).json()["set_point"] == 3
    assert acquisition.commanded_levels == []
    assert http_client.post(f"{run_path}/arm").json()["armed"]
    wait_until(lambda: acquisition.level < 3.5)
    assert http_client.post("/api/off").json() == [acquisition.client.run_id]
    wait_until(lambda: get_feedback_status()["level"] == 0 and not get_feedback_status()["armed"])
    http_client.post(f"{run_path}/arm")
    wait_until(lambda: acquisition.level > 0)
    run = streamloc.open_run(acquisition.close().folder)
    log = run.laser_log()
    assert [event["wanted"] for event in log if event.get("wanted") is not None] == acquisition.commanded_levels
    assert (log[-1]["cause"], acquisition.level) == ("end", 0)
    assert {"goal", "armed", "command", "off", "laser"} == {event["event"] for event in log}
    assert run.info.source == {"roi": [0, 0, 64, 48], "binning": 1}
    assert "over" in http_client.post(f"{run_path}/arm").json()["detail"]


def test_manual_level_change_disarms_and_is_not_overwritten(http_client, acquisition, run_path, wait_until):
    http_client.post(f"{run_path}/arm")
    wait_until(lambda: acquisition.commanded_levels)

    def set_level_and_check_disarmed():
        # Set it on every poll: a manual change between a reading and a command is overwritten.
        acquisition.level = 12
        return not http_client.get(run_path).json()["feedback"]["armed"]

    wait_until(set_level_and_check_disarmed)
    acquisition.close()
    assert acquisition.level == 12


def test_stopping_the_server_turns_an_armed_laser_off(http_client, acquisition, run_path, server, wait_until):
    http_client.post(f"{run_path}/arm")
    wait_until(lambda: acquisition.commanded_levels)
    server.close()
    wait_until(lambda: acquisition.client.laser.cause == "off")
    assert acquisition.level == 0
    acquisition.stopping.set()
    with pytest.raises(streamloc.StreamlocError):
        acquisition.client.close(wait_for_connection=False)
    server.start(acquisition.client.address)  # the fixture closes the client again, which stores its buffered frames


def test_laser_state_is_unknown_once_its_sender_is_gone(http_client, acquisition, run_path, server, wait_until):
    def check_status():
        status = http_client.get(run_path).json()["feedback"]
        assert status["laser_state"] == "unknown" and "off" not in status["notice"] + status["message"]
        assert status["level"] in acquisition.commanded_levels and status["level"] > 0
        assert start_time - 1 < status["level_time_s"] < time.time() + 1

    start_time = time.time()
    assert http_client.post(f"{run_path}/arm").json()["laser_state"] == "known"
    wait_until(lambda: http_client.get(run_path).json()["feedback"]["level"] != 4)
    acquisition.disconnect()
    wait_until(lambda: http_client.get(run_path).json()["state"] == "interrupted")
    check_status()
    server.close()
    server.start()
    check_status()


def test_silent_sender_makes_the_laser_state_unknown_until_it_reports(acquisition, run_path, server, wait_until):
    loop = server.analyzer.list_runs()[0].feedback
    acquisition.stop_sending()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(acquisition.client._guard, "_repeat_report", lambda: None)
        patch.setattr("streamloc.live.feedback.laser_tracker.SILENCE_TIMEOUT_S", 0.2)
        wait_until(lambda: loop.get_status()["laser_state"] == "unknown")
        report_time = loop.get_status()["level_time_s"]
    wait_until(lambda: loop.get_status()["level_time_s"] > report_time)
    run = streamloc.open_run(acquisition.close().folder)
    assert (loop.get_status()["laser_state"], loop.get_status()["level"]) == ("known", 4)
    assert [event["level"] for event in run.laser_log()].count(4) == 1  # repeated reports are not logged


def test_writes_need_the_token_and_invalid_goals_change_nothing(http_client, acquisition, run_path):
    for method, target in [("POST", f"{run_path}/arm"), ("PUT", f"{run_path}/goal"), ("POST", "/api/off")]:
        assert http_client.request(method, target, json={}, headers={"Authorization": ""}).status_code == 403
    region = '{"region": {"left_nm": 6000, "top_nm": 0, "width_nm": 5000, "height_nm": 5000}}'
    for goal in ['{"set_point": NaN}', '{"set_point": 10}', '{"unit": "per_um2"}', '{"self": 1}', "[]", region]:
        assert (
            http_client.put(f"{run_path}/goal", content=goal, headers={"Content-Type": "application/json"}).status_code
            == 422
        )
    status = http_client.get(run_path).json()["feedback"]
    assert (status["goal"], status["armed"], acquisition.commanded_levels) == (streamloc.Goal().model_dump(), False, [])


def test_skipped_and_delayed_frames_are_counted_and_a_closed_run_can_be_removed(
    http_client, server, blinking_movie, wait_until
):
    with server.create_client() as client:
        client.skip(3)
        client.send(blinking_movie[0], age_s=100)
        client.skip(2)
        wait_until(server.analyzer.list_runs)
        assert "no laser" in http_client.post(f"/api/runs/{client.run_id}/arm").json()["detail"]
        with pytest.raises(streamloc.InputError, match="still open"):
            server.analyzer.remove_run(client.run_id)
    frames = streamloc.open_run(client.totals.folder).frames()
    assert (client.totals.offered, client.totals.dropped, frames["frame"].tolist()) == (6, 5, [3])
    assert frames["analyzed_s"][0] - frames["sent_s"][0] > 99
    server.analyzer.remove_run(client.run_id)
    assert http_client.get("/api/runs").json() == []

import json
from unittest.mock import ANY

import numpy as np
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError

from streamloc.live.runs.display_cache import MAX_CACHED_DISPLAYS
from streamloc.simulation import SCMOS

FULL_VIEW = {"left_nm": 0, "top_nm": 0, "pixel_nm": 16, "width": 400, "height": 300}


def decode_image(response):
    header_size = int.from_bytes(response.content[:4], "little")
    header = json.loads(response.content[4 : 4 + header_size])
    values = np.frombuffer(response.content, "<f4", offset=4 + header_size)
    return header, values.reshape(header["height"], header["width"])


def test_runs_are_listed_oldest_first_with_their_counts(server, http_client, blinking_movie):
    assert http_client.get("/api/runs").json() == []
    ids = [server.record_run(blinking_movie), server.record_run(blinking_movie[:5])]
    runs = http_client.get("/api/runs").json()
    assert [(run["id"], run["frames_analyzed"]) for run in runs] == list(zip(ids, [40, 5], strict=True))
    assert runs[0]["localizations"] > runs[1]["localizations"] > 0
    assert http_client.get(f"/api/runs/{ids[1]}").json() == runs[1]
    assert http_client.get(f"/api/runs/{ids[0]}/history").json()["frame"][-1] == 39


def test_image_integrates_to_the_localization_count(server, http_client, blinking_movie):
    run_id = server.record_run(blinking_movie)
    response = http_client.get(f"/api/runs/{run_id}/image", params=FULL_VIEW)
    header, per_um2 = decode_image(response)
    assert per_um2.shape == (300, 400)
    localizations = http_client.get(f"/api/runs/{run_id}").json()["localizations"]
    assert per_um2.sum() * (header["pixel_nm"] / 1000) ** 2 == pytest.approx(localizations, rel=1e-3)
    assert response.headers["Cache-Control"] == "no-store"


def test_frame_route_returns_the_latest_frame_and_its_spot_positions(server, http_client, blinking_movie):
    header, photons = decode_image(
        http_client.get(f"/api/runs/{server.record_run(blinking_movie)}/frame", params=FULL_VIEW)
    )
    assert header["frame"] == 39
    np.testing.assert_array_equal(photons, (blinking_movie[-1] - SCMOS.offset) * SCMOS.photons_per_adu)
    columns, rows = np.array(header["spots"]["accepted"]).T // 100
    assert photons[rows, columns].min() > 4 * np.median(photons)


def test_invalid_view_errors_name_the_parameter(server, http_client, blinking_movie):
    run_id = server.record_run(blinking_movie[:2])
    assert "/api/runs" in http_client.get("/api/runs/absent/image", params=FULL_VIEW).json()["detail"]
    for kind in ["image", "frame"]:
        path = f"/api/runs/{run_id}/{kind}"
        for name, value in [("width", 10**6), ("height", 0), ("pixel_nm", 0), ("left_nm", "nan"), ("zoom", 2)]:
            response = http_client.get(path, params=FULL_VIEW | {name: value})
            assert (response.status_code, name in response.text) == (422, True)
        assert http_client.get(path, params=FULL_VIEW | {"left_nm": -1e9}).status_code == 204
        assert http_client.get(path, params=FULL_VIEW | {"pixel_nm": 1e6}).status_code == 200
        assert http_client.get(path, params=FULL_VIEW | {"pixel_nm": 0.01}).status_code == 200


async def test_websocket_returns_the_requested_run_or_else_the_newest(server, blinking_movie):
    async with connect(server.status_url, proxy=None) as socket:

        async def request_status(run):
            await socket.send(json.dumps({"run": run}))
            return json.loads(await socket.recv())

        assert await request_status(None) == {
            "address": server.analyzer.address,
            "run_ids": [],
            "lasers": 0,
            "compiling": ANY,
            "preview": False,
            "run_previewing": False,
            "notices": [],
            **dict.fromkeys(["run", "history", "analysis", "revision"]),
        }
        first, second = server.record_run(blinking_movie[:3]), server.record_run(blinking_movie[:4])
        assert [(await request_status(run))["run"]["id"] for run in [None, first, "absent"]] == [second, first, second]
        assert (await request_status(first))["history"]["frame"][-1] == 2
        assert "Sec-WebSocket-Extensions" not in socket.response.headers


async def test_malformed_status_request_closes_only_its_websocket(server, http_client):
    for message in ["{", "[]", '{"run": 5}', '{"laser": 1}', b"\0", " " * 5000]:
        async with connect(server.status_url, proxy=None) as socket:
            await socket.send(message)
            with pytest.raises(ConnectionClosedError, match=r"100[89]"):
                await socket.recv()
    assert http_client.get("/api/runs").status_code == 200


def test_evicted_run_is_rendered_from_its_directory(server, http_client, blinking_movie, wait_until):
    evicted_id = server.record_run(blinking_movie[:5])
    before = http_client.get(f"/api/runs/{evicted_id}/image", params=FULL_VIEW).content
    for _ in range(MAX_CACHED_DISPLAYS):
        server.record_run(blinking_movie[:1])
    assert http_client.get(f"/api/runs/{evicted_id}/frame", params=FULL_VIEW).status_code == 204
    assert wait_until(lambda: http_client.get(f"/api/runs/{evicted_id}/image", params=FULL_VIEW).content == before)

import os

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from streamloc import InputError
from streamloc.live.ingest.keyring import Keyring


def test_only_loopback_host_headers_are_accepted(server, http_client):
    for host in ["127.0.0.1", f"localhost:{server.port}", "LOCALHOST:9"]:
        assert http_client.get("/api/runs", headers={"Host": host}).status_code == 200
    for host in ["lab.test", f"localhost.lab.test:{server.port}", "localhost:1@lab.test", ""]:
        response = http_client.get("/api/runs", headers={"Host": host})
        assert (response.status_code, "host name" in response.json()["detail"]) == (403, True)


async def test_only_the_exact_origin_is_accepted(server, http_client):
    assert http_client.get("/api/runs", headers={"Origin": server.url}).status_code == 200
    async with connect(server.status_url, origin=server.url, proxy=None) as socket:
        assert socket.response.status_code == 101
    for origin in ["http://lab.test", "null", "http://127.0.0.1", f"{server.url}0", f"https://127.0.0.1:{server.port}"]:
        headers = {"Origin": origin, "Authorization": f"Bearer {server.token}"}
        assert http_client.get("/api/runs", headers=headers).status_code == 403
        assert http_client.post("/api/runs", headers=headers).status_code == 403
        with pytest.raises(InvalidStatus, match="403"):
            await connect(server.status_url, origin=origin, proxy=None)


async def test_reading_and_writing_need_the_token_on_loopback(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        for method in ["GET", "POST", "PUT", "PATCH", "DELETE"]:
            for authorization in [b"", b"Bearer", b"Bearer \xe9", f"Bearer {server.token[:-1]}"]:
                response = http.request(method, "/api/runs", headers={"Authorization": authorization})
                assert (response.status_code, "token" in response.json()["detail"]) == (403, True)
            authorized = http.request(method, "/api/runs", headers=server.headers)
            assert authorized.status_code == (200 if method == "GET" else 405)
        assert http.get("/metrics").status_code == 403
        assert http.get("/api/runs", params={"token": server.token}).json() == []
    with pytest.raises(InvalidStatus, match="403"):
        await connect(server.status_url.partition("?")[0], proxy=None)


def test_token_survives_a_restart_and_is_private_to_the_account(server, http_client):
    server.close()
    server.start()
    assert http_client.post("/api/off").status_code == 200
    secret_path = Keyring().directory / "links.secret"
    assert os.name != "posix" or secret_path.stat().st_mode & 0o077 == 0
    server.close()
    secret_path.write_text("")
    with pytest.raises(InputError, match=r"links\.secret is damaged.*delete it"):
        server.start()
    server.close()
    secret_path.unlink()
    server.start()
    assert http_client.get("/api/runs").status_code == 403


def test_content_security_policy_forbids_framing_and_external_resources(http_client):
    for path in ["/", "/api/runs", "/absent"]:
        policy = http_client.get(path).headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in policy
        assert "default-src 'self'" in policy
    assert [http_client.get(path).status_code for path in ["/docs", "/redoc", "/openapi.json"]] == [404] * 3


def test_only_files_in_the_web_directory_are_served(http_client):
    assert http_client.get("/js/main.js").headers["Content-Type"].startswith("text/javascript")
    assert http_client.get("/%2e%2e/pyproject.toml").status_code == 404

"""Read and write permissions of each token, the metrics and health endpoints, and TLS."""

import hashlib
import re
import ssl
import subprocess
from contextlib import ExitStack
from datetime import timedelta

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from streamloc import InputError
from streamloc.server import access_middleware, app, certificate
from streamloc.server.access import AccessPolicy, Grant
from streamloc.server.dashboard import TlsOptions


@pytest.fixture
def send_request(secured_server):
    """Sends an HTTP request with a token, or with the token for a `Grant`."""
    with httpx.Client(base_url=secured_server.url, trust_env=False, timeout=60) as http:

        def send_request(token, method, path, headers=(), **options):
            token = AccessPolicy(secured_server.keyring).create_token(token) if isinstance(token, Grant) else token
            auth_headers = {"Authorization": f"Bearer {token}"} if token else {}
            return http.request(method, path, headers=auth_headers | dict(headers), **options)

        yield send_request


@pytest.fixture
def acquisitions(secured_server, make_acquisition, wait_until):
    with (
        make_acquisition(secured_server, secured_server.keys["a"]) as a,
        make_acquisition(secured_server, secured_server.keys["b"]) as b,
    ):
        wait_until(lambda: a.client.stored and b.client.stored)
        yield a, b


def list_routes(server, run_id):
    """Return the method and path of every API route."""
    return [
        (method, "/api" + route.path.format(run_id=run_id, file="table.csv"))
        for create_router in app.ROUTER_FACTORIES
        for route in create_router(server.analyzer).routes
        for method in getattr(route, "methods", ())  # a websocket has none
    ]


def connect_status_socket(server, token, **options):
    return connect(f"{server.url.replace('http', 'ws')}/api/status?token={token}", proxy=None, **options)


def test_requests_with_invalid_token_or_foreign_origin_are_forbidden(secured_server, acquisitions, send_request):
    view_token, foreign_headers = secured_server.token.partition(".")[0], {"Origin": "http://lab.test"}
    for method, path in [
        *list_routes(secured_server, acquisitions[0].client.run_id),
        ("GET", "/metrics"),
        ("GET", "/js/../api/runs"),
    ]:
        for token in [
            "",
            view_token[:-1],
            f"{view_token}.{view_token}",
            f"a~{view_token}",
            f"c~{secured_server.token}",
        ]:
            assert send_request(token, method, path).status_code == 403, (method, path)
        assert send_request(secured_server.token, method, path, foreign_headers).status_code == 403
    for token, origin in [("", None), (view_token[:-1], None), (secured_server.token, foreign_headers["Origin"])]:
        with pytest.raises(InvalidStatus, match="403"):
            connect_status_socket(secured_server, token, origin=origin)
    assert acquisitions[0].commanded_levels == []
    assert [send_request("", "GET", path).status_code for path in ("/", "/js/main.js", "/healthz")] == [200] * 3


def test_view_only_token_can_read_but_not_write(secured_server, acquisitions, send_request):
    view_token, run_id = secured_server.token.partition(".")[0], acquisitions[0].client.run_id
    for method, path in list_routes(secured_server, run_id):
        if method != "GET":
            assert send_request(view_token, method, path, json={}).json() == {"detail": "this link is only for viewing"}
            assert send_request("", method, path, params={"token": secured_server.token}, json={}).status_code == 403
    assert len(send_request(view_token, "GET", "/api/runs").json()) == 2
    assert (
        "x [nm]"
        in send_request("", "GET", f"/api/runs/{run_id}/download/table.csv?token={view_token}&drift=false").text
    )
    assert acquisitions[0].commanded_levels == []


def test_microscope_token_cannot_access_another_microscope(secured_server, acquisitions, send_request, wait_until):
    (a, b), microscope_access = acquisitions, Grant("a", can_write=True)
    for method, path in list_routes(secured_server, b.client.run_id):
        if b.client.run_id in path:
            assert send_request(microscope_access, method, path, json={}).status_code == 404
    assert [run["microscope"] for run in send_request(microscope_access, "GET", "/api/runs").json()] == ["a"]
    assert send_request(microscope_access, "GET", "/metrics").status_code == 403
    table = send_request(microscope_access, "GET", f"/api/runs/{a.client.run_id}/download/table.csv").content
    table_path = (
        f"/api/runs/{send_request(microscope_access, 'POST', '/api/tables?name=a.csv', content=table).json()['id']}"
    )
    assert [send_request(Grant(name), "GET", table_path).status_code for name in ("a", "b", None)] == [200, 404, 200]
    with connect_status_socket(secured_server, AccessPolicy(secured_server.keyring).create_token(Grant("a"))) as socket:
        socket.send(f'{{"run": "{b.client.run_id}"}}')
        assert b.client.run_id not in socket.recv(60)

    assert (
        send_request(microscope_access, "PUT", "/api/settings", json={"threshold": 9}).json()["settings"]["threshold"]
        == 9
    )
    assert send_request(Grant("b"), "GET", "/api/settings").json()["settings"]["threshold"] == 5
    assert send_request(microscope_access, "POST", "/api/off").json() == [a.client.run_id]
    send_request(microscope_access, "PUT", "/api/preview", json={"on": True})
    wait_until(lambda: a.level == 0 and secured_server.analyzer.get_run(a.client.run_id).previewed_count > 3)
    assert (b.commanded_levels, secured_server.analyzer.get_run(b.client.run_id).previewed_count) == ([], 0)
    assert len(send_request(secured_server.token, "POST", "/api/off").json()) == 2


def test_tokens_survive_a_restart_but_not_key_revocation(secured_server, send_request, tmp_path):
    server_token, microscope_access = (
        secured_server.token,
        AccessPolicy(secured_server.keyring).create_token(Grant("a")),
    )
    secured_server.close()
    secured_server.start()
    assert (secured_server.token, send_request(microscope_access, "GET", "/api/runs").status_code) == (
        server_token,
        200,
    )
    with connect_status_socket(secured_server, microscope_access) as socket:
        secured_server.keyring.revoke_key("a")
        socket.send("{}")
        with pytest.raises(ConnectionClosedError, match="revoked"):
            socket.recv(60)
    assert send_request(microscope_access, "GET", "/api/runs").status_code == 403
    secured_server.keyring.issue_key("a", tmp_path / "new.key")
    assert send_request(microscope_access, "GET", "/api/runs").status_code == 403


def test_server_wide_settings_change_only_the_given_fields_of_each_microscope(
    secured_server, send_request, astigmatic_dataset, monkeypatch
):
    monkeypatch.setattr(secured_server.analyzer, "warm_up", lambda settings: None)
    grant, server_token = Grant("a", can_write=True), secured_server.token
    psf = send_request(grant, "POST", "/api/psfs?name=a.psf", content=astigmatic_dataset[0].read_bytes()).json()["file"]
    assert send_request(grant, "PUT", "/api/settings", json={"psf": psf}).is_success
    assert send_request(server_token, "PUT", "/api/settings", json={"preset": "PALM", "threshold": 7}).is_success
    assert send_request(server_token, "PUT", "/api/settings", json={"method": "radial"}).status_code == 422
    for name, expected_psf in (("a", psf), ("b", None), (None, None)):
        response = send_request(Grant(name), "GET", "/api/settings").json()
        values = [response["preset"], *map(response["settings"].get, ("psf", "threshold", "method"))]
        assert values == ["PALM", expected_psf, 7, "mle"]


def test_too_many_viewers_are_refused_but_a_laser_can_still_be_turned_off(
    secured_server, send_request, wait_until, monkeypatch
):
    with ExitStack() as viewers:
        for _ in range(access_middleware.MAX_CONCURRENT_READERS["websocket"]):
            viewers.enter_context(connect_status_socket(secured_server, secured_server.token))
        with pytest.raises(InvalidStatus):
            connect_status_socket(secured_server, secured_server.token)
        viewers.enter_context(
            connect_status_socket(secured_server, AccessPolicy(secured_server.keyring).create_token(Grant("a")))
        )
    monkeypatch.setitem(access_middleware.MAX_CONCURRENT_READERS, "http", 0)
    assert "limit" in send_request(secured_server.token, "GET", "/api/runs").json()["detail"]
    assert send_request(secured_server.token, "POST", "/api/off").status_code == 200
    for body in (bytes(access_middleware.MAX_BODY_BYTES + 1), iter([b"{}"])):
        assert send_request(secured_server.token, "PUT", "/api/settings", content=body).status_code == 413


def test_metrics_are_per_microscope_and_health_reflects_the_ingest_thread(
    secured_server, acquisitions, send_request, monkeypatch, caplog
):
    totals = acquisitions[0].close()
    send_request("", "GET", "/api/runs")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(send_request(Grant(), "GET", "/metrics").text)
        for sample in family.samples
    }
    assert samples["streamloc_frames_analyzed_total", "a"] == totals.analyzed
    assert samples["streamloc_localizations_total", "a"] == totals.localizations
    assert (samples["streamloc_runs_open", "a"], samples["streamloc_runs_open", "b"]) == (0, 1)
    assert samples["streamloc_refusals_total", "forbidden"] == 1
    assert re.search(r"refused a request from 127\.0\.0\.1: this needs the token", caplog.text)
    assert send_request("", "GET", "/healthz").text == "ok\n"
    monkeypatch.setattr("streamloc.live.analyzer.STALL_TIMEOUT_S", 0)
    assert send_request("", "GET", "/healthz").status_code == 503


def test_dashboard_serves_https_and_wss(secured_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with pytest.raises(InputError, match="must be matching PEM files"):
        TlsOptions(ssl_certfile=certificate)
    secured_server.close()
    secured_server.tls = TlsOptions(ssl_certfile=certificate, ssl_keyfile=key)
    secured_server.start()
    ssl_context = ssl.create_default_context(cafile=certificate)
    assert secured_server.url.startswith("https://")
    url, headers = secured_server.url, {"Authorization": f"Bearer {secured_server.token}"}
    with httpx.Client(verify=ssl_context, trust_env=False, headers=headers) as http:
        assert http.get(f"{url}/api/runs", headers={"Origin": url}).json() == []
        assert http.get(f"{url}/api/runs", headers={"Origin": url.replace("s:", ":")}).status_code == 403
    with connect_status_socket(
        secured_server, secured_server.token, ssl=ssl_context, origin=secured_server.url
    ) as socket:
        socket.send("{}")
        assert "run_ids" in socket.recv(60)


def test_dashboard_beyond_loopback_serves_https_with_a_persistent_certificate(secured_server, monkeypatch, caplog):
    def restart_server():
        secured_server.close()
        secured_server.start()
        return (secured_server.keyring.directory / "certificate-127.0.0.1.pem").read_text()

    monkeypatch.setattr("streamloc.server.dashboard.is_loopback", lambda host: False)
    caplog.set_level("INFO", "streamloc")
    pem = restart_server()
    assert hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).digest().hex(":").upper() in caplog.text
    assert restart_server() == pem
    with httpx.Client(verify=ssl.create_default_context(cadata=pem), trust_env=False, timeout=60) as http:
        assert http.get(f"{secured_server.url}/api/runs", headers=secured_server.headers).json() == []
        with pytest.raises(httpx.TransportError):
            http.get(f"http://127.0.0.1:{secured_server.port}/healthz")
    monkeypatch.setattr(certificate, "RENEWAL_MARGIN", timedelta(days=1000))
    assert restart_server() != pem

"""The deployment commands and the docker-compose.yml services, run across two network namespaces."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import streamloc
from streamloc.simulation import SCMOS

ROOT = Path(__file__).parents[2]
HTTP_GET_SCRIPT = """
import glob, ssl, sys, urllib.request as web
context = ssl.create_default_context(cafile=glob.glob("**/certificate-*.pem", recursive=True)[0])
context.check_hostname = "analyzer" not in sys.argv[1]  # only the camera's host knows the server by that name
request = web.Request(sys.argv[1], headers={"Authorization": f"Bearer {sys.argv[2]}"})
print(web.build_opener(web.ProxyHandler({}), web.HTTPSHandler(context=context)).open(request).read().decode())
"""


def read_token(analyzer):
    return next(line for line in analyzer.stdout if "Dashboard" in line).split("#token=")[1].split()[0]


def test_link_outage_loses_no_frame_and_unauthenticated_sender_is_refused(hosts, blinking_movie, tmp_path):
    server, camera = hosts
    np.save(tmp_path / "movie.npy", blinking_movie)
    streamloc.localize(blinking_movie, SCMOS)  # fills the kernel cache for the analyzer
    analyzer = server.start_process("streamloc", "serve", "--listen", "tcp://0.0.0.0:5555", "--host", "0.0.0.0")
    token = read_token(analyzer)
    server.run_command("streamloc", "keys", "scope")
    camera.run_command("python", Path(__file__).with_name("remote_sender.py"))
    (summary,) = json.loads(
        camera.run_command("python", "-c", HTTP_GET_SCRIPT, "https://analyzer:8000/api/runs", token)
    )
    assert (summary["microscope"], summary["state"], summary["frames_dropped"]) == ("scope", "finished", 0)
    plain_request = ("python", "-c", HTTP_GET_SCRIPT, "http://analyzer:8000/healthz", "")
    assert camera.run_command(*plain_request, check=False) is None
    run = streamloc.open_run(summary["folder"])
    assert run.frames()["frame"].tolist() == list(range(len(blinking_movie)))
    analyzer.send_signal(signal.SIGTERM)
    log = analyzer.stdout.read()
    # Depending on timing, the outage may interrupt the run. A resumed run estimates its background again.
    parts = np.split(blinking_movie, [int(frame) for frame in re.findall(r"resumed by scope at frame (\d+)", log)])
    expected = streamloc.Localizations.concatenate(streamloc.localize(part, SCMOS) for part in parts if len(part))
    for column in ("x_nm", "y_nm", "photons"):
        assert np.array_equal(run.localizations()[column], expected[column])
    assert "WARNING refused a sender with no key" in log
    assert f"WARNING refused a request from {camera.ip}" in log


@pytest.fixture(scope="module")
def services(require_dependency):
    """The services, as `docker-compose config` resolves them."""
    require_dependency(program := shutil.which("docker-compose"), "docker-compose on PATH")
    text = subprocess.check_output([program, "--profile", "cluster", "config"], cwd=ROOT)
    return yaml.safe_load(text)["services"]


def test_compose_publishes_on_loopback_only_and_runs_no_service_as_root(services):
    assert {name for name, service in services.items() if "profiles" not in service} == {
        "keys",
        "analyzer",
        "microscope",
    }
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] if isinstance(port, dict) else port.split(":")[0] for port in ports] == ["127.0.0.1"] * 2
    assert not any("user" in service for service in services.values())
    dockerfile = (ROOT / "services" / "Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["10001"]
    assert all((ROOT / source).exists() for line in re.findall(r"COPY (.*) /", dockerfile) for source in line.split())


def test_compose_builds_its_image_once_and_never_pulls_it(services):
    assert [name for name, service in services.items() if "build" in service] == ["keys"]
    declared = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]  # version 1 drops `pull_policy`
    assert {(service["image"], service["pull_policy"]) for service in declared.values()} == {("streamloc", "never")}


def test_compose_commands_and_health_checks_work_together(services, hosts, blinking_movie, tmp_path, wait_until):
    server, camera = hosts
    streamloc.localize(blinking_movie, SCMOS)  # fills the kernel cache for the services
    for volume in ("runs", "keys", "microscope"):
        (tmp_path / volume).mkdir()

    def get_command(name):
        return shlex.split(command_line) if isinstance(command_line := services[name]["command"], str) else command_line

    def is_healthy(name):
        return (
            server.run_command("env", "no_proxy=*", *services[name]["healthcheck"]["test"][1:], check=False) is not None
        )

    def http_get(path):
        return server.run_command("python", "-c", HTTP_GET_SCRIPT, f"https://127.0.0.1:8000/{path}", token)

    assert not is_healthy("analyzer")
    server.run_command(*get_command("keys"))
    analyzer, _, _ = (server.start_process(*get_command(name)) for name in ("analyzer", "scheduler", "workers"))
    token = read_token(analyzer)
    microscope = camera.start_process(*get_command("microscope"))
    assert "already holds" in server.run_command(*get_command("keys"))
    wait_until(lambda: "streamloc_cluster_threads 2" in http_get("metrics"))
    assert all(map(is_healthy, ("analyzer", "scheduler", "workers")))
    wait_until(lambda: re.search(r'streamloc_localizations_total\{microscope="simulated"} [1-9]', http_get("metrics")))
    listening = {line.split()[3] for line in server.run_command("ss", "-Hltn").splitlines()}
    assert {address for address in listening if not address.startswith("127.0.0.1:")} == {
        "0.0.0.0:5555",
        "0.0.0.0:8000",
    }

    for service in (analyzer, microscope):
        service.send_signal(signal.SIGTERM)
        assert service.wait(120) == 0, service.stdout.read()
    (run_directory,) = (tmp_path / "runs").iterdir()
    run = streamloc.open_run(run_directory)
    assert (run.info.state, run.info.microscope, run.laser_log()[0]["event"]) == ("finished", "simulated", "armed")

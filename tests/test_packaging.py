"""The wheel, installed outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from subprocess import PIPE, STDOUT

import httpx
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def scripts_directory(tmp_path):
    """The scripts directory of an environment that has the wheel, and imports this environment's other packages."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    venv_directory = tmp_path / "environment"
    venv.create(venv_directory, symlinks=os.name != "nt")
    subprocess.run([sys.executable, "-m", "pip", "--python", venv_directory, "install", "--no-deps", wheel], check=True)
    paths = sysconfig.get_paths("venv", vars={"base": venv_directory, "platbase": venv_directory})
    # The .pth files of a directory that a .pth file names are ignored, so the editable checkout is not importable.
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return Path(paths["scripts"])


def test_installed_wheel_runs_the_demo(scripts_directory, tmp_path):
    # Only the scripts directory is on PATH: no Node.js. The kernels compile afresh, as on a user's first run.
    environment = os.environ | {"PATH": str(scripts_directory), "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    arguments = [scripts_directory / "streamloc", "demo", "--port", "0", "--no-browser"]
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment, stdout=PIPE, stderr=STDOUT, text=True) as demo:
        try:
            assert "Compiling" in demo.stdout.readline()
            url, token = re.search(r"(http://127\.0\.0\.1:\d+)/#token=(\S+)", demo.stdout.readline()).groups()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as browser:
                assert browser.get("/").content == (ROOT / "web" / "index.html").read_bytes()
                for file in (ROOT / "web").rglob("*.*js"):
                    assert browser.get(file.relative_to(ROOT / "web").as_posix()).content == file.read_bytes(), file
                deadline = time.monotonic() + 120
                while not any(run["localizations"] for run in browser.get(f"/api/runs?token={token}").json()):
                    assert time.monotonic() < deadline, "the demo localized nothing"
                    time.sleep(0.1)
        finally:
            demo.terminate()

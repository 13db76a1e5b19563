"""Install streamloc in `.venv` if necessary, and run it. Any Python 3 can start this; it obtains the required version.

python run.py demo [OPTIONS]    a simulated microscope and the dashboard; the options of `streamloc demo`
python run.py test [OPTIONS]    the tests, in two processes; pytest's options, such as -n 0 for one
python run.py setup             only install, with the development tools and other programs' readers
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
INTERPRETER = "Scripts/python.exe" if os.name == "nt" else "bin/python"
VENV = ROOT / ".venv"
PYTHON = VENV / INTERPRETER
PEER_VENV = VENV / "peers"
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
# The tests read our tables with Picasso and locan, whose pins conflict with ours, so they get a separate environment.
# Picasso's readers need only these few of its dependencies, and not Qt.
PEER_PACKAGES = (
    ["--no-deps", "picassosr==1.0.0"],
    ["locan==0.22.0", "pandas<3", "h5py", "nd2", "numba", "playsound3", "pyyaml"],
)
XDIST_OPTIONS = ["--numprocesses=2", "--dist=loadgroup", "--no-loadscope-reorder"]  # tests/conftest.py sets the groups
TASK_MODULES = {"demo": ["streamloc", "demo"], "test": ["pytest", *XDIST_OPTIONS], "setup": []}


def has_required_version(python: Path) -> bool:
    try:
        return subprocess.check_output([python, "--version"], text=True).startswith(f"Python {REQUIRED_VERSION}.")
    except (OSError, subprocess.CalledProcessError):
        return False


def create_venv() -> None:
    """Replace `VENV` by an empty environment of the required Python, which uv finds or downloads if this is another."""
    venv_arguments = ["-m", "venv", "--clear", VENV]
    if has_required_version(Path(sys.executable)):
        subprocess.check_call([sys.executable, *venv_arguments])
        return
    print(f"Looking for Python {REQUIRED_VERSION}, which streamloc requires.", flush=True)
    with tempfile.TemporaryDirectory() as uv_directory:
        try:
            uv = [shutil.which("uv")]
            if uv[0] is None:
                subprocess.check_call([sys.executable, "-m", "venv", uv_directory])
                subprocess.check_call([Path(uv_directory, INTERPRETER), *PIP_INSTALL, "uv"])
                uv = [Path(uv_directory, INTERPRETER), "-m", "uv"]
            uv_run = [*uv, "run", "--isolated", "--no-project", "--python", REQUIRED_VERSION]
            subprocess.check_call([*uv_run, "python", *venv_arguments])
        except subprocess.CalledProcessError:
            command = f"py -{REQUIRED_VERSION}" if os.name == "nt" else f"python{REQUIRED_VERSION}"
            sys.exit(
                f"Python {REQUIRED_VERSION} was not found and could not be downloaded: see the message above. "
                f"Install it from python.org, then run `{command} run.py` with the same arguments."
            )


def install_packages(python: Path, arguments: list) -> None:
    if subprocess.call([python, *PIP_INSTALL, *arguments], cwd=ROOT):
        sys.exit("pip could not install the dependencies: see its message above, and check the network connection")


def install_streamloc(development: bool) -> None:
    """Install, unless the stamp files record an installation for this directory and these requirements."""
    state = os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes() + repr(PEER_PACKAGES).encode()
    stamps = [VENV / "installed", VENV / "installed-dev"][: 1 + development]
    if not has_required_version(PYTHON):
        create_venv()
    if all(stamp.exists() and stamp.read_bytes() == state for stamp in stamps):
        return
    print(f"Installing streamloc in {VENV}. The first time takes a minute or two.", flush=True)
    install_packages(PYTHON, ["--editable", ".[dev]" if development else "."])
    if development:
        subprocess.check_call([PYTHON, "-m", "venv", PEER_VENV])
        for packages in PEER_PACKAGES:
            install_packages(PEER_VENV / INTERPRETER, ["--no-compile", "--no-warn-conflicts", *packages])
    for stamp in stamps:
        stamp.write_bytes(state)


def exec_command(command: list) -> None:
    """Run `command` in place of this process: it receives Ctrl-C, and its exit status is ours."""
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def main(task: str = "", *options: str) -> None:
    if task not in TASK_MODULES:
        sys.exit(__doc__)
    install_streamloc(development=task != "demo")
    if task == "test":
        os.chdir(ROOT)
    if TASK_MODULES[task]:
        exec_command([str(PYTHON), "-m", *TASK_MODULES[task], *options])


if __name__ == "__main__":
    main(*sys.argv[1:])

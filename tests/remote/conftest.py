"""Two hosts joined by a veth pair: network namespaces inside a user namespace, which needs no privileges."""

import os
import shutil
import signal
import subprocess
import sysconfig
import threading
from contextlib import ExitStack, suppress

import pytest

PROCESS_TIMEOUT_S = 300  # so that a test that waits for a process's output cannot hang


@pytest.fixture(scope="session")
def require_dependency():
    def require(is_available, description):
        if not is_available:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"requires {description}")

    return require


class Host(ExitStack):
    """A network and mount namespace. Exiting the context kills every process that was started in it."""

    def __init__(self, directory, ip, unshare_command):
        super().__init__()
        self.directory, self.ip, self._command_prefix = directory, ip, []
        path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}:/usr/sbin"
        self._environment = os.environ | {"PATH": path, "XDG_DATA_HOME": str(directory / ip)}
        namespace_process = self.start_process(*unshare_command, "--net", "--mount", "sh", "-c", "echo; exec cat")
        namespace_process.stdout.readline()
        self.pid = namespace_process.pid
        self._command_prefix = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--preserve-credentials",
            "--net",
            "--mount",
        ]
        self._command_prefix.append(f"--wd={directory}")

    def start_process(self, *arguments):
        pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        arguments = [*self._command_prefix, *map(str, arguments)]
        process = self.enter_context(
            subprocess.Popen(arguments, env=self._environment, start_new_session=True, **pipe_options)
        )
        self.callback(self._kill_process_group, process)
        (timer := threading.Timer(PROCESS_TIMEOUT_S, self._kill_process_group, [process])).start()
        self.callback(timer.cancel)
        return process

    def run_command(self, *arguments, check=True):
        """Return the command's output. If it fails, raise, or return None if `check` is False."""
        output, _ = (process := self.start_process(*arguments)).communicate(timeout=120)
        assert process.returncode == 0 or not check, output
        return None if process.returncode else output

    @staticmethod
    def _kill_process_group(process):
        with suppress(ProcessLookupError):
            if process.returncode is None:  # not yet reaped, so its pid cannot have been reused
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def hosts(tmp_path, require_dependency):
    """The server, and the camera's host, which resolves it as "analyzer". Both veth interfaces are named "cable"."""
    unshare_user = ["unshare", "--user", "--map-root-user"]
    is_supported = (
        shutil.which("unshare") and subprocess.run([*unshare_user, "--net", "--mount", "true"]).returncode == 0
    )
    require_dependency(
        is_supported and shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin"), "user namespaces and iproute2"
    )
    with Host(tmp_path, "192.0.2.1", unshare_user) as server:
        unshare_in_same_user = ["nsenter", f"--target={server.pid}", "--user", "--preserve-credentials", "unshare"]
        with Host(tmp_path, "192.0.2.2", unshare_in_same_user) as camera:
            server.run_command(*f"ip link add cable type veth peer name cable netns {camera.pid}".split())
            for host in (server, camera):
                host.run_command(
                    "sh", "-ec", f"ip address add {host.ip}/24 dev cable; ip link set cable up; ip link set lo up"
                )
            (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{server.ip} analyzer\n")
            camera.run_command(
                "mount", "--bind", tmp_path / "hosts", "/etc/hosts"
            )  # only in that host's mount namespace
            yield server, camera

"""Shared fixtures: a real analyzer behind a real web server, simulated movies, and a file fuzzer."""

import os
import random
import re
import threading
import time
from contextlib import ExitStack, closing

import pytest

from streamloc import Laser, Settings, calibrate_psf
from streamloc.live.analyzer import Analyzer
from streamloc.live.ingest.keyring import Keyring
from streamloc.server.dashboard import bind_listener, serve_dashboard
from streamloc.simulation import SCMOS, Scene, bead_stack, simulate
from streamloc.wire.client import Client

# One process compiles the common kernels while the other runs tests that need none. Slow directories come first.
DIRECTORY_ORDER = (
    "localization",
    "io",
    "wire",
    "test_packaging.py",
    "estimators",
    "cameras",
    "depth",
    "web",
    "beads",
    "remote",
)
threading.stack_size(1 << 20)  # the smallest default on Windows; every kernel must fit in it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Run each directory in one process, so that its fixtures are created and its kernels compiled only once."""
    if hasattr(config, "workerinput"):
        directories = {item: item.nodeid.split("::")[0].split("/")[1] for item in items}
        items.sort(key=lambda item: (*DIRECTORY_ORDER, directories[item]).index(directories[item]))
        for item, directory in directories.items():
            item.add_marker(pytest.mark.xdist_group(directory))


@pytest.fixture(scope="session", autouse=True)
def isolate_user_data(tmp_path_factory):
    """Keep the servers' secrets out of the user's data directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        yield


class ServerHarness(ExitStack):
    port = 0

    def __init__(self, runs_directory, keyring=None, tls=None):
        super().__init__()
        self.runs_directory, self.keyring, self.tls = runs_directory, keyring, tls

    def start(self, listen="tcp://127.0.0.1:0", **analyzer_options):
        """Start the analyzer and the dashboard. A restart after `close` reuses the HTTP port."""
        listener = self.enter_context(bind_listener(self.port))
        self.port = listener.getsockname()[1]
        analyzer = Analyzer(listen, self.runs_directory, Settings(), 1, keyring=self.keyring, **analyzer_options)
        self.analyzer = self.enter_context(analyzer)
        self.link = self.enter_context(serve_dashboard(self.analyzer, listener, self.tls))
        self.url, self.token = self.link.split("/#token=")
        self.headers = {"Authorization": f"Bearer {self.token}"}
        self.status_url = f"{self.url.replace('http', 'ws', 1)}/api/status?token={self.token}"

    def create_client(self, name=""):
        return Client(self.analyzer.address, SCMOS, name=name)

    def record_run(self, frames, name=""):
        with self.create_client(name) as client:
            for frame in frames:
                client.send(frame)
        return client.run_id


@pytest.fixture
def server(tmp_path):
    with ServerHarness(tmp_path / "runs") as server:
        server.start()
        yield server


@pytest.fixture
def secured_server(tmp_path):
    """A server with keys for the microscopes "a" and "b". Its `keys` attribute maps each name to its key file."""
    with ServerHarness(tmp_path / "runs", Keyring(tmp_path / "keys")) as server:
        server.keys = {name: tmp_path / f"{name}.key" for name in "ab"}
        for name, file in server.keys.items():
            server.keyring.issue_key(name, file)
        server.start()
        yield server


@pytest.fixture(scope="session")
def blinking_movie():
    """40 frames of a field 6.4 µm wide and 4.8 µm high."""
    return simulate(40, shape=(48, 64), density_per_um2=0.3)[0]


@pytest.fixture(scope="session")
def astigmatic_dataset(tmp_path_factory):
    """The path of an astigmatic PSF calibration, and 40 frames simulated with that PSF."""
    scene, path = Scene(shape=(48, 64), psf="astigmatic"), tmp_path_factory.mktemp("psf") / "beads.psf"
    calibrate_psf(
        bead_stack(scene, 21, 60, beads=1, bead_photons=100_000)[0], SCMOS, z_step_nm=60, model="astigmatic"
    ).save(path)
    return path, simulate(40, scene, z_range_nm=(-300, 300), photons=5000)[0]


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(condition)
            time.sleep(0.005)
        return value

    return wait


@pytest.fixture(scope="session")
def corrupt_files():
    """A generator function that corrupts one of `files` before each iteration, and restores it afterwards.

    It yields `count` seeds, multiplied by the environment variable STREAMLOC_FUZZ.
    """

    def corrupt_bytes(content, rng):
        offset = rng.choice([rng.randrange(len(content)), rng.randrange(600), -rng.randrange(600)]) % len(content)
        number = rng.choice(
            [0, 1, 2, 255, 16384, 65535, 2**31 - 1, 2**32 - 1, offset, len(content), rng.getrandbits(16)]
        )
        if (tokens := list(re.finditer(rb'(?<=[ =:"(\[])[\d.]+|"\w*"', content))) and rng.random() < 0.3:
            token = rng.choice(tokens)
            replacements = [number, -1, 10**30, "1e999", "NaN", "null", "[]", "{}", '"x"', ""]
            replacement = str(rng.choice(replacements)).encode().ljust(len(token[0]))
            return content[: token.start()] + replacement + content[token.end() :]
        replacement = rng.choice(
            [rng.randbytes(1), number.to_bytes(4, "little"), bytes(rng.randrange(300)), b"[" * 2000]
        )
        if rng.random() < 0.9:
            return content[:offset] + replacement + content[offset + len(replacement) :]
        return content[: offset + 1]

    def iter_corruptions(files, count):
        originals = {file: file.read_bytes() for file in sorted(files)}
        for seed in range(count * int(os.environ.get("STREAMLOC_FUZZ", 1))):
            rng = random.Random(seed)
            file = rng.choice(list(originals))
            for _ in range(rng.choice([1, 1, 2, 4])):
                file.write_bytes(corrupt_bytes(file.read_bytes() or b" ", rng))
            yield seed
            file.write_bytes(originals[file])

    return iter_corruptions


class FakeAcquisition:
    """An acquisition program with a laser. A thread sends `movie` in a loop at 50 fps."""

    is_disconnected = False

    def __init__(self, server, movie, key=None):
        self.level, self.commanded_levels, self.stopping = 4.0, [], threading.Event()
        laser = Laser(set=lambda level: self.set_level(level), get=lambda: self.level, ceiling=10)  # patchable
        source = {"roi": (0, 0, 64, 48), "binning": 1}
        self.client = Client(server.analyzer.address, SCMOS, key=key, laser=laser, source=source)
        self.thread = threading.Thread(target=self.send_frames, args=(movie,))
        self.thread.start()

    def set_level(self, level):
        self.level = level
        self.commanded_levels.append(level)

    def send_frames(self, movie):
        while not self.stopping.wait(0.02):
            self.client.send(movie[self.client.offered % len(movie)])

    def stop_sending(self):
        self.stopping.set()
        self.thread.join()

    def disconnect(self):
        """Drop the connection without a report or an `end`, as a killed program does."""
        self.stop_sending()
        self.client._connection.stop()
        self.is_disconnected = True

    def close(self):
        self.stop_sending()
        return self.client.close_laser() if self.is_disconnected else self.client.close()


@pytest.fixture
def make_acquisition(blinking_movie, monkeypatch):
    for module in ("wire.laser", "live.feedback.loop"):  # so that a stall on a loaded computer does not disarm the loop
        monkeypatch.setattr(f"streamloc.{module}.MAX_COMMAND_LIFETIME_S", 60)
    for name in ("RESTORE_WINDOW_S", "VERIFICATION_S"):  # so that `close` returns sooner
        monkeypatch.setattr(f"streamloc.wire.laser_state.{name}", 0.2)
    return lambda server, key=None: closing(FakeAcquisition(server, blinking_movie, key))


@pytest.fixture
def acquisition(server, make_acquisition):
    with make_acquisition(server) as acquisition:
        yield acquisition

import numpy as np
import pytest

from streamloc import Localizations
from streamloc.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command, asserts its exit `status`, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_cli(line, *arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*line.split(), *map(str, arguments)])
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        return output

    return run_cli


@pytest.fixture(scope="session")
def drifting_table():
    """2,000 frames of 300 sites that blink for 3 frames each, and two beads. All drift by 100 nm in x."""
    rng = np.random.default_rng(0)
    sites = rng.uniform(500, 5500, (300, 2))[rng.integers(300, size=6000)]
    frames = np.r_[(rng.integers(1998, size=6000)[:, None] + np.arange(3)).ravel(), np.tile(np.arange(2000), 2)]
    positions = np.r_[sites.repeat(3, axis=0), np.repeat([[200.0, 300.0], [5800.0, 5700.0]], 2000, axis=0)]
    photons = np.r_[rng.uniform(300, 3000, 18000), np.full(4000, 20000)]
    precision_nm = 200 / np.sqrt(photons)
    x, y = (positions + precision_nm[:, None] * rng.normal(size=positions.shape)).T
    columns = {"frame": frames, "x_nm": x + frames / 20, "y_nm": y, "photons": photons, "precision_nm": precision_nm}
    table = Localizations(columns | {"background": np.full(len(x), 20), "sigma_nm": np.full(len(x), 130)})
    return table[np.argsort(frames, kind="stable")]

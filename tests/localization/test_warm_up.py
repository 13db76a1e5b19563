"""Warm-up compiles every kernel that a live run needs, and any later compilation is logged."""

import subprocess
import sys

import numba
from numba.core.event import install_listener

from streamloc.live.monitoring import compile_listener

# Runs in a separate process, in which no other test has loaded a kernel.
WARM_UP_SCRIPT = """
import numpy as np, streamloc
from streamloc.execution.warm_up import warm_up
from streamloc.simd.cache_files import KernelCache
from streamloc.simulation import EMCCD, SCMOS, simulate, with_pixel_maps

mapped = with_pixel_maps(SCMOS, (128, 128))
runs = [(simulate(40, camera=mapped, density_per_um2=1, beads=2)[0], mapped), (np.float32(simulate(40)[0]), SCMOS)]
runs.append((simulate(40, camera=EMCCD, background=0.3, photons=300, density_per_um2=1)[0], EMCCD))
warm_up(streamloc.Settings(), all_noise_models=True)
KernelCache.load_overload = None
assert all(len(streamloc.localize(*run)) for run in runs)
"""


def test_warm_up_loads_the_kernels_of_every_camera_type():
    process = subprocess.run([sys.executable, "-c", WARM_UP_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_consecutive_compilations_are_logged_once(caplog, monkeypatch):
    caplog.set_level("INFO", "streamloc")
    monkeypatch.setattr(compile_listener, "MAX_COMPILE_GAP_S", 1e6)
    with install_listener("numba:compile", compile_listener.CompileListener()) as listener:
        assert not listener.is_compiling
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
    assert listener.is_compiling and caplog.text.count("compiling for this computer") == 1
    monkeypatch.setattr(compile_listener, "MAX_COMPILE_GAP_S", 0)
    assert not listener.is_compiling

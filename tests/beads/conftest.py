"""Bead stacks from the simulator."""

import pytest

from streamloc.simulation import Scene, bead_stack


@pytest.fixture(scope="session")
def astigmatic_scene():
    return Scene(psf="astigmatic", bead_photons=30_000)


@pytest.fixture(scope="session")
def bead_frames(astigmatic_scene):
    """Four beads, in 41 planes 40 nm apart."""
    frames = bead_stack(astigmatic_scene, 41, 40)[0]
    frames.flags.writeable = False
    return frames

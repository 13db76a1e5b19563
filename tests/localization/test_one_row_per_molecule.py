"""A molecule that diffuses during the exposure is elongated, but is not a pair."""

import numpy as np
import pytest

import streamloc
from streamloc.simulation import SCMOS, Scene, draw

SCENE = Scene(shape=(96, 96), photons=3000, background=15)
FRAME_COUNT, STEP_COUNT, EXPOSURE_S = 200, 12, 0.02


def sample_positions(rng):
    """Return x and y in nm, of shape (2, frames, 4): one random position in each quadrant."""
    quadrant_corners = 4800 * np.array([[0, 1, 0, 1], [0, 0, 1, 1]])
    return quadrant_corners[:, None] + rng.uniform(1000, 3800, (2, FRAME_COUNT, 4))


def count_rows_per_quadrant(table):
    indices = 4 * table["frame"] + (table["x_nm"] // 4800 + 2 * (table["y_nm"] // 4800)).astype(int)
    return np.bincount(indices, minlength=4 * FRAME_COUNT).reshape(FRAME_COUNT, 4)


def draw_diffusing(rng, positions, diffusion_um2_per_s, photons):
    step_std_nm = 1000 * np.sqrt(2 * diffusion_um2_per_s * EXPOSURE_S / STEP_COUNT)
    x, y = positions[..., None] + rng.normal(0, step_std_nm, (*positions.shape, STEP_COUNT)).cumsum(axis=-1)
    return draw(SCENE, x, y, frame=np.arange(FRAME_COUNT)[:, None, None], photons=photons / STEP_COUNT)[0]


@pytest.mark.parametrize("diffusion_um2_per_s", [0.4, 1.0])
def test_diffusing_molecule_gives_one_row(diffusion_um2_per_s):
    rng = np.random.default_rng(1)
    photons = 3000 * rng.lognormal(0, 0.3, (FRAME_COUNT, 4, 1))
    frames = draw_diffusing(rng, sample_positions(rng), diffusion_um2_per_s, photons)
    row_counts = count_rows_per_quadrant(streamloc.localize(frames, SCMOS))
    assert np.mean(row_counts > 1) < 0.015 and np.mean(row_counts == 1) > 0.97


def test_pair_of_diffusing_molecules_gives_two_rows():
    rng = np.random.default_rng(2)
    positions = sample_positions(rng)
    partners = positions[..., :1] + np.array([600, 0])[:, None, None]
    frames = draw_diffusing(rng, np.concatenate([positions, partners], axis=-1), 0.4, 3000)
    assert np.mean(count_rows_per_quadrant(streamloc.localize(frames, SCMOS))[:, 0] == 2) > 0.95

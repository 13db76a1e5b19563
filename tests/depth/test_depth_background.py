"""A cell's autofluorescence gives no rows in 3D, and its beads are marked at any z."""

import numpy as np
import pytest

from streamloc.simulation import draw, simulate
from streamloc.simulation.scene import CELL_3D


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_vesicles_give_no_rows(get_setup, match_to_truth, model, seed):
    setup = get_setup(model)
    fields = {"shape": (160, 160), "z_range_nm": (-300, 300), "density_per_um2": 0.05, "autofluorescence": 20}
    movie, truth = simulate(100, setup.scene, seed=seed, **fields)
    table = setup.localize(movie)
    assert len(table) > 0.8 * len(truth)
    assert len(match_to_truth(table, truth)[0]) > 0.99 * len(table)


@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_beads_are_marked_at_any_calibrated_z(get_setup, model):
    setup, frames = get_setup(model), np.arange(80)[:, None]
    x_nm, z_nm = np.array([1500, 3500, 5500, 7500]), np.array([-450, -150, 100, 450])
    scene = setup.scene.replace_fields(shape=(32, 90))
    table = setup.localize(draw(scene, x_nm, 1600, z_nm=z_nm, frame=frames, photons=8000)[0])
    assert len(table) == 4 * len(frames) and table["fiducial"][table["frame"] >= 16].all()


def test_structure_near_a_bead_among_busy_filaments_gives_no_rows(get_setup, match_to_truth):
    setup = get_setup("spline")
    fields = {"astigmatism_angle_deg": setup.scene.astigmatism_angle_deg, "autofluorescence": 20, "flicker": 0.02}
    movie, truth = simulate(200, CELL_3D, beads=4, seed=0, **fields)
    table = setup.localize(movie)
    assert len(match_to_truth(table, truth)[0]) > 0.998 * len(table)

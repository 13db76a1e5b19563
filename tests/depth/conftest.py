"""A simulated microscope and a calibration for each 3D model. The simulator shares no PSF code with the fitters."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

import streamloc
from streamloc.psf.calibration import read_psf
from streamloc.simulation import Biplane, Scene, bead_stack, draw, grid

INTENSITIES = {"photons": 5000, "background": 20, "bead_photons": 60_000}
ASTIGMATIC_SCENE = Scene(psf="astigmatic", astigmatism_angle_deg=25, **INTENSITIES)
SPLITTER = Biplane(split=0.55, rotation_deg=1, scale=1.01, shift_nm=(130, -70), mirror=True)
SCENES = {
    "astigmatic": ASTIGMATIC_SCENE,
    "spline": ASTIGMATIC_SCENE,
    "biplane": Scene(psf="richards-wolf", biplane=SPLITTER, shape=(128, 256), **INTENSITIES),
    "double-helix": Scene(psf="double-helix", **INTENSITIES),
    "dipole": Scene(psf="dipole", sample_index=1.33, **INTENSITIES),
}


@dataclass(frozen=True)
class CalibratedSetup:
    scene: Scene
    psf: Path

    def sample_depths(self, count):
        """Return the midpoints of `count` equal intervals of the usable z range."""
        low, high = read_psf(self.psf).header.z_range_nm
        return low + (high - low) * (np.arange(count) + 0.5) / count

    def sample_positions(self, frame_count):
        """Return x, y and frame of four well-separated emitters per frame, shifted randomly in each frame."""
        x, y = grid(self.scene, 4, frame_count)
        dx, dy = np.random.default_rng(1).uniform(-1200, 1200, (2, frame_count, 1))
        return x + dx, y + dy, np.arange(frame_count)[:, None]

    def draw_isolated(self, frame_count, frame_step=1, **columns):
        x, y, frame = self.sample_positions(frame_count)
        return draw(self.scene, x, y, frame=frame_step * frame, **columns)

    def localize(self, frames, **settings):
        return streamloc.localize(frames, self.scene.camera, psf=self.psf, **settings)


@pytest.fixture(scope="session")
def get_setup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("psfs")

    @cache
    def build_setup(model):
        scene = SCENES[model]
        if model == "dipole":
            report = streamloc.calibrate_psf(None, scene.camera, model=model, na=1.4, wavelength_nm=670)
        else:
            report = streamloc.calibrate_psf(bead_stack(scene, 81, 20)[0], scene.camera, model=model, z_step_nm=20)
        report.save(directory / f"{model}.psf")
        return CalibratedSetup(scene, directory / f"{model}.psf")

    return build_setup


@pytest.fixture(scope="session")
def match_to_truth():
    def match_rows(found, truth, radius_nm=300):
        """Return the rows of `found` that have a true emitter within `radius_nm`, and those emitters."""
        found_points, true_points = (
            np.c_[table["x_nm"], table["y_nm"], table["frame"] * 1e5] for table in (found, truth)
        )
        distances, rows = KDTree(true_points).query(found_points)
        return found[distances < radius_nm], truth[rows[distances < radius_nm]]

    return match_rows

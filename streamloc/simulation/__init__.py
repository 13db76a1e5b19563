"""A simulated microscope with known ground truth. It shares no model with the fitter, so it is an independent test.

frames, truth = simulate(100, shape=(64, 64), density_per_um2=0.2, photons=1000, background=10)

microscope = Microscope(CELL)           # frame by frame, with an activation laser
microscope.activation = 2.0
frame, truth = microscope.snap()

scene = Scene(psf="astigmatic")
stack, truth = bead_stack(scene, planes=81, step_nm=20)
frames, truth = draw(scene, x_nm=3000, y_nm=4000, z_nm=200, frame=range(500))
crlb(scene, z_nm=200)["z_nm"]
"""

from streamloc.simulation.cramer_rao import crlb
from streamloc.simulation.detector import with_pixel_maps
from streamloc.simulation.fixed_emitters import bead_stack, draw, expected, grid
from streamloc.simulation.microscope import Microscope, simulate
from streamloc.simulation.scene import CELL, CELL_3D, EMCCD, IDEAL, SCMOS, Biplane, Scene

__all__ = [
    "CELL",
    "CELL_3D",
    "EMCCD",
    "IDEAL",
    "SCMOS",
    "Biplane",
    "Microscope",
    "Scene",
    "bead_stack",
    "crlb",
    "draw",
    "expected",
    "grid",
    "simulate",
    "with_pixel_maps",
]

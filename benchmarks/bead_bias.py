"""Measure the bias of calibrations from simulated beads: `python benchmarks/bead_bias.py`. It takes seconds."""

import numpy as np
from scipy.interpolate import CubicSpline

from streamloc import calibrate_psf
from streamloc.simulation import EMCCD, SCMOS, Scene, bead_stack, expected

ASTIGMATIC_SCENE = Scene(psf="astigmatic", bead_photons=30_000, beads=4)
CASES = {  # scene changes, plane count, z step in nm
    "Astigmatic": ({}, 81, 20),
    "Steps of 100 nm": ({}, 17, 100),
    "Pixels of 160 nm": ({"camera": SCMOS.model_copy(update={"pixel_size_nm": 160})}, 81, 20),
    "EMCCD, 5,000 photons": ({"camera": EMCCD, "bead_photons": 5000}, 81, 20),
    "One bead of 3,000 photons": ({"beads": 1, "bead_photons": 3000}, 81, 20),
    "16 beads 2.1 µm apart": ({"beads": 16, "shape": (84, 84)}, 81, 20),
    "Double helix": ({"psf": "double-helix"}, 81, 25),
}


def compute_bias(calibration, scene):
    """Return the x, y and z errors and the photon ratio of a linearized fit to noise-free emitters over the z range."""
    size, pixel_nm = calibration.images.shape[-1], scene.camera.pixel_size_nm
    z_nm = np.linspace(*calibration.header.z_range_nm, 15)
    unit_scene = scene.replace_fields(shape=(size, size), background=0, photons=1, hot_pixels=0)
    truth, shifted_x, shifted_y = (
        expected(unit_scene, size * pixel_nm / 2 + dx, size * pixel_nm / 2 + dy, z_nm=z_nm, frame=range(15))
        for dx, dy in ((0, 0), (1, 0), (0, 1))
    )
    model = CubicSpline(calibration.z_nm, calibration.images[0])
    jacobian = np.stack(
        [shifted_x - truth, shifted_y - truth, model(z_nm, 1), model(z_nm), np.ones_like(truth)], axis=1
    )
    jacobian, truth = jacobian.reshape(15, 5, -1), truth.reshape(15, -1, 1)
    weighted = jacobian / (truth.swapaxes(1, 2) + 0.007)
    return np.linalg.solve(weighted @ jacobian.swapaxes(1, 2), weighted @ truth)[:, :4, 0].T


if __name__ == "__main__":
    print("| Stack | x and y | z | z at worst | Photons |")
    for name, (changes, plane_count, step_nm) in CASES.items():
        scene = ASTIGMATIC_SCENE.replace_fields(**changes)
        report = calibrate_psf(bead_stack(scene, plane_count, step_nm)[0], scene.camera, z_step_nm=step_nm)
        *xy, z, photons = compute_bias(report.calibration, scene)
        lateral, axial = (np.sqrt(np.mean(np.square(errors))) for errors in (xy, z))
        print(f"| {name} | {lateral:.1f} | {axial:.1f} | {abs(z).max():.1f} | {photons.mean() - 1:+.0%} |")

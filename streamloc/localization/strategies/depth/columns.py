"""Compute the table columns that are specific to 3D fits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import DIPOLE_A, DIPOLE_B, DIPOLE_VARIANCE, Z_PLANE, Z_VARIANCE
from streamloc.localization.strategies.depth.optics import Optics
from streamloc.psf.dipole import compute_dipole_angles
from streamloc.psf.shapes import compute_ellipse_columns


def build_3d_columns(columns: NDArray[np.float32], optics: Optics, pixel_nm: float) -> dict[str, NDArray[Any]]:
    """Return the 3D table columns for `columns`, the transposed rows of accepted emitters.

    Widths are interpolated from the calibration at each emitter's z.
    """
    header, planes = optics.calibration.header, columns[Z_PLANE]
    sigma1_nm, sigma2_nm = (pixel_nm * np.interp(planes, np.arange(len(widths)), widths) for widths in optics.widths)
    table = {
        "sigma_nm": np.sqrt(sigma1_nm * sigma2_nm),
        "z_nm": header.first_z_nm + header.z_step_nm * planes,
        "z_precision_nm": header.z_step_nm * np.sqrt(columns[Z_VARIANCE]),
    }
    if optics.astigmatic:
        table["z_precision_nm"] *= np.interp(
            planes, np.arange(len(optics.astigmatic.z_error_factors)), optics.astigmatic.z_error_factors
        )
        table |= compute_ellipse_columns(sigma1_nm, sigma2_nm, np.full(len(planes), optics.angle))
    if header.model == "dipole":
        a, b = columns[DIPOLE_A], columns[DIPOLE_B]
        table["polar_deg"], table["azimuth_deg"] = compute_dipole_angles(a, b)
        table["angle_precision_deg"] = np.degrees(2 * np.sqrt(abs(columns[DIPOLE_VARIANCE])) / (1 + a * a + b * b))
    return table

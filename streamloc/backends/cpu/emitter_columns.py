"""Columns of the working array that holds one row per emitter while a chunk is fitted and classified.

Each column has one meaning. Lengths are in pixels, and positions are relative to the frame. `PHOTONS`, `X` and `Y` have
the same indices as in a PSF's parameter vector; `ParameterColumns` maps the other parameters, which depend on the PSF.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.model import EXTRA, MAX_PARAMETERS, PHOTONS, SHAPE, X, Y

# 2D only. A row starts with the parameter vector of a 2D PSF. Elongation is (σ₁² − σ₂²) ÷ (σ₁² + σ₂²).
SIGMA, FITTED_ELONGATION_XY, FITTED_ELONGATION_DIAGONAL = SHAPE, EXTRA, EXTRA + 1
(
    BACKGROUND,  # photons per pixel
    PRECISION,  # standard error of x, and of y
    ELONGATION_SQUARED,  # the statistic of the shape test; after a joint fit, that of the residuals
    ELONGATION_VARIANCE,  # 2D only: of each of its two components, in the single-emitter fit
    FRAME,  # index in the chunk
    STATUS,  # a `SpotStatus`
    FIT_STATE,  # in the multi-emitter fit; `neighbour_grid.py` lists the values
    GROUP,  # ID of the emitters that were last fitted together
    CHANGED,  # 1 if the last joint fit changed the emitter enough to affect its neighbours
    IS_ISOLATED,  # sample spots only: 1 if there is no neighbour
    Z_PLANE,  # 3D only: z as a fractional index of the calibration's planes
    DIPOLE_A,  # the stereographic coordinates of a dipole's axis
    DIPOLE_B,
    MISFIT,  # excess deviance per pixel of the box. Only `fit_jointly` gives this column and the next five.
    PHOTON_VARIANCE,
    SIGMA_VARIANCE,
    FITTED_ELONGATION_VARIANCE,  # mean over both components
    Z_VARIANCE,
    DIPOLE_VARIANCE,  # mean over both coordinates
    COLUMN_COUNT,
) = range(MAX_PARAMETERS, MAX_PARAMETERS + 20)

Emitters = NDArray[np.float32]  # shape (emitter count, COLUMN_COUNT)


class ParameterColumns(NamedTuple):
    """The columns that hold a PSF's parameter vector, and the variances of its `SHAPE` and `EXTRA` parameters."""

    parameters: tuple[int, int, int, int, int, int]
    shape_variance: int
    extra_variance: int


PLANAR_COLUMNS = ParameterColumns(
    (PHOTONS, X, SIGMA, Y, FITTED_ELONGATION_XY, FITTED_ELONGATION_DIAGONAL), SIGMA_VARIANCE, FITTED_ELONGATION_VARIANCE
)
DEPTH_COLUMNS = ParameterColumns((PHOTONS, X, Z_PLANE, Y, DIPOLE_A, DIPOLE_B), Z_VARIANCE, DIPOLE_VARIANCE)

"""The PSF shapes for 2D fits, each derived from the Gaussian that was estimated from the frames."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.airy import CORE_FRACTION, Airy
from streamloc.psf.elliptical import Elliptical, RotatedElliptical, compute_ellipse_axes
from streamloc.psf.gaussian import FIXED_WIDTH_PRECISION, Gaussian
from streamloc.psf.model import PHOTONS


class Shape(NamedTuple):
    make_psf: Callable[[Gaussian], Gaussian]
    description: str  # for a paper's methods section


def _remove_width_prior(psf: Gaussian) -> Gaussian:
    return psf._replace(prior_precision=0.0)


SHAPES = {
    "gaussian": Shape(lambda psf: psf, "a Gaussian"),
    "fixed-width": Shape(
        lambda psf: psf._replace(prior_precision=FIXED_WIDTH_PRECISION, max_sigma=psf.sigma),
        "a Gaussian of fixed width",
    ),
    "free-width": Shape(_remove_width_prior, "a Gaussian of free width"),
    "elliptical": Shape(lambda psf: Elliptical(*_remove_width_prior(psf)), "a Gaussian with free widths along x and y"),
    "rotated-elliptical": Shape(
        lambda psf: RotatedElliptical(*_remove_width_prior(psf)), "an elliptical Gaussian at any angle"
    ),
    "airy": Shape(lambda psf: Airy(*psf), "an Airy pattern"),
}


def compute_shape_columns(psf: Gaussian, columns: NDArray[np.float32], pixel_nm: np.float32) -> dict[str, NDArray[Any]]:
    """Return the table columns that differ from those of a round Gaussian, from parameter `columns`."""
    if isinstance(psf, Airy):
        return {"photons": columns[PHOTONS] / CORE_FRACTION}
    if isinstance(psf, Elliptical | RotatedElliptical):
        sigma1, sigma2, angle = compute_ellipse_axes(psf, columns)
        return compute_ellipse_columns(sigma1 * pixel_nm, sigma2 * pixel_nm, angle)
    return {}


def compute_ellipse_columns(
    sigma1_nm: NDArray[Any], sigma2_nm: NDArray[Any], angle: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    widths = {"sigma_nm": np.sqrt(sigma1_nm * sigma2_nm), "sigma1_nm": sigma1_nm, "sigma2_nm": sigma2_nm}
    return widths | {"angle_deg": np.degrees(angle)}

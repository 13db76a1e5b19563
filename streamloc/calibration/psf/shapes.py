"""Describe how a measured PSF changes with z, and check that it matches the requested model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamloc.calibration.psf.stack import Floats, Images
from streamloc.calibration.psf.subpixel_shift import compute_pixel_radii
from streamloc.core.errors import InputError
from streamloc.psf.calibration import PsfKind
from streamloc.psf.ellipses import FRACTION, XX, XY, YY, compute_astigmatism_angle, compute_axis_sigmas, fit_ellipses

ELLIPSE_FIT_RADIUS_NM = 700
MIN_ASTIGMATISM = 0.2  # range over z of the log ratio of the two widths
MAX_LOBED_CENTER_RATIO = 0.6  # a PSF is lobed if its centre is below this fraction of its peak
MAX_END_SHARPNESS_SLOPE = 0.04  # change in log sharpness per 100 nm, at either end of the stack


@dataclass(frozen=True)
class ShapeCurves:
    """Widths or lobe angles as functions of z, for the plot."""

    title: str
    curves: dict[str, Floats]
    gaussians: Images | None = None  # the astigmatic model's fit to the PSF

    @classmethod
    def from_images(cls, images: Images, z_nm: Floats, model: PsfKind, pixel_size_nm: float) -> Self:
        """Compute the curves of `images`. Raise `InputError` if the PSF does not match `model`."""
        center = images.shape[-1] // 2
        lobed = np.median(images[..., center, center] / images.max(axis=(2, 3))) < MAX_LOBED_CENTER_RATIO
        if model == "double-helix" and not lobed:
            raise InputError("the beads do not show two lobes: insert the phase mask, or pass --model spline")
        if model == "astigmatic" and lobed:
            raise InputError("the beads have lobes or rings, which no ellipse fits: pass --model spline")
        if model == "double-helix" or (lobed and model == "spline"):
            return cls("Angle of the lobes (°)", {"from +x towards +y": _compute_lobe_angles(images[0])})
        _check_focus(images, z_nm)
        if model == "biplane":  # σ of an equally sharp Gaussian, because a Gaussian fit fails on rings
            first, second = pixel_size_nm * images.sum(axis=(2, 3)) / np.sqrt(4 * np.pi * (images**2).sum(axis=(2, 3)))
            return cls("Width σ (nm)", {"first half": first, "second half": second})
        ellipses = fit_ellipses(images[0], 2 * min(max(round(ELLIPSE_FIT_RADIUS_NM / pixel_size_nm), 3), center) + 1)
        angle = compute_astigmatism_angle(ellipses)
        sigma_along, sigma_across = compute_axis_sigmas(ellipses[:, XX], ellipses[:, XY], ellipses[:, YY], angle)
        degrees = round(np.degrees(angle))
        curves = {
            f"along {degrees}°": pixel_size_nm * sigma_along,
            f"along {degrees + 90}°": pixel_size_nm * sigma_across,
        }
        if model != "astigmatic":
            return cls("Width σ (nm)", curves)
        if np.ptp(np.log(sigma_along / sigma_across)) < MIN_ASTIGMATISM:
            raise InputError(
                "the beads show no astigmatism: they keep their shape as they blur. "
                "Insert the cylindrical lens, or pass --model spline"
            )
        return cls("Width σ (nm)", curves, _render_gaussians(ellipses, images.shape[-1])[None])


def _check_focus(images: Images, z_nm: Floats) -> None:
    sharpness = np.sqrt((images**2).sum(axis=(0, 2, 3)))
    for end, inner, label in (0, 2, "lowest"), (-1, -3, "highest"):
        slope = np.log(sharpness[end] / sharpness[inner]) * 100 / abs(z_nm[end] - z_nm[inner])
        if sharpness[end] == sharpness.max() and slope > MAX_END_SHARPNESS_SLOPE:
            raise InputError(
                f"the focus is outside the stack: the beads are still getting sharper at its {label} z. "
                "Record it again, with the beads in focus in its middle"
            )


def _compute_lobe_angles(planes: Images) -> Floats:
    y, x = np.indices(planes.shape[1:]) - planes.shape[1] // 2
    second_moment = (planes**2 * (x + 1j * y) ** 2 / np.maximum(compute_pixel_radii(planes.shape[1]), 1) ** 2).sum(
        axis=(1, 2)
    )
    degrees = np.degrees(np.unwrap(np.angle(second_moment))) / 2
    return np.asarray(degrees - 180 * np.round(degrees[len(degrees) // 2] / 180))


def _render_gaussians(ellipses: Floats, image_size: int) -> Images:
    y, x = np.indices((image_size, image_size)) - image_size // 2
    fraction, xx, xy, yy = ellipses[:, [FRACTION, XX, XY, YY]].T[:, :, None, None]
    determinant = xx * yy - xy**2
    exponent = (yy * x**2 - 2 * xy * x * y + xx * y**2) / (2 * determinant)
    return np.asarray(fraction * np.exp(-exponent) / (2 * np.pi * np.sqrt(determinant)), np.float32)

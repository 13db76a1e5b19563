"""The PSF models, filters and box sizes of a 3D fit, precomputed from a calibration."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.templates import Templates
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.localization.strategies.depth.biplane import Registration
from streamloc.localization.strategies.depth.box_sizes import BoxSizes, choose_box_sizes
from streamloc.localization.strategies.depth.mirror_dipoles import MirrorDipoles
from streamloc.localization.strategies.depth.templates import (
    build_template_images,
    build_templates,
    choose_filter_sigma,
)
from streamloc.psf.astigmatic import Astigmatic
from streamloc.psf.biplane import Biplane
from streamloc.psf.bounds import TYPICAL_BACKGROUND, TYPICAL_PHOTONS, get_typical_images
from streamloc.psf.bspline import ZAxis
from streamloc.psf.calibration import PsfCalibration, PsfHeader
from streamloc.psf.dipole import Dipole
from streamloc.psf.ellipses import (
    XX,
    XY,
    YY,
    Floats,
    compute_astigmatism_angle,
    compute_axis_sigmas,
    compute_gaussian_mismatch,
    crop_center,
    fit_ellipses,
)
from streamloc.psf.model import Psf
from streamloc.psf.spline import Spline

MAX_PLANES = 64  # keeps spline table indices exactly representable in float32
MIRROR_CORRELATION = 0.98  # two planes with a higher correlation are indistinguishable
RANGE_MARGIN_PLANES = 4  # always kept beyond the z range, so that out-of-range fits can be detected
MAX_Z_STEP_FRACTION = 0.15  # fraction of the planes that one solver step may cross
MIN_SCAN_EFFICIENCY = 0.8  # a lower scan threshold would give too many noise peaks
MAX_FILTER_SIGMA_EXTENTS = 0.9  # a wider filter would merge in-focus neighbours
PIXEL_SIZE_TOLERANCE = 0.02
BACKGROUND_RATIO_TOLERANCE = 1.7  # the astigmatic curves are refitted if `background_ratio` changes by this factor


class AstigmaticModels(NamedTuple):
    """Width curves per box size. A real PSF is not Gaussian, so unbiased curves depend on box size and background."""

    background_ratio: float  # background per pixel ÷ emitter photons
    by_box_size: dict[int, Astigmatic]
    z_error_factors: Floats  # per plane: true z error ÷ the error that the fit reports
    mismatch: float  # deviance that the model error adds to an isolated spot ÷ its squared significance


@dataclass(frozen=True, eq=False)
class Optics:
    """Lengths are in pixels, and z in planes."""

    calibration: PsfCalibration  # trimmed to the planes that are used
    spline_psf: Psf | None
    astigmatic: AstigmaticModels | None  # set instead of `spline_psf` for the astigmatic model
    box_sizes: BoxSizes
    focus: float
    sigma: float  # of the round detection filter
    scan_efficiency: float  # significance in that filter ÷ significance in a fit
    templates: Templates
    peak_fractions: Floats  # per plane: fraction of the photons in the brightest pixel
    envelope: Floats  # per pixel of distance from the emitter: the maximum at or beyond it ÷ the mean peak
    widths: Floats  # per plane: sigma along `angle` and perpendicular to it
    angle: float
    is_compact: bool  # a single lobe in focus, so defocus and a close neighbour widen it similarly
    registration: Registration | None
    mirror_dipoles: MirrorDipoles | None

    def get_psf(self, box_size: int) -> Psf:
        """Return the PSF model for `box_size`, which must be one of `box_sizes.distinct`."""
        psf = self.astigmatic.by_box_size[box_size] if self.astigmatic else self.spline_psf
        assert psf
        return psf

    @property
    def focus_sigma(self) -> float:
        """The width of the narrowest axis of a spot in focus, or of one of its lobes."""
        return float(self.widths[:, round(self.focus)].min())

    @property
    def anisotropy(self) -> NDArray[np.float32]:
        """The covariance's xx − yy and 2xy in each plane."""
        direction = np.array([math.cos(2 * self.angle), math.sin(2 * self.angle)])
        return np.outer(self.widths[0] ** 2 - self.widths[1] ** 2, direction).astype(np.float32)

    def adapt_to_background(self, background_ratio: float) -> Optics:
        """Return optics fitted for `background_ratio`, the background per pixel ÷ emitter photons."""
        background_ratio = min(max(background_ratio, 1e-4), 0.3)
        if not self.astigmatic:
            return self
        if abs(math.log(background_ratio / self.astigmatic.background_ratio)) < math.log(BACKGROUND_RATIO_TOLERANCE):
            return self
        return replace(self, astigmatic=_build_astigmatic_models(self.calibration, self.box_sizes, background_ratio))


def check_pixel_size(header: PsfHeader, camera: Camera) -> None:
    if abs(camera.pixel_size_nm / header.pixel_size_nm - 1) > PIXEL_SIZE_TOLERANCE:
        raise InputError(
            f"the PSF was calibrated with pixels of {header.pixel_size_nm:g} nm, but these frames have "
            f"{camera.pixel_size_nm:g} nm: check the pixel size, or calibrate with the same objective and binning"
        )


def build_optics(calibration: PsfCalibration, shape: tuple[int, ...], box_size: int | None = None) -> Optics:
    """Build the optics for frames of `shape`. Without `box_size`, boxes are sized per plane to preserve precision."""
    calibration = _trim_planes(calibration)
    header, images, usable_planes = calibration.header, calibration.images, calibration.usable_planes
    registration = Registration.from_halves(header.halves, shape) if header.halves else None
    if registration:
        images, shape = np.stack([images[0], np.flip(images[1], registration.flipped_axes)]), registration.first_shape
    sizes = choose_box_sizes(calibration, shape, box_size)
    template_images = build_template_images(images.astype(float), calibration.z_range_planes, header.model == "dipole")
    sigma, scan_efficiency = choose_filter_sigma(template_images, sizes.group, MAX_FILTER_SIGMA_EXTENTS * sizes.extent)

    sharpness = (get_typical_images(calibration)[:, usable_planes].astype(float) ** 2).sum(axis=(0, 2, 3)) ** 4
    focus = float(np.average(np.arange(images.shape[1])[usable_planes], weights=sharpness / sharpness.max()))
    in_focus = images[:, round(focus)].sum(axis=0)
    is_compact = header.model != "dipole" and crop_center(in_focus, 3).max() == in_focus.max()
    widths, angle = np.full((2, images.shape[1]), sigma), 0.0
    if is_compact or header.model == "astigmatic":
        ellipses = fit_ellipses(images[0], sizes.group)
        angle = compute_astigmatism_angle(ellipses[usable_planes])
        widths = np.array(compute_axis_sigmas(ellipses[:, XX], ellipses[:, XY], ellipses[:, YY], angle))
    is_gaussian = header.model == "astigmatic"
    background_ratio = TYPICAL_BACKGROUND / TYPICAL_PHOTONS
    return Optics(
        calibration=calibration,
        spline_psf=None if is_gaussian else _build_spline_psf(calibration, images, max(sizes.distinct), registration),
        astigmatic=_build_astigmatic_models(calibration, sizes, background_ratio) if is_gaussian else None,
        box_sizes=sizes,
        focus=focus,
        sigma=sigma,
        scan_efficiency=min(max(scan_efficiency, MIN_SCAN_EFFICIENCY), 1.0),
        templates=build_templates(template_images, sizes.single, sigma),
        peak_fractions=get_typical_images(calibration).max(axis=(0, 2, 3)).astype(float),
        envelope=_compute_envelope(get_typical_images(calibration)[:, usable_planes]),
        widths=widths,
        angle=angle,
        is_compact=bool(is_compact),
        registration=registration,
        mirror_dipoles=MirrorDipoles.from_images(images) if header.model == "dipole" else None,
    )


def _compute_envelope(images: NDArray[np.floating]) -> Floats:
    """Return `Optics.envelope` for `images` of shape (views, planes, rows, columns).

    Beyond their inscribed circle, the PSF is assumed to fall with the squared distance, up to twice its radius.
    """
    distances = np.hypot(*np.indices(images.shape[2:]) - images.shape[-1] // 2).astype(np.intp)
    maxima = np.zeros(distances.max() + 1)
    np.maximum.at(maxima, distances, images.max(axis=(0, 1)))
    radius = images.shape[-1] // 2
    inner = np.maximum.accumulate(maxima[::-1])[::-1][: radius + 1] / images.max(axis=(0, 2, 3)).mean()
    return np.concatenate([inner, inner[-1] * (radius / np.arange(radius + 1, 2 * radius)) ** 2])


def _build_z_axis(calibration: PsfCalibration) -> ZAxis:
    return ZAxis(len(calibration.z_nm), MAX_Z_STEP_FRACTION * len(calibration.z_nm))


def _build_spline_psf(
    calibration: PsfCalibration, images: NDArray[np.float32], box_size: int, registration: Registration | None
) -> Psf:
    spline = Spline.from_images(_build_z_axis(calibration), images, box_size)
    if registration:
        (yy, yx), (xy, xx) = registration.matrix.tolist()
        return Biplane(spline, (xx, xy, yx, yy))
    if calibration.header.model == "dipole":
        return Dipole(spline, float(images[2].sum(axis=(1, 2)).max() / images[0].sum(axis=(1, 2)).max()))
    return spline


def _build_astigmatic_models(calibration: PsfCalibration, sizes: BoxSizes, background_ratio: float) -> AstigmaticModels:
    planes, by_box_size = calibration.images[0], {}
    z_error_factors, mismatch = np.ones(len(planes)), 0.0
    for box_size in sizes.distinct:
        ellipses = fit_ellipses(planes, box_size, background_ratio)
        z_step_factors, plane_mismatches = compute_gaussian_mismatch(planes, ellipses, box_size, background_ratio)
        by_box_size[box_size] = Astigmatic.from_ellipses(_build_z_axis(calibration), ellipses, z_step_factors)
        z_error_factors = np.where(sizes.final == box_size, z_step_factors, z_error_factors)
        mismatch = float(plane_mismatches[calibration.usable_planes].mean()) if box_size == sizes.single else mismatch
    return AstigmaticModels(background_ratio, by_box_size, z_error_factors, mismatch)


def _trim_planes(calibration: PsfCalibration) -> PsfCalibration:
    """Drop outer planes that mirror usable ones, and subsample to at most `MAX_PLANES`.

    Other planes beyond the z range are kept, so that a molecule there is detected as out of range.
    """
    header, z, (low, high) = calibration.header, calibration.z_nm, calibration.header.z_range_nm
    images = get_typical_images(calibration).transpose(1, 0, 2, 3).reshape(len(z), -1).astype(float)
    images /= np.maximum(np.linalg.norm(images, axis=1, keepdims=True), 1e-30)
    correlations = images @ images[calibration.usable_planes].T
    edge_correlation = np.where(z < low, correlations[:, 0], correlations[:, -1])
    min_correlation = np.maximum(MIRROR_CORRELATION, edge_correlation + 0.1 * (1 - MIRROR_CORRELATION))
    is_mirror = (correlations.max(axis=1) > min_correlation) & ((z < low) | (z > high))
    margin = RANGE_MARGIN_PLANES * header.z_step_nm
    start = min(z[is_mirror & (z < low)].max(initial=-np.inf), low - margin)
    stop = max(z[is_mirror & (z > high)].min(initial=np.inf), high + margin)
    planes = np.flatnonzero((z >= start) & (z <= stop))
    planes = planes[:: -(-len(planes) // MAX_PLANES)]
    first, second, last = z[planes[[0, 1, -1]]].tolist()
    changes = {"first_z_nm": first, "z_step_nm": second - first, "z_range_nm": (max(low, first), min(high, last))}
    return PsfCalibration(header.model_copy(update=changes), calibration.images[:, planes])

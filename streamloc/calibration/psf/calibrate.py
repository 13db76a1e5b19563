"""Run a PSF calibration: measure or compute the images, choose the usable z range, and build the report."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from streamloc.calibration.psf.bead_screening import select_valid_beads
from streamloc.calibration.psf.dipoles import (
    Z_MARGIN_NM,
    build_dipole_z_grid,
    build_objective,
    compute_dipole_precision,
    measure_blur,
)
from streamloc.calibration.psf.measuring import PsfMeasurement, compute_image_radius, measure_psf
from streamloc.calibration.psf.precision import Z_PRECISION_LIMIT_NM, PrecisionByPlane
from streamloc.calibration.psf.report import PsfReport
from streamloc.calibration.psf.settings import PsfSettings
from streamloc.calibration.psf.shapes import ShapeCurves
from streamloc.calibration.psf.smoothing import KNOT_SPACING_NM
from streamloc.calibration.psf.sources import open_stacks
from streamloc.calibration.psf.stack import BeadStack, Floats
from streamloc.calibration.psf.vectorial import blur_and_downsample
from streamloc.calibration.registration.biplane import MAX_REGISTRATION_ERROR_PX, register_halves
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.io.movies import MovieChoice, MovieSource
from streamloc.psf.calibration import BiplaneLayout, PsfCalibration, PsfHeader

MIN_Z_RANGE_NM, MAX_Z_NOISE_NM = 100, 5
MIN_PIXEL_SIZE_NM = 25
MAX_BEAD_RESIDUAL, MAX_THEORY_RESIDUAL = 0.15, 0.2


def calibrate_psf(
    beads: MovieSource | list[MovieSource] | None,
    camera: Camera,
    *,
    channel: str | int | None = None,
    position: str | int | None = None,
    **settings: Any,
) -> PsfReport:
    """Measure the PSF from `beads`: a z-stack as an array or a path, a list of those, or None for the dipole model.

    `settings` are the fields of `PsfSettings`, such as `z_step_nm=20, model="astigmatic"`. Print the returned report to
    check the calibration, and `save` it for `localize(..., psf=path)`.
    """
    psf_settings, choice = PsfSettings(**settings), MovieChoice(channel=channel, position=position)
    with ExitStack() as exit_stack:
        stacks = [
            BeadStack(name, movie, camera.crop_maps(movie.shape, movie.placement), psf_settings.frames_per_step)
            for name, movie in open_stacks(beads, choice, exit_stack)
        ]
        return calibrate_from_stacks(stacks, camera, psf_settings)


def calibrate_from_stacks(stacks: Sequence[BeadStack], camera: Camera, settings: PsfSettings) -> PsfReport:
    if settings.z_range_nm and settings.z_range_nm[1] - settings.z_range_nm[0] < MIN_Z_RANGE_NM:
        raise InputError(f"--z-range takes the lowest z and then the highest, at least {MIN_Z_RANGE_NM} nm apart")
    if camera.pixel_size_nm < MIN_PIXEL_SIZE_NM:
        raise InputError(
            f"pixels of {camera.pixel_size_nm:g} nm are too small for the PSF image to contain a spot: --pixel-size is "
            "their width in the sample, typically 80 to 160. If the value is correct, bin the frames"
        )
    if any(stack.camera.pixel_size_nm != camera.pixel_size_nm for stack in stacks):
        raise InputError("the stacks differ in pixel size: pass stacks that were recorded with the same settings")
    return (_calibrate_from_optics if settings.model == "dipole" else _calibrate_from_beads)(stacks, camera, settings)


def _calibrate_from_beads(stacks: Sequence[BeadStack], camera: Camera, settings: PsfSettings) -> PsfReport:
    if not stacks:
        raise InputError(f"the {settings.model} model is measured from beads: pass their z-stack")
    if dipole_fields := settings.model_fields_set & {
        "na",
        "wavelength_nm",
        "immersion_index",
        "sample_index",
        "blur_nm",
    }:
        raise InputError(f"only --model dipole uses {', '.join(sorted(dipole_fields))}")
    measurement, pixel_nm = measure_psf(stacks, settings), camera.pixel_size_nm
    images, z_nm, valid_beads = measurement.images, measurement.z_nm, select_valid_beads(measurement.beads)
    curves = ShapeCurves.from_images(images, z_nm, settings.model, pixel_nm)
    halves, transforms, summary = None, [np.eye(2)], {}
    if measurement.layout:
        halves, error_px = register_halves(measurement.layout, np.array([bead.xy for bead in valid_beads]))
        transforms.append(np.array(halves.transform)[:, :2])
        summary["Halves"] = f"{measurement.layout}; {images[0].sum() / images.sum():.0%} of the light in the first"
        summary["Registered"] = (
            f"to {error_px * pixel_nm:.1f} nm" if len(valid_beads) > 3 else "exactly: 3 beads allow no check"
        )
        if error_px > MAX_REGISTRATION_ERROR_PX:
            raise InputError(
                f"the halves match only to {error_px * pixel_nm:.0f} nm: use a smaller region, with less distortion"
            )
    by_plane = PrecisionByPlane.from_images(images, z_nm, camera, settings, transforms)
    if curves.gaussians is not None:
        by_plane = by_plane.combine_worst_case(PrecisionByPlane.from_images(curves.gaussians, z_nm, camera, settings))
    z_range_nm = _select_z_range(by_plane, z_nm, settings)
    summary["Agreement"] = _check_bead_agreement(measurement, z_range_nm)
    header = _build_header(stacks, camera, settings, z_nm, z_range_nm, halves)
    return PsfReport(PsfCalibration(header, images), by_plane.precision, settings, measurement, curves, summary)


def _check_bead_agreement(measurement: PsfMeasurement, z_range_nm: tuple[float, float]) -> str:
    """Warn if the beads differ in shape or are too noisy, and return the report's "Agreement" line."""
    valid_beads, rms_error_nm = select_valid_beads(measurement.beads), measurement.compute_rms_z_error(*z_range_nm)
    planes_per_knot = sum(len(bead.z_errors) for bead in valid_beads) * KNOT_SPACING_NM / np.ptp(measurement.z_nm)
    if (residual := np.median([bead.relative_residual for bead in valid_beads])) > MAX_BEAD_RESIDUAL:
        warnings.warn(
            f"the beads differ from their average by {residual:.0%}, so z may be biased: "
            "check for aggregated or unattached beads, or use a smaller region",
            stacklevel=4,
        )
    elif (error_nm := rms_error_nm / np.sqrt(planes_per_knot)) > MAX_Z_NOISE_NM:
        warnings.warn(
            f"the stack's noise leaves errors of about {error_nm:.0f} nm in z: use more light, beads or planes",
            stacklevel=4,
        )
    return f"single planes of the beads lie {rms_error_nm:.1f} nm RMS in z from their average"


def _select_z_range(by_plane: PrecisionByPlane, z_nm: Floats, settings: PsfSettings) -> tuple[float, float]:
    """Return `settings.z_range_nm`, or else the usable range. Warn if the range has ambiguous planes."""
    usable = by_plane.find_usable_planes()
    if usable.stop <= usable.start or z_nm[usable.stop - 1] - z_nm[usable.start] < MIN_Z_RANGE_NM:
        raise InputError(
            f"the beads change too little with z: for {settings.photons:g} photons, no {MIN_Z_RANGE_NM} nm range has a "
            f"z precision of {Z_PRECISION_LIMIT_NM:g} nm or better. Check --z-step, and that the focus moved; "
            "for brighter molecules, pass --photons"
        )
    low, high = float(z_nm[usable.start]), float(z_nm[usable.stop - 1])
    if settings.z_range_nm:
        if settings.z_range_nm[0] < z_nm[0] or settings.z_range_nm[1] > z_nm[-1]:
            raise InputError(f"--z-range must lie within the stack, from {z_nm[0]:.0f} to {z_nm[-1]:.0f} nm")
        low, high = settings.z_range_nm
    inside, precise = (z_nm >= low) & (z_nm <= high), by_plane.precision[:, 2] <= Z_PRECISION_LIMIT_NM
    ambiguous_planes = by_plane.ambiguous[inside][:, precise]
    if ambiguous_planes[:, inside[precise]].any():
        warnings.warn(
            "this --z-range contains depths with nearly identical images, which fits cannot distinguish", stacklevel=4
        )
    elif ambiguous_planes.any(axis=1).mean() > 1 / 3:
        ambiguous_z_nm = z_nm[precise][ambiguous_planes.any(axis=0)]
        warnings.warn(
            f"the PSF is symmetric about focus, so only one side is usable: a molecule between "
            f"{ambiguous_z_nm[0]:.0f} and {ambiguous_z_nm[-1]:.0f} nm will be reported between {low:.0f} and "
            f"{high:.0f} nm. Keep the whole sample on that side of focus, choose the other with --z-range, "
            "or add a cylindrical lens",
            stacklevel=4,
        )
    return low, high


def _calibrate_from_optics(stacks: Sequence[BeadStack], camera: Camera, settings: PsfSettings) -> PsfReport:
    objective, z_nm, pixel_nm = (
        build_objective(settings),
        build_dipole_z_grid(settings.z_range_nm),
        camera.pixel_size_nm,
    )
    measurement, blur_nm, summary = None, settings.blur_nm or 0, {}
    if stacks:
        if settings.blur_nm is not None:
            raise InputError("the blur is measured from the beads: pass either beads or --blur, not both")
        measurement = measure_psf(stacks, settings)
        blur_nm, residual = measure_blur(objective, measurement.images[0], measurement.z_nm, pixel_nm)
        summary["Theory"] = f"differs from the beads by {residual:.0%}"
        if residual > MAX_THEORY_RESIDUAL:
            warnings.warn(
                f"the beads differ from the computed PSF by {residual:.0%}, so angles may be biased: check --na, "
                "--wavelength and the indices, remove any cylindrical lens, and set the correction collar",
                stacklevel=3,
            )
    summary["Blur"] = f"{blur_nm:.0f} nm beyond diffraction"
    images = blur_and_downsample(
        objective.render_oversampled_images(z_nm, 2 * compute_image_radius(pixel_nm) + 1, pixel_nm), blur_nm / pixel_nm
    )
    header = _build_header(
        stacks, camera, settings, z_nm, (z_nm[0] + Z_MARGIN_NM, z_nm[-1] - Z_MARGIN_NM), blur_nm=blur_nm
    )
    precision = compute_dipole_precision(images, z_nm, camera, settings).precision
    return PsfReport(PsfCalibration(header, images), precision, settings, measurement, None, summary)


def _build_header(
    stacks: Sequence[BeadStack],
    camera: Camera,
    settings: PsfSettings,
    z_nm: Floats,
    z_range_nm: tuple[float, float],
    halves: BiplaneLayout | None = None,
    **derived_settings: float,
) -> PsfHeader:
    provenance = {
        "streamloc": version("streamloc"),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "stacks": [stack.movie.files[0].name for stack in stacks if stack.movie.files],
        "settings": settings.model_dump(mode="json", exclude_unset=True) | derived_settings,
        **(stacks[0].movie.placement._asdict() if stacks else {}),
    }
    return PsfHeader(
        model=settings.model,
        pixel_size_nm=camera.pixel_size_nm,
        first_z_nm=z_nm[0],
        z_step_nm=(z_nm[-1] - z_nm[0]) / (len(z_nm) - 1),
        z_range_nm=z_range_nm,
        halves=halves,
        about=provenance,
    )

"""Measure the PSF from bead stacks: detect, screen, extract, align and average the beads."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamloc.calibration.psf.averaging import SHIFT_MARGIN_PX, BeadAlignment, average_beads
from streamloc.calibration.psf.bead_detection import (
    MIN_LOBED_SCALE_NM,
    BeadSpots,
    convert_scale_to_pixels,
    estimate_bead_scale,
    find_spots,
)
from streamloc.calibration.psf.bead_screening import Bead, BeadRejection, build_beads, screen_beads, select_valid_beads
from streamloc.calibration.psf.bleaching import estimate_bleaching
from streamloc.calibration.psf.plane_outliers import find_outlier_planes, is_blinking, repair_outlier_planes
from streamloc.calibration.psf.settings import PsfSettings
from streamloc.calibration.psf.stack import BeadStack, Floats, Images
from streamloc.calibration.registration.biplane import LayoutHypothesis, pair_spots
from streamloc.core.errors import InputError
from streamloc.psf.calibration import MAX_IMAGE_SIZE, MAX_PLANES

IMAGE_RADIUS_PX, LOBED_IMAGE_RADIUS_PX = 15, 20  # larger if small pixels would not cover `IMAGE_RADIUS_NM`
IMAGE_RADIUS_NM, MIN_IMAGE_RADIUS_NM, MIN_SEPARATION_NM = 1000, 700, 1300
MIN_SPAN_NM, MAX_SPAN_NM, MIN_STEP_NM = 200, 20_000, 1
MAX_RELATIVE_CHANGE_PER_NM = 0.009  # of an image along z: three times the rate of the best objectives
PLANE_SPACING_RANGE_NM = (25, 50)
MAX_PLOTTED_STACKS, MAX_SAMPLED_SPOTS = 4, 15


@dataclass(frozen=True)
class StackDetections:
    """A stack and the results of the detection pass over it."""

    stack: BeadStack
    spots: BeadSpots
    hot_mask: NDArray[np.bool_]  # per pixel
    outlier_planes: NDArray[np.bool_]  # per plane
    mean_image: Images | None  # for the plot; None after the first `MAX_PLOTTED_STACKS`


@dataclass(frozen=True)
class PsfMeasurement:
    images: Images  # as in `PsfCalibration`
    z_nm: Floats
    beads: list[Bead]
    detections: list[StackDetections]
    bleached_fraction: float  # of the intensity over the stack; `images` are corrected for it
    layout: LayoutHypothesis | None

    def compute_rms_z_error(self, low_nm: float, high_nm: float) -> float:
        """Return the RMS of the beads' per-plane z errors, over stage z from `low_nm` to `high_nm`."""
        z_nm, errors = np.concatenate([bead.z_errors for bead in select_valid_beads(self.beads)]).T
        return float(np.sqrt(np.mean(errors[(z_nm >= low_nm) & (z_nm <= high_nm)] ** 2)))


def compute_image_radius(pixel_size_nm: float, *, lobed: bool = False) -> int:
    radius = max(
        LOBED_IMAGE_RADIUS_PX if lobed else IMAGE_RADIUS_PX, round(IMAGE_RADIUS_NM * (1 + lobed) / pixel_size_nm)
    )
    return min(radius, MAX_IMAGE_SIZE // 2)


def measure_psf(stacks: Sequence[BeadStack], settings: PsfSettings) -> PsfMeasurement:
    """Return the averaged, bleaching-corrected PSF, normalized so that its sharpest plane sums to 1."""
    step_nm, pixel_nm = _validate_z_step(stacks, settings), stacks[0].camera.pixel_size_nm
    scale, detections = _detect_beads(stacks, lobed=settings.model == "double-helix")
    layout, groups = None, [list(np.arange(len(detection.spots.xy))[:, None]) for detection in detections]
    if settings.model == "biplane":
        if len({(detection.stack.movie.shape, detection.stack.movie.placement) for detection in detections}) > 1:
            raise InputError("biplane stacks must all be of the same region of the chip")
        layout, groups = pair_spots([detection.spots for detection in detections], detections[0].stack.movie.shape)
    max_radius = compute_image_radius(pixel_nm, lobed=scale >= convert_scale_to_pixels(MIN_LOBED_SCALE_NM, pixel_nm))
    beads = []
    for index, detection in enumerate(detections):
        frame_bounds = np.array([[(0, 0), np.subtract(detection.stack.movie.shape[::-1], 1)]], float)
        beads += build_beads(
            index, detection.spots, groups[index], layout.bounds if layout else frame_bounds, 2 * max_radius
        )
    min_radius = min(max(round(MIN_IMAGE_RADIUS_NM / pixel_nm), round(2 * scale), 5), max_radius)
    radius = screen_beads(beads, max(MIN_SEPARATION_NM / pixel_nm, 4 * scale), min_radius, max_radius)
    alignments = []
    for index, detection in enumerate(detections):
        if selected := [bead for bead in beads if bead.stack_index == index and not bead.rejection]:
            boxes = detection.stack.extract_boxes(
                np.array([bead.xy for bead in selected]), radius + SHIFT_MARGIN_PX, detection.hot_mask
            )
            plane_z_nm = repair_outlier_planes(
                np.linspace(-0.5, 0.5, len(detection.stack)) * (len(detection.stack) - 1) * step_nm,
                detection.outlier_planes,
            )
            for bead, box in zip(
                selected, (repair_outlier_planes(box, detection.outlier_planes) for box in boxes), strict=True
            ):
                if is_blinking(box, scale, detection.stack.camera.excess_noise):
                    bead.rejection = BeadRejection.BLINKING
                else:
                    alignments.append(BeadAlignment(bead, box, plane_z_nm, scale))
    select_valid_beads(beads)  # raises if all remaining beads were blinking
    psf = average_beads(alignments, step_nm)
    span_nm = psf.z_max_nm - psf.z_min_nm
    stage_nm = np.linspace(
        psf.z_min_nm, psf.z_max_nm, min(round(span_nm / np.clip(span_nm / 40, *PLANE_SPACING_RANGE_NM)) + 1, MAX_PLANES)
    )
    planes = psf.evaluate(stage_nm)
    norms = np.linalg.norm(planes.reshape(len(planes), -1), axis=1)
    if (
        np.median(np.linalg.norm(psf.evaluate(stage_nm, 1).reshape(len(planes), -1), axis=1) / norms)
        > MAX_RELATIVE_CHANGE_PER_NM
    ):
        raise InputError(f"the beads change faster than diffraction allows for steps of {step_nm:g} nm: check --z-step")
    log_remaining = estimate_bleaching(planes)
    planes = np.maximum(planes, 0) * np.exp(-log_remaining * np.linspace(0, 1, len(planes)))[:, None, None, None]
    planes /= planes[(planes**2).sum(axis=(1, 2, 3)).argmax()].sum()
    z_sign = -1 if settings.flip_z else 1
    images = np.ascontiguousarray(planes[::z_sign].swapaxes(0, 1), np.float32)
    for bead in beads:
        bead.z_errors *= z_sign * settings.focal_shift
    return PsfMeasurement(
        images, z_sign * settings.focal_shift * stage_nm[::z_sign], beads, detections, -np.expm1(log_remaining), layout
    )


def _detect_beads(stacks: Sequence[BeadStack], *, lobed: bool) -> tuple[float, list[StackDetections]]:
    """Return the filter σ from `estimate_bead_scale`, and the detections of each stack that contains beads."""
    scale, pixel_nm = None, stacks[0].camera.pixel_size_nm
    detections: list[StackDetections] = []
    for stack in stacks:
        statistics = stack.compute_statistics()
        scale = scale or estimate_bead_scale(statistics, pixel_nm, lobed=lobed)
        if scale and len((spots := find_spots(statistics, scale, pixel_nm)).xy):
            sample_boxes = stack.extract_boxes(
                spots.xy[spots.varies_with_z | ~spots.varies_with_z.any()][:MAX_SAMPLED_SPOTS, None],
                min(round(5 * scale), MAX_IMAGE_SIZE // 2),
                statistics.hot_mask,
            )
            outliers = find_outlier_planes(stack.name, sample_boxes, scale, stack.camera.excess_noise)
            detections.append(
                StackDetections(
                    stack,
                    spots,
                    statistics.hot_mask,
                    outliers,
                    statistics.mean if len(detections) < MAX_PLOTTED_STACKS else None,
                )
            )
        elif len(stacks) > 1:
            warnings.warn(f"{stack.name} shows no beads", stacklevel=2)
    if not (scale and detections):
        raise InputError(
            "no beads stand out from the noise: check that this is the bead stack, and the right channel. "
            "If it is, raise the laser power or the exposure time"
        )
    return scale, detections


def _validate_z_step(stacks: Sequence[BeadStack], settings: PsfSettings) -> float:
    if (step := settings.z_step_nm) is None:
        raise InputError(
            "no z step: pass --z-step, the distance in nm that the focus moved between planes, typically 10 to 50"
        )
    if step < MIN_STEP_NM:
        raise InputError(f"--z-step is in nm, and {step:g} looks like µm: pass --z-step {1000 * step:g}")
    for stack in stacks:
        if not MIN_SPAN_NM <= (span := step * (len(stack) - 1)) <= MAX_SPAN_NM:
            raise InputError(
                f"{stack.name} spans {span:,g} nm, with {len(stack)} planes {step:g} nm apart, but a stack must span "
                f"{MIN_SPAN_NM} to {MAX_SPAN_NM:,} nm: check --z-step"
            )
    return step

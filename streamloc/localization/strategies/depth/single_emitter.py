"""Fit one emitter per peak in 3D. The spot shape encodes z, so overlaps are detected by the fit's deviance instead."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import BoxExtractor
from streamloc.backends.cpu.emitter_columns import (
    COLUMN_COUNT,
    DEPTH_COLUMNS,
    FIT_STATE,
    FRAME,
    MISFIT,
    PHOTON_VARIANCE,
    STATUS,
    Z_PLANE,
    Emitters,
)
from streamloc.backends.cpu.joint_fit import COST, InitialParameters
from streamloc.backends.cpu.templates import match_peaks
from streamloc.backends.interface import Backend
from streamloc.core.spots import Peaks, SpotStatus
from streamloc.localization.multi_emitter.duplicates import find_local_maxima, record_best_fits
from streamloc.localization.multi_emitter.neighbour_grid import EXCLUDED, NEEDS_REFIT, SINGLE_FIT
from streamloc.localization.strategies.depth.fit_context import (
    DEFOCUS_FRACTION,
    FitContext,
    build_box_source,
    build_fit_task,
)
from streamloc.localization.strategies.depth.optics import Optics
from streamloc.psf.model import MAX_PARAMETERS, PHOTONS, X, Y

DUPLICATE_RADIUS_PX = 1.5
# A peak with under this fraction of the score of another in its box is dropped; the residual search can recover it.
SIDE_LOBE_FRACTION = 0.3
# By `overlaps` mode: an overlap is flagged if the deviance exceeds this many standard deviations, after subtracting
# `MISMATCH_FACTORS` times the expected PSF mismatch.
OVERLAP_THRESHOLD_STDS = {"fit": 2.3, "reject": 3.3, "keep": math.inf}
MISMATCH_FACTORS = {"fit": 2.0, "reject": 4.0, "keep": 0.0}


class TemplateMatches(NamedTuple):
    emitters: Emitters  # one per peak that is no duplicate, with the parameters of its best template
    parameters: NDArray[np.float32]  # per emitter: those of its best and of its runner-up template


def match_templates(peaks: Peaks, extractor: BoxExtractor, optics: Optics) -> TemplateMatches:
    view_peaks = peaks[:, None]
    if optics.registration:
        peaks = optics.registration.map_to_first(peaks)
        view_peaks = np.stack([peaks, optics.registration.map_to_second(peaks, 0)], axis=1)
    template_parameters = np.empty((len(peaks), 2, MAX_PARAMETERS), np.float32)
    scores = np.empty(len(peaks), np.float32)
    view_peaks = np.ascontiguousarray(view_peaks)
    match_peaks(
        optics.templates,
        extractor.pixels,
        extractor.background,
        extractor.photons_per_adu,
        view_peaks,
        template_parameters,
        scores,
    )
    template_parameters[..., [Y, X]] += peaks[:, None, 1:] + 0.5
    emitters = np.zeros((len(peaks), COLUMN_COUNT), np.float32)
    emitters[:, DEPTH_COLUMNS.parameters], emitters[:, FRAME] = template_parameters[:, 0], peaks[:, 0]
    emitters[:, FIT_STATE] = np.where(emitters[:, PHOTONS] > 0, SINGLE_FIT, EXCLUDED)
    is_maximum = find_local_maxima(emitters, scores, extractor.shape, DUPLICATE_RADIUS_PX, 1.0)
    is_maximum &= find_local_maxima(emitters, scores, extractor.shape, optics.box_sizes.single / 2, SIDE_LOBE_FRACTION)
    return TemplateMatches(emitters[is_maximum], template_parameters[is_maximum])


def fit_single_emitters(
    matches: TemplateMatches, extractor: BoxExtractor, context: FitContext, backend: Backend
) -> Emitters:
    optics, box_size = context.optics, context.optics.box_sizes.single
    emitters, template_parameters = matches
    spikes = emitters[:, FIT_STATE] == EXCLUDED
    rows, ranks = np.nonzero((template_parameters[..., PHOTONS] > 0) & ~spikes[:, None])
    box_source, initial = build_box_source(extractor, box_size, optics), InitialParameters.allocate(len(rows))
    initial.emitter_counts[:] = 1
    initial.emitters[:, 0], initial.box_centres[:, 0] = template_parameters[rows, ranks], emitters[rows, FRAME]
    for axis, parameter in ((1, Y), (2, X)):
        initial.box_centres[:, axis] = emitters[rows, parameter].clip(
            box_size // 2, box_source.shape[axis] - box_size // 2 - 1
        )
        initial.emitters[:, 0, parameter] -= initial.box_centres[:, axis] - box_size // 2
    task = build_fit_task(context, box_size, multi_emitter=False)
    fits = backend.fit_jointly(task, initial, box_source)
    if optics.mirror_dipoles:
        initial.emitters[:, 0] = optics.mirror_dipoles.mirror_parameters(fits[:, :MAX_PARAMETERS])
        mirrored_fits = backend.fit_jointly(task, initial, box_source)
        fits = np.where(mirrored_fits[:, [COST]] < fits[:, [COST]], mirrored_fits, fits)
    record_best_fits(fits, rows, initial.box_centres, box_size, emitters)

    columns, area = emitters.T, task.model.psf.count_views() * box_size * box_size
    significance_squared = compute_significance_squared(columns)
    excess = columns[MISFIT] * area - MISMATCH_FACTORS[context.overlaps] * context.psf_mismatch * significance_squared
    columns[STATUS, excess > OVERLAP_THRESHOLD_STDS[context.overlaps] * math.sqrt(2 * area)] = SpotStatus.OVERLAP
    columns[FIT_STATE] = np.where(columns[STATUS] == SpotStatus.ACCEPTED, SINGLE_FIT, NEEDS_REFIT)
    # The threshold is corrected for multiple comparisons over the templates.
    faint = ~(significance_squared > context.threshold**2 + 2 * math.log(len(optics.templates.initial_parameters)))
    columns[FIT_STATE, faint], columns[STATUS, faint] = EXCLUDED, SpotStatus.FAINT
    columns[STATUS, spikes] = SpotStatus.NARROW
    if optics.is_compact and context.overlaps == "fit":
        _reset_overlapping_emitters(columns, template_parameters[:, 0].T, optics)
    scores = significance_squared - columns[MISFIT] * area
    return emitters[find_local_maxima(emitters, scores, box_source.shape, optics.sigma, 1.0)]


def _reset_overlapping_emitters(
    columns: NDArray[np.float32], template_parameters: NDArray[np.float32], optics: Optics
) -> None:
    """Move overlapping emitters back to their initial positions and towards focus, preserving their peak height.

    A single-emitter fit defocuses to absorb a neighbour's photons, which is a poor start for the joint fit.
    """
    overlapping = columns[STATUS] == SpotStatus.OVERLAP
    fitted_z = columns[Z_PLANE, overlapping]
    reset_z = optics.focus + DEFOCUS_FRACTION * (fitted_z - optics.focus)
    areas = np.interp([reset_z, fitted_z], np.arange(optics.widths.shape[1]), optics.widths.prod(axis=0))
    columns[PHOTONS, overlapping] *= np.minimum(areas[0] / areas[1], 1)
    columns[Z_PLANE, overlapping] = reset_z
    columns[X, overlapping] = template_parameters[X, overlapping]
    columns[Y, overlapping] = template_parameters[Y, overlapping]


def compute_significance_squared(columns: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return photons² ÷ their variance for single-emitter fits, or 0 where the variance is invalid."""
    variances = columns[PHOTON_VARIANCE]
    return np.asarray(np.divide(columns[PHOTONS] ** 2, variances, out=np.zeros_like(variances), where=variances > 1e-6))

"""Localization in 3D, with a calibrated PSF.

Template matching gives each peak's initial position and z, and each emitter is fitted singly in a small box. Poor fits
then enter the multi-emitter fit with their neighbours. Finally, defocused emitters are refitted in a larger box.
"""

import math
from functools import cached_property
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import BoxExtractor
from streamloc.backends.cpu.emitter_columns import (
    CHANGED,
    DEPTH_COLUMNS,
    FIT_STATE,
    GROUP,
    STATUS,
    Z_PLANE,
    Emitters,
)
from streamloc.backends.cpu.joint_fit import CONVERGED
from streamloc.backends.cpu.rendering import RenderTask, render_emitters
from streamloc.backends.interface import Backend
from streamloc.core.frames import Pixels, as_read_only
from streamloc.core.spots import Peaks, SpotStatus
from streamloc.detection.dense_regions import MIN_DEFOCUSED_SKEWNESS
from streamloc.localization.multi_emitter.crowding_error import widen_depth_precisions
from streamloc.localization.multi_emitter.duplicates import record_best_fits
from streamloc.localization.multi_emitter.grouping import find_isolated, form_groups
from streamloc.localization.multi_emitter.model_selection import SelectionThresholds
from streamloc.localization.multi_emitter.neighbour_grid import (
    EXCLUDED,
    FIXED,
    JOINT_CONVERGED,
    NEEDS_REFIT,
    SINGLE_FIT,
)
from streamloc.localization.multi_emitter.resolve import MIN_ADDED_PHOTON_FRACTION, MIN_ELONGATION_STD, refine_groups
from streamloc.localization.multi_emitter.side_lobes import find_side_lobes
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.strategies.base import JOINT_FIT_ROUNDS, Stamps, Strategy, get_box_indices, place_boxes
from streamloc.localization.strategies.depth.columns import build_3d_columns
from streamloc.localization.strategies.depth.fit_context import (
    DEFOCUS_FRACTION,
    FitContext,
    build_box_source,
    build_fit_task,
)
from streamloc.localization.strategies.depth.rejection import classify_emitters, mark_spikes
from streamloc.localization.strategies.depth.single_emitter import TemplateMatches, fit_single_emitters, match_templates
from streamloc.psf.model import X

ELONGATION_VARIANCE_PER_MISMATCH = 0.05  # an added emitter would explain about a third of the model error
# In filter sigmas. Two coincident emitters at opposite z would fit a cross-shaped model error.
MAX_SPLIT_SIGMAS, MIN_SEPARATION_SIGMAS = 2.5, 0.65
REMOVAL_PHOTON_FRACTION = 0.5  # removal is tried for group members below this fraction of the median photon count
ACCEPTABLE_MISFIT_STDS = 2.0  # a group is not refitted if its deviance is within this many standard deviations
ISOLATION_RADIUS_FACTOR = 0.8  # × `BoxSizes.extent` gives the `sigma` for `find_isolated`
# The z at which the box size changes is dithered over this fraction of the planes. At a fixed z, refits that cross the
# boundary would accumulate on one side of it.
DITHER_FRACTION = 0.1


class DepthStrategy(Strategy[TemplateMatches]):
    min_resolved_skewness = MIN_DEFOCUSED_SKEWNESS

    def __init__(self, pixels: Pixels, scene: Scene, settings: Settings, backend: Backend | None = None) -> None:
        super().__init__(pixels, scene, settings, backend)
        assert scene.optics and self.estimator.criterion is not None
        self._optics = scene.optics
        self.scan_efficiency, self.single_box_size = scene.optics.scan_efficiency, scene.optics.box_sizes.single
        if not scene.optics.is_compact:  # each lobe can start as an emitter, and a round removes one per group
            self.round_count = JOINT_FIT_ROUNDS
        self._context = FitContext(
            scene.optics,
            self.estimator.criterion,
            self.fit_noise,
            scene.photon_prior,
            scene.psf_mismatch,
            settings.threshold,
            settings.overlaps,
            scene.background.is_known,
        )

    @override
    def initialize(self, peaks: Peaks) -> TemplateMatches:
        return match_templates(peaks, self._extractor, self._optics)

    @override
    def fit(self, initial: TemplateMatches) -> Emitters:
        return fit_single_emitters(initial, self._extractor, self._context, self.backend)

    @override
    def resolve_overlaps(self, emitters: Emitters) -> Emitters:
        optics, sizes, median_photons = self._optics, self._optics.box_sizes, self.scene.photon_prior.median_photons
        view_count = optics.get_psf(sizes.group).count_views()
        thresholds = SelectionThresholds(
            sigma=optics.sigma,
            box_size=sizes.group,
            min_added_photons=MIN_ADDED_PHOTON_FRACTION * median_photons,
            elongation_std=math.sqrt(
                MIN_ELONGATION_STD**2 + ELONGATION_VARIANCE_PER_MISMATCH * self.scene.psf_mismatch
            ),
            focus_shape=optics.focus,
            defocus_fraction=DEFOCUS_FRACTION if optics.is_compact else 1.0,
            anisotropy=optics.anisotropy,
            runner_up_ratio=0.0,
            max_split_sigmas=MAX_SPLIT_SIGMAS,
            min_separation=MIN_SEPARATION_SIGMAS * optics.sigma,
            removal_photons=REMOVAL_PHOTON_FRACTION * median_photons,
            acceptable_misfit=ACCEPTABLE_MISFIT_STDS * math.sqrt(2 / view_count) / sizes.group,
        )
        emitters[:, GROUP], emitters[:, CHANGED] = np.arange(len(emitters)), emitters[:, FIT_STATE] == NEEDS_REFIT
        task = build_fit_task(self._context, sizes.group, multi_emitter=True)
        box_source = build_box_source(self._extractor, sizes.group, optics)
        emitters = refine_groups(
            emitters,
            DEPTH_COLUMNS,
            self.round_count,
            sizes.single,
            sizes.extent,
            thresholds,
            task,
            box_source,
            self.backend,
        )
        emitters[emitters[:, FIT_STATE] >= JOINT_CONVERGED, STATUS] = SpotStatus.ACCEPTED
        return emitters

    @override
    def refine(self, emitters: Emitters) -> None:
        """Refit, in place, the isolated emitters whose z requires a larger box."""
        optics, sizes, extractor = self._optics, self._optics.box_sizes, self._extractor
        included = emitters[:, FIT_STATE] != EXCLUDED
        dither = (7 * emitters[:, X] % 1 - 0.5) * np.float32(DITHER_FRACTION * len(sizes.final))
        required_sizes = sizes.final.take(np.rint(emitters[:, Z_PLANE] + dither).astype(np.intp), mode="clip")
        current_sizes = np.where(emitters[:, FIT_STATE] == SINGLE_FIT, sizes.single, sizes.group)
        needs_refit = included & (required_sizes > current_sizes)
        needs_refit &= (emitters[:, STATUS] == SpotStatus.ACCEPTED) | (emitters[:, STATUS] == SpotStatus.UNSETTLED)
        isolated = find_isolated(emitters[included], extractor.shape, ISOLATION_RADIUS_FACTOR * sizes.extent)
        needs_refit[included] &= (emitters[included, FIT_STATE] == SINGLE_FIT) | isolated
        for box_size in sizes.distinct[1:]:
            if (selected := needs_refit & (required_sizes == box_size)).any():
                box_source, working_copy = build_box_source(extractor, box_size, optics), emitters.copy()
                working_copy[:, FIT_STATE] = np.select([selected, included], [NEEDS_REFIT, FIXED], EXCLUDED)
                working_copy[:, CHANGED] = False
                members, initial = form_groups(
                    working_copy, DEPTH_COLUMNS, box_source.shape, sizes.extent, box_size, box_size
                )
                fits = self.backend.fit_jointly(
                    build_fit_task(self._context, box_size, multi_emitter=False), initial, box_source
                )
                fits[:, CONVERGED] = True  # it starts from a previous fit, and the cost can only decrease
                record_best_fits(fits, members[:, 0].astype(np.intp), initial.box_centres, box_size, emitters)

    @override
    def classify(self, emitters: Emitters) -> None:
        mark_spikes(emitters, self.pixels.shape)
        field_shape = build_box_source(self._extractor, self.single_box_size, self._optics).shape
        classify_emitters(emitters.T, field_shape, self._context)
        emitters[find_side_lobes(emitters, field_shape, self._optics.envelope), STATUS] = SpotStatus.FAINT

    @override
    def widen_precisions(self, emitters: Emitters) -> None:
        widen_depth_precisions(emitters, self.pixels.shape, self._optics.box_sizes.extent)

    @override
    def build_columns(self, columns: NDArray[np.float32], rows: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        return build_3d_columns(columns[:, rows], self._optics, self.scene.camera.pixel_size_nm)

    @override
    def render(self, emitters: Emitters) -> Stamps:
        optics, box_size, shape = self._optics, self._optics.box_sizes.distinct[-1], self.pixels.shape[1:]
        box_source = build_box_source(self._extractor, box_size, optics)
        box_centres, parameters = place_boxes(emitters, DEPTH_COLUMNS, box_size, box_source.shape)
        photons = render_emitters(RenderTask(optics.get_psf(box_size), box_size), parameters, box_centres, box_source)
        indices = get_box_indices(box_centres, box_size, shape[1])[:, None]
        if registration := optics.registration:
            second_indices = get_box_indices(registration.map_to_second(box_centres, box_size // 2), box_size, shape[1])
            raw_indices = registration.unmirror_frames(np.arange(math.prod(shape)).reshape(shape)).ravel()
            indices = np.concatenate([indices, raw_indices[second_indices][:, None]], axis=1)
        return Stamps(photons, indices)

    @cached_property
    def _extractor(self) -> BoxExtractor:
        """The extractor of the frames, in which a mirrored biplane half is flipped."""
        extractor = self.build_extractor(self.single_box_size)
        if self._optics.registration is None or not self._optics.registration.flipped_axes:
            return extractor
        unmirror_frames, extra_variance = self._optics.registration.unmirror_frames, extractor.extra_variance
        structure = self.background.structure.copy()
        structure[1:, 1:] = unmirror_frames(structure[1:, 1:])
        return extractor._replace(
            pixels=as_read_only(unmirror_frames(extractor.pixels)),
            background=self.background._replace(level=unmirror_frames(self.background.level), structure=structure),
            extra_variance=None if extra_variance is None else unmirror_frames(extra_variance),
        )

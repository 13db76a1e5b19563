"""Localization in 2D, with a PSF whose width is estimated from the frames."""

import math
from functools import cached_property, partial
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import clamp_box_size
from streamloc.backends.cpu.emitter_columns import FIT_STATE, FRAME, PLANAR_COLUMNS, SIGMA, STATUS, Emitters
from streamloc.backends.cpu.joint_fit import JointFit
from streamloc.backends.cpu.likelihood import Model
from streamloc.backends.cpu.measure import MeasureTask
from streamloc.backends.cpu.method import Method, raise_iteration_limit
from streamloc.backends.cpu.rendering import RenderTask, render_emitters
from streamloc.backends.interface import Backend
from streamloc.core.frames import Pixels
from streamloc.core.spots import Peaks, SpotStatus
from streamloc.detection.dense_regions import MIN_RESOLVED_SKEWNESS
from streamloc.estimators.rejection import SHAPE_TESTS, Limits, classify_estimates, find_retry_rows
from streamloc.localization.multi_emitter.crowding_error import PairModel, widen_planar_precisions
from streamloc.localization.multi_emitter.goodness_of_fit import DevianceTask, compute_p_values
from streamloc.localization.multi_emitter.model_selection import SelectionThresholds
from streamloc.localization.multi_emitter.neighbour_grid import EXCLUDED
from streamloc.localization.multi_emitter.planar_states import classify_joint_fits, initialize_states
from streamloc.localization.multi_emitter.resolve import MIN_ADDED_PHOTON_FRACTION, MIN_ELONGATION_STD, refine_groups
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.strategies.base import Stamps, Strategy, get_box_indices, place_boxes
from streamloc.psf.gaussian import MIN_SIGMA, Gaussian
from streamloc.psf.model import X, Y
from streamloc.psf.shapes import SHAPES, compute_shape_columns

GROUP_SPAN_SIGMAS = 3.5  # size of a group's box minus that of a single-emitter box
STAMP_RADIUS_SIGMAS = 6.0  # includes the tails of a bright, defocused bead
PRECISION_AT_ONE_SIGMA = 1.1  # precision ≈ this × PSF sigma ÷ significance


class PlanarStrategy(Strategy[Peaks]):
    scan_efficiency = 1.0
    min_resolved_skewness = MIN_RESOLVED_SKEWNESS

    def __init__(self, pixels: Pixels, scene: Scene, settings: Settings, backend: Backend | None = None) -> None:
        super().__init__(pixels, scene, settings, backend)
        self.single_box_size = scene.box_size

    @override
    def initialize(self, peaks: Peaks) -> Peaks:
        """Return `peaks`: each estimator derives its starting point from the box, inside its kernel."""
        return peaks

    @override
    def fit(self, initial: Peaks) -> Emitters:
        """Estimate one emitter per peak, and retry unconverged estimates in a recentred box."""
        method = self.estimator.make_method(self._build_psf())
        emitters = self._estimate_emitters(method, initial, initial)
        if len(rows := find_retry_rows(emitters, initial, self._limits, self.settings.overlaps)):
            box_centres = np.ascontiguousarray(emitters[rows][:, [FRAME, Y, X]], np.int32)
            emitters[rows] = self._estimate_emitters(raise_iteration_limit(method), initial[rows], box_centres)
        return emitters

    @override
    def resolve_overlaps(self, emitters: Emitters) -> Emitters:
        scene, sigma, criterion = self.scene, self.scene.sigma, self.estimator.criterion
        assert criterion is not None, "Settings allows overlaps=fit only for methods with a criterion"
        box_size = clamp_box_size(scene.box_size + 2 * round(GROUP_SPAN_SIGMAS / 2 * sigma), self.pixels.shape[1:])
        model = Model(self._build_psf(multi_emitter=True), self.fit_noise, scene.photon_prior)
        task = JointFit(criterion, model, sigma, box_size, search_residuals=True)
        thresholds = SelectionThresholds(
            sigma=sigma,
            box_size=box_size,
            min_added_photons=MIN_ADDED_PHOTON_FRACTION * scene.photon_prior.median_photons,
            elongation_std=self._elongation_std,
            focus_shape=sigma,
        )
        initialize_states(emitters, sigma, self._limits)
        extractor = self.build_extractor(box_size)
        return refine_groups(
            emitters, PLANAR_COLUMNS, self.round_count, scene.box_size, sigma, thresholds, task, extractor, self.backend
        )

    @override
    def refine(self, emitters: Emitters) -> None:
        """Do nothing: one box size suits every spot in 2D."""

    @override
    def classify(self, emitters: Emitters) -> None:
        if self.settings.overlaps == "fit":
            classify_joint_fits(emitters, self._limits)
        if self.settings.min_p_value and len(emitters):
            self._reject_misfits(emitters, self.settings.min_p_value)

    @override
    def widen_precisions(self, emitters: Emitters) -> None:
        if self.settings.overlaps == "fit":
            pairs = PairModel(self.scene.photon_prior, self._elongation_std)
            widen_planar_precisions(emitters, self.pixels.shape, self.scene.sigma, pairs, self.scene.is_sparse)

    @override
    def build_columns(self, columns: NDArray[np.float32], rows: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        pixel_nm = np.float32(self.scene.camera.pixel_size_nm)
        table = {"sigma_nm": columns[SIGMA][rows] * pixel_nm}
        if self.settings.psf_shape != "gaussian":
            table |= compute_shape_columns(self._build_psf(), columns[:, rows], pixel_nm)
        return table

    @override
    def render(self, emitters: Emitters) -> Stamps:
        box_size = clamp_box_size(2 * round(STAMP_RADIUS_SIGMAS * self.scene.sigma) + 1, self.pixels.shape[1:])
        box_centres, parameters = place_boxes(emitters, PLANAR_COLUMNS, box_size, self.pixels.shape)
        task = RenderTask(self._build_psf(), box_size)
        photons = render_emitters(task, parameters, box_centres, self.build_extractor(box_size))
        return Stamps(photons, get_box_indices(box_centres, box_size, self.pixels.shape[2])[:, None])

    @property
    def _elongation_std(self) -> float:
        return math.hypot(MIN_ELONGATION_STD, self.scene.elongation_std)

    @cached_property
    def _limits(self) -> Limits:
        scene, sigma, sigma_is_known = self.scene, self.scene.sigma, self.scene.sigma_is_known
        return Limits(
            height=self.pixels.shape[1],
            width=self.pixels.shape[2],
            min_border_distance=sigma,
            min_sigma=max(1.2 * MIN_SIGMA, 0.45 * sigma * sigma_is_known),
            narrow_sigma=(0.85 if sigma_is_known else 1.0) * sigma,
            max_sigma=2 * sigma if sigma_is_known else math.inf,
            wide_sigma=sigma * (1 + max(2 * scene.sigma_spread, 0.2 * scene.background.is_known)),
            typical_height=scene.photon_prior.median_photons / sigma**2 * sigma_is_known,
            keeps_diffuse=scene.background.is_known,  # before that, most diffuse spots are background maxima
            precision_limit=sigma * PRECISION_AT_ONE_SIGMA / self.settings.threshold,
            max_displacement=max(1.5, 1.2 * sigma),
            masks_saturation=self.estimator.criterion is not None,
        )

    def _build_psf(self, *, multi_emitter: bool = False) -> Gaussian:
        return SHAPES[self.settings.psf_shape].make_psf(self.scene.build_psf(multi_emitter=multi_emitter))

    def _estimate_emitters(self, method: Method, peaks: Peaks, box_centres: Peaks) -> Emitters:
        scene, overlaps, locate_spots = self.scene, self.settings.overlaps, None
        if plug_in := self.estimator.plug_in:
            locate_spots = partial(plug_in.locate_spots, box_size=scene.box_size, noise=scene.noise, sigma=scene.sigma)
        task = MeasureTask(method, self.fit_noise, scene.box_size, include_fitted_elongation=overlaps == "reject")
        results = self.backend.measure(task, self.build_extractor(scene.box_size), box_centres, locate_spots)
        shape_test = SHAPE_TESTS[overlaps].widen_tolerance(scene.elongation_std)
        return classify_estimates(results, peaks, box_centres, scene.box_size, self._limits, shape_test)

    def _reject_misfits(self, emitters: Emitters, min_p_value: float) -> None:
        """Mark accepted emitters below `min_p_value` as `MISFIT`. Neighbours are modelled only if they were fitted."""
        rows = np.flatnonzero(emitters[:, STATUS] == SpotStatus.ACCEPTED.value)
        modelled = emitters[emitters[:, FIT_STATE] != EXCLUDED] if self.settings.overlaps == "fit" else emitters[:0]
        task = DevianceTask(self._build_psf(), self.scene.noise, self.scene.box_size)
        p_values = compute_p_values(task, emitters[rows], modelled, self.build_extractor(self.scene.box_size))
        emitters[rows[~(p_values >= min_p_value)], STATUS] = SpotStatus.MISFIT

"""Change the settings of an open run and of future runs: validate for every target, and then apply to all or none."""

import threading
from collections.abc import Callable
from typing import Any

from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.presets import PRESETS
from streamloc.live.runs.psf_store import deserialize_run_settings
from streamloc.live.runs.registry import RunRegistry
from streamloc.localization.scene_estimation import check_psf_placement, check_psf_settings
from streamloc.localization.scene_estimation_2d import SIGMA_RANGE
from streamloc.localization.settings import FIELDS_2D_ONLY, Settings
from streamloc.localization.strategies.depth.optics import build_optics
from streamloc.psf.calibration import read_psf

PLAUSIBLE_PIXEL_SIZES_NM = (40, 250)  # assumed until a microscope has sent a run


def get_sigma_range_nm(registry: RunRegistry, microscope: str | None) -> tuple[float, float]:
    """Return the valid range of `psf_sigma_nm` for the pixel size of the microscope's latest acquisition."""
    infos = [run.info for run in registry.get_visible_runs(microscope).values() if run.info.kind == "acquisition"]
    smallest_nm, largest_nm = (infos[-1].camera.pixel_size_nm,) * 2 if infos else PLAUSIBLE_PIXEL_SIZES_NM
    return SIGMA_RANGE[0] * smallest_nm, SIGMA_RANGE[1] * largest_nm


class SettingsUpdater:
    """`fields` are settings, with a calibration's name as `psf`, and optionally a `preset` that is applied first.

    `warm_up` compiles the kernels of new settings before they apply, so that no frame waits for compilation.
    """

    def __init__(self, registry: RunRegistry, warm_up: Callable[[Settings], None]) -> None:
        self._registry, self._warm_up = registry, warm_up
        self._lock = threading.Lock()

    def update_run(self, run: LiveRun, fields: dict[str, Any]) -> None:
        if fields.get("psf") == run.info.latest_settings.get("psf"):  # the run's copy, not in the PSF store
            fields = {name: value for name, value in fields.items() if name != "psf"}
        fields = self._resolve_psf_name(fields, run.info.microscope)
        self._warm_up(self._build_run_settings(run, fields))
        with self._lock:
            self._apply_to_run(run, fields)

    def update_setup(self, microscope: str | None, fields: dict[str, Any], run: LiveRun | None = None) -> None:
        """Change the future runs of `microscope` (None: of all) and the open `run`, whose `psf` stays if it records."""
        run_fields = fields = self._resolve_psf_name(fields, microscope)
        if run and run.get_snapshot().recording:
            run_fields = {name: value for name, value in fields.items() if name != "psf"}
        pending = [self._build_run_settings(run, run_fields)] if run else []
        for settings in {*pending, *self._build_future_settings(microscope, fields).values()}:
            self._warm_up(settings)
        with self._lock:  # another request may have changed the settings during the warm-up, so build them again
            future_settings = self._build_future_settings(microscope, fields)
            if run:
                self._apply_to_run(run, run_fields)
            for name, settings in future_settings.items():
                self._registry.setups.get_state(name).update_settings(settings, fields.get("preset"))
        self._registry.setups.save()

    def _resolve_psf_name(self, fields: dict[str, Any], microscope: str | None) -> dict[str, Any]:
        """Return `fields` with the name in `psf` replaced by its stored path. A request can never supply a path."""
        if fields.get("psf") is None:
            return fields
        return fields | {"psf": self._registry.psf_store.find_path(fields["psf"], microscope)}

    def _apply_to_run(self, run: LiveRun, fields: dict[str, Any]) -> None:
        run.change_settings(self._build_run_settings(run, fields))
        if preset := fields.get("preset"):
            run.feedback.set_goal(PRESETS[preset].build_goal(run.feedback.goal))

    def _build_run_settings(self, run: LiveRun, fields: dict[str, Any]) -> Settings:
        run.check_open()
        info = run.info
        settings = _replace_fields(deserialize_run_settings(info.latest_settings, run.directory), fields)
        check_psf_settings(info.camera, settings)
        check_psf_placement(Placement.from_tags(info.source), settings)
        if settings.psf:  # a PSF that does not match the frames would fail the run
            build_optics(read_psf(settings.psf), (info.height, info.width), settings.box)
        return settings

    def _build_future_settings(self, microscope: str | None, fields: dict[str, Any]) -> dict[str | None, Settings]:
        settings_by_name = {}
        for name, state in self._registry.setups.select_states(microscope).items():
            try:
                settings = settings_by_name[name] = _replace_fields(state.settings, fields)
                if "psf_sigma_nm" in fields and settings.psf_sigma_nm is not None:
                    _check_sigma(settings.psf_sigma_nm, *get_sigma_range_nm(self._registry, name))
            except InputError as error:
                raise InputError(f"for microscope {name}: {error}") if name != microscope else error from None
        return settings_by_name


def _check_sigma(sigma_nm: float, low_nm: float, high_nm: float) -> None:
    if not low_nm <= sigma_nm <= high_nm:
        raise InputError(
            f"psf_sigma_nm: {sigma_nm:g} nm is outside {low_nm:g} to {high_nm:g} nm: "
            "give the Gaussian's sigma in nm, not in pixels, or leave it to be measured"
        )


def _replace_fields(settings: Settings, fields: dict[str, Any]) -> Settings:
    """Return `settings` with `fields`. Selecting a calibration resets the earlier settings that it replaces."""
    fields = fields.copy()
    if (preset := fields.pop("preset", None)) not in (None, *PRESETS):
        raise InputError(f"{preset!r} is not a preset: choose {', '.join(PRESETS)}")
    resets = {name: Settings.model_fields[name].default for name in FIELDS_2D_ONLY if fields.get("psf")}
    return settings.replace_fields(resets | (PRESETS[preset].settings if preset else {}) | fields)

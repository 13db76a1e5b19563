"""Routes for analysis settings, PSF calibrations and preview. `AccessMiddleware` has already checked their token."""

import tempfile
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Body, HTTPException, Query, Request
from starlette.concurrency import run_in_threadpool

from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.estimators import list_method_names
from streamloc.io.runs.info import PsfRecord
from streamloc.io.runs.writer import sanitize_name
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.presets import PRESETS
from streamloc.live.runs.settings_updater import SettingsUpdater, get_sigma_range_nm
from streamloc.localization.settings import METHODS_3D, Settings
from streamloc.psf.calibration import MAX_BYTES
from streamloc.server.access import Grant, RequestGrant
from streamloc.server.api import RUN_NOT_FOUND_MESSAGE, get_live_run

SettingsBody = Annotated[dict[str, Any], Body()]


class PreviewState(Model):
    on: bool


def create_settings_router(analyzer: Analyzer) -> APIRouter:
    router, registry, keyring = APIRouter(), analyzer.registry, analyzer.keyring
    updater = SettingsUpdater(registry, analyzer.warm_up)

    @router.get("/psfs")
    def list_psfs(grant: RequestGrant, run: str | None = None) -> list[PsfRecord]:
        return registry.psf_store.list_records(resolve_scope(run, grant)[1])

    @router.post("/psfs")
    async def upload_psf(
        request: Request, name: Annotated[str, Query(max_length=255)], grant: RequestGrant
    ) -> dict[str, str]:
        if not 0 <= int(request.headers.get("content-length", -1)) <= MAX_BYTES:
            raise HTTPException(413, f"a PSF calibration needs a Content-Length of at most {MAX_BYTES >> 20} MB")
        return {"file": (await run_in_threadpool(store_psf, await request.body(), name, grant)).name}

    def store_psf(content: bytes, name: str, grant: Grant) -> Path:
        with tempfile.TemporaryDirectory(prefix="streamloc-upload-") as temporary_directory:
            (path := Path(temporary_directory, f"_{sanitize_name(PureWindowsPath(name).stem)}.psf")).write_bytes(
                content
            )
            try:
                return registry.psf_store.add(path, grant.microscope)
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from None

    def resolve_scope(run_id: str | None, grant: Grant) -> tuple[LiveRun | None, str | None]:
        """Return the run named by `run_id`, if any, and the microscope that the request is for. None means all."""
        if run_id is None:
            return None, grant.microscope
        if run_id not in registry.get_visible_runs(grant.microscope):
            raise HTTPException(404, RUN_NOT_FOUND_MESSAGE)
        run = get_live_run(analyzer, run_id)
        return run, run.info.microscope

    def describe_settings(microscope: str | None) -> dict[str, Any]:
        state = registry.setups.get_state(microscope)
        return {
            "settings": state.settings.model_dump() | {"psf": state.settings.psf and Path(state.settings.psf).name},
            "preset": state.preset,
            "microscopes": [microscope] if microscope else [*(keyring.read_public_keys() if keyring else ())],
            "psf_sigma_range_nm": get_sigma_range_nm(registry, microscope),
            "choices": {"method": list_method_names(), "depth_method": METHODS_3D}
            | {name: get_args(Settings.model_fields[name].annotation) for name in ("psf_shape", "overlaps")},
            "help": {name: field.description for name, field in Settings.model_fields.items()},
            "presets": {name: preset.model_dump() for name, preset in PRESETS.items()},
        }

    @router.get("/settings")
    def get_settings(grant: RequestGrant, run: str | None = None) -> dict[str, Any]:
        return describe_settings(resolve_scope(run, grant)[1])

    @router.put("/settings")
    def update_settings(fields: SettingsBody, grant: RequestGrant, run: str | None = None) -> dict[str, Any]:
        open_run, microscope = resolve_scope(run, grant)
        updater.update_setup(microscope, fields, open_run)
        return describe_settings(microscope)

    @router.put("/runs/{run_id}/settings")
    def update_run_settings(run_id: str, fields: SettingsBody) -> dict[str, Any]:
        updater.update_run(run := get_live_run(analyzer, run_id), fields)
        return run.get_summary()

    @router.put("/preview")
    async def set_preview(preview_state: PreviewState, grant: RequestGrant) -> PreviewState:
        registry.set_previewing(preview_state.on, grant.microscope)  # on the event loop, since it turns lasers off
        await run_in_threadpool(registry.setups.save)
        return preview_state

    return router

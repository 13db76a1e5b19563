"""Routes for a run's images, histograms and line profiles."""

import asyncio
import json
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response
from numpy.typing import NDArray
from starlette.concurrency import run_in_threadpool

from streamloc.core.model import Model
from streamloc.io.runs.extras import read_widefield, read_widefield_fiducials
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs.query import LOAD_TIMEOUT_S, RunQuery
from streamloc.live.runs.run import Run
from streamloc.render.colour_planes import ColourProperty
from streamloc.render.frame import build_fiducial_mask, build_spot_markers, render_frame
from streamloc.render.profile import compute_line_profile
from streamloc.render.raster import Raster, View, get_zero_shift
from streamloc.render.section import Line, Section
from streamloc.render.view_options import ViewOptions
from streamloc.server.api import build_json_response, get_run_or_404

MAX_CONCURRENT_RENDERS = 2  # across all viewers, to leave most of the CPU to the analysis
# While the analyzer is overloaded, a render slot stays held for THROTTLE_FACTOR × (CPU time + SEND_OVERHEAD_S).
THROTTLE_FACTOR = 60
SEND_OVERHEAD_S = 0.002  # the cost of sending one image
MAX_THROTTLE_DELAY_S = 1.0


class ImageQuery(View, ViewOptions):
    by: ColourProperty | None = None


class SideQuery(ImageQuery, Section):
    pass


class ProfileQuery(Line, ViewOptions):
    pass


class DepthQuery(Section, ViewOptions):
    pass


def extract_model[ModelT: Model](model_class: type[ModelT], query: Model) -> ModelT:
    """Return a `model_class` built from the fields of `query` that it defines."""
    return model_class(**query.model_dump(include=set(model_class.model_fields)))


def get_image_revision(run: Run) -> int:
    """Return a number that changes whenever the run's image would change."""
    display = run.display_loader.get_loaded_display()
    return (
        run.totals.localization_count
        + run.analysis_worker.drift_revision
        + sum(each.source_row_count + each.loaded.is_set() for each in (display.variants.values() if display else ()))
    )


def create_image_router(analyzer: Analyzer) -> APIRouter:
    router = APIRouter()
    get_run = partial(get_run_or_404, analyzer)
    render_slots = asyncio.Semaphore(MAX_CONCURRENT_RENDERS)

    async def run_throttled(work: Callable[[], Response]) -> Response:
        """Run `work` in a render slot. Under overload, delay the slot's release to slow viewers, not the analysis."""

        def run_timed() -> tuple[Response, float]:
            start_s = time.thread_time()
            return work(), time.thread_time() - start_s

        delay_s = 0.0
        await render_slots.acquire()
        try:
            response, cpu_time_s = await run_in_threadpool(run_timed)
            delay_s = (
                min(THROTTLE_FACTOR * (cpu_time_s + SEND_OVERHEAD_S), MAX_THROTTLE_DELAY_S)
                * analyzer.registry.load_monitor.is_overloaded
            )
            return response
        finally:
            asyncio.get_running_loop().call_later(delay_s, render_slots.release)

    @router.get("/runs/{run_id}/image")
    async def get_image(run_id: str, query: Annotated[ImageQuery, Query()]) -> Response:
        return await run_throttled(partial(_build_image_response, get_run(run_id), query))

    @router.get("/runs/{run_id}/side")
    async def get_side_view(run_id: str, query: Annotated[SideQuery, Query()]) -> Response:
        return await run_throttled(
            partial(_build_image_response, get_run(run_id), query, extract_model(Section, query))
        )

    @router.get("/runs/{run_id}/frame")
    async def get_frame(run_id: str, view: Annotated[View, Query()]) -> Response:
        return await run_throttled(partial(_build_frame_response, get_run(run_id), view))

    @router.get("/runs/{run_id}/widefield")
    async def get_widefield(run_id: str, view: Annotated[View, Query()]) -> Response:
        return await run_throttled(partial(_build_widefield_response, get_run(run_id), view))

    @router.get("/runs/{run_id}/profile")
    async def get_profile(run_id: str, query: Annotated[ProfileQuery, Query()]) -> Response:
        line, view_options = extract_model(Line, query), extract_model(ViewOptions, query)
        return await run_throttled(partial(_build_profile_response, get_run(run_id), line, view_options))

    @router.get("/runs/{run_id}/z-profile")
    async def get_z_profile(run_id: str, query: Annotated[DepthQuery, Query()]) -> Response:
        section, view_options = extract_model(Section, query), extract_model(ViewOptions, query)
        return await run_throttled(partial(_build_profile_response, get_run(run_id), section, view_options))

    @router.get("/runs/{run_id}/histograms")
    def get_histograms(
        run_id: str, merged: bool = False, drift: bool = True, remove_fiducials: bool = False
    ) -> Response:
        run = get_run(run_id)
        reconstruction, _ = RunQuery(
            run, ViewOptions(merged=merged, remove_fiducials=remove_fiducials)
        ).select_reconstruction()
        get_shift = run.analysis_worker.drift.at if drift else get_zero_shift
        return build_json_response(reconstruction.build_histograms(get_shift, remove_fiducials))

    return router


def _build_image_response(run: Run, query: ImageQuery, section: Section | None = None) -> Response:
    run_query = RunQuery(run, extract_model(ViewOptions, query))
    (reconstruction, loaded_fraction), worker = run_query.select_reconstruction(), run.analysis_worker
    is_drift_refined = worker.report["drift"]["refined"]
    image = reconstruction.render(
        extract_model(View, query),
        run_query.view_options,
        worker.drift.at,
        by=query.by,
        section=section,
        revision=is_drift_refined,
    )
    extra_planes = [] if image.colour_plane is None else [image.colour_plane]
    header_fields = {"frames": image.frame_span, "by": query.by, "span": run_query.compute_colour_span(query.by)}
    return _encode_image(
        image,
        *extra_planes,
        complete=loaded_fraction * image.drawn_fraction,
        planes=1 + len(extra_planes),
        fiducial_spans=_encode_mask(image.fiducial_mask),
        **header_fields,
    )


def _build_frame_response(run: Run, view: View) -> Response:
    if (preview := run.get_preview()) is None:
        return Response(status_code=204)
    raster, spots = render_frame(preview.pixels, run.info.camera, view), preview.spots
    return _encode_image(
        raster,
        frame=preview.frame,
        spots=build_spot_markers(spots, preview.localizations, raster),
        fiducial_spans=_encode_mask(
            build_fiducial_mask(spots.x_nm[spots.is_fiducial], spots.y_nm[spots.is_fiducial], raster)
        ),
    )


def _build_widefield_response(run: Run, view: View) -> Response:
    mean = display.widefield.compute_mean() if (display := run.display_loader.get_loaded_display()) else None
    fiducials_nm = None if mean is not None else read_widefield_fiducials(run.directory)
    if mean is None and (mean := read_widefield(run.directory)) is None:
        return Response(status_code=204)
    is_loaded = True
    if fiducials_nm is None:  # the display has them from the spots of a live run, or from the stored rows
        is_loaded = (display := run.get_display()).loaded.wait(LOAD_TIMEOUT_S)
        fiducials_nm = display.widefield.get_fiducial_positions()
    raster = render_frame(mean, run.info.camera, view)
    mask = build_fiducial_mask(fiducials_nm[:, 0], fiducials_nm[:, 1], raster)
    return _encode_image(raster, complete=int(is_loaded), fiducial_spans=_encode_mask(mask))


def _build_profile_response(run: Run, line: Line, view_options: ViewOptions) -> Response:
    reconstruction, _ = RunQuery(run, view_options).select_reconstruction()
    return build_json_response(compute_line_profile(reconstruction, line, view_options, run.analysis_worker.drift.at))


def _encode_mask(mask: NDArray[np.bool_] | None) -> list[list[int]]:
    """Return the [start, stop) index ranges of the True pixels of the flattened `mask`."""
    if mask is None:
        return []
    spans: list[list[int]] = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)).reshape(-1, 2).tolist()
    return spans


def _encode_image(raster: Raster, *extra_planes: NDArray[np.float32], **header_fields: object) -> Response:
    """Return a response of the header's length, the JSON header, then the float32 planes; 204 if `raster` is empty.

    The header includes `header_fields`, and is padded to 4 bytes so that a browser can use the planes without a copy.
    """
    if raster.values.size == 0:
        return Response(status_code=204)
    height, width = raster.values.shape
    grid = {"left_nm": raster.left_nm, "top_nm": raster.top_nm, "pixel_nm": raster.pixel_nm}
    header = json.dumps({**grid, "width": width, "height": height, **header_fields}).encode()
    header += b" " * (-len(header) % 4)
    planes = (plane.astype("<f4", order="C", copy=False).data for plane in (raster.values, *extra_planes))
    body = b"".join([struct.pack("<I", len(header)), header, *planes])
    # Without no-store, the browser would write every image to its disk cache.
    return Response(body, media_type="application/octet-stream", headers={"Cache-Control": "no-store"})

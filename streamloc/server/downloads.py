"""The routes that count the selected rows of a run, and export them as a table, an image or a report."""

import asyncio
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from streamloc.export.exporter import describe_fiducials, describe_run, export_localizations
from streamloc.export.images import is_colour_image
from streamloc.export.options import ExportOptions
from streamloc.export.selection import RowSelector
from streamloc.io.output import translate_write_errors
from streamloc.io.tables import FORMATS, TableInfo
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs.query import RunQuery
from streamloc.render.palettes import ColourOptions
from streamloc.render.view_options import ViewOptions
from streamloc.server.api import build_json_response, get_run_or_404
from streamloc.server.images import extract_model

IMAGE_SUFFIXES = (".png", ".tif", ".colour.tif", ".stack.tif")
DOWNLOAD_NAMES = (
    *(f"table{suffix}" for suffix in FORMATS),
    *(f"image{suffix}" for suffix in IMAGE_SUFFIXES),
    "report.html",
)
MAX_CONCURRENT_COUNTS = 2  # across all viewers, since each reads a whole run


class DownloadQuery(ViewOptions, ColourOptions):
    image_pixel_nm: float | None = Field(default=None, gt=0)
    z_slice_nm: float = ExportOptions().z_slice_nm


def create_download_router(analyzer: Analyzer) -> APIRouter:
    router, count_slots = APIRouter(), asyncio.Semaphore(MAX_CONCURRENT_COUNTS)

    @router.get("/runs/{run_id}/count")
    async def count_rows(request: Request, run_id: str, view_options: Annotated[ViewOptions, Query()]) -> Response:
        run_query = RunQuery(get_run_or_404(analyzer, run_id), view_options)
        async with count_slots:
            if await request.is_disconnected():
                return Response(status_code=204)
            counts = await run_in_threadpool(run_query.count_rows)
        check = run_query.check
        is_damaged = check.describe_damage() is not None
        return build_json_response(vars(counts) | {"warnings": check.list_warnings(), "damaged": is_damaged})

    @router.get("/runs/{run_id}/download/{file}")
    def download_file(run_id: str, file: str, query: Annotated[DownloadQuery, Query()]) -> FileResponse:
        run = get_run_or_404(analyzer, run_id)
        if file not in DOWNLOAD_NAMES:
            raise HTTPException(404, f"{file!r} is not a download: choose one of {', '.join(DOWNLOAD_NAMES)}")
        run_query = RunQuery(run, extract_model(ViewOptions, query))
        selector = run_query.build_selector()
        temporary_directory = Path(tempfile.mkdtemp(prefix="streamloc-download-"))
        try:
            path = temporary_directory / f"{run.directory.name}.{file.partition('.')[2]}"
            path, notes = _write_download(path, run_query, selector, query)
        except BaseException:
            shutil.rmtree(temporary_directory)
            raise
        cleanup_task = BackgroundTask(shutil.rmtree, temporary_directory, ignore_errors=True)
        rows_text, filename = f"{selector.counts.selected}/{selector.counts.total}", path.name
        headers = {"Cache-Control": "no-store", "Streamloc-Rows": rows_text}
        if notes:
            headers["Streamloc-Note"] = "; ".join(notes)
        if warnings := run_query.check.list_warnings():
            headers["Streamloc-Warning"] = "; ".join(warnings)
            # A CSV is downloaded without its record, so only its name can keep the warning.
            filename = f"{run.directory.name}_incomplete{path.name.removeprefix(run.directory.name)}"
        return FileResponse(path, filename=filename, headers=headers, background=cleanup_task)

    return router


def _write_download(
    path: Path, run_query: RunQuery, selector: RowSelector, query: DownloadQuery
) -> tuple[Path, list[str]]:
    """Export the rows of `selector` in the format of `path`'s suffix.

    Return the file to send, which is `path` or for HDF5 a zip archive, and the warnings of the format's writer.
    """
    run, view_options, notes = run_query.run, run_query.view_options, list[str]()
    tables, colours = selector.iter_tables(run_query.iter_raw_tables()), extract_model(ColourOptions, query)
    if path.suffix == ".html" or is_colour_image(path):
        colours = run_query.resolve_colours(colours)
    if path.suffix == ".html":
        from streamloc.live.reporting.report import build_report  # matplotlib is slow to load

        page = build_report(run, view_options, selector.drift, tables, run_query.check, colours)
        with translate_write_errors(path):
            path.write_text(page, encoding="utf-8")
        return path, notes

    def describe_download() -> TableInfo:
        info = describe_run(run_query.check)
        selection = {"look": view_options.model_dump(exclude_none=True), "rows": vars(selector.counts)}
        updates: dict[str, object] = {"source": info.source | selection}
        if selector.fiducials:
            updates["fiducials"] = describe_fiducials(selector.fiducials, view_options.remove_fiducials)
        return info.model_copy(update=updates | ({"drift": str(selector.drift)} if view_options.drift else {}))

    result = export_localizations(
        tables,
        describe_download(),
        [path],
        ExportOptions(
            drift=False, image_pixel_nm=query.image_pixel_nm, z_slice_nm=query.z_slice_nm, **colours.model_dump()
        ),
        has_final_marks=True,
        get_final_info=describe_download,
        table_offset_nm=run.info.import_shift_nm,
        warn=notes.append,
    )
    if path.suffix != ".hdf5":
        return path, notes
    with translate_write_errors(path), zipfile.ZipFile(archive_path := path.with_suffix(".zip"), "w") as archive:
        for file in result.files:
            archive.write(file, file.name)
    return archive_path, notes

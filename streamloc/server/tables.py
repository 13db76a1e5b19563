"""The route that imports an uploaded table as a run."""

import os
import re
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from starlette.concurrency import run_in_threadpool

from streamloc.core.errors import InputError, StreamlocError
from streamloc.io.output import translate_write_errors
from streamloc.io.tables import READERS
from streamloc.io.tables.column_mapping import ColumnMapping
from streamloc.live.analyzer import Analyzer
from streamloc.live.runs.table_import import import_table
from streamloc.server.access import RequestGrant
from streamloc.server.api import get_run_or_404

MAX_TABLE_BYTES, MAX_SIDECAR_BYTES = 4 << 30, 1 << 20


def create_table_router(analyzer: Analyzer) -> APIRouter:
    router, registry = APIRouter(), analyzer.registry

    @router.post("/tables")
    async def upload_table(
        request: Request,
        grant: RequestGrant,
        name: Annotated[str, Query(min_length=1, max_length=255)],
        pixel_size_nm: float | None = None,
        sidecar_bytes: Annotated[int, Query(ge=0, le=MAX_SIDECAR_BYTES)] = 0,
        column: Annotated[list[str] | None, Query()] = None,
    ) -> dict[str, Any]:
        mapping = ColumnMapping.parse_assignments(column or ())
        if (suffix := PureWindowsPath(name).suffix.lower()) not in READERS:
            raise InputError(f"{name} is not a kind of table that streamloc reads: choose one of {', '.join(READERS)}")
        if not 0 <= int(request.headers.get("content-length", -1)) <= MAX_TABLE_BYTES:
            raise HTTPException(413, f"a table needs a Content-Length of at most {MAX_TABLE_BYTES >> 30} GB")
        with tempfile.TemporaryDirectory(prefix="streamloc-upload-") as temporary_directory:
            path = Path(temporary_directory, f"table{suffix}")  # `name` is untrusted, so it is never used as a path
            try:
                with translate_write_errors(registry.runs_directory):
                    await _save_upload(request, path, sidecar_bytes)
                    info = await run_in_threadpool(
                        import_table, path, registry.runs_directory, name, pixel_size_nm, grant.microscope, mapping
                    )
            except StreamlocError as error:
                raise InputError(_restore_file_names(str(error), path, name)) from None
        await run_in_threadpool(registry.scan_directory)
        return get_run_or_404(analyzer, info.id).get_summary()

    return router


def _restore_file_names(message: str, path: Path, name: str) -> str:
    """Return `message` with the uploaded `name` for the temporary `path`, also in the names of its sidecars."""
    pattern = rf"(?:{re.escape(str(path.parent) + os.sep)})?\b{path.stem}(?=\.(?:{path.suffix[1:]}|yaml)\b)"
    return re.sub(pattern, lambda _: PureWindowsPath(name).stem, message)


async def _save_upload(request: Request, path: Path, sidecar_bytes: int) -> None:
    """Stream the request's body to `path`, except its first `sidecar_bytes` bytes, which go to its sidecar."""
    sidecar = b""
    with path.open("wb") as file:
        async for chunk in request.stream():
            remaining_bytes = sidecar_bytes - len(sidecar)
            sidecar += chunk[:remaining_bytes]
            await run_in_threadpool(file.write, chunk[remaining_bytes:])
    if sidecar:
        is_hdf5 = path.suffix in (".hdf5", ".h5")
        (path.with_suffix(".yaml") if is_hdf5 else path.with_name(f"{path.name}.json")).write_bytes(sidecar)

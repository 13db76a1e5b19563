"""The ASGI application, which combines the API, the websocket and the page's static files."""

import mimetypes
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from streamloc.core.errors import InputError, StreamlocError
from streamloc.live.analyzer import Analyzer
from streamloc.server.access import AccessPolicy
from streamloc.server.access_middleware import AccessMiddleware
from streamloc.server.api import create_run_router
from streamloc.server.downloads import create_download_router
from streamloc.server.feedback import create_feedback_router
from streamloc.server.images import create_image_router
from streamloc.server.monitoring import create_monitoring_router
from streamloc.server.settings import create_settings_router
from streamloc.server.status import create_status_router
from streamloc.server.tables import create_table_router

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has `web` inside the package; a source checkout has it next to the package.
WEB_DIRECTORY = (
    _PACKAGE_DIRECTORY / "web" if (_PACKAGE_DIRECTORY / "web").is_dir() else _PACKAGE_DIRECTORY.parent / "web"
)
ROUTER_FACTORIES = (
    create_run_router,
    create_image_router,
    create_download_router,
    create_table_router,
    create_settings_router,
    create_feedback_router,
    create_status_router,
)


async def _handle_streamloc_error(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422 if isinstance(error, InputError) else 500)


def create_app(analyzer: Analyzer, access: AccessPolicy) -> ASGIApp:
    """Create the application. It handles no lifespan events: the caller starts and stops `analyzer`."""
    # The Windows registry may map these suffixes to other MIME types, and browsers then refuse the files.
    for suffix, media_type in {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}.items():
        mimetypes.add_type(media_type, suffix)
    app = FastAPI(
        openapi_url=None,  # FastAPI's documentation pages load scripts from the internet
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for create_router in ROUTER_FACTORIES:
        app.include_router(create_router(analyzer), prefix="/api")
    app.include_router(create_monitoring_router(analyzer))
    app.add_exception_handler(StreamlocError, _handle_streamloc_error)
    app.mount("/", StaticFiles(directory=WEB_DIRECTORY, html=True))
    return AccessMiddleware(app, access, analyzer)

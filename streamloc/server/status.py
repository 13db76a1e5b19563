"""The status websocket. It sends one response per request, so no messages queue for a slow page."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from pydantic import ValidationError

from streamloc.core.model import Model
from streamloc.live.analyzer import Analyzer
from streamloc.live.monitoring.history import CHART_POINTS
from streamloc.live.monitoring.reports import strip_curves
from streamloc.server.access import RequestGrant
from streamloc.server.api import encode_json
from streamloc.server.images import get_image_revision
from streamloc.server.notices import list_notices

SEND_TIMEOUT_S = 5
THROTTLE_DELAY_S = 0.5  # before each response, while the analyzer is overloaded


class StatusRequest(Model):
    run: str | None = None  # a run id; None or an unknown id selects the newest run


def create_status_router(analyzer: Analyzer) -> APIRouter:
    router = APIRouter()

    @router.websocket("/status")
    async def serve_status(socket: WebSocket, grant: RequestGrant) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect, TimeoutError):
            while (message := await socket.receive())["type"] == "websocket.receive":
                try:
                    request = StatusRequest.model_validate_json(message.get("text") or "")
                except ValidationError:
                    await socket.close(status.WS_1008_POLICY_VIOLATION, 'send the text {"run": ID or null}')
                    return
                if analyzer.registry.load_monitor.is_overloaded:
                    await asyncio.sleep(THROTTLE_DELAY_S)
                response = _build_status(analyzer, request, grant.microscope)
                await asyncio.wait_for(socket.send_text(response), SEND_TIMEOUT_S)

    return router


def _build_status(analyzer: Analyzer, request: StatusRequest, microscope: str | None) -> str:
    runs, live_runs = analyzer.registry.get_visible_runs(microscope), analyzer.list_runs(microscope)
    run = runs.get(request.run or "") or next(reversed(live_runs), None)
    states = analyzer.registry.setups.select_states(microscope).values()
    response = {
        "address": analyzer.address,
        "run_ids": list(runs),
        "lasers": sum(live_run.feedback.has_laser for live_run in live_runs),
        "compiling": analyzer.compile_listener.is_compiling,
        "preview": any(state.previewing for state in states),
        "run_previewing": run is not None and analyzer.registry.is_previewed(run),
        "notices": [notice._asdict() for notice in list_notices(analyzer.registry, microscope)],
        "run": run and run.get_summary(),
        "history": run and run.get_history(CHART_POINTS),
        "analysis": run and strip_curves(run.get_analysis()),
        "revision": run and get_image_revision(run),
    }
    return encode_json(response).decode()

"""Read-only routes for runs. FastAPI runs these synchronous handlers in its thread pool, off the event loop."""

from functools import partial

from fastapi import APIRouter, HTTPException, Response
from pydantic_core import to_json

from streamloc.core.errors import InputError
from streamloc.live.analyzer import Analyzer
from streamloc.live.monitoring.history import CHART_POINTS
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.run import Run
from streamloc.server.access import RequestGrant

RUN_NOT_FOUND_MESSAGE = "no run has this id: /api/runs lists them"


def get_run_or_404(analyzer: Analyzer, run_id: str) -> Run:
    if (run := analyzer.get_run(run_id)) is None:
        raise HTTPException(404, RUN_NOT_FOUND_MESSAGE)
    return run


def get_live_run(analyzer: Analyzer, run_id: str) -> LiveRun:
    """Return the run for a request that changes it. Raise `InputError` if it is archived, and so read-only."""
    if not isinstance(run := get_run_or_404(analyzer, run_id), LiveRun):
        raise InputError(
            f"run {run_id} is over and archived, so its settings and feedback cannot be changed: "
            "start a new run, or localize the saved movie again"
        )
    return run


def encode_json(content: object) -> bytes:
    """Serialize `content` to JSON, with null for NaN and infinity."""
    return to_json(content, inf_nan_mode="null")


def build_json_response(content: object) -> Response:
    return Response(encode_json(content), media_type="application/json")


def create_run_router(analyzer: Analyzer) -> APIRouter:
    router = APIRouter()
    get_run = partial(get_run_or_404, analyzer)

    @router.get("/runs")
    def list_runs(grant: RequestGrant) -> list[dict[str, object]]:
        analyzer.registry.scan_directory()
        return [run.get_summary() for run in analyzer.registry.get_visible_runs(grant.microscope).values()]

    @router.get("/runs/{run_id}")
    def get_summary(run_id: str) -> dict[str, object]:
        return get_run(run_id).get_summary()

    @router.get("/runs/{run_id}/history")
    def get_history(run_id: str) -> Response:
        return build_json_response(get_run(run_id).get_history(CHART_POINTS))

    @router.get("/runs/{run_id}/analysis")
    def get_analysis(run_id: str) -> Response:
        return build_json_response(get_run(run_id).get_analysis())

    return router

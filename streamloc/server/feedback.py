"""Routes that control laser feedback. `AccessMiddleware` has already checked their token."""

import threading
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Body

from streamloc.core.errors import InputError
from streamloc.live.analyzer import Analyzer
from streamloc.server.access import RequestGrant
from streamloc.server.api import get_live_run
from streamloc.wire.goal import Goal


def create_feedback_router(analyzer: Analyzer) -> APIRouter:
    """Create the router. Arming and turning a laser off are async, so that they never wait for a pool thread."""
    router, setups = APIRouter(), analyzer.registry.setups
    goal_lock = threading.Lock()

    def change_goal(run_id: str, fields: dict[str, Any]) -> dict[str, Any]:
        """Change `fields` in the run's goal and, while it is open, in its microscope's stored set-up."""
        run = get_live_run(analyzer, run_id)
        with goal_lock:
            run.feedback.set_goal(goal := Goal(**run.feedback.goal.model_dump() | fields))
            if is_open := run.info.state == "running":
                setups.get_state(run.info.microscope).update_goal(goal, fields, run.info)
        if is_open:
            setups.save()
        return dict(run.feedback.get_status())

    @router.put("/runs/{run_id}/goal")
    def replace_goal(run_id: str, goal: Annotated[dict[str, Any], Body()]) -> dict[str, Any]:
        return change_goal(run_id, Goal().model_dump() | goal)

    @router.patch("/runs/{run_id}/goal")
    def update_goal(run_id: str, fields: Annotated[dict[str, Any], Body()]) -> dict[str, Any]:
        """Change only `fields`. A page's copy of the goal may be stale, so it sends only what the user changed."""
        return change_goal(run_id, fields)

    @router.post("/runs/{run_id}/arm")
    async def arm_feedback(run_id: str) -> dict[str, Any]:
        run = get_live_run(analyzer, run_id)
        if analyzer.registry.is_previewed(run):
            raise InputError("feedback cannot be armed during Preview, which records nothing: turn Preview off first")
        run.feedback.arm()
        return dict(run.feedback.get_status())

    @router.post("/off")
    async def turn_off_lasers(grant: RequestGrant) -> list[str]:
        """Turn off the laser of every open run that `grant` covers, and return the ids of those runs."""
        runs = [run for run in analyzer.list_runs(grant.microscope) if run.feedback.has_laser]
        for run in runs:
            with suppress(InputError):  # the run has just ended
                run.feedback.turn_off()
        return [run.id for run in runs]

    return router

"""Preset settings and feedback goals for common kinds of experiment."""

from typing import Any

from streamloc.core.model import Model
from streamloc.wire.goal import Goal


class Preset(Model):
    description: str
    settings: dict[str, Any]
    goal: Goal

    def build_goal(self, current_goal: Goal) -> Goal:
        """Return the preset's goal with the region of `current_goal`."""
        return self.goal.model_copy(update={"region": current_goal.region})


PRESETS = {
    "dSTORM": Preset(
        description="Bright dyes that blink repeatedly: multi-emitter fitting at a high density",
        settings={"method": "mle", "overlaps": "fit", "threshold": 5.0},
        goal=Goal(),
    ),
    "PALM": Preset(
        description="Dim photoactivatable proteins: a lower threshold, and a lower density so that few are missed",
        settings={"method": "mle", "overlaps": "fit", "threshold": 4.5},
        goal=Goal(set_point=0.1),
    ),
    "DNA-PAINT": Preset(
        description="Long binding events: a higher threshold against diffusing imagers, and no activation laser",
        settings={"method": "mle", "overlaps": "fit", "threshold": 6.0},
        goal=Goal(paint=True),
    ),
}

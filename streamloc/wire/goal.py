"""The target of activation feedback. A sender may set it, and the dashboard may change it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from streamloc.core.model import Model

SetPointUnit = Literal["overlap", "per_um2", "per_frame"]


class Region(Model):
    """A rectangle within the field of view."""

    left_nm: float = Field(ge=0, le=1e8)
    top_nm: float = Field(ge=0, le=1e8)
    width_nm: float = Field(gt=0, le=1e8)
    height_nm: float = Field(gt=0, le=1e8)


class Goal(Model):
    set_point: float | None = Field(
        default=None, ge=1e-4, le=1e6, description="Target density; derived from the settings if not given"
    )
    unit: SetPointUnit = Field(
        default="overlap", description="The probability of a close neighbour, or emitters per µm² or per frame"
    )
    region: Region | None = Field(default=None, description="Region to measure; the full field of view if not given")
    paint: bool = Field(default=False, description="DNA-PAINT: advise on imager concentration, and never set the laser")

    @model_validator(mode="after")
    def _validate_set_point(self) -> Self:
        if self.set_point is None and self.unit != "overlap":
            raise ValueError(f"the unit {self.unit} needs a set_point")
        if self.unit == "overlap" and (self.set_point or 0) > 0.9:
            raise ValueError("an overlap set_point is a probability up to 0.9: write 10% as 0.1")
        return self

"""The options of an export: command-line flags, and keywords in Python."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from streamloc.analysis.drift.curve import DriftSource
from streamloc.render.palettes import ColourOptions
from streamloc.render.view_options import ViewOptions


class ExportOptions(ColourOptions, ViewOptions):
    drift_source: DriftSource = Field(
        default="auto", description="What to measure drift from; auto prefers beads that agree with each other"
    )
    drift_curve: Path | None = Field(
        default=None, title="FILE", description="A saved .drift.csv to subtract, instead of measuring the drift"
    )
    image_pixel_nm: float | None = Field(
        default=None, gt=0, description="Pixel size of a rendered image; 10 if not given, or more for a large field"
    )
    z_slice_nm: float = Field(default=50, ge=1, le=1e5, description="Thickness of a slice in a .stack.tif")
    scale_bar: bool = Field(default=True, description="Draw a scale bar in a PNG")
    overwrite: bool = Field(default=False, description="Replace files that exist")

    def list_input_files(self) -> list[Path]:
        return [self.drift_curve] if self.drift_curve else []

    def describe_selection(self) -> dict[str, Any]:
        """Return the options of `ViewOptions` for an output's record, or nothing if no row is merged or filtered."""
        if not (self.merged or self.get_filter_ranges()):
            return {}
        return self.model_dump(include=set(ViewOptions.model_fields), exclude_none=True)

    @model_validator(mode="after")
    def _validate_drift_curve(self) -> Self:
        if self.drift_curve and (not self.drift or self.drift_source != "auto"):
            raise ValueError("drift_curve: it replaces the measurement, so omit --no-drift and --drift-source")
        return self

"""Flags that `watch` and `bridge` share."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.properties import property_laser
from streamloc.cli.console import print_line
from streamloc.cli.flags import CameraFlags
from streamloc.core.errors import StreamlocError
from streamloc.core.model import Model
from streamloc.wire.address import DEFAULT_ADDRESS
from streamloc.wire.laser import Laser


class BridgeOptions(Model):
    to: str = Field(default=DEFAULT_ADDRESS, description="Address of `streamloc serve`")
    key: Path | None = Field(default=None, description="Key from `streamloc keys`, for a server on another computer")
    camera_device: str | None = Field(default=None, description="Analyze only the camera with this label")
    laser_device: str | None = Field(default=None, description="Micro-Manager's device label of the activation laser")
    laser_property: str | None = Field(default=None, description="The laser property that sets power or pulse length")
    ceiling: float | None = Field(default=None, description="Maximum value that feedback may set")
    safe: float = Field(default=0, description="Value to set when feedback ends")
    laser_steps: Literal["whole", "decimal"] | None = Field(
        default=None, description="Whether the property takes integers; inferred from its value if not given"
    )
    arm: bool = Field(default=False, description="Begin each acquisition armed, without a click in the dashboard")

    @model_validator(mode="after")
    def _validate_laser_flags(self) -> Self:
        laser_flags = [self.laser_device, self.laser_property, self.ceiling]
        if None in laser_flags and (self.arm or laser_flags != [None] * 3):
            raise ValueError("a laser needs all of --laser-device, --laser-property and --ceiling")
        return self

    def build_laser(self, core: Any) -> Laser | None:
        if self.laser_device is None or self.laser_property is None or self.ceiling is None:
            return None
        whole_numbers = self.laser_steps == "whole" if self.laser_steps else None
        return property_laser(
            core,
            self.laser_device,
            self.laser_property,
            ceiling=self.ceiling,
            safe=self.safe,
            whole_numbers=whole_numbers,
        )

    def build_destination(self, camera: CameraFlags, core: Any) -> Destination:
        camera.validate()
        camera_resolver = CameraResolver(camera.profile, camera.corner, **camera.values)
        return Destination(
            camera_resolver,
            self.to,
            self.camera_device,
            self.build_laser(core),
            armed=self.arm,
            key=self.key,
            log_status=print_line,
        )


def raise_failures(destination: Destination) -> None:
    if destination.errors:
        raise StreamlocError("; ".join(destination.errors))

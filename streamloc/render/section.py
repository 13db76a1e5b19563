"""The band around a line, and its projection into a side view."""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from streamloc.core.model import Model
from streamloc.render.kernels import Z_PRECISION, Floats, Z


class Line(Model):
    x0_nm: float = Field(ge=-1e9, le=1e9)
    y0_nm: float = Field(ge=-1e9, le=1e9)
    x1_nm: float = Field(ge=-1e9, le=1e9)
    y1_nm: float = Field(ge=-1e9, le=1e9)
    width_nm: float = Field(default=100, gt=0, le=1e6)

    @property
    def length_nm(self) -> float:
        return math.hypot(self.x1_nm - self.x0_nm, self.y1_nm - self.y0_nm)

    def compute_corners_nm(self) -> NDArray[np.float64]:
        """Return the minimum and maximum (x, y) of a bounding box of the band."""
        endpoints = np.array([[self.x0_nm, self.y0_nm], [self.x1_nm, self.y1_nm]])
        return np.array([endpoints.min(axis=0) - self.width_nm / 2, endpoints.max(axis=0) + self.width_nm / 2])

    def select_band_points(self, points: Floats) -> tuple[NDArray[np.intp], Floats]:
        """Return the indices of the `points` inside the band, and their distances along the line."""
        dx, dy = (self.x1_nm - self.x0_nm) / self.length_nm, (self.y1_nm - self.y0_nm) / self.length_nm
        x, y = points[:, 0] - self.x0_nm, points[:, 1] - self.y0_nm
        indices = np.flatnonzero(abs(y * dx - x * dy) <= self.width_nm / 2)
        distances = x[indices] * dx + y[indices] * dy
        within = (distances >= 0) & (distances <= self.length_nm)
        return indices[within], distances[within]

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        if self.length_nm < 1:
            raise ValueError("the line must be at least 1 nm long: drag it across the structure")
        return self


class Section(Line):
    """A side view of a band: its x is the distance along the line, and its y is `z_top_nm` − z."""

    z_bottom_nm: float = Field(ge=-1e9, le=1e9)
    z_top_nm: float = Field(ge=-1e9, le=1e9)

    @property
    def size_nm(self) -> tuple[float, float]:
        return self.length_nm, self.z_top_nm - self.z_bottom_nm

    def project_points(self, points: Floats, attributes: Floats) -> tuple[Floats, Floats]:
        """Return the points inside the band in side-view coordinates, with both precisions, and their attributes."""
        indices, distances = self.select_band_points(points)
        attributes = attributes.take(indices, axis=1)
        return np.column_stack(
            [distances, self.z_top_nm - attributes[Z], points[indices, 2], attributes[Z_PRECISION]]
        ), attributes

    @model_validator(mode="after")
    def _validate_z_range(self) -> Self:
        if self.z_top_nm - self.z_bottom_nm < 1:
            raise ValueError("z_top_nm must be at least 1 nm above z_bottom_nm")
        return self

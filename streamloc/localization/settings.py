"""The user's localization settings. Every field has a default."""

import os
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from streamloc.core.frames import MAX_BOX_SIZE, MIN_BOX_SIZE
from streamloc.core.model import Model

if TYPE_CHECKING:
    from streamloc.estimators import Estimator

Shape = Literal["gaussian", "fixed-width", "free-width", "elliptical", "rotated-elliptical", "airy"]
METHODS_3D = ("mle", "least-squares")
FIELDS_2D_ONLY = {  # name: what a 3D calibration does instead
    "psf_shape": "gives the PSF's shape",
    "psf_sigma_nm": "gives the PSF's width",
    "min_p_value": "has its own goodness-of-fit test",
}


class Settings(Model):
    method: str = Field(
        default="mle",
        description="Estimator: mle, separable-mle, least-squares, weighted-least-squares, gaussian-mask, radial, "
        "centroid, virtual-window, fluorobancroft, fourier-phase, or a plug-in",
    )
    psf_shape: Shape = Field(default="gaussian", description="The PSF that is fitted")
    overlaps: Literal["fit", "reject", "keep"] = Field(
        default="fit", description="What to do with overlapping spots. A method that cannot fit them rejects them"
    )
    threshold: float = Field(
        default=5.0, ge=2, le=1000, description="Detection threshold, in standard deviations of noise"
    )
    psf_sigma_nm: float | None = Field(default=None, gt=0, description="PSF width; measured from the data if not given")
    box: int | None = Field(
        default=None,
        ge=MIN_BOX_SIZE,
        le=MAX_BOX_SIZE,
        description="Side of the fitted box in pixels; from the PSF if not given",
    )
    psf: str | None = Field(default=None, description="For 3D: a file from `streamloc calibrate psf`")
    min_photons: float | None = Field(default=None, ge=0, description="Reject spots with fewer photons")
    max_photons: float | None = Field(default=None, gt=0, description="Reject spots with more photons")
    min_p_value: float | None = Field(
        default=None, gt=0, le=0.5, description="Reject poor fits, and this fraction of good ones; 0.001 is typical"
    )

    def replace_fields(self, fields: dict[str, Any]) -> Settings:
        """Return a copy with `fields` replaced. If `overlaps` is the method's default, it takes the new method's."""
        current = self.model_dump()
        if self.overlaps == Settings(method=self.method).overlaps:
            del current["overlaps"]
        return Settings(**current | fields)

    @field_validator("psf", mode="before")
    @classmethod
    def _convert_psf_path(cls, psf: object) -> object:
        return os.fspath(psf) if isinstance(psf, os.PathLike) else psf

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        _load_estimator(method)
        return method

    @field_validator("box")
    @classmethod
    def _validate_box(cls, box: int | None) -> int | None:
        if box is not None and box % 2 == 0:
            raise ValueError(f"must be odd, so that the box has a centre pixel: use {box - 1} or {box + 1}")
        return box

    @model_validator(mode="before")
    @classmethod
    def _set_default_overlaps(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if _can_fit_overlaps(values.get("method", "mle")) else {"overlaps": "reject"} | values

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.psf is not None:
            self._validate_3d()
        if self.overlaps == "fit" and not _can_fit_overlaps(self.method):
            raise ValueError(
                f"overlaps: {self.method} measures one spot at a time, so it cannot fit them. Choose reject or keep, "
                "or one of the methods mle, least-squares and weighted-least-squares"
            )
        if self.psf_shape != "gaussian" and self.psf_shape not in (shapes := _load_estimator(self.method).shapes):
            reason = f"fits no PSF, so it cannot use {self.psf_shape}"
            if len(shapes) > 1:
                reason = f"works only with {', '.join(shapes)}, and not with {self.psf_shape}"
            raise ValueError(f"psf_shape: {self.method} {reason}. The method mle fits every shape")
        if self.max_photons is not None and self.max_photons <= (self.min_photons or 0):
            raise ValueError(f"max_photons: must be above min_photons, {self.min_photons:g}, or no spot is accepted")
        return self

    def _validate_3d(self) -> None:
        if self.method not in METHODS_3D:
            raise ValueError(f"method: {self.method} cannot fit a 3D calibration. Choose {' or '.join(METHODS_3D)}")
        for name, reason in FIELDS_2D_ONLY.items():
            if getattr(self, name) != Settings.model_fields[name].default:
                raise ValueError(f"{name}: is for 2D only, since a 3D calibration {reason}")


def _load_estimator(method: str) -> Estimator:
    from streamloc.estimators import find_estimator  # deferred, because it imports numba

    return find_estimator(method)


def _can_fit_overlaps(method: object) -> bool:
    if method == "mle":  # the default is resolved without importing numba
        return True
    from streamloc.estimators import METHODS

    return isinstance(method, str) and method in METHODS and METHODS[method].criterion is not None

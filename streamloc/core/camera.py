"""The camera parameters that convert ADU to photons and determine the noise."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from streamloc.core.maps import PixelMaps
from streamloc.core.model import Model
from streamloc.core.placement import Placement

# A background under this many standard deviations above the offset is too dark to show the gain, or was subtracted.
MIN_SHOT_LEVEL_STDS = 1.5
DEFAULT_SCMOS_READ_NOISE_E = 1.5
DEFAULT_EMCCD_READ_NOISE_E = 50.0  # the amplifier after a gain register is fast, and therefore noisy


def get_default_read_noise(em_gain: float) -> float:
    """Return the typical read noise, in electrons, of a camera with `em_gain`."""
    return DEFAULT_EMCCD_READ_NOISE_E if em_gain > 1 else DEFAULT_SCMOS_READ_NOISE_E


class Camera(Model):
    """Photons (photoelectrons) = (ADU − offset) × electrons_per_adu ÷ em_gain."""

    pixel_size_nm: float = Field(ge=5, le=2000, description="Width of a pixel in the sample, typically 80 to 160")
    offset: float = Field(ge=-1e6, le=1e6, description="ADU that a pixel reads in the dark")
    electrons_per_adu: float = Field(ge=1e-4, le=1e4, description="Conversion factor, from the camera's data sheet")
    em_gain: float = Field(default=1.0, ge=1, le=1e4, description="Electron-multiplying gain; 1 for sCMOS and CCD")
    read_noise_e: float = Field(
        default=DEFAULT_SCMOS_READ_NOISE_E,
        ge=0,
        le=1e4,
        description=f"RMS electrons, before division by em_gain; an EMCCD's default is {DEFAULT_EMCCD_READ_NOISE_E:g}",
    )
    saturation_adu: int | None = Field(
        default=None,
        gt=0,
        le=2**24,
        description="ADU from which a pixel is saturated; found from the data if not given",
    )
    maps: PixelMaps | None = None

    @model_validator(mode="after")
    def _apply_default_read_noise(self) -> Self:
        if "read_noise_e" not in self.model_fields_set:
            object.__setattr__(self, "read_noise_e", get_default_read_noise(self.em_gain))  # the model is frozen
        return self

    @classmethod
    def from_partial_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields` before the first frame arrives, with a placeholder if `pixel_size_nm` is missing."""
        return cls(**{"pixel_size_nm": 100, **fields})

    def crop_maps(self, shape: tuple[int, ...], placement: Placement) -> Self:
        """Return the camera with its `maps`, if any, cropped to frames of `shape` at `placement`."""
        return self.model_copy(update={"maps": self.maps.crop_to_frames(shape, placement)}) if self.maps else self

    @property
    def photons_per_adu(self) -> float:
        return self.electrons_per_adu / self.em_gain

    @property
    def excess_noise(self) -> float:
        """Variance per photon: 1 without multiplication, tending to 2 at high EM gain (Robbins and Hadwen 2003)."""
        return 2 - 1 / self.em_gain

    @property
    def dark_variance(self) -> float:
        """Variance of a dark pixel in photons², from read noise and from quantization to integer ADU."""
        return (self.read_noise_e / self.em_gain) ** 2 + self.photons_per_adu**2 / 12

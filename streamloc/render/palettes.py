"""The colour maps, and the options that select one. A test holds them equal to those of web/js/colour.js."""

from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from streamloc.core.model import Model
from streamloc.render.colour_planes import ColourProperty

PaletteName = Literal["Hot", "Grey", "Cyan", "Green", "Magenta", "Ocean", "Time", "Depth", "Azimuth"]


class Palette(NamedTuple):
    stops: str  # evenly spaced hexadecimal RGB colours
    gamma: float  # applies to the intensity
    by: ColourProperty | None = None  # if set, `stops` are the hues of this property, and are scaled by the intensity

    def build_lookup_table(self) -> NDArray[np.uint8]:
        """Return 256 RGB rows that interpolate `stops` linearly."""
        stops = np.frombuffer(bytes.fromhex(self.stops), np.uint8).reshape(-1, 3)
        channels = [np.interp(np.arange(256), np.linspace(0, 255, len(stops)), channel) for channel in stops.T]
        return np.rint(np.column_stack(channels)).astype(np.uint8)


_RAINBOW = "4a6bff 22d3ee 3ee85c f5e13a ff4438"
PALETTES: dict[PaletteName, Palette] = {
    "Hot": Palette("000000 3a0a1e 8f1d21 dc4f12 fa9b28 fddc7a fffdf0", 0.7),
    "Grey": Palette("000000 ffffff", 0.75),
    "Cyan": Palette("000000 063a5e 0a86b4 4fdbee f2ffff", 0.7),
    "Green": Palette("000000 0b4a16 1c9e2c 7be85c f6fff0", 0.7),
    "Magenta": Palette("000000 47104f a3209f f26be0 fff3fd", 0.7),
    "Ocean": Palette("000000 2a1263 3b528b 21918c 5ec962 fde725", 0.7),
    "Time": Palette(_RAINBOW, 0.75, "time"),
    "Depth": Palette(_RAINBOW, 0.75, "depth"),
    "Azimuth": Palette("ff4438 f5e13a 3ee85c 22d3ee 4a6bff e84fe0 ff4438", 0.75, "azimuth"),
}


class ColourOptions(Model):
    """The colours of an exported image. `black` and `white` are in localizations per µm²."""

    palette: PaletteName | None = Field(default=None, description="If not given, Depth for a table with z, else Hot")
    black: float = Field(default=0, ge=-1e15, le=1e15, description="Localizations per square micrometre shown as black")
    white: float | None = Field(default=None, le=1e15, description="The same for white; a quantile if not given")
    colour_min: float | None = Field(default=None, description="The frame, z or azimuth at the first hue")
    colour_max: float | None = Field(default=None, description="The same at the last hue")

    def get_palette_name(self, has_z: bool) -> PaletteName:
        return self.palette or ("Depth" if has_z else "Hot")

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.white is not None and self.white <= self.black:
            raise ValueError(f"white ({self.white:g}) must be above black ({self.black:g})")
        if self.colour_min is not None and self.colour_max is not None and self.colour_max < self.colour_min:
            raise ValueError(f"colour_min ({self.colour_min:g}) must not exceed colour_max ({self.colour_max:g})")
        return self

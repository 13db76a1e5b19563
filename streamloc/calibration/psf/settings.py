"""The user's settings for a PSF calibration."""

from pydantic import Field

from streamloc.core.model import Model
from streamloc.psf.calibration import PsfKind


class PsfSettings(Model):
    model: PsfKind = Field(default="spline", description="How the PSF encodes z; spline fits any shape")
    z_step_nm: float | None = Field(default=None, gt=0, le=1e5, description="How far the focus moved between planes")
    frames_per_step: int = Field(default=1, ge=1, le=1000, description="Consecutive frames recorded at each z")
    flip_z: bool = Field(default=False, description="z decreases from the first plane to the last")
    focal_shift: float = Field(
        default=1.0, ge=0.3, le=3, description="Depth in the sample per nm of focus travel; near 0.8 for oil into water"
    )
    z_range_nm: tuple[float, float] | None = Field(
        default=None, description="Two numbers, the lowest and highest z to report; found from the PSF if not given"
    )
    photons: float = Field(
        default=3000, ge=10, le=1e7, description="Photons of a typical molecule, for the usable range"
    )
    background: float = Field(
        default=20, ge=0, le=1e5, description="Background photons per pixel, for the usable range"
    )
    na: float | None = Field(default=None, ge=0.3, le=1.8, description="Dipole: the objective's numerical aperture")
    wavelength_nm: float | None = Field(default=None, ge=300, le=1600, description="Dipole: the emission wavelength")
    immersion_index: float = Field(
        default=1.518, ge=1, le=1.9, description="Dipole: refractive index of the oil and the coverslip"
    )
    sample_index: float = Field(default=1.33, ge=1, le=1.9, description="Dipole: refractive index of the sample medium")
    blur_nm: float | None = Field(
        default=None, ge=0, le=300, description="Dipole: σ of the blur beyond diffraction; measured if there are beads"
    )

"""The parameters of a simulation: sample, optics and camera."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from streamloc.core.camera import Camera
from streamloc.core.frames import MAX_FRAME_SIZE
from streamloc.core.model import Model
from streamloc.simulation.optics import MAX_Z_NM
from streamloc.simulation.structures import STRUCTURES

SCMOS = Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5, read_noise_e=1.5)
EMCCD = Camera(pixel_size_nm=100, offset=400, electrons_per_adu=12, em_gain=100, read_noise_e=50)
IDEAL = Camera(pixel_size_nm=100, offset=100, electrons_per_adu=1, read_noise_e=0)  # a photon counter
CAMERAS = {"scmos": SCMOS, "emccd": EMCCD, "ideal": IDEAL}

SIGMA_DEFINED_PSFS = ("gaussian", "airy")  # the other PSFs get their size from the aperture and the wavelength
PSFS = (*SIGMA_DEFINED_PSFS, "richards-wolf", "gibson-lanni", "astigmatic", "double-helix", "dipole")
# Fields that apply to some PSFs only.
_PSFS_BY_FIELD = {
    "psf_sigma_nm": SIGMA_DEFINED_PSFS,
    **dict.fromkeys(["numerical_aperture", "sample_index", "depth_nm"], PSFS[len(SIGMA_DEFINED_PSFS) :]),
    **dict.fromkeys(["astigmatism_nm", "astigmatism_angle_deg"], PSFS[len(SIGMA_DEFINED_PSFS) :]),
    **dict.fromkeys(["polar_deg", "azimuth_deg"], ("dipole",)),
}
OPTICS_FIELDS = ("psf", "wavelength_nm", "immersion_index", *_PSFS_BY_FIELD)

FrameSize = Annotated[int, Field(ge=1, le=MAX_FRAME_SIZE)]
ZPosition = Annotated[float, Field(ge=-MAX_Z_NM, le=MAX_Z_NM)]
DriftStep = Annotated[float, Field(ge=-1000, le=1000)]
DriftStd = Annotated[float, Field(ge=0, le=1000)]
Shift = Annotated[float, Field(ge=-1e5, le=1e5)]
MAX_SIGMA_PX = 20


def _build_choice_validator(names: Collection[str]) -> AfterValidator:
    def check_choice(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        return name

    return AfterValidator(check_choice)


class Biplane(Model):
    """Two views of the field on one chip. The second is scaled and rotated about its centre, shifted, then mirrored."""

    layout: Literal["side-by-side", "stacked"] = Field(
        default="side-by-side", description="Arrangement of the two halves; the first is the left or the top one"
    )
    separation_nm: float = Field(
        default=400, ge=-2000, le=2000, description="The halves are in focus at z = -separation/2 and +separation/2"
    )
    split: float = Field(default=0.5, gt=0, lt=1, description="Fraction of the photons in the first half")
    shift_nm: tuple[Shift, Shift] = Field(default=(0, 0), title="X Y", description="Shift of the second image, in nm")
    rotation_deg: float = Field(
        default=0, ge=-10, le=10, description="Rotation of the second image, from +x towards +y"
    )
    scale: float = Field(default=1, ge=0.9, le=1.1, description="Magnification of the second image")
    mirror: bool = Field(default=False, description="Mirror the second half about the line between the halves")

    @property
    def axis(self) -> int:
        """The array axis along which the frame is split."""
        return int(self.layout == "side-by-side")


class Scene(Model):
    """A simulated experiment. By default: equally bright one-frame blinks at random positions, on a flat background."""

    shape: tuple[FrameSize, FrameSize] = Field(
        default=(128, 128), title="HEIGHT WIDTH", description="Frame size in pixels"
    )
    camera: Camera = SCMOS
    seed: int = Field(default=0, ge=0, description="The same scene and seed give the same frames")

    structure: Annotated[str, _build_choice_validator(STRUCTURES)] = Field(
        default="uniform", description=f"The labelled structure: {', '.join(STRUCTURES)}"
    )
    molecules: int = Field(default=200_000, ge=1, le=10_000_000, description="Fluorophores on the structure")
    density_per_um2: float = Field(
        default=0.1,
        ge=0,
        le=1000,
        description="Emitters per frame over the whole field, at activation 1 before bleaching",
    )
    photons: float = Field(
        default=2000, gt=0, le=1e9, description="Mean photoelectrons from an emitter in a whole frame"
    )
    photon_spread: float = Field(
        default=0, ge=0, le=3, description="Standard deviation of log brightness between blinks"
    )
    on_frames: float | None = Field(
        default=None, gt=0, le=1000, description="Mean of an exponential on-time; exactly one frame if not given"
    )
    blinks: float | None = Field(
        default=None, ge=1, description="Mean blinks before bleaching; no bleaching if not given"
    )

    psf: Annotated[str, _build_choice_validator(PSFS)] = Field(
        default="gaussian", description=f"Shape of a spot: {', '.join(PSFS)}"
    )
    psf_sigma_nm: float = Field(default=130, ge=10, le=2000, description="Width of the Gaussian that matches the PSF")
    numerical_aperture: float = Field(default=1.4, ge=0.2, le=1.7, description="The objective's numerical aperture")
    wavelength_nm: float = Field(default=670, ge=300, le=1500, description="Emission wavelength, in vacuum")
    immersion_index: float = Field(
        default=1.518, ge=1, le=1.8, description="Refractive index of the immersion medium and the coverslip"
    )
    sample_index: float | None = Field(
        default=None,
        ge=1,
        le=1.8,
        description="Refractive index of the sample; if not given, 1.33 for gibson-lanni, otherwise the immersion's",
    )
    depth_nm: float | None = Field(
        default=None,
        ge=0,
        le=10_000,
        description="Height of z = 0 above the coverslip; 2000 for gibson-lanni, otherwise 0",
    )
    astigmatism_nm: float | None = Field(
        default=None,
        ge=-1500,
        le=1500,
        description="Distance from z = 0 to each focal line; 200 for astigmatic, otherwise 0",
    )
    astigmatism_angle_deg: float = Field(
        default=0, description="Angle of a spot's long axis at z > 0, from +x towards +y"
    )
    polar_deg: float | None = Field(
        default=None, ge=0, le=180, description="The dipoles' angle from the optical axis; random if not given"
    )
    azimuth_deg: float | None = Field(
        default=None, description="The dipoles' azimuth, from +x towards +y; random if not given"
    )
    biplane: Biplane | None = None

    z_range_nm: tuple[ZPosition, ZPosition] | None = Field(
        default=None,
        title="LOW HIGH",
        description="The structure's z in nm, away from the objective; flat if not given",
    )
    drift_nm: tuple[DriftStep, DriftStep, DriftStep] = Field(
        default=(0, 0, 0), title="X Y Z", description="Linear drift, in nm per frame"
    )
    wander_nm: tuple[DriftStd, DriftStd, DriftStd] = Field(
        default=(0, 0, 0), title="X Y Z", description="RMS step of random-walk drift, in nm per frame"
    )

    background: float = Field(default=20, ge=0, le=1e9, description="Mean photons per pixel in the first frame")
    unevenness: float = Field(default=0, ge=0, le=3, description="Standard deviation of log background over the field")
    background_half_life: float | None = Field(
        default=None, gt=0, description="Half-life of the bleachable part of the background, in frames"
    )
    autofluorescence: float = Field(
        default=0,
        ge=0,
        le=1e9,
        description="Photons per pixel from a cell's cytoplasm; its rim, fibres and vesicles are a few times brighter",
    )
    flicker: float = Field(default=0, ge=0, le=1, description="Standard deviation of log excitation between frames")
    field_stop: float | None = Field(
        default=None, gt=0, description="Diameter of the illuminated circle, as a fraction of the field's shorter side"
    )
    beads: int = Field(default=0, ge=0, le=100_000, description="Number of point sources that do not blink")
    bead_photons: float = Field(default=8000, gt=0, le=1e9, description="Photoelectrons from a bead in a frame")
    hot_pixels: int = Field(default=0, ge=0, le=1_000_000, description="Pixels with a high dark current")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for name, psfs in _PSFS_BY_FIELD.items():
            if self.psf not in psfs and getattr(self, name) != Scene.model_fields[name].default:
                raise ValueError(f"{name}: does not apply to the {self.psf} PSF, only to {', '.join(psfs)}")
        if self.psf not in SIGMA_DEFINED_PSFS and self.numerical_aperture >= self.immersion_index:
            raise ValueError(f"numerical_aperture: must be below the immersion's index, {self.immersion_index:g}")
        if self.focused_sigma_nm > MAX_SIGMA_PX * self.camera.pixel_size_nm:
            raise ValueError(
                f"a spot's σ of {self.focused_sigma_nm:.0f} nm is over {MAX_SIGMA_PX} pixels: increase the pixel size"
            )
        if self.z_range_nm and self.z_range_nm[0] > self.z_range_nm[1]:
            raise ValueError("z_range_nm: give the lower end first")
        if self.biplane and self.shape[self.biplane.axis] % 2:
            raise ValueError(f"shape: {self.shape[self.biplane.axis]} pixels cannot be split into two equal halves")
        if (maps := self.camera.maps) and (maps.height, maps.width) != self.shape:
            raise ValueError(f"shape: must be that of the camera's maps, {maps.height} by {maps.width}")
        return self

    def replace_fields(self, **changes: Any) -> Scene:
        """Return a validated copy with `changes` applied."""
        return Scene(**dict(self) | changes)

    @property
    def focused_sigma_nm(self) -> float:
        """The approximate σ of an in-focus spot without a phase mask."""
        return (
            self.psf_sigma_nm if self.psf in SIGMA_DEFINED_PSFS else 0.21 * self.wavelength_nm / self.numerical_aperture
        )

    @property
    def encodes_z(self) -> bool:
        """Whether the PSF is designed to encode z."""
        return bool(self.psf in ("astigmatic", "double-helix", "dipole") or self.astigmatism_nm or self.biplane)

    @property
    def has_z(self) -> bool:
        return bool(self.encodes_z or self.z_range_nm or self.drift_nm[2] or self.wander_nm[2])

    @property
    def field_shape(self) -> tuple[int, int]:
        """The shape of one view of the sample: the frame, or its first half for biplane."""
        split_axis = self.biplane.axis if self.biplane else None
        return self.shape[0] // (1 + (split_axis == 0)), self.shape[1] // (1 + (split_axis == 1))

    @property
    def size_nm(self) -> tuple[float, float]:
        """Width and height of the field."""
        height, width = self.field_shape
        return width * self.camera.pixel_size_nm, height * self.camera.pixel_size_nm

    @property
    def emitters_per_frame(self) -> float:
        return self.density_per_um2 * self.size_nm[0] * self.size_nm[1] / 1e6


# A dSTORM sample with realistic artefacts: uneven background, bleaching, beads and hot pixels.
CELL = Scene(
    shape=(256, 256),
    structure="cell",
    molecules=600_000,
    density_per_um2=0.16,
    photons=4000,
    photon_spread=0.3,
    on_frames=1,
    blinks=4,
    background=25,
    unevenness=0.3,
    background_half_life=3000,
    beads=3,
    hot_pixels=8,
)
CELL_3D = CELL.replace_fields(psf="astigmatic", z_range_nm=(-350, 350), photons=6000, density_per_um2=0.1)
SAMPLES = {"plain": Scene(), "cell": CELL, "cell-3d": CELL_3D}

"""PSFs computed from the field in the objective's pupil: Richards-Wolf and Gibson-Lanni, with optional phase masks.

z points away from the objective. A plane wave leaves the emitter along (sin θ cos φ, sin θ sin φ, −cos θ), and the
image is the sum of these waves, upright and in sample coordinates. Lengths are in nm.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import eval_genlaguerre, perm

Floats = NDArray[np.float64]
Complexes = NDArray[np.complex128]

PUPIL_SAMPLE_COUNT = 128  # across the pupil; the image's period is then 64 λ/NA
MOMENT_INDICES = ([0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2])  # a dipole's second moments: xx, yy, zz, xy, xz, yz
HELIX_WAIST = 0.31  # of the Gauss-Laguerre modes, in pupil radii; puts the lobes about 2 λ/NA apart


@dataclass(frozen=True)
class Pupil:
    theory: Literal["paraxial", "scalar", "vectorial"]
    numerical_aperture: float
    wavelength_nm: float
    immersion_index: float
    sample_index: float
    depth_nm: float = 0  # at 0 the emitter is on the coverslip, and z moves the stage instead
    astigmatism_nm: float = 0
    astigmatism_angle_deg: float = 0
    double_helix: bool = False

    def compute_images(self, axis_nm: Floats, z_nm: float) -> tuple[Floats, Floats]:
        """Return the intensity per nm² on the square grid `axis_nm` about the emitter, and its integral over the plane.

        Vectorial theory gives one image per second moment in `MOMENT_INDICES`, to be weighted by the dipole's moments.
        The other theories give one image.
        """
        field = self._field * np.exp(1j * self._compute_phase(z_nm))
        frequencies = self.numerical_aperture / self.wavelength_nm * self._axis
        waves = np.exp(2j * np.pi * axis_nm[:, None] * frequencies) * (frequencies[1] - frequencies[0]) ** 0.5
        image = waves.astype(np.complex64) @ field.astype(np.complex64) @ waves.T.astype(np.complex64)
        first, second = MOMENT_INDICES if len(field) > 1 else ([0], [0])
        flat = field.reshape(len(field), -1)
        powers = (flat @ flat.conj().T).real[first, second]
        return (image[first] * image[second].conj()).real.sum(axis=1) / powers[:3].sum(), powers / powers[:3].sum()

    @cached_property
    def _axis(self) -> Floats:
        return np.asarray((2 * np.arange(PUPIL_SAMPLE_COUNT) + 1) / PUPIL_SAMPLE_COUNT - 1)

    @cached_property
    def _coordinates(self) -> Complexes:
        """ρ·exp(iφ) of each sample, or 0 outside the pupil. No sample lies at the origin."""
        coordinates = self._axis + 1j * self._axis[:, None]
        return np.asarray(np.where(abs(coordinates) <= 1, coordinates, 0))

    def _compute_cosines(self, refractive_index: float) -> Complexes:
        """Return cos θ of each ray in a medium of `refractive_index`; imaginary beyond the critical angle."""
        sine = self.numerical_aperture * abs(self._coordinates) / refractive_index
        return np.asarray(1 - sine**2 / 2 + 0j if self.theory == "paraxial" else np.sqrt(1 - sine**2 + 0j))

    @cached_property
    def _wavenumbers(self) -> tuple[Complexes, Complexes]:
        """Each ray's axial wavenumber, in the immersion medium and in the sample."""
        indices = self.immersion_index, self.sample_index
        immersion, sample = (2 * np.pi / self.wavelength_nm * index * self._compute_cosines(index) for index in indices)
        return immersion, sample

    def _compute_phase(self, z_nm: float) -> Complexes:
        """Return each ray's phase, after Gibson and Lanni (JOSA A 9, 154), for a coverslip that matches the design."""
        immersion, sample = self._wavenumbers
        if not self.depth_nm:
            return z_nm * immersion
        height = self.depth_nm + z_nm
        return np.asarray(height * sample.real + 1j * max(height, 0) * sample.imag - self._stage_nm * immersion)

    @cached_property
    def _stage_nm(self) -> float:
        """The objective's displacement towards the sample that maximizes the central intensity for z = 0."""
        immersion, sample = (wavenumber[self._coordinates != 0][::7] for wavenumber in self._wavenumbers)
        paraxial = self.depth_nm * self.immersion_index / self.sample_index
        candidates_nm = np.linspace(0.7 * paraxial, 1.5 * paraxial, 401)
        central_field = np.exp(1j * (self.depth_nm * sample - candidates_nm[:, None] * immersion)).sum(axis=1)
        return float(candidates_nm[abs(central_field).argmax()])

    @cached_property
    def _field(self) -> Complexes:
        """The in-focus pupil field, of shape (dipole axis, polarization, y, x)."""
        amplitude = self._compute_polarized_fields() if self.theory == "vectorial" else np.ones((1, 1, 1, 1))
        return np.asarray(amplitude * (self._coordinates != 0) * np.exp(1j * self._compute_phase_mask()))

    def _compute_polarized_fields(self) -> Complexes:
        """Return the pupil fields of dipoles along x, y and z, from their p and s waves through an aplanatic lens."""
        cos_immersion, cos_sample = (
            self._compute_cosines(self.immersion_index),
            self._compute_cosines(self.sample_index),
        )
        sine = self.numerical_aperture * abs(self._coordinates) / self.sample_index
        cos, sin = np.cos(np.angle(self._coordinates)), np.sin(np.angle(self._coordinates))
        # Fresnel's coefficients at the coverslip, times the 1 ÷ cos θ of a point source's plane-wave expansion.
        p = np.array([cos_sample * cos, cos_sample * sin, sine]) / (
            self.immersion_index * cos_sample + self.sample_index * cos_immersion
        )
        s = np.array([-sin, cos, 0 * cos]) / (self.sample_index * cos_sample + self.immersion_index * cos_immersion)
        return np.asarray(np.sqrt(cos_immersion) * np.stack([p * cos - s * sin, p * sin + s * cos], axis=1))

    def _compute_phase_mask(self) -> Floats:
        inside = self._coordinates != 0
        # A cylindrical lens's phase is quadratic in ρ. Its strength is given as the best-matching defocus.
        defocus = self._wavenumbers[bool(self.depth_nm)].real
        phase_per_nm = np.polyfit(abs(self._coordinates[inside]) ** 2, defocus[inside], 1)[0]
        saddle = (self._coordinates**2 * np.exp(-2j * np.radians(self.astigmatism_angle_deg))).real
        return np.asarray(
            self.astigmatism_nm * phase_per_nm * saddle
            + (_compute_helix_phase(self._coordinates) if self.double_helix else 0)
        )


def _compute_helix_phase(coordinates: Complexes) -> Floats:
    """Return the phase of a sum of five Gauss-Laguerre modes, collinear in the modal plane, which rotates with z."""
    w = np.sqrt(2) * coordinates / HELIX_WAIST
    modes = [(radial, 2 * radial + 1) for radial in range(5)]
    terms = [w**m * eval_genlaguerre(p, m, abs(w) ** 2) / perm(p + m, m) ** 0.5 for p, m in modes]
    return np.asarray(np.angle(np.sum(terms, axis=0)))

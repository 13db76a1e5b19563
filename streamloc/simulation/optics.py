"""PSF models that render the expected image of point sources. Lateral lengths are in pixels."""

from math import ceil, inf
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates, uniform_filter
from scipy.special import j1, ndtr, sici

from streamloc.core.errors import InputError
from streamloc.simulation.pupil import MOMENT_INDICES, Pupil

Floats = NDArray[np.float64]

MAX_Z_NM, MAX_DEFOCUSED_SIGMA_PX = 5000, 100
BATCH_PIXELS = 200_000  # per batch of spots, to fit the processor's cache


class Psf(Protocol):
    def get_radius(self, z_nm: Floats) -> int:
        """Return the number of pixels to render on each side of an emitter's pixel."""

    def compute_pixel_fractions(self, dx: Floats, dy: Floats, z_nm: Floats, dipoles: Floats) -> Floats:
        """Return the fraction of each spot's photons in each pixel, as (spots, rows, columns).

        `dx` and `dy` are the offsets of the pixel centres from each spot. `dipoles` has a unit vector per spot, or
        zeros for an emitter that rotates freely.
        """


class Gaussian:
    """A Gaussian PSF whose σ grows with defocus like that of a Gaussian beam."""

    def __init__(self, sigma: float, rayleigh_nm: float = inf) -> None:
        self._sigma, self._rayleigh_nm = sigma, rayleigh_nm

    def _compute_sigmas(self, z_nm: Floats) -> Floats:
        return np.asarray(self._sigma * np.hypot(1, z_nm / self._rayleigh_nm))

    def get_radius(self, z_nm: Floats) -> int:
        if (max_sigma := float(self._compute_sigmas(z_nm).max(initial=0))) > MAX_DEFOCUSED_SIGMA_PX:
            raise InputError(
                f"the defocused spot's σ is {max_sigma:.0f} pixels, but the maximum is {MAX_DEFOCUSED_SIGMA_PX}: "
                "keep z closer to focus"
            )
        return ceil(4.5 * max_sigma)

    def compute_pixel_fractions(self, dx: Floats, dy: Floats, z_nm: Floats, dipoles: Floats) -> Floats:
        sigma = self._compute_sigmas(z_nm)[:, None]
        along_x, along_y = (ndtr((d + 0.5) / sigma) - ndtr((d - 0.5) / sigma) for d in (dx, dy))
        return np.asarray(along_y[:, :, None] * along_x[:, None, :])


class Airy:
    """The in-focus Airy pattern whose core matches a Gaussian of σ = 0.21 λ/NA. The 5% beyond 7 σ is truncated."""

    OVERSAMPLING = 21

    def __init__(self, sigma: float) -> None:
        self._radius = ceil(7 * sigma)
        self._center_index = (self._radius + 2) * self.OVERSAMPLING
        axis = np.arange(-self._center_index, self._center_index + 1) / self.OVERSAMPLING
        wavenumber = 2 * np.pi * 0.21 / sigma
        v = np.maximum(wavenumber * np.hypot(axis, axis[:, None]), 1e-9)
        intensity = wavenumber**2 / np.pi * (j1(v) / v) ** 2
        self._pixel_integrals = uniform_filter(intensity, self.OVERSAMPLING)

    def get_radius(self, z_nm: Floats) -> int:
        return self._radius

    def compute_pixel_fractions(self, dx: Floats, dy: Floats, z_nm: Floats, dipoles: Floats) -> Floats:
        offsets = np.array(np.broadcast_arrays(dy[:, :, None], dx[:, None, :]))
        return np.asarray(
            map_coordinates(self._pixel_integrals, self._center_index + self.OVERSAMPLING * offsets, order=1)
        )


class Diffraction:
    """A PSF computed from a pupil on planes `STEP_NM` apart, which are cached on first use and interpolated cubically.

    An image has no frequency above 2 NA/λ, so its samples at the Nyquist rate give the integral over any pixel exactly.
    """

    STEP_NM = 25
    RADIUS = 5  # in λ/NA

    def __init__(self, pupil: Pupil, pixel_nm: float, *, fixed_dipoles: bool = False) -> None:
        self._pupil, self._fixed_dipoles = pupil, fixed_dipoles
        unit_nm = pupil.wavelength_nm / pupil.numerical_aperture
        self._radius = ceil(self.RADIUS * unit_nm / pixel_nm)
        # The pixel size and the sample spacing are multiples of one lattice step, so few distinct weights are needed.
        max_spacing_nm = 0.95 * unit_nm / 4
        self._steps_per_pixel, self._steps_per_sample = (
            ceil(pixel_nm / max_spacing_nm),
            max(int(max_spacing_nm / pixel_nm), 1),
        )
        half_count = (self._radius + 1) * self._steps_per_pixel // self._steps_per_sample + 4
        self._samples = np.arange(-half_count, half_count + 1) * self._steps_per_sample
        self._lattice_nm = pixel_nm / self._steps_per_pixel
        self._plane_cache: dict[int, tuple[Floats, Floats]] = {}

    def get_radius(self, z_nm: Floats) -> int:
        return self._radius

    def compute_pixel_fractions(self, dx: Floats, dy: Floats, z_nm: Floats, dipoles: Floats) -> Floats:
        if not (abs(z_nm) <= MAX_Z_NM).all():
            raise InputError(f"emitters must be within {MAX_Z_NM} nm from focus, not {abs(z_nm).max():.0f} nm")
        moments = np.ones((len(z_nm), 1))
        if self._fixed_dipoles:
            moments = dipoles[:, MOMENT_INDICES[0]] * dipoles[:, MOMENT_INDICES[1]] * [1, 1, 1, 2, 2, 2]
            moments[~dipoles.any(axis=1), :3] = 1
        lower_planes, t = np.divmod(z_nm / self.STEP_NM, 1)
        lower_terms, upper_terms = (t + 1) * t, (t - 1) * (t - 2)  # for Lagrange interpolation over planes −1 to 2
        weights = np.array(
            [-t * upper_terms / 6, (t + 1) * upper_terms / 2, -lower_terms * (t - 2) / 2, lower_terms * (t - 1) / 6]
        )
        images = np.empty((len(z_nm), len(self._samples), len(self._samples)))
        for image, plane, coefficients in zip(
            images, lower_planes, weights.T[:, :, None] * moments[:, None], strict=True
        ):
            planes, powers = zip(*(self._get_plane(int(plane) + step) for step in range(-1, 3)), strict=True)
            image.flat[:] = (
                coefficients.ravel() @ np.concatenate(planes) / (coefficients.ravel() @ np.concatenate(powers))
            )
        return np.asarray(
            np.maximum(self._integrate_sincs(dy) @ images @ self._integrate_sincs(dx).transpose(0, 2, 1), 0)
        )

    def _get_plane(self, index: int) -> tuple[Floats, Floats]:
        if index not in self._plane_cache:
            images, powers = self._pupil.compute_images(
                np.asarray(self._samples * self._lattice_nm), index * self.STEP_NM
            )
            if not self._fixed_dipoles:  # a free rotor is the sum of dipoles along x, y and z
                images, powers = images[:3].sum(axis=0, keepdims=True), powers[:3].sum(keepdims=True)
            self._plane_cache[index] = images.reshape(len(images), -1), powers
        return self._plane_cache[index]

    def _integrate_sincs(self, offsets: Floats) -> Floats:
        """Return the integral of each sample's sinc over each pixel, in nm, as (spots, pixels, samples)."""
        distances = self._steps_per_pixel * np.arange(offsets.shape[1] + 1)[:, None] - self._samples
        steps = (offsets[:, :1] - 0.5) * self._steps_per_pixel + np.arange(distances.min(), distances.max() + 1)
        antiderivative = sici(np.pi * steps / self._steps_per_sample)[0] * (
            self._steps_per_sample * self._lattice_nm / np.pi
        )
        return np.asarray(np.diff(antiderivative[:, distances - distances.min()], axis=1))


def add_spots(
    image: Floats,
    psf: Psf,
    x: Floats,
    y: Floats,
    photons: Floats,
    z_nm: Floats | None = None,
    dipoles: Floats | None = None,
) -> None:
    """Add emitters at (`x`, `y`) to `image` in place. The origin is the outer corner of the first pixel."""
    z_nm = np.zeros(len(x)) if z_nm is None else z_nm
    dipoles = np.zeros((len(x), 3)) if dipoles is None else dipoles
    offsets = np.arange(-psf.get_radius(z_nm), psf.get_radius(z_nm) + 1)
    batch_size = BATCH_PIXELS // len(offsets) ** 2 + 1
    for batch in (slice(start, start + batch_size) for start in range(0, len(x), batch_size)):
        columns, rows = (np.floor(centre[batch]).astype(int)[:, None] + offsets for centre in (x, y))
        fractions = psf.compute_pixel_fractions(
            columns + 0.5 - x[batch, None], rows + 0.5 - y[batch, None], z_nm[batch], dipoles[batch]
        )
        rows, columns = rows[:, :, None], columns[:, None, :]
        inside = (rows >= 0) & (rows < image.shape[0]) & (columns >= 0) & (columns < image.shape[1])
        values = photons[batch, None, None] * fractions
        np.add.at(image.reshape(-1), (rows * image.shape[1] + columns)[inside], values[inside])

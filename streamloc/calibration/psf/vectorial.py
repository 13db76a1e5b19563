"""The image of a fixed dipole on the coverslip, by Richards and Wolf's integrals (Proc. R. Soc. A 253, 358).

By reciprocity, a dipole's emission into a direction in the glass equals its absorption of a wave from that direction.
So Fresnel's glass-to-sample coefficients weight each ray, also beyond the critical angle. z points away from the
objective.
"""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.special import jv

from streamloc.calibration.psf.stack import Floats, Images

QUADRATURE_NODE_COUNT = 96  # on each side of the critical angle
OVERSAMPLING = 5  # samples per pixel along each axis
BLUR_MARGIN_PX = 4  # rendered beyond the image, because blur spreads intensity into it


@dataclass(frozen=True)
class Objective:
    na: float
    wavelength_nm: float
    immersion_index: float
    sample_index: float

    def render_oversampled_images(self, z_nm: Floats, image_size: int, pixel_size_nm: float) -> Images:
        """Return oversampled, padded basis images (6, planes, rows, columns), for `blur_and_downsample`."""
        sample_count = (image_size + 2 * BLUR_MARGIN_PX) * OVERSAMPLING
        axis = (np.arange(sample_count) - sample_count // 2) * pixel_size_nm / OVERSAMPLING
        position = axis + 1j * axis[:, None]
        distances = np.linspace(0, abs(position).max(), 2 * sample_count)
        k_transverse, weights, factors, k_axial = self._compute_rays()
        waves = weights * np.exp(1j * np.outer(z_nm, k_axial))
        i0, i1, i2 = (
            waves * factor @ jv(order, np.outer(k_transverse, distances)) for order, factor in enumerate(factors)
        )
        # The field is (i0 − i2·cos 2φ, −i2·sin 2φ) for a dipole along x, and i·i1·(cos φ, sin φ) for one along z.
        profiles = (
            abs(i0) ** 2 + abs(i2) ** 2,
            -2 * (i0 * i2.conj()).real,
            abs(i1) ** 2,
            2 * ((i0 - i2) * i1.conj()).imag,
        )
        isotropic, anisotropic, axial, cross = (
            CubicSpline(distances, profile, axis=1)(abs(position)) for profile in profiles
        )
        cos, sin = np.cos(np.angle(position)), np.sin(np.angle(position))
        elongation = anisotropic * (cos**2 - sin**2)
        images = [
            isotropic + elongation,
            isotropic - elongation,
            axial,
            4 * anisotropic * sin * cos,
            cross * cos,
            cross * sin,
        ]
        total = 2 * np.pi * np.sum(weights * (abs(factors[0]) ** 2 + abs(factors[2]) ** 2))  # Parseval, for x
        return np.asarray(np.asarray(images, np.float32) * np.float32((pixel_size_nm / OVERSAMPLING) ** 2 / total))

    def _compute_rays(self) -> tuple[Floats, Floats, np.ndarray, Floats]:
        """Return the rays' transverse wavenumbers, quadrature weights, amplitudes by order, and axial wavenumbers."""
        glass, sample, k = self.immersion_index, self.sample_index, 2 * np.pi / self.wavelength_nm
        edges = np.unique([0, min(sample, self.na), self.na])
        nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODE_COUNT)
        half_widths = np.diff(edges)[:, None] / 2
        apertures = (edges[:-1, None] + half_widths * (nodes + 1)).ravel()
        cos_glass, cos_sample = np.sqrt(1 - (apertures / glass) ** 2), np.sqrt(1 - (apertures / sample) ** 2 + 0j)
        s = 2 * glass * cos_glass / (glass * cos_glass + sample * cos_sample)
        p = 2 * glass * cos_glass / (sample * cos_glass + glass * cos_sample)
        factors = np.array([(p * cos_sample + s) / 2, p * apertures / sample, (p * cos_sample - s) / 2])
        areas = k**2 * apertures * (half_widths * weights).ravel()
        return k * apertures, areas, factors / np.sqrt(cos_glass), k * glass * cos_glass


def blur_and_downsample(oversampled: Images, blur_pixels: float) -> Images:
    """Blur `oversampled` by a Gaussian of σ = `blur_pixels`, sum over each pixel, and crop the margin."""
    size = oversampled.shape[-1] // OVERSAMPLING
    matrix = np.repeat(np.eye(size, dtype=np.float32), OVERSAMPLING, axis=1)[BLUR_MARGIN_PX:-BLUR_MARGIN_PX]
    matrix = gaussian_filter1d(matrix, max(blur_pixels * OVERSAMPLING, 0.1), axis=1, mode="constant")
    return np.asarray(matrix @ oversampled @ matrix.T)

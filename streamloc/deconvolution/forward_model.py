"""The forward model that all density estimators share: photons on a fine grid, blurred onto pixels, and noise.

Lengths are in pixels. Stacks have shape (rows, columns, frames), so that neighbouring frames share a SIMD register.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamloc.noise.poisson import Poisson
from streamloc.simd import RUN_LENGTH, inlined, kernel, load_run, store_run

PSF_RADIUS_SIGMAS = 3.5  # the PSF is truncated at this radius
MARGIN_SIGMAS = 1.5  # the grid extends this far beyond the pixels, since emitters there contribute photons

Stack = NDArray[np.float32]
Floats = NDArray[np.float64]


class BandMatrix(NamedTuple):
    """A matrix whose row k holds `weights[k]` starting at column `first_columns[k]`, and zeros elsewhere."""

    first_columns: NDArray[np.intp]
    weights: NDArray[np.float32]

    @classmethod
    def from_dense(cls, matrix: NDArray[np.floating]) -> Self:
        nonzero, column_count = matrix != 0, matrix.shape[1]
        first_columns = nonzero.argmax(axis=1)
        tap_count = (column_count - nonzero[:, ::-1].argmax(axis=1) - first_columns)[nonzero.any(axis=1)].max()
        first_columns = np.minimum(first_columns, column_count - tap_count)
        return cls(
            first_columns,
            np.take_along_axis(matrix, first_columns[:, None] + np.arange(tap_count), 1).astype(np.float32),
        )


class SeparableOperator(NamedTuple):
    """A linear map between stacks that applies `vertical` along y and `horizontal` along x."""

    vertical: BandMatrix
    horizontal: BandMatrix

    @classmethod
    def from_dense(cls, vertical: NDArray[np.floating], horizontal: NDArray[np.floating]) -> Self:
        return cls(BandMatrix.from_dense(vertical), BandMatrix.from_dense(horizontal))

    def __call__(self, stack: Stack) -> Stack:
        rows, columns, frames = len(self.vertical.first_columns), len(self.horizontal.first_columns), stack.shape[2]
        result = np.empty((rows, columns, frames), np.float32)
        if rows <= len(stack):  # ordered so that the larger stack is always traversed along its contiguous rows
            intermediate = np.empty((rows, *stack.shape[1:]), np.float32)
            multiply_banded(self.vertical, stack.reshape(1, len(stack), -1), intermediate.reshape(1, rows, -1))
            multiply_banded(self.horizontal, intermediate, result)
        else:
            intermediate = np.empty((len(stack), columns, frames), np.float32)
            multiply_banded(self.horizontal, stack, intermediate)
            multiply_banded(self.vertical, intermediate.reshape(1, len(stack), -1), result.reshape(1, rows, -1))
        return result


@kernel
def multiply_banded(band: BandMatrix, source: Stack, result: Stack) -> None:
    """Compute result[k] = band @ source[k]. The length of the last axis must be a multiple of RUN_LENGTH."""
    for k in range(len(source)):
        for row in range(len(band.first_columns)):
            first, weights = band.first_columns[row], band.weights[row]
            for start in range(0, source.shape[2], RUN_LENGTH):
                total = weights[0] * load_run(source[k, first], start)
                for tap in range(1, len(weights)):
                    total = total + weights[tap] * load_run(source[k, first + tap], start)
                store_run(result[k, row], start, total)


@inlined
def integrate_pixel(offset: float, sigma: float) -> float:
    """Return the fraction of a 1D Gaussian of width `sigma` in the pixel whose centre is at `offset`."""
    scale = math.sqrt(0.5) / sigma
    return 0.5 * (math.erf((offset + 0.5) * scale) - math.erf((offset - 0.5) * scale))


@kernel
def _fill_blur_matrix(centres: Floats, sigma: float, matrix: Floats) -> None:
    for pixel in range(len(matrix)):
        for cell in range(len(centres)):
            offset = pixel + 0.5 - centres[cell]
            matrix[pixel, cell] = (
                integrate_pixel(offset, sigma) if abs(offset) < PSF_RADIUS_SIGMAS * sigma + 0.5 else 0.0
            )


@dataclass(frozen=True)
class ForwardModel:
    sigma: float  # of the Gaussian PSF
    zoom: int  # grid cells per pixel along each axis
    noise: Poisson
    persistence: float  # the probability that an emitter is still on in the next frame
    steady_photons: Stack | None = None  # [row, column]: background too fine for the knots, up to a gain per frame

    @property
    def margin(self) -> int:
        return math.ceil(MARGIN_SIGMAS * self.sigma)

    @property
    def spot_area(self) -> float:
        """The effective area of a spot, in pixels, over which noise adds to its photon count."""
        return 4 * math.pi * (self.sigma**2 + 1 / 12)

    def compute_cell_centres(self, pixel_count: int) -> Floats:
        """Return the positions of the grid's cell centres along an axis of `pixel_count` pixels."""
        return (np.arange((pixel_count + 2 * self.margin) * self.zoom) + 0.5) / self.zoom - self.margin

    def build_blur_matrix(self, pixel_count: int) -> Floats:
        """Return the matrix that maps cells to pixels along an axis of `pixel_count` pixels."""
        centres = self.compute_cell_centres(pixel_count)
        matrix = np.empty((pixel_count, len(centres)))
        _fill_blur_matrix(centres, self.sigma, matrix)
        return matrix

    def build_smoothing_operator(self, shape: tuple[int, ...], width_sigmas: float) -> SeparableOperator:
        """Return a Gaussian blur of `width_sigmas` PSF widths, for the grid of an image of `shape` pixels."""
        distances = (
            abs(centres[:, None] - centres) / (width_sigmas * self.sigma)
            for centres in map(self.compute_cell_centres, shape[:2])
        )
        matrices = (np.where(distance < 3, np.exp(-0.5 * distance**2), 0) for distance in distances)
        return SeparableOperator.from_dense(*(matrix / matrix.sum(axis=1, keepdims=True) for matrix in matrices))

    def crop_margin(self, image: Stack) -> Stack:
        cell_count = self.margin * self.zoom
        return image[cell_count:-cell_count, cell_count:-cell_count]

    def compute_variance(self, photons: Stack | np.float32) -> Stack:
        return np.asarray(self.noise.excess_noise * np.maximum(photons, 0) + self.noise.dark_variance)

    def compute_photon_noise(self, photons: Stack | np.float32) -> Stack:
        """Return the standard error of a faint emitter's photon count on a background of `photons` per pixel."""
        return np.asarray(np.sqrt(self.spot_area * self.compute_variance(photons)))

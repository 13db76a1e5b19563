"""A round Gaussian whose SHAPE is its sigma, integrated over each pixel (Smith et al. 2010)."""

from typing import NamedTuple

from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.psf.model import (
    PHOTONS,
    SHAPE,
    Psf,
    X,
    Y,
)
from streamloc.simd import Lanes, Slots, clip, exp_of_negative, inlined, load, log, store, where

MIN_SIGMA = 0.3
FIXED_WIDTH_PRECISION = 1e12  # a `prior_precision` that holds the width at its initial value
X_PROFILE, Y_PROFILE = 0, MAX_BOX_SIZE  # where each profile starts in the tables, in pixels


class _GaussianFields(NamedTuple):
    sigma: float
    prior_precision: float  # 1 ÷ the variance of true widths around `sigma`; 0 leaves the width free
    prior_dof: float  # degrees of freedom of the prior: with fewer, it constrains a defocused spot less
    max_sigma: float


class Gaussian(_GaussianFields, Psf):
    """A Gaussian with a Student's t prior on its width around `sigma`, since a dim spot constrains its width poorly."""

    def count_parameters(self) -> int:
        return 4

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        fill_profile(tables, X_PROFILE, columns, load(emitter, X), load(emitter, SHAPE))
        fill_profile(tables, Y_PROFILE, rows, load(emitter, Y), load(emitter, SHAPE))

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        x_profile, x_slope, x_dsigma = load_profile(tables, X_PROFILE + column)
        y_profile, y_slope, y_dsigma = load_profile(tables, Y_PROFILE + row)
        photons = load(emitter, PHOTONS)
        row_photons = photons * y_profile
        store(jacobian, PHOTONS, y_profile * x_profile)
        store(jacobian, X, row_photons * x_slope)
        store(jacobian, Y, photons * y_slope * x_profile)
        store(jacobian, SHAPE, row_photons * x_dsigma + photons * y_dsigma * x_profile)
        return row_photons * x_profile

    def evaluate_shape_prior(self, shape: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        deviation = shape - self.sigma
        t_base = 1.0 + deviation * deviation * (self.prior_precision / self.prior_dof)
        curvature = (1 + 1 / self.prior_dof) * self.prior_precision / t_base
        return 0.5 * (self.prior_dof + 1) * log(t_base), -deviation * curvature, curvature

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_gaussian_step(self, emitter, step, updated)


class _GaussianProfileFields(NamedTuple):
    gaussian: Gaussian


class GaussianProfile(_GaussianProfileFields, Psf):
    """`gaussian` summed along one axis, for a box of one row."""

    def count_parameters(self) -> int:
        return 3

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        fill_profile(tables, X_PROFILE, columns, load(emitter, X), load(emitter, SHAPE))

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        fraction, dx, dsigma = load_profile(tables, X_PROFILE + column)
        photons = load(emitter, PHOTONS)
        store(jacobian, PHOTONS, fraction)
        store(jacobian, X, photons * dx)
        store(jacobian, SHAPE, photons * dsigma)
        return photons * fraction

    def evaluate_shape_prior(self, shape: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        return self.gaussian.evaluate_shape_prior(shape)

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        _apply_step_along_x(self.gaussian, emitter, step, updated)


@inlined
def _integrate_to_edge(edge: int, center: Lanes, inverse_sigma: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the Gaussian's CDF at `edge` minus 0.5, and its negative derivatives in the centre and in sigma."""
    u = (edge - center) * inverse_sigma
    density = exp_of_negative(-0.5 * u * u)
    t = 1.0 / (1.0 + 0.2316419 * abs(u))  # Abramowitz and Stegun 26.2.17
    integral = 0.5 - ((((0.5307027 * t - 0.7265760) * t + 0.7107069) * t - 0.1422484) * t + 0.1274148) * t * density
    slope = density * (0.39894228 * inverse_sigma)
    return where(u < 0.0, -integral, integral), slope, slope * u


@inlined
def fill_profile(tables: Slots, start: int, pixel_count: int, center: Lanes, sigma: Lanes) -> None:
    """Write the pixel-integrated 1D Gaussian and its two derivatives to `tables`, from pixel index `start`."""
    inverse_sigma = 1.0 / sigma
    low = _integrate_to_edge(0, center, inverse_sigma)
    for pixel in range(pixel_count):
        high = _integrate_to_edge(pixel + 1, center, inverse_sigma)
        slot = 3 * (start + pixel)
        store(tables, slot, high[0] - low[0])
        store(tables, slot + 1, low[1] - high[1])
        store(tables, slot + 2, low[2] - high[2])
        low = high


@inlined
def load_profile(tables: Slots, pixel: int) -> tuple[Lanes, Lanes, Lanes]:
    """Return a column's or row's fraction of the photons, and its derivatives in the centre and in sigma."""
    return load(tables, 3 * pixel), load(tables, 3 * pixel + 1), load(tables, 3 * pixel + 2)


@inlined
def step_position(position: Lanes, step: Lanes) -> Lanes:
    """Return `position` + `step`, with the step limited to the one pixel over which the linearization is valid."""
    return position + clip(step, -1.0, 1.0)


@inlined
def step_magnitude(value: Lanes, step: Lanes) -> Lanes:
    """Return `value` + `step`, limited to a change by a factor of 2."""
    return clip(value + step, 0.5 * value, 2.0 * value)


@inlined
def _apply_step_along_x(psf: Gaussian, emitter: Slots, step: Slots, updated: Slots) -> None:
    store(updated, PHOTONS, step_magnitude(load(emitter, PHOTONS), load(step, PHOTONS)))
    store(updated, X, step_position(load(emitter, X), load(step, X)))
    store(updated, SHAPE, clip(step_magnitude(load(emitter, SHAPE), load(step, SHAPE)), MIN_SIGMA, psf.max_sigma))


@inlined
def apply_gaussian_step(psf: Gaussian, emitter: Slots, step: Slots, updated: Slots) -> None:
    _apply_step_along_x(psf, emitter, step, updated)
    store(updated, Y, step_position(load(emitter, Y), load(step, Y)))

"""Maximum likelihood with a pixel-integrated PSF (Smith et al. 2010). It reaches the Cramér-Rao bound."""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.likelihood import Model
from streamloc.backends.cpu.linear_algebra import MAX_UNKNOWNS
from streamloc.backends.cpu.method import Estimate, store_parameters
from streamloc.backends.cpu.photon_prior import PhotonPrior
from streamloc.backends.cpu.solver import DEFAULT_EFFORT, Effort, fit_emitters
from streamloc.estimators.moments import compute_moments
from streamloc.noise.model import Noise
from streamloc.psf.gaussian import FIXED_WIDTH_PRECISION, MIN_SIGMA, Gaussian
from streamloc.psf.model import EXTRA, PHOTONS, SHAPE, Psf, X, Y
from streamloc.simd import Lanes, Mask, Slots, allocate_scratch, clip, inlined, load, maximum, store, where

HOT_PIXEL_SIGMA_RATIO = 0.5  # an initial sigma below this fraction of the PSF's indicates a hot pixel


class Mle(NamedTuple):
    psf: Gaussian
    effort: Effort = DEFAULT_EFFORT

    def estimate_spot(self, noise: Noise, box: Box, x: Lanes, y: Lanes) -> Estimate:
        parameters, variances = allocate_scratch(box.signal, MAX_UNKNOWNS), allocate_scratch(box.signal, MAX_UNKNOWNS)
        initial, model = compute_moments(box, x, y, self.psf.sigma), build_single_emitter_model(self.psf, noise)
        initialize_parameters(initial, self.psf, parameters)
        return build_estimate(
            self.psf, initial, parameters, variances, fit_emitters(model, 1, box, parameters, variances, self.effort)[1]
        )


@inlined
def initialize_parameters(initial: Estimate, psf: Gaussian, parameters: Slots) -> None:
    """Write the solver's starting point to `parameters`, from the moment estimate `initial`."""
    store_parameters(initial, psf, parameters)
    # A hot pixel starts at its own width, since the fit would need many iterations to get that narrow.
    is_hot_pixel = initial.sigma < HOT_PIXEL_SIGMA_RATIO * psf.sigma
    sigma = where(is_hot_pixel, initial.sigma, clip(initial.sigma, 0.7 * psf.sigma, 1.5 * psf.sigma))
    store(parameters, SHAPE, sigma if psf.prior_precision < FIXED_WIDTH_PRECISION else psf.sigma)
    store(parameters, psf.count_parameters(), maximum(initial.background, 0.0))


@inlined
def select_reported_sigma(psf: Gaussian, initial: Estimate, fitted_sigma: Lanes) -> Lanes:
    """Return `fitted_sigma`, or `MIN_SIGMA` for a hot pixel in a fixed-width fit, so that it is rejected as narrow."""
    return where(
        (initial.sigma < HOT_PIXEL_SIGMA_RATIO * psf.sigma) & (psf.prior_precision >= FIXED_WIDTH_PRECISION),
        MIN_SIGMA,
        fitted_sigma,
    )


@inlined
def build_single_emitter_model(psf: Psf, noise: Noise) -> Model:
    return Model(psf, noise, PhotonPrior(1.0, 0.0))


@inlined
def build_estimate(psf: Gaussian, initial: Estimate, parameters: Slots, variances: Slots, converged: Mask) -> Estimate:
    parameter_count = psf.count_parameters()
    # Not inline in the return: CPython duplicates that into each branch, and numba cannot unify the two tuple types.
    elongation_xy = load(parameters, EXTRA) if parameter_count > EXTRA else 0.0
    elongation_diagonal = load(parameters, EXTRA + 1) if parameter_count > EXTRA + 1 else 0.0
    return Estimate(
        load(parameters, X),
        load(parameters, Y),
        load(parameters, PHOTONS),
        load(parameters, parameter_count),
        select_reported_sigma(psf, initial, load(parameters, SHAPE)),
        0.5 * (load(variances, X) + load(variances, Y)),
        converged,
        elongation_xy,
        elongation_diagonal,
    )

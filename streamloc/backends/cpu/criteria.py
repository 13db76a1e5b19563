"""Fit criteria: the negative log-likelihood and the sum of squares. Both use the same solver."""

from abc import abstractmethod
from typing import NamedTuple, Protocol

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.likelihood import Model, linearize_cost
from streamloc.backends.cpu.linear_algebra import SYSTEM_SLOTS, compute_sandwich_diagonal
from streamloc.backends.cpu.solver import Effort, fit_emitters
from streamloc.noise.model import MASKED_PEDESTAL
from streamloc.noise.unweighted import GradientVariance, Unweighted
from streamloc.simd import Lanes, Mask, Slots, allocate_scratch, kernel_protocol, load, maximum, splat, where


@kernel_protocol
class Criterion(Protocol):
    """What a joint fit minimizes."""

    @abstractmethod
    def minimize_cost(
        self, model: Model, emitter_count: int, box: Box, parameters: Slots, variances: Slots, effort: Effort
    ) -> tuple[Lanes, Mask]:
        """Minimize this criterion, with the arguments and results of `solver.fit_emitters`.

        `variances` receives the variances of this criterion's estimates. The returned cost is always the likelihood's.
        """


class MaximumLikelihood(NamedTuple):
    placeholder: int = 0  # see `kernel_protocol`

    def minimize_cost(
        self, model: Model, emitter_count: int, box: Box, parameters: Slots, variances: Slots, effort: Effort
    ) -> tuple[Lanes, Mask]:
        return fit_emitters(model, emitter_count, box, parameters, variances, effort)


class LeastSquaresCriterion(NamedTuple):
    placeholder: int = 0  # see `kernel_protocol`

    def minimize_cost(
        self, model: Model, emitter_count: int, box: Box, parameters: Slots, variances: Slots, effort: Effort
    ) -> tuple[Lanes, Mask]:
        psf, noise, photon_prior = model
        max_photons = splat(parameters, 0.0)
        for pixel in range(box.rows * box.columns):
            pedestal = load(box.pedestal, pixel)
            max_photons = maximum(
                load(box.signal, pixel) + where(pedestal < 0.5 * MASKED_PEDESTAL, pedestal, 0.0), max_photons
            )
        # A uniform weight leaves the minimum unchanged, but scales steps and priors to about one standard error.
        uniform_noise = Unweighted(
            noise.compute_pixel_cost(max_photons, 0.5 * max_photons)[2], noise.get_min_expected()
        )
        uniform_model = Model(psf, uniform_noise, photon_prior)
        converged = fit_emitters(uniform_model, emitter_count, box, parameters, variances, effort)[1]

        curvature, score_covariance = (
            allocate_scratch(parameters, SYSTEM_SLOTS),
            allocate_scratch(parameters, SYSTEM_SLOTS),
        )
        linearize_cost(uniform_model, emitter_count, box, parameters, curvature)
        covariance_model = Model(psf, GradientVariance(noise, uniform_noise.weight), photon_prior)
        cost = linearize_cost(covariance_model, emitter_count, box, parameters, score_covariance)
        compute_sandwich_diagonal(curvature, score_covariance, psf.count_parameters() * emitter_count + 1, variances)
        return cost, converged

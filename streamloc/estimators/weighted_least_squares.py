"""Least squares weighted by the model's variance, never the data's (Small and Stahlheber 2014, equation 2).

With at least ten photons per pixel it is as precise as maximum likelihood. Its background is about half a photon too
high, since a brighter model has a larger variance and so a lower cost for the same residual.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.likelihood import Model
from streamloc.backends.cpu.linear_algebra import MAX_UNKNOWNS
from streamloc.backends.cpu.method import Estimate
from streamloc.backends.cpu.solver import DEFAULT_EFFORT, Effort, fit_emitters
from streamloc.estimators.mle import build_estimate, build_single_emitter_model, initialize_parameters
from streamloc.estimators.moments import compute_moments
from streamloc.noise.poisson import Poisson
from streamloc.noise.weighted import Weighted
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, Mask, Slots, allocate_scratch


class WeightedLeastSquares(NamedTuple):
    psf: Gaussian
    effort: Effort = DEFAULT_EFFORT

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        parameters, variances = allocate_scratch(box.signal, MAX_UNKNOWNS), allocate_scratch(box.signal, MAX_UNKNOWNS)
        initial = compute_moments(box, x, y, self.psf.sigma)
        model = build_single_emitter_model(self.psf, Weighted(noise.excess_noise, noise.dark_variance))
        initialize_parameters(initial, self.psf, parameters)
        return build_estimate(
            self.psf, initial, parameters, variances, fit_emitters(model, 1, box, parameters, variances, self.effort)[1]
        )


class WeightedSquares(NamedTuple):
    """The weighted least-squares criterion, for joint fits."""

    placeholder: int = 0  # see `kernel_protocol`

    def minimize_cost(
        self, model: Model, emitter_count: int, box: Box, parameters: Slots, variances: Slots, effort: Effort
    ) -> tuple[Lanes, Mask]:
        noise: Poisson = model.noise  # type: ignore[assignment]  # only maximum likelihood is given another model
        weighted = Model(model.psf, Weighted(noise.excess_noise, noise.dark_variance), model.photon_prior)
        return fit_emitters(weighted, emitter_count, box, parameters, variances, effort)

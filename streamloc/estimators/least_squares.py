"""Unweighted least squares with a pixel-integrated PSF. The noise model affects only the reported precision."""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.criteria import LeastSquaresCriterion
from streamloc.backends.cpu.linear_algebra import MAX_UNKNOWNS
from streamloc.backends.cpu.method import Estimate
from streamloc.backends.cpu.solver import DEFAULT_EFFORT, Effort
from streamloc.estimators.mle import build_estimate, build_single_emitter_model, initialize_parameters
from streamloc.estimators.moments import compute_moments
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import Lanes, allocate_scratch


class LeastSquares(NamedTuple):
    psf: Gaussian
    effort: Effort = DEFAULT_EFFORT

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        parameters, variances = allocate_scratch(box.signal, MAX_UNKNOWNS), allocate_scratch(box.signal, MAX_UNKNOWNS)
        initial = compute_moments(box, x, y, self.psf.sigma)
        initialize_parameters(initial, self.psf, parameters)
        converged = LeastSquaresCriterion(0).minimize_cost(
            build_single_emitter_model(self.psf, noise), 1, box, parameters, variances, self.effort
        )[1]
        return build_estimate(self.psf, initial, parameters, variances, converged)

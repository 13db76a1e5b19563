"""Maximum likelihood on the box's column sums and row sums, fitted separately (Starr, Stahlheber and Small 2012).

A Gaussian is the product of two profiles, so the only information lost is from summing the background's noise.
"""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import Box
from streamloc.backends.cpu.linear_algebra import MAX_UNKNOWNS
from streamloc.backends.cpu.method import Estimate
from streamloc.backends.cpu.solver import DEFAULT_EFFORT, Effort, fit_emitters
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.estimators.mle import build_single_emitter_model, initialize_parameters, select_reported_sigma
from streamloc.estimators.moments import compute_moments
from streamloc.estimators.projections import get_projection_noise, integrate_gaussian, project_box
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import Gaussian, GaussianProfile
from streamloc.psf.model import EXTRA, PHOTONS, SHAPE, X, Y
from streamloc.simd import Lanes, allocate_scratch, load, maximum, splat, sqrt, store

BACKGROUND = Y  # a profile has no Y parameter, so the background takes that slot


class SeparableMle(NamedTuple):
    psf: Gaussian
    effort: Effort = DEFAULT_EFFORT

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        box_size = box.columns
        initial = compute_moments(box, x, y, self.psf.sigma)
        sums = Box(allocate_scratch(box.signal, MAX_BOX_SIZE), allocate_scratch(box.signal, MAX_BOX_SIZE), box_size, 1)
        parameters, variances = allocate_scratch(box.signal, MAX_UNKNOWNS), allocate_scratch(box.signal, MAX_UNKNOWNS)
        model = build_single_emitter_model(GaussianProfile(self.psf), get_projection_noise(noise, box_size))
        photons = background = sigma_x = sigma_y = variance = splat(box.signal, 0.0)
        converged = initial.converged
        for onto_x in (True, False):
            project_box(box, onto_x, sums)
            initialize_parameters(initial, self.psf, parameters)
            store(parameters, X, initial.x if onto_x else initial.y)
            store(parameters, BACKGROUND, maximum(initial.background, 0.0) * box_size)
            converged &= fit_emitters(model, 1, sums, parameters, variances, self.effort)[1]
            x, y = (load(parameters, X), y) if onto_x else (x, load(parameters, X))
            photons, background = photons + load(parameters, PHOTONS), background + load(parameters, BACKGROUND)
            sigma_x, sigma_y = (load(parameters, SHAPE), sigma_y) if onto_x else (sigma_x, load(parameters, SHAPE))
            variance = variance + 0.5 * load(variances, X)
        # Each profile lacks the photons that fall outside the box along the other axis.
        fraction_sum = (
            integrate_gaussian(box.signal, box_size, x, sigma_x)[0]
            + integrate_gaussian(box.signal, box_size, y, sigma_y)[0]
        )
        squared_sum = sigma_x * sigma_x + sigma_y * sigma_y
        sigma = select_reported_sigma(self.psf, initial, sqrt(0.5 * squared_sum))
        elongation_xy = (
            (sigma_x * sigma_x - sigma_y * sigma_y) / squared_sum if self.psf.count_parameters() > EXTRA else 0.0
        )
        return Estimate(
            x, y, photons / fraction_sum, background * (0.5 / box_size), sigma, variance, converged, elongation_xy, 0.0
        )

"""Compressed sensing (Zhu et al., Nat. Methods 9, 721, 2012): the sparsest non-negative grid that explains a frame."""

from streamloc.deconvolution.forward_model import ForwardModel, Stack
from streamloc.deconvolution.richardson_lucy import Deconvolution

L1_PENALTY = 1.4  # weight of the L1 norm, in standard deviations of the gradient noise
ITERATIONS = 250


def run_compressed_sensing(model: ForwardModel, photons: Stack) -> Deconvolution:
    solution = Deconvolution(model, photons)
    solution.cells.penalty = L1_PENALTY * solution.compute_gradient_noise()
    solution.iterate(ITERATIONS)
    solution.finish()
    return solution

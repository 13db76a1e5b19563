"""The parameters and solver settings that are shared by all steps of a 3D fit."""

from typing import NamedTuple

from streamloc.backends.cpu.boxes import BoxExtractor, BoxSource
from streamloc.backends.cpu.criteria import Criterion
from streamloc.backends.cpu.joint_fit import JointFit
from streamloc.backends.cpu.likelihood import Model
from streamloc.backends.cpu.photon_prior import PhotonPrior
from streamloc.backends.cpu.solver import Effort
from streamloc.localization.strategies.depth.biplane import BiplaneBoxExtractor
from streamloc.localization.strategies.depth.optics import Optics
from streamloc.noise.model import Noise

SINGLE_EFFORT, JOINT_EFFORT, FINAL_EFFORT = Effort(6, 1.0), Effort(4, 1.0), Effort(10, 0.3)
SPLINE_FINAL_EFFORT = Effort(10, 20.0)  # with an accurate model, a step of this size ends very close to the optimum
# A dipole's tilt and position are nonlinearly correlated, so it needs more iterations and a tighter tolerance.
DIPOLE_ITERATION_FACTOR, DIPOLE_TOLERANCE = 3, 0.2
DEFOCUS_FRACTION = 0.3  # fraction of an overlapping spot's fitted defocus that is kept as its initial value


class FitContext(NamedTuple):
    optics: Optics
    criterion: Criterion
    noise: Noise
    photon_prior: PhotonPrior
    psf_mismatch: float  # deviance that PSF errors add to an isolated spot ÷ its squared significance
    threshold: float
    overlaps: str
    background_is_known: bool


def build_fit_task(context: FitContext, box_size: int, *, multi_emitter: bool) -> JointFit:
    optics = context.optics
    photon_prior = context.photon_prior if multi_emitter else PhotonPrior(1.0, 0.0)
    model = Model(optics.get_psf(box_size), context.noise, photon_prior)
    final_effort = FINAL_EFFORT if optics.astigmatic else SPLINE_FINAL_EFFORT
    effort = JOINT_EFFORT if multi_emitter else SINGLE_EFFORT if box_size == optics.box_sizes.single else final_effort
    if optics.mirror_dipoles:
        effort = Effort(
            DIPOLE_ITERATION_FACTOR * effort.iterations, JOINT_EFFORT.tolerance if multi_emitter else DIPOLE_TOLERANCE
        )
    return JointFit(context.criterion, model, optics.sigma, box_size, multi_emitter, effort, optics.templates)


def build_box_source(extractor: BoxExtractor, box_size: int, optics: Optics) -> BoxSource:
    extractor = extractor._replace(box_size=box_size)
    return BiplaneBoxExtractor(extractor, optics.registration) if optics.registration else extractor

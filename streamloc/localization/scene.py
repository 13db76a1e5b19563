"""The estimated camera, background and PSF parameters with which a chunk of frames is localized."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.emitter_columns import COLUMN_COUNT
from streamloc.backends.cpu.photon_prior import PhotonPrior
from streamloc.core.camera import Camera
from streamloc.core.source_tracks import SourceTracks
from streamloc.detection.background import Background
from streamloc.detection.scmos import Map
from streamloc.localization.strategies.depth.optics import Optics
from streamloc.noise.emccd import Emccd
from streamloc.noise.poisson import Poisson
from streamloc.psf.gaussian import Gaussian

# Degrees of freedom of the Student's t prior on PSF widths. An isolated spot may be defocused, so it gets heavy tails.
# In a multi-emitter fit, heavy tails would let one emitter widen and absorb a neighbour.
SINGLE_EMITTER_DOF, MULTI_EMITTER_DOF = 3.0, 30.0


@dataclass(frozen=True)
class Scene:
    camera: Camera
    noise: Poisson
    background: Background
    sigma: float  # of the PSF, in pixels
    box_size: int
    sigma_is_known: bool  # set by the user, or estimated from enough spots to classify others
    sigma_spread: float = 0.15  # standard deviation of the true spot widths, relative to `sigma`
    elongation_std: float = 0.0  # of a single spot, caused by the optics or by motion
    is_sparse: bool = False  # few spots have a neighbour
    photon_prior: PhotonPrior = field(default=PhotonPrior(1.0, 0.0))
    sample_spots: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, COLUMN_COUNT), np.float32))
    saturation_adu: float = 0.0
    extra_variance: Map | None = None  # per pixel of an sCMOS sensor
    exact_noise: Emccd | None = None  # replaces `noise` in likelihoods while the background is low enough to benefit
    optics: Optics | None = None  # set for 3D, where `sigma` and `box_size` are used only for detection
    psf_mismatch: float = 0.02  # deviance that 3D PSF errors add to an isolated spot ÷ its squared significance
    # Rows of (x, y) in pixels: the point sources that were steady over the latest update's sample frames.
    steady_sources: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 2), np.float32))
    source_tracks: SourceTracks = field(default_factory=SourceTracks)  # of the steady sources of all updates

    def build_psf(self, *, multi_emitter: bool) -> Gaussian:
        inverse_variance = (self.sigma_spread * self.sigma) ** -2 if self.sigma_is_known else 0.0
        degrees_of_freedom = MULTI_EMITTER_DOF if multi_emitter else SINGLE_EMITTER_DOF
        return Gaussian(self.sigma, inverse_variance, degrees_of_freedom, 0.5 * self.box_size)

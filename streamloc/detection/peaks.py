"""The matched filter that detects spots, and the score above which its local maxima are significant.

The filter is the PSF minus its mean over the box, so it does not respond to a constant or linear background.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.blur import compute_gaussian_taps
from streamloc.backends.cpu.peak_scan import Cutoff
from streamloc.core.camera import Camera
from streamloc.noise.poisson import AduNoise, Poisson


@lru_cache(maxsize=16)
def _analyze_filter(sigma: float, box_size: int) -> tuple[NDArray[np.float32], float, float]:
    """Return the filter's taps, and the sums of its squared and of its cubed weights."""
    taps = compute_gaussian_taps(sigma, box_size // 2)
    profile = np.concatenate((taps[:0:-1], taps))
    weights = (np.outer(profile, profile) - 1 / len(profile) ** 2).ravel()
    return taps, float(weights @ weights), float(weights**2 @ weights)


def build_peak_filter(
    camera: Camera, noise: Poisson, sigma: float, box_size: int, threshold: float
) -> tuple[NDArray[np.float32], Cutoff]:
    """Return the taps for a PSF of `sigma` pixels, and the cutoff at `threshold` standard deviations of the noise."""
    (taps, squared_norm, cube_sum), adu_per_photon = _analyze_filter(sigma, box_size), 1 / camera.photons_per_adu
    # Low counts have a long upper tail, more so with EM gain. The Cornish-Fisher term corrects the false-positive rate.
    skew = (threshold**2 - 1) / 6 * (2 * noise.excess_noise - 1) * cube_sum / squared_norm
    scaled_noise = AduNoise.from_camera(camera, noise, threshold**2 * squared_norm)
    return taps, Cutoff(min(skew, threshold) * adu_per_photon, scaled_noise)

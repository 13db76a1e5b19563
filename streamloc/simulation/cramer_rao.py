"""The Cramér-Rao bound: the minimum standard deviation of any unbiased estimator for an isolated emitter."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import gammainc, gammaln, ndtr

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.simulation.imager import build_psf, compute_dipole_axes, iter_views
from streamloc.simulation.optics import MAX_Z_NM, Floats
from streamloc.simulation.scene import SIGMA_DEFINED_PSFS, Scene

# Half-widths of the central differences.
DIFFERENCE_STEPS = {"x_nm": 0.5, "y_nm": 0.5, "z_nm": 1, "sigma_nm": 0.5, "polar_deg": 0.05, "azimuth_deg": 0.05}
DIFFERENCE_STEPS |= {"photons": 1e-3, "background": 1e-3}
SUBPIXEL_POSITIONS = (np.arange(3) + 0.5) / 3  # within a pixel, along each axis
GAUSSIAN_LIMIT_PHOTONS = 60  # per pixel; above this, the mean and variance determine the Fisher information


def crlb(
    scene: Scene | None = None, *, z_nm: float = 0, box: int | None = None, free_width: bool = False, **changes: Any
) -> dict[str, float]:
    """Return the Cramér-Rao bound of each parameter, as a standard deviation, RMS over subpixel positions.

    The parameters are `x_nm`, `y_nm`, `photons` and `background`; `z_nm` if the optics encode it; a dipole's
    `polar_deg` and `azimuth_deg`; and `sigma_nm` with `free_width`. An unidentifiable parameter gets infinity. If `box`
    is given, only `box` × `box` pixels are used. Other keywords set fields of `Scene`.
    """
    scene = (scene or Scene()).replace_fields(**changes)
    _check_arguments(scene, z_nm, box, free_width)
    if z_nm:
        scene = scene.replace_fields(z_range_nm=(z_nm, z_nm))
    values = {"x_nm": 0, "y_nm": 0, "z_nm": z_nm, "photons": scene.photons, "background": scene.background}
    values |= {"sigma_nm": scene.psf_sigma_nm} if free_width else {}
    if scene.polar_deg is not None and scene.azimuth_deg is not None:
        values |= {"polar_deg": scene.polar_deg, "azimuth_deg": scene.azimuth_deg}
    unknowns = [name for name in values if name != "z_nm" or scene.encodes_z]

    def render_perturbed(name: str, step: float) -> Floats:
        return _compute_expected_photons(scene, values | {name: values[name] + step}, z_nm, box)

    derivatives = np.array(
        [
            (render_perturbed(name, DIFFERENCE_STEPS[name]) - render_perturbed(name, -DIFFERENCE_STEPS[name]))
            / (2 * DIFFERENCE_STEPS[name])
            for name in unknowns
        ]
    )
    weights = build_information_function(scene.camera.model_copy(update={"maps": None}))(render_perturbed("x_nm", 0))
    variances = _compute_variances(np.einsum("apk,bpk,pk->pab", derivatives, derivatives, weights))
    return dict(zip(unknowns, np.sqrt(variances.mean(axis=0)).tolist(), strict=True))


def _check_arguments(scene: Scene, z_nm: float, box: int | None, free_width: bool) -> None:
    if not abs(z_nm) < MAX_Z_NM:
        raise InputError(f"z must be less than {MAX_Z_NM} nm from focus, not {z_nm:g}")
    if scene.psf == "dipole" and None in (scene.polar_deg, scene.azimuth_deg):
        raise InputError("a dipole's bound depends on its angles: give both the polar angle and the azimuth")
    if box is not None and not (3 <= box <= 255 and box % 2):
        raise InputError(f"the box must be an odd number of pixels from 3 to 255, not {box}")
    if free_width and (scene.psf not in SIGMA_DEFINED_PSFS or z_nm or scene.encodes_z):
        raise InputError(
            f"the width can be free only in focus, with one image of a {' or '.join(SIGMA_DEFINED_PSFS)} PSF"
        )


def _compute_expected_photons(scene: Scene, values: dict[str, float], nominal_z_nm: float, box: int | None) -> Floats:
    """Return photons as (subpixel positions, pixels of all views). `nominal_z_nm`, not `values`, selects the pixels."""
    psf, pixel_nm = build_psf(scene), scene.camera.pixel_size_nm
    views = list(iter_views(scene, np.zeros(1, complex)))
    radius = psf.get_radius(np.array([nominal_z_nm - focus_nm for _, focus_nm, _ in views]))
    radius = max(radius, 10) if scene.psf == "gaussian" else radius  # include enough pixels to estimate the background
    centres = np.arange(-radius, radius + 1) + 0.5
    centres = centres[abs(centres - 0.5) <= (box or np.inf) / 2]
    if "sigma_nm" in values:
        psf = build_psf(scene, values["sigma_nm"] / scene.psf_sigma_nm)
    x, y = (positions.reshape(-1, 1) for positions in np.meshgrid(SUBPIXEL_POSITIONS, SUBPIXEL_POSITIONS))
    dx, dy = centres - x - values["x_nm"] / pixel_nm, centres - y - values["y_nm"] / pixel_nm
    emitters = {name: np.full(len(x), value) for name, value in values.items()}
    images = [
        fraction
        * values["photons"]
        * psf.compute_pixel_fractions(dx, dy, emitters["z_nm"] - focus_nm, compute_dipole_axes(emitters))
        + fraction * len(views) * values["background"]
        for _, focus_nm, fraction in views
    ]
    return np.concatenate(images, axis=1).reshape(len(x), -1)


def _compute_variances(fisher: Floats) -> Floats:
    """Return the diagonal of the inverse of each `fisher` matrix, with infinity for unidentifiable parameters."""
    diagonal = np.einsum("paa->pa", fisher)
    identifiable = diagonal > 1e-14
    scale = np.where(identifiable, diagonal, np.inf) ** -0.5
    inverse = np.linalg.inv(fisher * scale[:, :, None] * scale[:, None, :] + 1e-12 * np.eye(fisher.shape[1]))
    inflation = np.einsum("paa->pa", inverse)
    return np.asarray(np.where(identifiable & (inflation < 1e8), inflation * scale**2, np.inf))


@lru_cache(maxsize=16)
def build_information_function(camera: Camera) -> Callable[[Floats], Floats]:
    """Return a function from a pixel's expected photons to its Fisher information, from the full readout distribution.

    Where most pixels receive zero or one photon, an EMCCD's excess noise reduces the information by less than half.
    """
    counts = np.arange(2 * GAUSSIAN_LIMIT_PHOTONS)[:, None]
    means = np.geomspace(1e-6, GAUSSIAN_LIMIT_PHOTONS, 120)
    poisson = np.exp(counts * np.log(means) - means - gammaln(counts + 1))
    readout = _compute_readout_probabilities(camera, counts.astype(float))
    probability, derivative = poisson.T @ readout, (poisson * (counts / means - 1)).T @ readout
    exact = (derivative**2 / (probability + 1e-300)).sum(axis=1)

    def compute_variance(photons: Floats) -> Floats:
        return camera.excess_noise * photons + camera.dark_variance

    def compute_information(photons: Floats) -> Floats:
        photons = np.maximum(photons, means[0])
        ratio = np.exp(np.interp(np.log(photons), np.log(means), np.log(exact * compute_variance(means))))
        return np.asarray(
            (1 + (ratio - 1) * np.minimum(GAUSSIAN_LIMIT_PHOTONS / photons, 1)) / compute_variance(photons)
        )

    return compute_information


def _compute_readout_probabilities(camera: Camera, counts: Floats) -> Floats:
    """Return the probability of each readout value for each photoelectron count, in at most about 4,000 bins."""
    noise = max(camera.read_noise_e, 1e-9)
    low, high = -6 * noise, 1.5 * len(counts) * camera.em_gain + 6 * noise
    bin_width = camera.electrons_per_adu * np.ceil((high - low) / camera.electrons_per_adu / 4000)
    edges = (np.arange(np.floor(low / bin_width), high / bin_width + 1) - 0.5) * bin_width
    if camera.em_gain == 1:
        return np.asarray(np.diff(ndtr((edges - counts) / noise)))
    gamma_scale = camera.em_gain - 1
    cdf = gammainc(np.maximum(counts * camera.em_gain / gamma_scale, 1e-12), np.maximum(edges, 0) / gamma_scale)
    return np.asarray(gaussian_filter1d(np.diff(cdf), noise / bin_width, mode="constant", truncate=6))

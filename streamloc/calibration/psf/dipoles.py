"""The calibration for fixed dipoles: computed from the optics, plus a blur that can be measured from beads."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

from streamloc.calibration.psf.precision import PrecisionByPlane
from streamloc.calibration.psf.settings import PsfSettings
from streamloc.calibration.psf.stack import Floats, Images
from streamloc.calibration.psf.vectorial import Objective, blur_and_downsample
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.psf.bounds import compute_dipole_weights

# One side of focus only: opposite defocus with opposite tilt gives nearly the same image.
DEFAULT_Z_RANGE_NM = (100.0, 800.0)
Z_STEP_NM, Z_MARGIN_NM, MAX_DEFOCUS_NM = 40.0, 120.0, 2000.0
ORIENTATION_COUNT = 12
BLUR_FIT_DEFOCUS_NM, BLUR_FIT_RADIUS_PX = 400, 8


def build_objective(settings: PsfSettings) -> Objective:
    if settings.na is None or settings.wavelength_nm is None:
        raise InputError("the dipole model is computed from the optics: pass --na and --wavelength, in nm")
    if settings.na >= settings.immersion_index:
        raise InputError(
            f"--immersion-index is {settings.immersion_index:g}, but must be greater than --na {settings.na:g}"
        )
    if settings.flip_z or settings.focal_shift != 1:
        raise InputError(
            "a dipole's z is its defocus, positive with the focus inside the coverslip, so --flip-z and --focal-shift "
            "do not apply. For the other side of focus, pass a negative --z-range"
        )
    return Objective(settings.na, settings.wavelength_nm, settings.immersion_index, settings.sample_index)


def build_dipole_z_grid(z_range_nm: tuple[float, float] | None) -> Floats:
    low, high = z_range_nm or DEFAULT_Z_RANGE_NM
    if max(-low, high) > MAX_DEFOCUS_NM:
        raise InputError(f"a dipole's --z-range must lie within {MAX_DEFOCUS_NM:,.0f} nm of focus")
    if low * high < 0:
        raise InputError(
            "a dipole's --z-range must lie on one side of 0: the two sides of focus give nearly identical images"
        )
    return np.linspace(low - Z_MARGIN_NM, high + Z_MARGIN_NM, round((high - low + 2 * Z_MARGIN_NM) / Z_STEP_NM) + 1)


def measure_blur(objective: Objective, planes: Images, z_nm: Floats, pixel_size_nm: float) -> tuple[float, float]:
    """Fit a blurred isotropic emitter to a bead's `planes`. Return the blur's σ in nm and the relative residual."""
    focus_nm = z_nm[planes.max(axis=(1, 2)).argmax()]
    near_focus, crop = abs(z_nm - focus_nm) <= BLUR_FIT_DEFOCUS_NM, max(planes.shape[-1] // 2 - BLUR_FIT_RADIUS_PX, 0)
    observed = planes[near_focus, crop : planes.shape[1] - crop, crop : planes.shape[2] - crop].astype(float)
    observed -= observed.mean(axis=(1, 2), keepdims=True)
    z_grid_nm = np.linspace(-2, 2, 25) * BLUR_FIT_DEFOCUS_NM
    isotropic = objective.render_oversampled_images(z_grid_nm, observed.shape[-1], pixel_size_nm)[:3].sum(axis=0)

    def compute_residuals(parameters: Sequence[float], direction: int) -> Floats:
        model = CubicSpline(z_grid_nm, blur_and_downsample(isotropic, parameters[0] / pixel_size_nm))(
            direction * (z_nm[near_focus] - focus_nm) + parameters[1]
        )
        model -= model.mean(axis=(1, 2), keepdims=True)
        amplitudes = (model * observed).sum(axis=(1, 2), keepdims=True) / (model**2).sum(axis=(1, 2), keepdims=True)
        return np.asarray((observed - amplitudes * model).ravel() / np.linalg.norm(observed))

    bounds = (0, -BLUR_FIT_DEFOCUS_NM), (300, BLUR_FIT_DEFOCUS_NM)
    fits = [least_squares(compute_residuals, (50, 50), bounds=bounds, diff_step=1e-2, args=(sign,)) for sign in (1, -1)]
    best = min(fits, key=lambda fit: fit.cost)
    return float(best.x[0]), float(np.linalg.norm(best.fun))


def render_dipole(images: Images, dipole: Floats) -> Images:
    """Return the images (1, planes, rows, columns) of the vector `dipole`, from the six basis `images`."""
    return np.tensordot(compute_dipole_weights(dipole).astype(np.float32), images, 1)[None]


def compute_dipole_precision(images: Images, z_nm: Floats, camera: Camera, settings: PsfSettings) -> PrecisionByPlane:
    """Return the median precision over orientations. The fourth parameter is the direction, in degrees."""
    precisions = []
    for index in range(ORIENTATION_COUNT):
        polar, azimuth = np.arccos((index + 0.5) / ORIENTATION_COUNT), index * np.pi * (3 - 5**0.5)
        radial = np.array([np.cos(azimuth), np.sin(azimuth), 0])
        dipole = np.sin(polar) * radial + [0, 0, np.cos(polar)]
        azimuthal = np.cross([0, 0, 1], radial)
        image = render_dipole(images, dipole)
        scale = np.float32(images[0].sum() / image.sum())
        # The image is quadratic in `dipole`, so central differences along these tangents are exact.
        tangents = azimuthal, np.cross(azimuthal, dipole)
        derivatives = [
            (render_dipole(images, dipole + tangent) - render_dipole(images, dipole - tangent)) * np.float32(scale / 2)
            for tangent in tangents
        ]
        bound = PrecisionByPlane.from_images(
            scale * image, z_nm, camera, settings, extra_derivatives=derivatives
        ).precision
        precisions.append(np.c_[bound[:, :3], np.degrees(np.hypot(bound[:, 3], bound[:, 4]))])
    return PrecisionByPlane(np.median(precisions, axis=0), np.zeros((len(z_nm),) * 2, bool))

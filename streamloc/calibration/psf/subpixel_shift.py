"""Subpixel shifts by windowed sinc interpolation, which does not blur a microscope's band-limited images."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import i0

from streamloc.calibration.psf.stack import Floats, Images

KERNEL_HALF_WIDTH_PX, KAISER_BETA = 8, 6.0  # the passband is flat to 0.1% up to 0.38 cycles per pixel


def _build_shift_matrix(offset: float, output_size: int, input_size: int) -> Images:
    distances = np.arange(output_size)[:, None] - output_size // 2 + offset - (np.arange(input_size) - input_size // 2)
    window = i0(KAISER_BETA * np.sqrt(np.maximum(1 - (distances / KERNEL_HALF_WIDTH_PX) ** 2, 0))) / i0(KAISER_BETA)
    return np.asarray(np.sinc(distances) * window * (abs(distances) < KERNEL_HALF_WIDTH_PX), np.float32)


def recenter_images(images: Images, offset: ArrayLike, output_size: int | None = None) -> Images:
    """Resample `images` to `output_size` pixels, centred at `offset` = (x, y) from their centre. Pad with zeros."""
    input_size = images.shape[-1]
    shift_x, shift_y = (
        _build_shift_matrix(float(component), output_size or input_size, input_size) for component in np.asarray(offset)
    )
    return shift_y @ images @ shift_x.T


def compute_gradients(images: Images) -> tuple[Images, Images]:
    """Return the derivatives of `images` along x and y, per pixel."""
    size = images.shape[-1]
    derivative = (_build_shift_matrix(0.01, size, size) - _build_shift_matrix(-0.01, size, size)) * 50
    return images @ derivative.T, derivative @ images


def find_center_of_symmetry(planes: Images) -> Floats:
    """Return the (x, y) offset from the image centre about which a 180° rotation changes `planes` least."""
    center = np.zeros(2)
    for _ in range(4):
        shifted = recenter_images(planes, center)
        asymmetry, *jacobian = (
            (images - images[:, ::-1, ::-1]).ravel().astype(float) for images in (shifted, *compute_gradients(shifted))
        )
        center -= np.clip(np.linalg.lstsq(np.transpose(jacobian), asymmetry)[0], -1, 1)
    return center


def compute_pixel_radii(size: int) -> Floats:
    """Return each pixel's distance from the centre of a square image of `size` pixels."""
    offsets = np.arange(size) - size // 2
    return np.asarray(np.hypot(offsets, offsets[:, None]))

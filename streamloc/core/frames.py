"""Camera frames, and the validation and conversion of arrays into them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.core.errors import InputError

MAX_FRAME_SIZE = 16384  # pixels along each axis
CHUNK_PIXELS = 1 << 23  # pixels that are read at once from a saved movie
FIRST_BLOCK_FRAMES = 16  # frame numbers that must pass before any is stored, since they give the first background
MIN_BOX_SIZE, MAX_BOX_SIZE = 5, 31  # side length in pixels of the square that a spot is measured in

Frame = NDArray[Any]  # shape (height, width)
Pixels = NDArray[Any]  # native, C-contiguous uint16 or float32, in ADU


class NonFinitePixelError(InputError):
    """A frame has a NaN or infinite pixel. Later frames may be valid."""


@dataclass(frozen=True)
class FrameChunk:
    """Consecutive frames. `pixels` has shape (frames, height, width) and comes from `as_pixels`."""

    first_frame: int
    pixels: Pixels

    def __len__(self) -> int:
        return len(self.pixels)


def as_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view of `array`.

    numba compiles separately for read-only and writable arrays, so kernels always receive read-only frames.
    """
    view = array.view()
    view.flags.writeable = False
    return view


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `shape` is that of one monochrome frame within the size limit."""
    if len(shape) == 3 and shape[-1] in (3, 4):
        raise InputError(f"a frame of shape {shape} is RGB: set the camera to monochrome, or pass one channel")
    if len(shape) != 2:
        raise InputError(f"a frame must have 2 axes (height, width), but this one has shape {shape}")
    if not all(1 <= size <= MAX_FRAME_SIZE for size in shape):
        raise InputError(f"a frame of shape {shape} is outside the limit of 1 to {MAX_FRAME_SIZE} pixels per axis")


def get_pixel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the kernel pixel type, uint16 or float32, that values of `dtype` are converted to."""
    if dtype.kind not in "uif":
        raise InputError(f"pixels must be integers or floats, not {dtype}")
    return np.dtype(np.uint16 if dtype.kind == "u" and dtype.itemsize <= 2 else np.float32)


def as_pixels(frames: ArrayLike, first_frame: int = 0) -> Pixels:
    """Validate a stack of `frames` and convert it to `Pixels`, copying only if necessary.

    `first_frame` is the frame number of `frames[0]`, for error messages.
    """
    stack = np.asarray(frames)
    check_shape(stack.shape[1:])
    with np.errstate(over="ignore"):  # overflow gives infinity, which is reported below
        pixels = np.ascontiguousarray(stack, get_pixel_dtype(stack.dtype))
    if stack.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        frame, row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise NonFinitePixelError(
            f"frame {first_frame + frame} has a NaN or infinite pixel at row {row}, column {column}: "
            "pass the raw camera data"
        )
    return pixels

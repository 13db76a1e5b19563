"""Estimators from other packages: each is a function from `Boxes` to `Located`, registered as an entry point.

The function is called from Python with NumPy arrays. It is not compiled into any kernel, so changing it cannot make the
kernel cache stale.
"""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.backends.cpu.boxes import PEAK_X, PEAK_Y, Box, get_box
from streamloc.backends.cpu.method import Estimate
from streamloc.backends.cpu.task import Blocks
from streamloc.core.errors import InputError, StreamlocError
from streamloc.estimators.moments import complete_estimate
from streamloc.noise.poisson import Poisson, compute_pixel_variance
from streamloc.psf.gaussian import Gaussian
from streamloc.simd import LANE_COUNT, Lanes

ENTRY_POINT_GROUP = "streamloc.estimators"


class Boxes(NamedTuple):
    """A batch of spots. Lengths are in pixels, from the outer corner of each box, with x along its columns."""

    photons: NDArray[np.float32]  # (spots, box size, box size): each spot on a flat background
    variance: NDArray[np.float32]  # of each pixel, estimated from its value
    x: NDArray[np.float32]  # the centre of the pixel where the spot was detected
    y: NDArray[np.float32]
    sigma: float  # of the PSF


class Located(NamedTuple):
    """One value per spot, or NaN for a spot that could not be located."""

    x: ArrayLike
    y: ArrayLike
    precision: ArrayLike  # the standard error of x, and of y


PlugInFunction = Callable[[Boxes], Located]


class FixedPosition(NamedTuple):
    """The compiled stage of a plug-in: it measures photons, background and width at the plug-in's position."""

    psf: Gaussian

    def estimate_spot(self, noise: Poisson, box: Box, x: Lanes, y: Lanes) -> Estimate:
        return complete_estimate(box, x, y, 0.0 * x, self.psf.sigma)


class PlugIn(NamedTuple):
    name: str
    function: PlugInFunction

    def locate_spots(self, blocks: Blocks, box_size: int, noise: Poisson, sigma: float) -> NDArray[np.float32]:
        """Call `function`, overwrite the peak positions in `blocks` with its positions, and return its precisions.

        The precision is NaN for a spot that was not located. Raise `StreamlocError` if `function` raises or returns
        arrays of the wrong shape.
        """
        slots = blocks.transpose(1, 0, 2).reshape(blocks.shape[1], -1).copy()
        signal, pedestal = (
            plane[: box_size * box_size].T.reshape(-1, box_size, box_size) for plane in get_box(slots, box_size)[:2]
        )
        boxes = Boxes(signal, compute_pixel_variance(noise, signal + pedestal), slots[PEAK_X], slots[PEAK_Y], sigma)
        try:
            outputs = [np.asarray(values, np.float32) for values in self.function(boxes)]
        except Exception as error:
            raise StreamlocError(f"the estimator {self.name!r} failed: {error!r}") from error
        if [values.shape for values in outputs] != [(len(signal),)] * 3:
            raise StreamlocError(
                f"the estimator {self.name!r} must return x, y and precision, each of shape ({len(signal)},) for "
                f"that many boxes, but returned {', '.join(str(values.shape) for values in outputs)}"
            )
        x, y, precision = np.reshape(outputs, (3, -1, LANE_COUNT))
        located = np.isfinite(x + y) & (precision > 0)
        blocks[:, PEAK_X][located], blocks[:, PEAK_Y][located] = x[located], y[located]
        return np.where(located, precision, np.float32("nan"))


@cache
def find_entry_points() -> dict[str, EntryPoint]:
    return {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def load_plug_in(name: str) -> PlugInFunction:
    entry_point = find_entry_points()[name]
    try:
        function: PlugInFunction = entry_point.load()
    except Exception as error:
        raise InputError(f"the estimator {name!r} could not be loaded from {entry_point.value}: {error!r}") from error
    return function

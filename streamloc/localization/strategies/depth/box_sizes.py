"""Choose box sizes for 3D fits. Defocused spots need large boxes, which would be slow for the spots near focus."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.boxes import clamp_box_size
from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.psf.bounds import compute_crlb_by_box
from streamloc.psf.calibration import PsfCalibration

MIN_BOX_SIZE, MAX_SINGLE_BOX_SIZE = 7, MAX_BOX_SIZE - 8
# Maximum CRLB in a box ÷ that in the largest box: for x, y and z, and for photons.
MAX_POSITION_LOSS, MAX_PHOTON_LOSS = 1.07, 1.1
SINGLE_BOX_QUANTILE = 0.2  # fraction of the planes for which the single-emitter box is large enough
GAUSSIAN_SINGLE_BOX_QUANTILE = 0.3  # higher, because a Gaussian is poorly constrained by a spot that fills its box
MIN_SINGLE_BOX_FRACTION = 0.4  # of the largest box; in a smaller one, the fit of a defocused spot does not converge
EXTENTS_PER_BOX = 4.2  # width of the single-emitter box, in units of `BoxSizes.extent`
GROUP_SPAN_EXTENTS = 3.0  # size of a group's box minus that of the single-emitter box


class BoxSizes(NamedTuple):
    single: int  # for the first fit of every spot
    group: int  # for multi-emitter fits
    final: NDArray[np.intp]  # per plane, for the last fit of an isolated spot

    @property
    def extent(self) -> float:
        """The sigma, in pixels, of a Gaussian with the same radius as the PSF."""
        return (self.single - 1) / EXTENTS_PER_BOX

    @property
    def distinct(self) -> list[int]:
        return sorted({self.single, self.group, *self.final.tolist()})


def choose_box_sizes(calibration: PsfCalibration, shape: tuple[int, ...], box_size: int | None) -> BoxSizes:
    """Return the box sizes for frames of `shape`. A `box_size` overrides the sizes derived from the CRLB."""
    plane_count = calibration.images.shape[1]
    position_sizes, photon_sizes = (
        np.full((2, plane_count), box_size) if box_size else _compute_required_sizes(calibration)
    )
    sorted_sizes, required_sizes = np.sort(position_sizes), np.maximum(position_sizes, photon_sizes)
    quantile = GAUSSIAN_SINGLE_BOX_QUANTILE if calibration.header.model == "astigmatic" else SINGLE_BOX_QUANTILE
    min_size = 2 * round(MIN_SINGLE_BOX_FRACTION * sorted_sizes[-1] / 2) + 1
    preferred = min(max(int(sorted_sizes[int(quantile * len(sorted_sizes))]), min_size), MAX_SINGLE_BOX_SIZE)
    single = clamp_box_size(box_size or preferred, shape)
    group = clamp_box_size(single + 2 * round(GROUP_SPAN_EXTENTS / 2 * (single - 1) / EXTENTS_PER_BOX), shape)
    choices = np.array(sorted({single, group, clamp_box_size(max(int(required_sizes.max()), group), shape)}))
    return BoxSizes(single, group, choices[np.searchsorted(choices, required_sizes).clip(0, len(choices) - 1)])


def _compute_required_sizes(calibration: PsfCalibration) -> NDArray[np.intp]:
    """Return, per plane, the smallest box within `MAX_POSITION_LOSS` and the smallest within `MAX_PHOTON_LOSS`."""
    sizes = np.arange(MIN_BOX_SIZE, min(calibration.images.shape[-1], MAX_BOX_SIZE) + 1, 2)
    bounds = compute_crlb_by_box(calibration, sizes.tolist())
    losses = bounds / bounds[-1]
    return np.asarray(
        sizes[np.argmax([losses[..., :3].max(axis=2) < MAX_POSITION_LOSS, losses[..., 3] < MAX_PHOTON_LOSS], axis=1)]
    )

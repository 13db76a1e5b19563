"""The solver's interface to a PSF: the expected image of an emitter, and its Jacobian.

Coordinates are in pixels from the outer corner of the box.
"""

from abc import abstractmethod
from typing import Protocol

from streamloc.core.frames import MAX_BOX_SIZE
from streamloc.simd import Lanes, Slots, kernel_protocol

# Indices of an emitter's parameters. SHAPE is the parameter that depends on focus: a width, or z. A 1D profile ends at
# SHAPE, and a round or spline PSF at Y. An ellipse or a dipole has up to two more parameters, starting at EXTRA.
PHOTONS, X, SHAPE, Y, EXTRA = range(5)
MAX_PARAMETERS = EXTRA + 2
TABLE_SLOTS = 17 * (MAX_BOX_SIZE + 3) + 48  # sized for a dipole, which needs the most


@kernel_protocol
class Psf(Protocol):
    """The image of one emitter. An implementation is a NamedTuple, so that kernels can take it as an argument."""

    @abstractmethod
    def count_parameters(self) -> int:
        """Return the number of parameters per emitter. Loops over them are unrolled if this is a constant."""

    def count_views(self) -> int:
        """Return the number of images of an emitter per frame. Their boxes are stacked vertically into one."""
        return 1

    def bind_view_offset(self, corner_x: Lanes, corner_y: Lanes) -> Psf:
        """Return the PSF for boxes whose first view's corner is at (`corner_x`, `corner_y`) in the second view."""
        return self

    @abstractmethod
    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        """Precompute in `tables` the values that all pixels of a box share."""

    def prepare_row(self, emitter: Slots, tables: Slots, columns: int, row: int) -> None:
        """Precompute in `tables` the values that all pixels of `row` share. Called for each row in order."""
        return

    @abstractmethod
    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        """Return the emitter's expected photons in a pixel, and write each parameter's derivative to `jacobian`."""

    def evaluate_shape_prior(self, shape: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """Return the prior's cost at `shape`, its negative derivative, and its curvature. The default is no prior."""
        zero = 0.0 * shape
        return zero, zero, zero

    @abstractmethod
    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        """Write `emitter` + `step` to `updated`, clamped to the model's step limits and parameter ranges."""

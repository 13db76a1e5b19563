"""Two focal planes on two halves of the sensor (Juette et al. 2008). Their boxes are stacked and fitted as one."""

from typing import NamedTuple

from streamloc.psf.bspline import apply_step_3d
from streamloc.psf.model import (
    Psf,
    X,
    Y,
)
from streamloc.psf.spline import MODEL_SLOTS, Spline, evaluate_spline_pixel, prepare_spline_box, prepare_spline_row
from streamloc.simd import Lanes, Slots, inlined, load, store


class _BiplaneFields(NamedTuple):
    spline: Spline  # one channel per half
    matrix: tuple[float, float, float, float]  # 2×2, row-major: maps a displacement in the first half to the second
    corner_x: Lanes = 0.0  # the first box's corner, in the coordinates of the second box
    corner_y: Lanes = 0.0


class Biplane(_BiplaneFields, Psf):
    def count_parameters(self) -> int:
        return 4

    def count_views(self) -> int:
        return 2

    def bind_view_offset(self, corner_x: Lanes, corner_y: Lanes) -> Biplane:
        return Biplane(self.spline, self.matrix, corner_x, corner_y)

    def prepare_box(self, emitter: Slots, columns: int, rows: int, tables: Slots) -> None:
        """Do nothing: `prepare_row` prepares each half at its first row."""

    def prepare_row(self, emitter: Slots, tables: Slots, columns: int, row: int) -> None:
        half, row_in_half = divmod(row, columns)
        if row_in_half == 0:
            x, y = load(emitter, X), load(emitter, Y)
            a, b, c, d = self.matrix
            if half:
                x, y = a * x + b * y + self.corner_x, c * x + d * y + self.corner_y
            _store_matrix(tables, self.matrix if half else (1.0, 0.0, 0.0, 1.0))
            prepare_spline_box(self.spline, emitter, x, y, columns, 2, tables)
        prepare_spline_row(self.spline, tables, columns, row_in_half, half)

    def evaluate_pixel(self, emitter: Slots, tables: Slots, column: int, row: int, jacobian: Slots) -> Lanes:
        expected = evaluate_spline_pixel(emitter, tables, column, 2, jacobian)
        dx, dy = load(jacobian, X), load(jacobian, Y)
        store(jacobian, X, dx * load(tables, MODEL_SLOTS) + dy * load(tables, MODEL_SLOTS + 2))
        store(jacobian, Y, dx * load(tables, MODEL_SLOTS + 1) + dy * load(tables, MODEL_SLOTS + 3))
        return expected

    def apply_step(self, emitter: Slots, step: Slots, updated: Slots) -> None:
        apply_step_3d(self.spline.axis, emitter, step, updated)


@inlined
def _store_matrix(tables: Slots, matrix: tuple[float, float, float, float]) -> None:
    for k in range(4):
        store(tables, MODEL_SLOTS + k, matrix[k])

"""Solve small symmetric positive-definite systems, one per SIMD lane.

Row i of a system of n unknowns holds the matrix's upper triangle and then the right-hand side, in n + 1 slots.
"""

from streamloc.psf.model import MAX_PARAMETERS
from streamloc.simd import Slots, allocate_scratch, inlined, load, store

MAX_EMITTERS = 5
MAX_UNKNOWNS = MAX_EMITTERS * MAX_PARAMETERS + 1
SYSTEM_SLOTS = MAX_UNKNOWNS * (MAX_UNKNOWNS + 1)


@inlined
def get_slot(n: int, row: int, column: int) -> int:
    return row * (n + 1) + column


@inlined
def eliminate_forward(system: Slots, n: int) -> None:
    """Apply Gaussian elimination to `system` in place, replacing each pivot by its reciprocal."""
    for k in range(n):
        inverse = 1.0 / load(system, get_slot(n, k, k))
        store(system, get_slot(n, k, k), inverse)
        for i in range(k + 1, n):
            factor = load(system, get_slot(n, k, i)) * inverse
            for j in range(i, n + 1):
                slot = get_slot(n, i, j)
                store(system, slot, load(system, slot) - factor * load(system, get_slot(n, k, j)))


@inlined
def substitute_backward(eliminated: Slots, n: int, solution: Slots) -> None:
    for k in range(n - 1, -1, -1):
        remainder = load(eliminated, get_slot(n, k, n))
        for j in range(k + 1, n):
            remainder -= load(eliminated, get_slot(n, k, j)) * load(solution, j)
        store(solution, k, remainder * load(eliminated, get_slot(n, k, k)))


@inlined
def compute_inverse_diagonal(eliminated: Slots, n: int, diagonal: Slots) -> None:
    column = allocate_scratch(eliminated, MAX_UNKNOWNS)
    for i in range(n):
        total = load(eliminated, get_slot(n, i, i))
        store(column, i, total)
        for k in range(i + 1, n):
            entry = 0.0
            for j in range(i, k):
                entry -= load(eliminated, get_slot(n, j, k)) * load(column, j)
            store(column, k, entry * load(eliminated, get_slot(n, k, k)))
            total += entry * load(column, k)
        store(diagonal, i, total)


@inlined
def compute_sandwich_diagonal(curvature: Slots, covariance: Slots, n: int, diagonal: Slots) -> None:
    """Write the diagonal of the sandwich covariance `curvature`⁻¹ × `covariance` × `curvature`⁻¹ into `diagonal`."""
    work, column = allocate_scratch(curvature, SYSTEM_SLOTS), allocate_scratch(curvature, MAX_UNKNOWNS)
    for index in range(n):
        for i in range(n):
            for j in range(i, n):
                store(work, get_slot(n, i, j), load(curvature, get_slot(n, i, j)))
            store(work, get_slot(n, i, n), 1.0 if i == index else 0.0)
        eliminate_forward(work, n)
        substitute_backward(work, n, column)
        total = 0.0
        for i in range(n):
            for j in range(n):
                total += load(column, i) * load(covariance, get_slot(n, min(i, j), max(i, j))) * load(column, j)
        store(diagonal, index, total)

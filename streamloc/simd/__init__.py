"""Arithmetic that is written as scalar code and runs on many spots at once, one per SIMD lane.

The same functions also run as plain Python on NumPy rows, for debugging, and compile for a single spot.
"""

from streamloc.simd.cache import kernel
from streamloc.simd.compose import inlined, kernel_protocol, specialized
from streamloc.simd.lanes import (
    LANE_COUNT,
    RUN_LENGTH,
    Lanes,
    Mask,
    any_lane,
    maximum,
    minimum,
    sqrt,
    to_uniform_int,
    truncate,
    where,
)
from streamloc.simd.maths import clip, exp_of_negative, log
from streamloc.simd.memory import (
    Slots,
    allocate_scratch,
    find_first_set_bit,
    gather_four,
    load,
    load_run,
    prefetch,
    splat,
    store,
    store_run,
    to_bitmask,
)

__all__ = [
    "LANE_COUNT",
    "RUN_LENGTH",
    "Lanes",
    "Mask",
    "Slots",
    "allocate_scratch",
    "any_lane",
    "clip",
    "exp_of_negative",
    "find_first_set_bit",
    "gather_four",
    "inlined",
    "kernel",
    "kernel_protocol",
    "load",
    "load_run",
    "log",
    "maximum",
    "minimum",
    "prefetch",
    "specialized",
    "splat",
    "sqrt",
    "store",
    "store_run",
    "to_bitmask",
    "to_uniform_int",
    "truncate",
    "where",
]

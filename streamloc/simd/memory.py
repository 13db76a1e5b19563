"""Loads and stores between lanes and arrays. Indices are checked only with NUMBA_BOUNDSCHECK=1."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import RequireLiteralValue
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

from streamloc.simd.lanes import LANE_COUNT, RUN_LENGTH, Lanes, LanesType, Mask, MaskType

Slots = NDArray[np.float32]  # C-contiguous (slots, LANE_COUNT) for a block of spots, or (slots,) for one spot


def load(slots: Slots, index: int) -> Lanes:
    return slots[index].copy()


def store(slots: Slots, index: int, value: Lanes) -> None:
    slots[index] = value


def splat(like: Slots, value: Lanes) -> Lanes:
    """Broadcast `value` to the lane count of `like`."""
    return np.full(like.shape[1:], value, np.float32)[()]


def allocate_scratch(like: Slots, count: int) -> Slots:
    """Allocate `count` uninitialized slots on the stack, with the lane count of `like`.

    `count` must be a compile-time constant, and the result must not outlive the calling function. The compiler keeps
    slots in registers if all indices are constant, and removes unused slots.
    """
    return np.full((count, *like.shape[1:]), np.nan, np.float32)


def load_run(row: NDArray[Any], start: int) -> Lanes:
    """Load `RUN_LENGTH` consecutive values from `row`, a contiguous array of uint16 or float32."""
    return row[start : start + RUN_LENGTH].astype(np.float32)


def store_run(row: NDArray[np.float32], start: int, value: Lanes) -> None:
    row[start : start + RUN_LENGTH] = value


def gather_four(table: NDArray[Any], starts: Lanes, offset: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Load four consecutive values per lane from `table`, beginning at index `starts` + `offset`.

    `table` is a contiguous 1D array of uint16 or float32. `starts` is either lanes that hold integers below 2²⁴, or an
    array with one intp per lane.
    """
    a, b, c, d = (table[np.asarray(starts).astype(np.intp) + offset + k].astype(np.float32) for k in range(4))
    return a, b, c, d


def prefetch(row: NDArray[Any], index: int) -> None:
    """Prefetch `row[index]` into the processor's cache without blocking."""


def to_bitmask(mask: Mask) -> int:
    """Return an integer whose bit k is lane k of `mask`."""
    return int(np.dot(mask, 1 << np.arange(RUN_LENGTH)))


def find_first_set_bit(bits: int) -> int:
    """Return the index of the lowest set bit."""
    return (bits & -bits).bit_length() - 1


def _get_lanes_type(slots: Any) -> LanesType:
    assert slots.dtype == types.float32 and (slots.ndim == 1 or slots.layout == "C"), f"{slots} cannot hold lanes"
    return LanesType(LANE_COUNT if slots.ndim == 2 else 1)


def _emit_address(context: Any, builder: Any, signature: Any, values: Any, lanes: LanesType) -> Any:
    array_type, index = signature.args[0], values[1]
    array = context.make_array(array_type)(context, builder, values[0])
    if context.enable_boundscheck:
        length = builder.extract_value(array.shape, 0)
        cgutils.do_boundscheck(context, builder, index, length)
        if array_type.ndim == 1:
            cgutils.do_boundscheck(context, builder, builder.add(index, index.type(lanes.width - 1)), length)
    if array_type.ndim == 2:
        pointer = builder.gep(array.data, [builder.mul(index, index.type(LANE_COUNT))], inbounds=True)
    elif array_type.layout == "C":
        pointer = builder.gep(array.data, [index], inbounds=True)
    else:
        byte_offset = builder.mul(index, builder.extract_value(array.strides, 0))
        pointer = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [byte_offset], inbounds=True)
    return builder.bitcast(pointer, lanes.get_llvm_type(context.get_data_type(array_type.dtype)).as_pointer())


type_callable(load)(lambda _: lambda slots, index: _get_lanes_type(slots)(slots, types.intp))
type_callable(store)(lambda _: lambda slots, index, value: types.none(slots, types.intp, _get_lanes_type(slots)))
type_callable(splat)(lambda _: lambda like, value: _get_lanes_type(like)(like, _get_lanes_type(like)))
lower_builtin(splat, types.Array, LanesType)(lambda context, builder, signature, values: values[1])
type_callable(load_run)(lambda _: lambda row, start: LanesType(RUN_LENGTH)(row, types.intp))
type_callable(store_run)(lambda _: lambda row, start, value: types.none(row, types.intp, LanesType(RUN_LENGTH)))
type_callable(prefetch)(lambda _: lambda row, index: types.none(row, types.intp))
type_callable(find_first_set_bit)(lambda _: lambda bits: types.intp(types.intp))
lower_builtin(find_first_set_bit, types.intp)(
    lambda context, builder, _, values: builder.cttz(values[0], cgutils.true_bit)
)
type_callable(to_bitmask)(lambda _: lambda mask: types.intp(MaskType(RUN_LENGTH)))


@lower_builtin(load, types.Array, types.intp)
@lower_builtin(load_run, types.Array, types.intp)
def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes, dtype = signature.return_type, signature.args[0].dtype
    value = builder.load(_emit_address(context, builder, signature, values, lanes), align=dtype.bitwidth // 8)
    return value if dtype == types.float32 else builder.uitofp(value, lanes.get_llvm_type(lanes.element))


@lower_builtin(store, types.Array, types.intp, LanesType)
@lower_builtin(store_run, types.Array, types.intp, LanesType)
def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[2], _emit_address(context, builder, signature, values, signature.args[2]), align=4)
    return context.get_dummy_value()


@type_callable(gather_four)
def _type_gather_four(context: Any) -> Any:
    return lambda table, starts, offset: types.UniTuple(LanesType(LANE_COUNT), 4)(table, starts, types.intp)


@lower_builtin(gather_four, types.Array, LanesType, types.intp)
@lower_builtin(gather_four, types.Array, types.Array, types.intp)
def _emit_gather_four(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit one 4-element load per lane, then 4×4 transposes. This is much faster than gather instructions."""
    table, starts, offset = values

    def emit_shuffle(a: Any, b: Any, order: Iterable[int]) -> Any:
        indices = list(order)
        return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, len(indices))(indices))

    def shuffle_in_groups(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
        return emit_shuffle(a, b, (group + index for group in range(0, LANE_COUNT, 4) for index in pattern))

    def emit_start_index(lane: int) -> Any:
        if isinstance(starts_type := signature.args[1], types.Array):
            data = context.make_array(starts_type)(context, builder, starts).data
            return builder.load(builder.gep(data, [cgutils.intp_t(lane)]))
        integers = builder.fptosi(starts, ir.VectorType(cgutils.int32_t, LANE_COUNT))
        return builder.zext(builder.extract_element(integers, cgutils.int32_t(lane)), cgutils.intp_t)

    rows = []
    for first_lane in range(4):
        parts = []
        for lane in range(first_lane, LANE_COUNT, 4):
            address = _emit_address(
                context, builder, signature, (table, builder.add(emit_start_index(lane), offset)), LanesType(4)
            )
            parts.append(builder.load(address, align=2))
        while len(parts) > 1:
            parts = [emit_shuffle(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        is_float = signature.args[0].dtype == types.float32
        rows.append(parts[0] if is_float else builder.uitofp(parts[0], ir.VectorType(ir.FloatType(), LANE_COUNT)))
    columns = []
    for k in (0, 2):
        upper, lower = (
            shuffle_in_groups(rows[i], rows[i + 1], (k, LANE_COUNT + k, k + 1, LANE_COUNT + k + 1)) for i in (0, 2)
        )
        columns += [shuffle_in_groups(upper, lower, (j, j + 1, LANE_COUNT + j, LANE_COUNT + j + 1)) for j in (0, 2)]
    return context.make_tuple(builder, signature.return_type, columns)


@lower_builtin(prefetch, types.Array, types.intp)
def _emit_prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = builder.bitcast(_emit_address(context, builder, signature, values, LanesType(1)), cgutils.voidptr_t)
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    read_access, l2_locality, data_cache = map(cgutils.int32_t, (0, 2, 1))
    builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"),
        [address, read_access, l2_locality, data_cache],
    )
    return context.get_dummy_value()


@lower_builtin(to_bitmask, MaskType)
def _emit_bitmask(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.zext(builder.bitcast(values[0], ir.IntType(RUN_LENGTH)), cgutils.intp_t)


@type_callable(allocate_scratch)
def _type_scratch(context: Any) -> Any:
    def typer(like: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            raise RequireLiteralValue("allocate_scratch needs a compile-time constant for count")
        return types.Array(types.float32, like.ndim, "C")

    return typer


def _emit_lifetime_markers(builder: Any, memory: Any) -> None:
    """Mark `memory` as live only until the function returns, so that inlined functions can reuse stack space.

    Without reuse, a kernel needs up to 3 MB of stack, and Windows gives a thread 1 or 2 MB.
    """
    marker_type, emit_return = ir.FunctionType(ir.VoidType(), [ir.PointerType()]), builder.ret

    def emit_marker(event: str) -> None:
        builder.call(cgutils.get_or_insert_function(builder.module, marker_type, f"llvm.lifetime.{event}.p0"), [memory])

    def emit_end_and_return(value: Any) -> Any:
        emit_marker("end")
        return emit_return(value)

    emit_marker("start")
    builder.ret = emit_end_and_return


@lower_builtin(allocate_scratch, types.Array, types.IntegerLiteral)
def _emit_scratch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type, count = signature.return_type, signature.args[1].literal_value
    lanes = _get_lanes_type(array_type)
    with builder.goto_entry_block():  # not cgutils.alloca_once, which always zeroes the memory
        memory = builder.alloca(ir.ArrayType(lanes.get_llvm_type(lanes.element), count))
    _emit_lifetime_markers(builder, memory)
    array = context.make_array(array_type)(context, builder)
    context.populate_array(
        array,
        data=builder.bitcast(memory, lanes.element.as_pointer()),
        shape=[cgutils.intp_t(size) for size in (count, LANE_COUNT)[: array_type.ndim]],
        strides=[cgutils.intp_t(stride) for stride in (4 * lanes.width, 4)[: array_type.ndim]],
        itemsize=4,
        meminfo=None,
    )
    return array._getvalue()

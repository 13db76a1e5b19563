"""The numba types of lanes and masks, and arithmetic on them.

LLVM lowers a lane vector to the processor's instruction set: SSE, AVX2, AVX-512 or NEON. A vector of width 1 is a plain
float32 that, unlike numba's, is not promoted to float64 in arithmetic with a Python constant.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

LANE_COUNT = 16  # spots per block: two AVX2 registers, so that the second hides the latency of the first
RUN_LENGTH = 32  # consecutive pixels that a filter processes at once

Lanes = Any  # one float32 per spot; Python numbers are broadcast
Mask = Any  # one bool per spot; combine with &, | and ~


class PackedType(types.Type):
    """A vector of `width` values of the numba type `scalar`. Scalars of `broadcast_types` convert to it implicitly."""

    scalar: Any
    broadcast_types: Any
    element: Any

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"{self.scalar}_lanes{width}")

    def get_llvm_type(self, element: Any) -> Any:
        """Return the LLVM type that holds `width` values of type `element`."""
        return ir.VectorType(element, self.width) if self.width > 1 else element

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, self.broadcast_types) else None

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, self.broadcast_types) else None


class LanesType(PackedType):
    scalar, broadcast_types, element = types.float32, (types.Float, types.Integer), ir.FloatType()


class MaskType(PackedType):
    scalar, broadcast_types, element = types.boolean, types.Boolean, ir.IntType(1)


@register_model(LanesType)
@register_model(MaskType)
class PackedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, packed: PackedType) -> None:
        super().__init__(manager, packed, packed.get_llvm_type(packed.element))


@lower_cast(types.Number, LanesType)
@lower_cast(types.Boolean, MaskType)
def _emit_broadcast(context: Any, builder: Any, source: Any, packed: PackedType, value: Any) -> Any:
    value = context.cast(builder, value, source, packed.scalar)
    if packed.width == 1:
        return value
    first = builder.insert_element(packed.get_llvm_type(packed.element)(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, packed.get_llvm_type(cgutils.int32_t)(None))


def _define_intrinsic(
    function: Any, result_type: Any, argument_types: tuple[Any, ...], emit: Callable[..., Any]
) -> None:
    """Lower calls of `function` directly to the LLVM instructions of `emit`. An overload would compile for each use."""

    def infer_signature(*operands: Any) -> Any:
        width = next((operand.width for operand in operands if isinstance(operand, PackedType)), None)
        if width is None or not all(
            isinstance(a, (b, b.broadcast_types)) for a, b in zip(operands, argument_types, strict=True)
        ):
            return None
        return result_type(width)(*(vector_type(width) for vector_type in argument_types))

    typers = (
        lambda a: infer_signature(a),
        lambda a, b: infer_signature(a, b),
        lambda a, b, c: infer_signature(a, b, c),
    )
    type_callable(function)(lambda context: typers[len(argument_types) - 1])
    lower_builtin(function, *argument_types)(lambda context, builder, _, values: emit(builder, *values))


def _make_instruction_emitter(name: str, *prefix_arguments: str, **options: Any) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*prefix_arguments, *values, **options)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger value, or `b` if `a` is NaN."""
    return where(a > b, a, b)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    """Return the smaller value, or `b` if `a` is NaN."""
    return where(a < b, a, b)


def where(mask: Mask, if_true: Lanes, if_false: Lanes) -> Lanes:
    return np.where(mask, np.float32(if_true), np.float32(if_false))[()]


def sqrt(value: Lanes) -> Lanes:
    return np.sqrt(value)


def any_lane(mask: Mask) -> bool:
    return bool(np.any(mask))


def to_uniform_int(value: Lanes) -> int:
    """Convert `value`, which must be the same integer in every lane, to an int."""
    return int(np.ravel(value)[0])


def to_bits(value: Lanes) -> Lanes:
    """Return the bit pattern of `value`, interpreted as an int32 and rounded to a float32."""
    return np.asarray(value, np.float32).view(np.int32).astype(np.float32)[()]


def from_bits(value: Lanes) -> Lanes:
    """Return the float32 whose bit pattern is the integer `value`: the inverse of `to_bits`."""
    return np.asarray(value).astype(np.int32).view(np.float32)[()]


def truncate(value: Lanes) -> Lanes:
    return np.trunc(value)


def _get_integer_type(value: Any) -> Any:
    return (
        ir.VectorType(cgutils.int32_t, value.type.count) if isinstance(value.type, ir.VectorType) else cgutils.int32_t
    )


def _emit_sqrt(builder: Any, value: Any) -> Any:
    name = f"llvm.sqrt.v{value.type.count}f32" if isinstance(value.type, ir.VectorType) else "llvm.sqrt.f32"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(value.type, [value.type]), name)
    return builder.call(function, [value])


def _emit_abs(builder: Any, value: Any) -> Any:
    """Clear the sign bit."""
    int_type = _get_integer_type(value)
    return builder.bitcast(builder.and_(builder.bitcast(value, int_type), int_type(0x7FFFFFFF)), value.type)


def _emit_first_lane_as_int(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        value = builder.extract_element(value, cgutils.int32_t(0))
    return builder.fptosi(value, cgutils.intp_t)


def _emit_any(builder: Any, mask: Any) -> Any:
    if isinstance(mask.type, ir.VectorType):
        mask = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _make_select_emitter(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


_UNARY, _BINARY, _BINARY_MASKS = (LanesType,), (LanesType, LanesType), (MaskType, MaskType)
for _name, _llvm in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):  # "contract" allows fused multiply-add and, unlike fastmath, preserves NaN
        _define_intrinsic(
            getattr(operator, _prefix + _name),
            LanesType,
            _BINARY,
            _make_instruction_emitter(_llvm, flags=("contract",)),
        )
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_intrinsic(getattr(operator, _name), MaskType, _BINARY, _make_instruction_emitter("fcmp_ordered", _symbol))
for _name, _llvm in {"and_": "and_", "iand": "and_", "or_": "or_", "ior": "or_"}.items():
    _define_intrinsic(getattr(operator, _name), MaskType, _BINARY_MASKS, _make_instruction_emitter(_llvm))
_define_intrinsic(operator.invert, MaskType, (MaskType,), _make_instruction_emitter("not_"))
_define_intrinsic(operator.neg, LanesType, _UNARY, lambda builder, a: builder.fsub(a.type(None), a))
_define_intrinsic(abs, LanesType, _UNARY, _emit_abs)
_define_intrinsic(sqrt, LanesType, _UNARY, _emit_sqrt)
_define_intrinsic(maximum, LanesType, _BINARY, _make_select_emitter(">"))
_define_intrinsic(minimum, LanesType, _BINARY, _make_select_emitter("<"))
_define_intrinsic(where, LanesType, (MaskType, *_BINARY), _make_instruction_emitter("select"))
_define_intrinsic(any_lane, lambda width: types.boolean, (MaskType,), _emit_any)
_define_intrinsic(to_uniform_int, lambda width: types.intp, _UNARY, _emit_first_lane_as_int)
_define_intrinsic(
    to_bits, LanesType, _UNARY, lambda builder, a: builder.sitofp(builder.bitcast(a, _get_integer_type(a)), a.type)
)
_define_intrinsic(
    from_bits, LanesType, _UNARY, lambda builder, a: builder.bitcast(builder.fptosi(a, _get_integer_type(a)), a.type)
)
_define_intrinsic(
    truncate, LanesType, _UNARY, lambda builder, a: builder.sitofp(builder.fptosi(a, _get_integer_type(a)), a.type)
)

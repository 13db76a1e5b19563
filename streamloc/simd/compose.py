"""Decorators that compose kernels from short functions, without call overhead or disk-cache misses."""

from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from typing import Any

from numba import types
from numba.extending import overload, overload_method

# These functions never allocate, so reference counting on their arrays would only add overhead.
_JIT_OPTIONS = {"forceinline": True, "error_model": "numpy", "_nrt": False}


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` unchanged, and register it to be inlined into every kernel that calls it."""
    overload(function, jit_options=_JIT_OPTIONS, strict=False)(lambda *arguments: function)
    return function


def specialized[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inlined`, but compiled separately for each literal argument, so that loops over it are unrolled early."""
    overload(function, jit_options=_JIT_OPTIONS, strict=False, prefer_literal=True)(lambda *arguments: function)
    return function


def kernel_protocol[ProtocolClass: type](protocol: ProtocolClass) -> ProtocolClass:
    """Let kernels call the methods of `protocol` on any NamedTuple that implements them.

    Each call is resolved from the tuple's class at compile time, and inlined. Passing jitted functions as arguments
    would have the same effect, but would miss the disk cache in every process. The tuple needs at least one field:
    numba does not pass an empty one to its method.
    """
    for name, method in vars(protocol).items():
        if isfunction(method) and not name.startswith("_"):
            selector = wraps(method, updated=())(
                lambda *arguments, name=name: getattr(arguments[0].instance_class, name, None)
            )
            overload_method(types.BaseNamedTuple, name, jit_options=_JIT_OPTIONS, strict=False)(selector)
    return protocol

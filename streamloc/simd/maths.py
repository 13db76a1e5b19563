"""Vectorized versions of functions that libm provides only for scalars."""

import math

from streamloc.simd.compose import inlined
from streamloc.simd.lanes import Lanes, from_bits, maximum, minimum, to_bits, truncate

_LN2 = math.log(2)
_EXPONENT_STEP = float(2**23)  # the increase of a float32's bit pattern when its value doubles
_EXPONENT_BIAS = 127.0


@inlined
def clip(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Clamp `value` to [`low`, `high`]. NaN becomes `low`."""
    return minimum(maximum(value, low), high)


@inlined
def exp_of_negative(x: Lanes) -> Lanes:
    """Return exp(x) for x ≤ 0, with a relative error of 5e-6.

    `x` is clamped at −30, so that products of the result never become subnormal, which is slow.
    """
    x = maximum(x, -30.0)
    exponent = truncate(x * (1 / _LN2) - 0.5)
    r = x - exponent * _LN2
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120)))))
    return series * from_bits((exponent + _EXPONENT_BIAS) * _EXPONENT_STEP)


@inlined
def log(x: Lanes) -> Lanes:
    """Return ln(x) for x > 0. The error vanishes towards x = 1, the typical value of a likelihood ratio."""
    exponent = truncate(to_bits(x) * (1 / _EXPONENT_STEP) + 0.5)
    power = from_bits(exponent * _EXPONENT_STEP)
    s = (x - power) / (x + power)  # ln(x / power) = 2 atanh(s)
    s2 = s * s
    return (exponent - _EXPONENT_BIAS) * _LN2 + s * (2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7))))

"""Use a Micro-Manager device property as the activation laser."""

import math
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamloc.core.errors import InputError, StreamlocError
from streamloc.wire.laser import Laser

JAVA_PORT = 4827
PROPERTY_DECIMALS = 4  # the core rounds float properties to this many decimals


def property_laser(
    core: Any, device: str, name: str, *, ceiling: float, safe: float = 0, whole_numbers: bool | None = None
) -> Laser:
    """Return a `Laser` for the property `name` of `device`, without setting the property.

    `core` is a pymmcore, pymmcore-plus or pycromanager core. `whole_numbers` defaults to True if the current value has
    no decimals, as for the core's integer properties. Raise `InputError` unless the property is writable and numeric,
    and its limits include `safe` and `ceiling`.
    """

    def call_core(method: str, *arguments: str) -> Any:
        snake_case = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", method)  # pycromanager uses snake_case
        return getattr(core, method if hasattr(core, method) else snake_case)(device, name, *arguments)

    description = f"property {name!r} of device {device!r}"
    try:
        reading, read_only = str(call_core("getProperty")), call_core("isPropertyReadOnly")
        has_limits = call_core("hasPropertyLimits")
        low, high = (
            (call_core("getPropertyLowerLimit"), call_core("getPropertyUpperLimit")) if has_limits else (0, math.inf)
        )
    except Exception as error:  # each binding raises different exception types
        raise InputError(
            f"cannot read {description}: take both names from the Device Property Browser ({str(error).strip():.200})"
        ) from None
    if read_only or not re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", reading):
        reason = "is read-only" if read_only else f"holds {reading!r}, not a number"
        raise InputError(f"{description} {reason}: choose the one that sets the laser's power or pulse length")
    is_integer = reading.lstrip("-").isdigit() if whole_numbers is None else whole_numbers

    def set_level(level: float) -> None:
        if not safe <= level <= ceiling:  # also rejects NaN, which passes the core's limit check
            raise InputError(f"{level} is outside the laser's range of {safe:g} to {ceiling:g}")
        rounded = round(float(level), PROPERTY_DECIMALS)
        if rounded > ceiling:
            rounded -= 10**-PROPERTY_DECIMALS
        # Pass a string: bindings handle NumPy scalars differently, and Java has an overload for each numeric type.
        call_core("setProperty", f"{level:.0f}" if is_integer else f"{rounded:.{PROPERTY_DECIMALS}f}")

    laser = Laser(
        set=set_level, get=lambda: float(call_core("getProperty")), ceiling=ceiling, safe=safe, whole_numbers=is_integer
    )
    if safe < low or ceiling > high:
        raise InputError(
            f"{description} ranges from {low:g} to {high:g}: "
            f"safe ({safe:g}) and ceiling ({ceiling:g}) must be in that range"
        )
    return laser


@contextmanager
def connect_java_core(port: int = JAVA_PORT) -> Iterator[Any]:
    """Yield a pycromanager proxy for the core of the Java GUI on this computer."""
    try:
        from pycromanager import Core
    except ImportError:
        raise StreamlocError('a laser needs pycromanager: pip install "streamloc[pycromanager]"') from None
    try:
        socket.create_connection(("127.0.0.1", port), timeout=2).close()  # probe, or pycromanager prints two tracebacks
        core = Core(port=port)
    except Exception:
        raise StreamlocError(
            f"Micro-Manager does not answer on port {port}: start it, and in Tools > Options tick "
            f"'Run pycro-manager server on port {JAVA_PORT}'"
        ) from None
    try:
        yield core
    finally:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=2).close()
        except OSError:
            # Micro-Manager has quit. pycromanager's destructors would wait for it forever, and have no public opt-out.
            core._closed = True
            core._bridge._closed = True

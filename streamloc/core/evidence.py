"""The status that accompanies a measurement, and the text of a length with its uncertainty."""

from collections.abc import Sequence

MEASURED, NOT_ENOUGH_DATA = "measured", "not enough data yet"


def format_length(value_nm: float, range_nm: Sequence[float] | None) -> str:
    """Return `value_nm` with its 95% interval. `range_nm` is None in a report that was stored without one."""
    decimals = int(value_nm < 100)
    interval = " (95% interval {1:.{0}f} to {2:.{0}f})".format(decimals, *range_nm) if range_nm else ""
    return f"{value_nm:.{decimals}f} nm{interval}"

"""Helpers for the file readers: pixel size validation, and errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamloc.core.errors import InputError

NM_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "\\u00B5m", "micron", "microns", "micrometer"), 1e3),
    **dict.fromkeys(("mm", "millimeter"), 1e6),
    **dict.fromkeys(("cm", "centimeter"), 1e7),
    **dict.fromkeys(("m", "meter"), 1e9),
    "inch": 2.54e7,
}

# Covers any single-molecule microscope, and excludes the values that uncalibrated software writes (0, 1 of any unit,
# 72 dpi, the sensor's pixel pitch).
PIXEL_SIZE_RANGE_NM = (20, 500)


def parse_size(value: object) -> float:
    """Return `value` as a float, or 0 if it is not a number. Some writers use the locale's decimal comma."""
    with suppress(ValueError):
        return float(str(value).replace(",", "."))
    return 0


def convert_pixel_size(x: float, y: float, unit: str | None) -> float | None:
    """Return the size in nm of a pixel of `x` by `y` `unit`, or None unless it is square and of a plausible size."""
    size_nm = x * NM_PER_UNIT.get(unit or "", 0)
    return (
        round(size_nm, 3)
        if PIXEL_SIZE_RANGE_NM[0] <= size_nm <= PIXEL_SIZE_RANGE_NM[1] and abs(y / x - 1) < 0.005
        else None
    )


@contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Convert any exception but `MemoryError` and warnings to an `InputError` whose message starts with `path`."""
    try:
        yield
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise
    except MemoryError, Warning:
        raise
    except Exception as error:  # the format libraries raise many exception types on corrupt data
        advice = "pip install imagecodecs" if "imagecodecs" in str(error) else "check its format and integrity"
        if isinstance(error, OSError) and error.errno:
            advice = "check that its drive is connected, and that the file is readable and intact"
        raise InputError(f"{path} cannot be read ({getattr(error, 'strerror', None) or error}): {advice}") from error

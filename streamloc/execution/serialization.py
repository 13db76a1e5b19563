"""Serialization of tasks for Dask workers. The scheduler imports this module too, so keep its imports light."""

import pickle
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from streamloc.core.errors import StreamlocError


class SerializedValue:
    """A pickled value, which each worker unpickles once, on first use.

    Dask would otherwise traverse the value and deliver its arrays read-only, which makes numba recompile kernels.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[type[SerializedValue], tuple[bytes]]:
        return SerializedValue, (self.data,)

    def __sizeof__(self) -> int:
        return 2 * len(self.data)

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self.data)


def serialize_value(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


@cache
def get_installed_version() -> str:
    return version("streamloc")


def call_serialized_function(expected_version: str, *values: SerializedValue) -> Any:
    """Call `values[0]` with the other `values`. Raise `StreamlocError` unless `expected_version` is installed."""
    if get_installed_version() != expected_version:
        raise StreamlocError(
            f"a worker has streamloc {get_installed_version()}: install {expected_version} on every one"
        )
    function, *arguments = (serialized.value for serialized in values)
    return function(*arguments)

"""Convert NumPy columns to an Arrow record batch."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def encode_booleans(columns: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return `columns` with each boolean one viewed as uint8, since Arrow packs booleans into bits."""
    return {name: column.view(np.uint8) if column.dtype == bool else column for name, column in columns.items()}


def build_record_batch(columns: dict[str, NDArray[Any]]) -> Any:
    """Wrap numeric `columns`. Avoids `pa.record_batch`, whose first call imports pandas and would stall a live run."""
    return pa.RecordBatch.from_arrays(list(map(_to_arrow_array, columns.values())), list(columns))


def _to_arrow_array(column: NDArray[Any]) -> Any:
    if column.dtype.kind not in "iuf":
        raise TypeError(f"column dtype is {column.dtype}, but only integers and floats share Arrow's memory layout")
    values = pa.py_buffer(np.ascontiguousarray(column))
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, values])

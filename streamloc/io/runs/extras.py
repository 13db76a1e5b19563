"""Optional files that restore a closed run's dashboard view. The run is valid without them."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.io.movies import open_movie
from streamloc.io.output import create_file_atomically

ANALYSIS_FILE, FEEDBACK_FILE, WIDEFIELD_FILE = "analysis.json", "feedback.json", "widefield.npy"
WIDEFIELD_FIDUCIALS_FILE = "widefield.json"
FORMAT_VERSION = 1


def write_extra(run_directory: Path, name: str, content: dict[str, Any]) -> None:
    with create_file_atomically(run_directory / name, overwrite=True) as file:
        file.write(json.dumps({"format": FORMAT_VERSION, "crc32": _compute_checksum(content), **content}).encode())


def read_extra(run_directory: Path, name: str) -> dict[str, Any]:
    """Return the content of the JSON file `name`, or {} if it is missing, corrupt or of another format version."""
    try:
        content = dict(json.loads((run_directory / name).read_bytes()))
    except OSError, ValueError, TypeError, RecursionError:
        return {}
    version_and_checksum = content.pop("format", None), content.pop("crc32", None)
    return content if version_and_checksum == (FORMAT_VERSION, _compute_checksum(content)) else {}


def _compute_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def write_widefield(run_directory: Path, mean_adu: NDArray[np.float32], fiducials_nm: NDArray[np.float64]) -> None:
    """Store the mean frame, and the (x, y) rows of `fiducials_nm`, which its automatic contrast ignores."""
    write_extra(run_directory, WIDEFIELD_FIDUCIALS_FILE, {"fiducials_nm": fiducials_nm.tolist()})
    with create_file_atomically(run_directory / WIDEFIELD_FILE, overwrite=True) as file:
        np.save(file, mean_adu)


def read_widefield_fiducials(run_directory: Path) -> NDArray[np.float64] | None:
    positions = read_extra(run_directory, WIDEFIELD_FIDUCIALS_FILE).get("fiducials_nm")
    return None if positions is None else np.array(positions, float).reshape(-1, 2)


def read_widefield(run_directory: Path) -> NDArray[np.float32] | None:
    with suppress(InputError), open_movie(run_directory / WIDEFIELD_FILE) as image:
        return np.array(image.read(0, 1).pixels[0], np.float32)
    return None

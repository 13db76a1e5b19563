"""Provenance records of the movie and the PSF calibration that a result was computed from."""

import hashlib
import os
from pathlib import Path
from typing import Any

from streamloc.io.movies import MovieChoice
from streamloc.io.runs.info import PsfRecord
from streamloc.localization.strategies.depth.biplane import Registration
from streamloc.psf.calibration import read_psf


def decode_file_name(path: Path) -> str:
    """Return the name of `path`, with invalid Unicode replaced."""
    return os.fsencode(path.resolve().name).decode(errors="replace")


def describe_movie(path: Path, choice: MovieChoice) -> dict[str, Any]:
    """Return the file name and the non-default fields of `choice`."""
    return {
        "movie": decode_file_name(path),
        **choice.model_dump(exclude_defaults=True),
    }


def describe_psf(path: Path) -> PsfRecord:
    header = read_psf(path).header
    return PsfRecord(
        file=path.name,
        sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        model=header.model,
        pixel_size_nm=header.pixel_size_nm,
        z_range_nm=(round(header.z_range_nm[0], 1), round(header.z_range_nm[1], 1)),
        field=Registration.from_halves(header.halves, header.halves.shape).first_shape if header.halves else None,
    )

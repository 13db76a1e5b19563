"""The text tables of Zeiss Elyra (ZEN), Nikon N-STORM (NIS-Elements) and ONI (NimOS, CODI)."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from streamloc.io.tables.column_mapping import ColumnSource
from streamloc.io.tables.conventions import drop_generated_ids, shift_frames
from streamloc.io.tables.header import Header
from streamloc.io.tables.headings import parse_heading
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.mapped_text import normalize_heading, read_sources

TextReader = Callable[[Path, Header, float | None], TableContents]

# Column -> its headings, the preferred one first. A length without a unit is in nm.
_ELYRA_HEADINGS = {
    **{f"{axis}_nm": (f"Position {axis} [nm]",) for axis in "xyz"},
    "id": ("Index",),
    "frame": ("First Frame",),
    "photons": ("Number Photons",),
    "sigma_nm": ("PSF half width [nm]",),  # ZEN's precision is Thompson's formula with this as the standard deviation
    "precision_nm": ("Precision [nm]",),
    "z_precision_nm": ("Precision Z [nm]",),
    "detections": ("Number Frames",),
    "channel": ("Channel",),
}
_NSTORM_HEADINGS = {
    **{f"{axis}_nm": (f"{axis}wc", f"{axis}c", axis) for axis in "xyz"},  # w: warp corrected; c: drift corrected
    "frame": ("Frame",),
    "photons": ("Photons",),
    "sigma_nm": ("Width",),  # twice the standard deviation
    "precision_nm": ("Lateral Localization Accuracy",),
    "detections": ("Length",),
    "channel": ("Channel Name",),
}
_ONI_HEADINGS = {
    **{f"{axis}_nm": (f"{axis} (nm)",) for axis in "xyz"},
    **{f"{axis}_precision_nm": (f"{axis} precision (nm)",) for axis in "xyz"},
    "frame": ("Frame", "frameIndex"),
    "photons": ("Photons", "intensity (photons)"),
    "background": ("Background",),
    "sigma1_nm": ("sigmaX (nm)",),
    "sigma2_nm": ("sigmaY (nm)",),
    "precision_nm": ("localization precision (nm)",),
    "channel": ("Channel", "channelIndex"),
}
# A NUL, which a spreadsheet removes, and then the image's size and regions.
_ELYRA_FOOTER_PATTERN = re.compile(rb'[\r\n](\0[\s,;]{0,200})?"?VoxelSizeX|\n\0\s{0,9}\Z')
_MAX_FOOTER_BYTES = 1 << 20


def read_elyra(path: Path, header: Header, pixel_size_nm: float | None) -> TableContents:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MAX_FOOTER_BYTES, 0))
        tail = file.read()
    if footer := _ELYRA_FOOTER_PATTERN.search(tail):
        header = replace(header, footer_bytes=len(tail) - footer.start() - 1)
    contents, _ = read_sources(path, header, _select_sources(header, _ELYRA_HEADINGS), pixel_size_nm)
    drop_generated_ids(contents.columns)
    shift_frames(contents.columns, None)
    return contents


def read_nstorm(path: Path, header: Header, pixel_size_nm: float | None) -> TableContents:
    contents, channel_names = read_sources(path, header, _select_sources(header, _NSTORM_HEADINGS), pixel_size_nm)
    columns = contents.columns
    shift_frames(columns, None)
    if "sigma_nm" in columns:
        columns["sigma_nm"] /= 2
    if "Z Rejected" in channel_names and "z_nm" in columns:
        columns["z_nm"][columns["channel"] == channel_names.index("Z Rejected")] = np.nan
    return contents


def read_oni(path: Path, header: Header, pixel_size_nm: float | None) -> TableContents:
    contents, _ = read_sources(path, header, _select_sources(header, _ONI_HEADINGS), pixel_size_nm)
    columns = contents.columns
    names = {normalize_heading(name): name for name in columns}
    if pixel_size_nm is None and "x pix" in names:
        x_px = columns[names["x pix"]]
        sizes_nm = columns["x_nm"] / np.where(x_px > 1, x_px, np.nan)
        if len(sizes_nm := sizes_nm[(sizes_nm >= 5) & (sizes_nm <= 2000)]):
            contents.pixel_size_nm = round(float(np.median(sizes_nm)), 2)
    width_names = [names.get(normalize_heading(f"PSF Sigma {axis} (pix)"), "") for axis in "XY"]
    if contents.pixel_size_nm and all(width_names):
        columns["sigma1_nm"], columns["sigma2_nm"] = (
            columns.pop(name) * contents.pixel_size_nm for name in width_names
        )
    return contents


# The headings that identify each table.
_SIGNATURES: dict[tuple[str, ...], TextReader] = {
    ("Position X [nm]", "Position Y [nm]"): read_elyra,
    ("Channel Name", "Xc", "Yc"): read_nstorm,
    ("Channel", "Frame", "X (nm)", "Y (nm)", "Photons"): read_oni,
    ("channelIndex", "frameIndex", "x (nm)", "y (nm)"): read_oni,
}


def find_vendor_reader(headings: list[str]) -> TextReader | None:
    # Brackets count here: ONI's frames start at 0, and those of a table with "x [nm]" at 1.
    present = {"".join(heading.lower().split()) for heading in headings}
    for signature, reader in _SIGNATURES.items():
        if all(heading.lower().replace(" ", "") in present for heading in signature):
            return reader
    return None


def _select_sources(header: Header, headings: Mapping[str, tuple[str, ...]]) -> dict[str, ColumnSource]:
    present, sources = set(map(normalize_heading, header.names)), {}
    for name, candidates in headings.items():
        if heading := next((heading for heading in candidates if normalize_heading(heading) in present), None):
            sources[name] = ColumnSource(heading, parse_heading(heading)[1] or "nm")
    return sources

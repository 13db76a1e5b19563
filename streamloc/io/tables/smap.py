"""SMAP's `_sml.mat`. Lengths are in nm from the chip's corner, and pixels and frames count from 1."""

from pathlib import Path

import numpy as np

from streamloc.core.errors import InputError
from streamloc.io.tables.conventions import parse_pixel_sizes, shift_frames, shift_origin, split_smap_widths
from streamloc.io.tables.extra_columns import add_extra_column, narrow_to_integers
from streamloc.io.tables.headings import SMAP_FIRST_CENTRE_PX, SMAP_HEADINGS
from streamloc.io.tables.info import TableContents
from streamloc.io.tables.matlab import read_structs


def read_smap(path: Path, pixel_size_nm: float | None) -> TableContents:
    fields, file_info, picasso_info = read_structs(path, "saveloc", ("loc", "file.info", "info"))
    if (x_nm := fields.get("xnm")) is None or fields.get("ynm") is None:
        raise InputError("it has no saveloc.loc with xnm and ynm: save the localizations with SMAP, as one _sml.mat")
    contents = TableContents({})
    for name, heading in SMAP_HEADINGS.items():
        if (column := fields.get(heading)) is not None and (len(column) or name in ("x_nm", "y_nm")):
            if len(column) != len(x_nm):
                raise InputError(f"its {heading} has {len(column):,} rows, but xnm has {len(x_nm):,}: save it again")
            contents.columns[name] = column.astype(float)
    for name, column in fields.items():
        if name in SMAP_HEADINGS.values() and column is not None:
            continue
        if column is None or len(column) == len(x_nm):
            add_extra_column(contents, name, None if column is None else narrow_to_integers(column.astype(float)))
        elif len(column):
            contents.warning_messages.append(f'"{name}" does not have one value per row, and is left out')
    shift_frames(contents.columns, 1)
    split_smap_widths(contents.columns)
    info = file_info or picasso_info
    recorded_sizes_nm = parse_pixel_sizes(info.get("cam_pixelsize_um"), 1000)
    sizes_nm = (pixel_size_nm, pixel_size_nm) if pixel_size_nm else recorded_sizes_nm
    # Picasso exports this format with its own origin, and without saveloc.file.
    shift_origin(contents, 0 if picasso_info and not file_info else SMAP_FIRST_CENTRE_PX, "SMAP", sizes_nm)
    if sizes_nm and (roi := info.get("roi")) is not None and len(roi) == 4 and (np.abs(roi) < 1e6).all():
        for name, start_px, size_nm in zip(("x_nm", "y_nm"), roi[:2], recorded_sizes_nm or sizes_nm, strict=True):
            contents.columns[name] -= float(start_px) * size_nm
        contents.shape = int(roi[3]), int(roi[2])
    return contents

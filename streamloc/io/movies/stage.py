"""Read the focus position of each slice of a z-stack, from OME, Micro-Manager, ImageJ or nd2 metadata."""

from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from tifffile import TiffFile

from streamloc.io.movies import TIFF_SUFFIXES
from streamloc.io.movies.axes import is_z_step
from streamloc.io.movies.tiff import get_micro_manager_summary
from streamloc.io.reading import NM_PER_UNIT, parse_size, translate_read_errors


def read_stage_positions(path: Path, slice_count: int) -> list[float] | None:
    """Return the position in nm of each slice, relative to the first, or None if `path` does not record it."""
    step_nm = 0.0
    with translate_read_errors(path):
        if path.suffix.lower() == ".nd2":
            step_nm = _read_nd2_step(path)
        elif path.suffix.lower() in TIFF_SUFFIXES:
            with TiffFile(path) as tiff:
                pixels = ElementTree.fromstring(tiff.ome_metadata or "<OME/>").find("{*}Image/{*}Pixels")
                if pixels is not None and (positions_nm := _read_ome_positions(pixels, slice_count)):
                    return positions_nm
                step_nm = _read_tiff_step(tiff, pixels)
    return [index * step_nm for index in range(slice_count)] if step_nm else None


def _read_ome_positions(pixels: ElementTree.Element, slice_count: int) -> list[float] | None:
    """Return the median over each slice's planes, unless a slice has none or the positions are all equal."""
    positions_by_slice: dict[str | None, list[float]] = {str(index): [] for index in range(slice_count)}
    for plane in pixels.iterfind("{*}Plane[@PositionZ]"):
        # Writers that give no unit, or "reference frame", use micrometres.
        unit_nm = NM_PER_UNIT.get(plane.get("PositionZUnit", ""), 1e3)
        positions_by_slice.get(plane.get("TheZ"), []).append(parse_size(plane.get("PositionZ")) * unit_nm)
    if not all(positions_by_slice.values()):
        return None
    positions_nm = list(map(median, positions_by_slice.values()))
    return [position - positions_nm[0] for position in positions_nm] if len(set(positions_nm)) > 1 else None


def _read_tiff_step(tiff: TiffFile, ome_pixels: ElementTree.Element | None) -> float:
    if step_um := parse_size(get_micro_manager_summary(tiff).get("z-step_um")):
        return 1e3 * step_um
    if ome_pixels is not None:
        step, unit = parse_size(ome_pixels.get("PhysicalSizeZ")), ome_pixels.get("PhysicalSizeZUnit", "µm")
    else:
        metadata = tiff.imagej_metadata or {}
        step, unit = parse_size(metadata.get("spacing")), metadata.get("zunit", metadata.get("unit", ""))
    return step * NM_PER_UNIT.get(unit, 0) if is_z_step(step) else 0


def _read_nd2_step(path: Path) -> float:
    import nd2

    with nd2.ND2File(path) as file:
        return next((1e3 * loop.parameters.stepUm for loop in file.experiment if loop.type == "ZStackLoop"), 0.0)

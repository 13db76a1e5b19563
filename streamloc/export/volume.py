"""Export the slices of a stepped z-stack as one volume."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import Field

from streamloc.analysis.drift.tracker import estimate_drift
from streamloc.analysis.fiducials import mark_fiducials
from streamloc.analysis.tables import split_by_frame
from streamloc.analysis.volume import join_slices
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.core.model import Model
from streamloc.export.drift_files import BEADS_SUFFIX, DRIFT_SUFFIX
from streamloc.export.exporter import ExportResult, export_localizations
from streamloc.export.options import ExportOptions
from streamloc.io.movies import MovieChoice
from streamloc.io.movies.stage import read_stage_positions
from streamloc.io.tables import TableInfo
from streamloc.psf.calibration import read_psf

MIN_STEP_NM = 10.0


class VolumeOptions(Model):
    join_slices: bool = Field(default=False, description="Localize every z slice in 3D, and join them into one volume")
    z_step_nm: float | None = Field(
        default=None,
        ge=-1e5,
        le=1e5,
        description="Focus travel between joined slices, instead of the recorded positions",
    )

    def check_compatibility(
        self, psf: str | Path | None, choice: MovieChoice, options: ExportOptions, outputs: Sequence[str]
    ) -> None:
        """Raise `InputError` if these options contradict the others."""
        if self.z_step_nm is not None and not self.join_slices:
            raise InputError("--z-step applies only to --join-slices: pass both or neither")
        if self.z_step_nm is not None and abs(self.z_step_nm) < MIN_STEP_NM:
            raise InputError(f"--z-step is in nm, and {self.z_step_nm:g} is too small: it is typically 200 to 1000")
        if not self.join_slices:
            return
        if not psf or choice.slice is not None:
            raise InputError("--join-slices localizes every slice in 3D: pass --psf, and omit --slice")
        if options.drift_curve or any(output.lower().endswith((DRIFT_SUFFIX, BEADS_SUFFIX)) for output in outputs):
            raise InputError("each slice has its own drift curve and bead tracks: pass --slice N, not --join-slices")

    def resolve_positions(self, path: Path, slice_count: int) -> list[float]:
        """Return the focus position in nm of each slice of the movie `path`."""
        if self.z_step_nm is not None:
            return [index * self.z_step_nm for index in range(slice_count)]
        if not (positions_nm := read_stage_positions(path, slice_count)):
            raise InputError(f"{path} records no stage positions: pass --z-step, the focus travel between slices in nm")
        return positions_nm


def export_volume(
    slices: Iterable[Iterable[Localizations]], info: TableInfo, outputs: Sequence[Path], options: ExportOptions
) -> tuple[ExportResult, str]:
    """Join the raw batches of `slices` at the positions `info.source["stage_nm"]`, and write `outputs`.

    Return the result, and a description of the drift. Drift and fiducials are found in each slice separately, since
    an estimate from all slices would take the stage's steps for drift.
    """
    tables, descriptions = [], []
    for index, batches in enumerate(slices):
        table = mark_fiducials(Localizations.concatenate(batches))
        if options.drift:
            table = (drift := estimate_drift(table, options.drift_source)).apply(table)
            descriptions.append(f"slice {index}: {drift}")
            if drift.lost:
                warnings.warn(f"drift of {descriptions[-1]}", stacklevel=2)
        tables.append(table)
    focal_shift = read_psf(info.settings["psf"]).header.about.get("settings", {}).get("focal_shift", 1.0)
    volume, drift_text = join_slices(tables, info.source["stage_nm"], focal_shift=focal_shift), "; ".join(descriptions)
    fiducial_text = f"{volume.is_fiducial.sum():,} rows {'removed' if options.remove_fiducials else 'marked'}"
    info = info.model_copy(update={"drift": drift_text or info.drift, "fiducials": fiducial_text})
    batches = split_by_frame(volume) if len(volume) else [volume]
    options = options.model_copy(update={"drift": False})
    return export_localizations(batches, info, outputs, options, has_final_marks=True), drift_text

"""The result of a PSF calibration, with its quality figures."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from streamloc.calibration.psf.bead_screening import Bead, format_rejection_counts
from streamloc.calibration.psf.measuring import PsfMeasurement
from streamloc.calibration.psf.settings import PsfSettings
from streamloc.calibration.psf.shapes import ShapeCurves
from streamloc.calibration.psf.stack import Floats
from streamloc.io.output import create_files_atomically
from streamloc.psf.calibration import PsfCalibration, write_psf


def get_output_paths(path: str | PathLike[str]) -> list[Path]:
    """Return the paths of the calibration file and its plot."""
    return [Path(path), Path(f"{Path(path)}.png")]


@dataclass(frozen=True, eq=False)
class PsfReport:
    calibration: PsfCalibration
    precision: Floats  # per plane: x, y and z in nm, and a dipole's direction in degrees
    settings: PsfSettings
    measurement: PsfMeasurement | None
    shape_curves: ShapeCurves | None
    model_summary: dict[str, str]  # summary lines that depend on the model

    @property
    def beads(self) -> list[Bead]:
        return self.measurement.beads if self.measurement else []

    def build_summary(self) -> dict[str, str]:
        header, lines = self.calibration.header, {}
        if self.measurement:
            used_count, rejections = sum(not bead.rejection for bead in self.beads), format_rejection_counts(self.beads)
            lines["Beads"] = f"{used_count} of {len(self.beads)} used" + (f" ({rejections})" if rejections else "")
            if self.measurement.bleached_fraction:
                lines["Bleaching"] = f"{self.measurement.bleached_fraction:.0%} over the stack, corrected"
        low, high = header.z_range_nm
        z_nm = np.linspace(low, high, 99)
        x, y, z, *angle = (np.interp(z_nm, self.calibration.z_nm, column) for column in self.precision.T)
        medians = f"x {np.median(x):.1f} nm, y {np.median(y):.1f} nm, z {np.median(z):.0f} nm"
        return (
            lines
            | self.model_summary
            | {
                "Usable z": f"{low:z.0f} to {high:z.0f} nm",
                "Precision": f"{medians} (from {z.min():.0f} to {z.max():.0f})"
                + "".join(f", direction {np.median(column):.1f}°" for column in angle)
                + f", for {self.settings.photons:g} photons on {self.settings.background:g} a pixel",
            }
        )

    def __str__(self) -> str:
        return "\n".join(f"{label + ':':13}{value}" for label, value in self.build_summary().items())

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the calibration to `path`, for `psf=` and `--psf`, and its plot to `path` with .png appended."""
        from streamloc.calibration.psf.plot import plot_psf  # matplotlib is slow to load

        with create_files_atomically(get_output_paths(path), overwrite=overwrite) as (file, plot_file):
            write_psf(file, self.calibration)
            plot_psf(
                plot_file,
                Path(path).name,
                self.calibration,
                summary=self.build_summary(),
                precision=self.precision,
                measurement=self.measurement,
                shape_curves=self.shape_curves,
            )

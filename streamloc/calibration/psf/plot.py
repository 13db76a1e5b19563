"""Plot a PSF calibration."""

from textwrap import fill
from typing import Any, BinaryIO

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from streamloc.calibration.psf.bead_screening import Bead, BeadRejection, select_valid_beads
from streamloc.calibration.psf.dipoles import render_dipole
from streamloc.calibration.psf.measuring import PsfMeasurement
from streamloc.calibration.psf.precision import Z_PRECISION_LIMIT_NM
from streamloc.calibration.psf.shapes import ShapeCurves
from streamloc.calibration.psf.stack import Floats, Images
from streamloc.psf.calibration import PsfCalibration

PLOTTED_PLANE_COUNT = 9
ACCEPTED_COLOUR = "#00c060"
REJECTION_COLOURS = dict(zip(BeadRejection, ("C7", "C9", "C3", "C5", "C0", "C1", "C6", "C8", "C4", "C2"), strict=True))


def plot_psf(
    file: BinaryIO,
    name: str,
    calibration: PsfCalibration,
    *,
    summary: dict[str, str],
    precision: Floats,
    measurement: PsfMeasurement | None,
    shape_curves: ShapeCurves | None,
) -> None:
    """Write a PNG of the beads, axial projections, curves along z and sample planes to `file`."""
    header, rows = calibration.header, _build_image_rows(calibration)
    figure = Figure((14, 7.4 + 1.35 * len(rows)), layout="constrained")
    lines = [fill(f"{label}: {value}", 170) for label, value in summary.items()]
    figure.suptitle("\n".join([f"{name} ({header.model})", *lines]), x=0.01, ha="left", size=11, parse_math=False)
    subfigures: Any = figure.subfigures(2, 1, height_ratios=(6, 0.3 + 1.35 * len(rows)))
    top, bottom = subfigures
    if measurement:
        left, top = top.subfigures(1, 2, width_ratios=(1, 1.7))
        _plot_beads(left, measurement)
    curve_panels = np.repeat(["curves", "precision", "errors"], 2) if shape_curves else ["precision"] * 6
    panels = top.subplot_mosaic(list(zip("xxxyyy", curve_panels, strict=True)), sharex=True)
    for axis in "xy":
        _plot_axial_projection(panels[axis], calibration, next(iter(rows.values())), axis)
    _plot_curves(panels, calibration, precision, shape_curves, measurement.beads if measurement else [])
    _plot_planes(bottom, calibration, rows)
    figure.savefig(file, format="png", dpi=100)


def _build_image_rows(calibration: PsfCalibration) -> dict[str, Images]:
    images, model = calibration.images, calibration.header.model
    if model == "dipole":
        dipoles = {f"{polar}° from z": np.sin(np.radians([polar, 0, 90 - polar])) for polar in (45, 90, 0)}
        return {label: render_dipole(images, dipole)[0] for label, dipole in dipoles.items()}
    return dict(zip(("first half", "second half") if model == "biplane" else ("",), images, strict=True))


def _plot_beads(figure: Any, measurement: PsfMeasurement) -> None:
    means = [field.mean_image for field in measurement.detections if field.mean_image is not None]
    column_count = min(len(means), 2)
    markers = {}
    for index, field in enumerate(means):
        axes = figure.add_subplot(-(-len(means) // column_count), column_count, index + 1)
        axes.imshow(field, cmap="gray", norm=PowerNorm(0.5, *np.quantile(field, (0.05, 0.999)).tolist()))
        axes.set_title("Beads" if column_count == 1 else f"Stack {index + 1}", size=10)
        for rejection in None, *BeadRejection:
            if positions := [
                bead.xy for bead in measurement.beads if (bead.stack_index, bead.rejection) == (index, rejection)
            ]:
                colour, marker = (REJECTION_COLOURS[rejection], "s") if rejection else (ACCEPTED_COLOUR, "o")
                markers[str(rejection or "used")] = axes.scatter(
                    *np.concatenate(positions).T,
                    s=220 / column_count,
                    marker=marker,
                    facecolors="none",
                    edgecolors=colour,
                )
    figure.legend(markers.values(), markers, loc="outside lower center", ncols=2, frameon=False, markerscale=0.7)


def _plot_axial_projection(axes: Any, calibration: PsfCalibration, planes: Images, axis: str) -> None:
    header, z_nm = calibration.header, calibration.z_nm
    half_width_nm, half_step_nm = planes.shape[-1] * header.pixel_size_nm / 2, header.z_step_nm / 2
    extent = z_nm[0] - half_step_nm, z_nm[-1] + half_step_nm, half_width_nm, -half_width_nm
    axes.imshow(planes.max(axis=1 + (axis == "y")).T, cmap="magma", norm=PowerNorm(0.6), extent=extent, aspect="auto")
    axes.set(ylabel=f"{axis} (nm)", xlabel="z (nm)" if axis == "y" else None)
    axes.locator_params(nbins=6)
    for end in header.z_range_nm:
        axes.axvline(end, color=ACCEPTED_COLOUR, linestyle="--", linewidth=1)


def _plot_curves(
    panels: dict[str, Any],
    calibration: PsfCalibration,
    precision: Floats,
    shape_curves: ShapeCurves | None,
    beads: list[Bead],
) -> None:
    curves = {"precision": dict(zip(("x", "y", "z", "direction (°)"), precision.T, strict=False))}
    panels["precision"].set_ylabel("Best precision (nm)")
    panels.get("errors", panels["precision"]).set_xlabel("z (nm)")
    panels["precision"].set_ylim(0, min(1.3 * precision.max(), 1.4 * Z_PRECISION_LIMIT_NM))
    if shape_curves:
        curves["curves"] = shape_curves.curves
        panels["curves"].set_ylabel(shape_curves.title)
        panels["curves"].margins(y=0.25)
        for bead in select_valid_beads(beads):
            panels["errors"].plot(*bead.z_errors.T, color="C0", linewidth=0.7, alpha=0.6)
        panels["errors"].set(ylabel="Each bead's z error (nm)", ylim=(-60, 60), xlim=calibration.z_nm[[0, -1]])
        panels["errors"].grid(alpha=0.3)
    for panel, lines in curves.items():
        for label, line in lines.items():
            panels[panel].plot(calibration.z_nm, line, label=label)
        panels[panel].axvspan(*calibration.header.z_range_nm, color=ACCEPTED_COLOUR, alpha=0.1, label="usable")
        panels[panel].legend(loc="upper center", ncols=len(lines) + 1, fontsize=9, columnspacing=1, handlelength=1.2)
        panels[panel].grid(alpha=0.3)


def _plot_planes(figure: Any, calibration: PsfCalibration, rows: dict[str, Images]) -> None:
    z_nm = calibration.z_nm
    indices = [abs(z_nm - z).argmin() for z in np.linspace(*calibration.header.z_range_nm, PLOTTED_PLANE_COUNT)]
    grid = figure.subplots(len(rows), PLOTTED_PLANE_COUNT, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (label, planes) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, plane in zip(row, indices, strict=True):
            axes.imshow(planes[plane], cmap="magma", norm=PowerNorm(0.6))
    for axes, plane in zip(grid[0], indices, strict=True):
        axes.set_title(f"{z_nm[plane]:z.0f} nm", size=10)

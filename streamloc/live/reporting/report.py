"""A run's report: one self-contained HTML file, with no scripts or external resources."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from html import escape

import numpy as np

from streamloc.analysis import Drift
from streamloc.core.evidence import NOT_ENOUGH_DATA
from streamloc.core.localizations import Localizations
from streamloc.io.runs.completeness import CompletenessCheck
from streamloc.live.monitoring.history import CHART_POINTS
from streamloc.live.monitoring.reports import Report
from streamloc.live.reporting.methods import build_methods_paragraph, format_precision, format_resolution
from streamloc.live.runs.run import Run
from streamloc.render.colours import render_colour
from streamloc.render.image import choose_image_grid
from streamloc.render.palettes import ColourOptions
from streamloc.render.plot import render_line_plot
from streamloc.render.scale_bar import choose_bar_length_nm
from streamloc.render.view_options import CODE_COUNT, SCALES, ViewOptions
from streamloc.render.z_distribution import ZDistribution

MAX_IMAGE_SIZE_PX = 2048
COLUMN_LABELS = {
    "photons": "Photons",
    "background": "Background, photons per pixel",
    "sigma_nm": "PSF width σ, nm",
    "precision_nm": "Lateral precision, nm",
    "z_precision_nm": "Axial precision, nm",
}
STYLESHEET = """
body{font:15px/1.5 system-ui,sans-serif;color:#1b1b1b;background:#fff;max-width:60rem;margin:2rem auto;padding:0 1rem}
h1{margin:0;overflow-wrap:anywhere}h2{font-size:1.1rem;margin:2rem 0 .5rem;border-bottom:1px solid #ccc}
figure{position:relative;margin:1rem auto}img{display:block;width:100%}
figcaption{position:absolute;right:3%;top:2%;color:#fff;text-align:center;border-bottom:4px solid #fff}
.plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(17rem,1fr));gap:1rem}
th{text-align:left;font-weight:400;color:#555;padding-right:2rem;vertical-align:top}td{overflow-wrap:anywhere}
"""


def build_report(
    run: Run,
    view_options: ViewOptions,
    drift: Drift,
    tables: Iterable[Localizations],
    check: CompletenessCheck,
    colours: ColourOptions,
) -> str:
    """Return the HTML of `run`'s report. `tables` are the rows to show, with `view_options` and `drift` applied.

    `check` counts the batches that `tables` are read from.
    """
    info, row_count, z_distribution = run.info, 0, ZDistribution()
    counts = np.zeros((len(SCALES), CODE_COUNT), np.int64)

    def iter_and_count_tables() -> Iterator[Localizations]:
        """Yield `tables` unchanged, and accumulate their row count and histograms in the same pass."""
        nonlocal row_count, z_distribution
        for table in tables:
            row_count, z_distribution = row_count + len(table), z_distribution.merge_table(table)
            for row, (name, scale) in zip(counts, SCALES.items(), strict=True):
                row += np.bincount(scale.encode(table[name]), minlength=CODE_COUNT) if name in table else 0
            yield table

    height_nm, width_nm = (size_px * info.camera.pixel_size_nm for size_px in info.field_shape)
    pixel_nm, shape = choose_image_grid(width_nm, height_nm, max_size=MAX_IMAGE_SIZE_PX)
    image = render_colour(iter_and_count_tables(), pixel_nm, shape, colours).image
    image.save(png := io.BytesIO(), "PNG", compress_level=3)
    histograms = [
        _plot_histogram(COLUMN_LABELS[name], SCALES[name].build_histogram(row), log=True)
        for name, row in zip(SCALES, counts, strict=True)
    ]
    histograms.append(_plot_histogram("z, nm", z_distribution.build_histogram(), log=False))
    if info.state != "running":
        run.analysis_worker.done.wait()
    analysis, summary, name = run.get_analysis(), run.get_summary(), escape(info.name or run.directory.name)
    bar_nm = choose_bar_length_nm(width_nm)
    findings = [
        f"<li>{escape(finding['message'])} (frames {finding['first_frame']:,} to {finding['last_frame']:,}). "
        f"{escape(finding['action'])}.</li>"
        for finding in analysis["findings"]
    ]
    changes = {f"From frame {change.frame:,}": _format_fields(change.settings) for change in info.changes}
    recorded_settings = {
        "Camera": _format_fields(info.camera.model_dump()),
        "Analysis": _format_fields(info.settings),
        **changes,
    }
    recorded_settings["PSF calibration"] = _format_fields(info.psf.model_dump(exclude_none=True) if info.psf else {})
    settings = ({} if info.kind == "table" else recorded_settings) | {
        "Source": _format_fields(info.source),
        "Run": run.directory.name,
    }
    drift_text = str(drift) if view_options.drift else "not corrected"
    if not analysis["final"] and analysis["status"]["drift"] == NOT_ENOUGH_DATA:
        drift_text = NOT_ENOUGH_DATA
    results = _format_results(summary, analysis, row_count, drift_text)
    methods = build_methods_paragraph(info, run.get_snapshot().frames_analyzed, view_options, drift, analysis, pixel_nm)
    history_plots = _iter_history_plots(run.get_history(CHART_POINTS), has_z=bool(z_distribution.row_count))
    return f"""<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{name}</title><style>{STYLESHEET}</style>
<h1>{name}</h1><p>{info.started:%Y-%m-%d %H:%M %z} · {info.state}{escape(f": {info.error}" if info.error else "")}</p>
{"".join(f"<p><strong>Warning: {escape(warning)}.</strong></p>" for warning in check.list_warnings())}
{_render_html_table(results)}
<figure style="max-width:{min(60, 50 * shape[1] / shape[0]):.1f}rem">
<img alt="Reconstruction" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">
<figcaption style="width:{100 * bar_nm / (shape[1] * pixel_nm):.3f}%">{bar_nm / 1000:g}&nbsp;µm</figcaption></figure>
{f"<h2>Findings</h2><ul>{''.join(findings)}</ul>" if findings else ""}
<h2>Methods</h2><p>{escape(methods)}</p>
<h2>Drift, precision and resolution</h2><div class="plots">{"".join(_iter_quality_plots(analysis, drift))}</div>
<h2>Over the run</h2><div class="plots">{"".join(history_plots)}</div>
<h2>The localizations shown</h2><div class="plots">{"".join(histograms)}</div>
<h2>Settings</h2>{_render_html_table(settings)}</html>"""


def _format_results(summary: Report, analysis: Report, row_count: int, drift: str) -> dict[str, str]:
    nena, frc, blinks = analysis["nena"], analysis["frc"] or {}, analysis["blinks"]
    out_of_range_count = summary["rejected"]["out_of_range"]
    spot_count = summary["localizations"] + sum(summary["rejected"].values())
    out_of_range_text = f"{out_of_range_count:,} spots, {out_of_range_count / max(spot_count, 1):.1%}"
    resolution_label = "Lateral resolution (FRC)" if "z_nm" in summary["columns"] else "Resolution (FRC)"
    return {
        "Frames": f"{summary['frames_analyzed']:,} analyzed, {summary['frames_dropped']:,} dropped",
        "Localizations": f"{summary['localizations']:,}"
        + f"; {row_count:,} rows shown" * (row_count != summary["localizations"]),
        "Out of the z range": out_of_range_text if out_of_range_count or summary["psf"] else "",
        "Blinks": f"{blinks['count']:,}, with a mean on-time of {blinks['detections']:.1f} frames" if blinks else "",
        "Localization precision (NeNA)": format_precision(nena) if nena else NOT_ENOUGH_DATA,
        resolution_label: format_resolution(frc) if frc.get("resolution_nm") else NOT_ENOUGH_DATA,
        "Drift": drift,
    }


def _iter_quality_plots(analysis: Report, drift: Drift) -> Iterator[str]:
    yield render_line_plot(
        "Drift, nm", "frame", drift.frames.tolist(), dict(zip("xyz", drift.shifts_nm.T.tolist(), strict=False))
    )
    if nena := analysis["nena"]:
        lines = {"pairs": nena["curve"]["counts"], "fit": nena["curve"]["fit"]}
        yield render_line_plot("NeNA", "distance / fitted precision", nena["curve"]["distance"], lines)
    if frc := analysis["frc"]:
        curve, resolution_history = frc["curve"], frc["course"]
        threshold = [frc["threshold"]] * len(curve["smoothed"])
        lines = {"rings": curve["correlation"], "smoothed": curve["smoothed"], "1/7": threshold}
        yield render_line_plot("FRC", "spatial frequency, 1/µm", curve["frequency_per_um"], lines)
        yield render_line_plot(
            "Resolution, nm", "frame", resolution_history["frame"], {"": resolution_history["resolution_nm"]}
        )


def _iter_history_plots(history: dict[str, list[float]], has_z: bool) -> Iterator[str]:
    labels = {"density_per_um2": "Spots per µm² and frame", **COLUMN_LABELS, "z_nm": "Mean raw z, nm"}
    for name, label in labels.items():
        if has_z or not name.startswith("z_"):
            yield render_line_plot(label, "frame", history["frame"], {"": history[name]})
    if any(history["level"]):
        yield render_line_plot("Laser level", "seconds", history["feedback_time_s"], {"": history["level"]})


def _plot_histogram(title: str, histogram: dict[str, list[float]], log: bool) -> str:
    steps = np.repeat(histogram["edges"], 2)[1:-1].tolist(), np.repeat(histogram["counts"], 2).tolist()
    return render_line_plot(title, "", steps[0], {"": steps[1]}, log=log)


def _format_fields(fields: Mapping[str, object]) -> str:
    return ", ".join(f"{name}: {'automatic' if value is None else value}" for name, value in fields.items())


def _render_html_table(rows: Mapping[str, str]) -> str:
    cells = (f"<tr><th>{escape(name)}<td>{escape(text)}" for name, text in rows.items() if text)
    return f"<table>{''.join(cells)}</table>"

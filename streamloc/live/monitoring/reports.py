"""Convert analysis results to JSON-serializable reports, for the API and the run's directory."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis import Drift, DriftSource, Frc, HealthMonitor, Nena
from streamloc.analysis.forecast import Forecast
from streamloc.analysis.resolution import THRESHOLD
from streamloc.analysis.tables import AXES
from streamloc.core.evidence import MEASURED, NOT_ENOUGH_DATA
from streamloc.core.localizations import Localizations

Report = dict[str, Any]

CURVE_KEYS = ("curve", "course")


def build_drift_report(drift: Drift, requested_source: DriftSource, refined: bool) -> Report:
    status = (
        f"none that is significant so far, to within {drift.error_nm:.1f} nm" if drift.error_nm else NOT_ENOUGH_DATA
    )
    return {
        "text": str(drift) if refined or drift.applied else status,
        "applied": drift.applied,
        "refined": refined,
        "error_nm": drift.error_nm and float(drift.error_nm),
        "z_error_nm": drift.z_error_nm and float(drift.z_error_nm),
        "complete": drift.is_complete,
        "requested_source": requested_source,
        "source": None if drift.error_nm is None else drift.source,
        "z_source": None if drift.z_error_nm is None else drift.z_source,
        "disagreement_nm": drift.disagreement_nm,
        "z_disagreement_nm": drift.z_disagreement_nm,
        "largest_nm": float(np.linalg.norm(drift.shifts_nm, axis=1).max()),
        "beads": drift.beads,
        "jumps": np.array(drift.jumps).tolist(),
        "lost": np.array(drift.lost).tolist(),
        "curve": dict(zip(("frame", *AXES), np.c_[drift.frames, drift.shifts_nm].T.tolist(), strict=False)),
    }


def parse_drift_report(report: Report) -> Drift:
    curve, lost = report["curve"], tuple((first, last) for first, last in report["lost"])
    frames, *shifts = (np.array(curve[name], float) for name in ("frame", *AXES) if name in curve)
    jumps = tuple(report["jumps"])
    # A source is null where the drift was not measured, and a report of an earlier version has none.
    uses_beads = report.get("requested_source") == "fiducials" or ("source" not in report and report["beads"])
    default_source = "fiducials" if uses_beads else "image"
    sources: Report = {name: report.get(name) or default_source for name in ("source", "z_source")}
    disagreements: Report = {name: report.get(name) for name in ("disagreement_nm", "z_disagreement_nm")}
    return Drift(
        frames,
        np.column_stack(shifts),
        report["error_nm"],
        report["beads"],
        jumps,
        lost,
        report["z_error_nm"],
        **sources,
        **disagreements,
    )


def build_nena_report(nena: Nena | None) -> Report | None:
    if nena is None:
        return None
    curve = {name: getattr(nena, name).round(3).tolist() for name in ("distance", "counts", "fit")}
    fields = (
        "precision_nm",
        "precision_range_nm",
        "ratio",
        "z_precision_nm",
        "z_precision_range_nm",
        "z_ratio",
        "pairs",
    )
    return {name: getattr(nena, name) for name in fields} | {"curve": curve}


def build_frc_report(frc: Frc, limit_nm: float, forecasts: list[Forecast]) -> Report:
    resolution = frc.resolution_nm
    in_plot_range = frc.frequency <= 3 / (resolution or 60)
    curve = {"frequency_per_um": 1000 * frc.frequency, "correlation": frc.curve, "smoothed": frc.smoothed}
    return {
        "resolution_nm": resolution,
        "resolution_range_nm": frc.resolution_range_nm,
        "limit_nm": limit_nm,
        "blinks": frc.blinks,
        "threshold": THRESHOLD,
        "forecast": [asdict(forecast) for forecast in forecasts],
        "curve": {name: values[in_plot_range].round(4).tolist() for name, values in curve.items()},
        "course": {
            name: [row[index] for row in frc.course] for index, name in enumerate(("frame", "blinks", "resolution_nm"))
        },
    }


def compute_blink_sums(table: Localizations) -> NDArray[np.float64]:
    return np.array([len(table), table["detections"].sum(), table["photons"].sum(dtype=float)])


def build_blink_report(sums: NDArray[np.float64]) -> Report | None:
    count, detections, photons = sums.tolist()
    mean_photons = photons / count if count and np.isfinite(photons) else None
    return {"count": int(count), "detections": detections / count, "photons": mean_photons} if count else None


def build_finding_reports(health: HealthMonitor, live: bool) -> list[Report]:
    """Return the findings. A `live` run has none before its first complete block, which avoids false positives."""
    current_kinds = {finding.kind for finding in health.current()}
    findings = health.overall() if health.has_complete_block or not live else []
    return [asdict(finding) | {"current": finding.kind in current_kinds} for finding in findings]


def add_current_status(report: Report, is_behind: bool) -> Report:
    """Return `report` with the `status` of each measurement. `falling_behind` stays current only if `is_behind`."""
    frc = report["frc"] or {}
    values = {
        "drift": report["drift"]["error_nm"] is not None or report["drift"]["applied"],
        "nena": report["nena"],
        "frc": frc.get("resolution_nm"),
        "forecast": frc.get("forecast"),
    }
    # A finding is evaluated per block of frames, and no block completes once the frames have stopped.
    findings = [
        finding | {"current": is_behind} if finding["kind"] == "falling_behind" else finding
        for finding in report["findings"]
    ]
    status = {name: MEASURED if value else NOT_ENOUGH_DATA for name, value in values.items()}
    return report | {"findings": findings, "status": status}


def strip_curves(report: Report) -> Report:
    """Return a copy of `report` without the `CURVE_KEYS` of its sections."""
    return {
        name: {key: value for key, value in section.items() if key not in CURVE_KEYS}
        if isinstance(section, dict)
        else section
        for name, section in report.items()
    }

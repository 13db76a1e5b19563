"""The report's methods paragraph, which describes a run's analysis as a paper would."""

import math
from typing import Any

from streamloc.analysis import Drift
from streamloc.core.evidence import format_length
from streamloc.estimators import METHODS
from streamloc.io.runs.info import PsfRecord, RunInfo
from streamloc.live.monitoring.reports import Report
from streamloc.psf.shapes import SHAPES
from streamloc.render.view_options import ViewOptions

OVERLAP_SENTENCES = {
    "fit": "Overlapping spots were fitted jointly",
    "reject": "Overlapping spots were rejected by their ellipticity",
    "keep": "Overlapping spots were kept as single molecules",
}
REJECTION_SENTENCES = {
    "min_p_value": "Spots whose deviance from the model had a p-value under {:g} were rejected",
    "min_photons": "Spots of fewer than {:g} photons were rejected",
    "max_photons": "Spots of more than {:g} photons were rejected",
}
FILTER_LABELS = {
    "photons": ("a brightness", "photons"),
    "background": ("a background", "photons per pixel"),
    "sigma_nm": ("a width", "nm"),
    "precision_nm": ("a precision", "nm"),
    "z_precision_nm": ("a precision in z", "nm"),
    "z_nm": ("a z", "nm"),
}
PSF_MODEL_DESCRIPTIONS = {
    "astigmatic": "an elliptical Gaussian whose widths follow z",
    "spline": "a cubic spline of the measured PSF",
    "biplane": "a cubic spline of the measured PSF to both focal planes at once",
    "double-helix": "a cubic spline of the measured double-helix PSF",
    "dipole": "a vectorial model of a fixed dipole",
}


def build_methods_paragraph(
    info: RunInfo, frame_count: int, view_options: ViewOptions, drift: Drift, analysis: Report, pixel_nm: float
) -> str:
    if info.kind == "table":
        sentences = [f"Localizations were read from {info.name} into streamloc {info.streamloc}"]
    else:
        sentences = _describe_localization(info, frame_count)
    sentences += _describe_drift(drift) if view_options.drift else ["Drift was not corrected"]
    if analysis["fiducials"] and analysis["fiducials"]["count"]:
        scope = "the image and of all statistics" if view_options.remove_fiducials else "all statistics"
        sentences.append(f"Localizations of fiducials were left out of {scope}")
    if view_options.merged:
        sentences.append("Localizations of a molecule in consecutive frames, with gaps of one frame, were merged")
    for name, (low, high) in view_options.get_filter_ranges().items():
        limits = [f"at least {low:.4g}"] * math.isfinite(low) + [f"at most {high:.4g}"] * math.isfinite(high)
        sentences.append(
            f"Only those with {FILTER_LABELS[name][0]} of {' and '.join(limits)} {FILTER_LABELS[name][1]} were kept"
        )
    sentences.append(f"Each was drawn as a Gaussian as wide as its precision, on pixels of {pixel_nm:g} nm")
    basis = "all drift-corrected localizations" if analysis["drift"]["applied"] else "all localizations"
    if nena := analysis["nena"]:
        sentences.append(f"The RMS precision by nearest-neighbour analysis (NeNA) was {format_precision(nena)}")
    if (frc := analysis["frc"]) and frc["resolution_nm"]:
        frc_description = f"Fourier ring correlation of {basis} (blinks merged, threshold 1/7)"
        sentences.append(f"The resolution by {frc_description} was {format_resolution(frc)}")
    return ". ".join(sentences) + "."


def format_precision(nena: Report) -> str:
    lateral = format_length(nena["precision_nm"], nena.get("precision_range_nm"))
    if not nena["z_precision_nm"]:
        return lateral
    return f"{lateral} in x and y, and {format_length(nena['z_precision_nm'], nena.get('z_precision_range_nm'))} in z"


def format_resolution(frc: Report) -> str:
    text = format_length(frc["resolution_nm"], frc.get("resolution_range_nm"))
    if frc["resolution_nm"] < frc.get("limit_nm", 0):
        return f"{text}; the localization precision limits it to {frc['limit_nm']:.1f} nm (FWHM)"
    return text


def _describe_localization(info: RunInfo, frame_count: int) -> list[str]:
    camera = info.camera
    gain_text = f", EM gain {camera.em_gain:g}" * (camera.em_gain > 1)
    sentences = [
        f"{frame_count:,} frames of {info.width} × {info.height} pixels ({camera.pixel_size_nm:g} nm per pixel, "
        f"{camera.electrons_per_adu:g} electrons per ADU{gain_text}) were analyzed with streamloc {info.streamloc}"
    ]
    changes = {0: info.settings} | {change.frame: change.settings for change in info.changes}
    for frame, settings in changes.items():
        sentences += [
            (f"From frame {frame:,} on, spots" if frame else "Spots") + _describe_detection(settings, info.psf)
        ]
        sentences += [OVERLAP_SENTENCES[settings["overlaps"]]]
        sentences += [
            template.format(settings[name]) for name, template in REJECTION_SENTENCES.items() if settings.get(name)
        ]
    if info.psf:
        low, high = info.psf.z_range_nm
        sentences.append(f"The PSF calibration was {info.psf.file}")
        sentences.append(f"Fits outside its z range of {low:.0f} to {high:.0f} nm were left out")
    return sentences


def _describe_detection(settings: dict[str, Any], psf: PsfRecord | None) -> str:
    method, model = (
        settings["method"],
        PSF_MODEL_DESCRIPTIONS[psf.model] if psf else SHAPES[settings.get("psf_shape", "gaussian")].description,
    )
    # A plug-in's method is missing from METHODS if the plug-in has been uninstalled since the run.
    description = METHODS[method].description.format(model) if method in METHODS else method
    return (
        f" were detected at {settings['threshold']:g} standard deviations of the noise above the background, "
        f"and localized by {description}"
    )


def _describe_drift(drift: Drift) -> list[str]:
    has_z = drift.shifts_nm.shape[1] > 2
    results = [(" in x and y" * has_z, drift.shifts_nm[:, :2], drift.error_nm, drift.source)]
    results += [(" in z", drift.shifts_nm[:, 2:], drift.z_error_nm, drift.z_source)] * has_z
    sentences = []
    for axes, shifts_nm, error_nm, source in results:
        basis = "the localizations" if source == "image" else f"{drift.beads} fiducial bead{'s' * (drift.beads > 1)}"
        if error_nm is None:
            sentences.append(f"Drift{axes} could not be measured, and was not corrected")
        elif shifts_nm.any():
            sentences.append(
                f"Drift{axes} was estimated from {basis}, to within {max(error_nm, 0.1):.1f} nm, and subtracted"
            )
        else:
            sentences.append(f"No significant drift{axes} was found from {basis}")
    if drift.lost:
        sentences.append(
            f"Drift could not be measured in {sum(last - first + 1 for first, last in drift.lost):,} frames"
        )
    return sentences

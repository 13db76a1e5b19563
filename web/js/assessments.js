/** Short assessments of a run's analysis: sample quality, drift, resolution, and whether to stop acquiring. */

import { getTableSource } from "./api.js";
import { formatInteger, formatLength, formatLengthRange } from "./ui.js";

/** @import { Analysis, Finding, Run } from "./api.js" */
/** @typedef {{severity: "good" | "warn" | "bad" | "neutral" | "pending", headline: string, detail?: string}} Assessment */

const MIN_RESOLUTION_GAIN = 0.05; // continue if the forecast improves the resolution by at least this fraction
const FORECAST_HORIZON_MINUTES = 10;
const MIN_CHECKED_FRACTION = 0.8; // of the frames, before the sample can be reported as good
const LOW_RATE_FINDINGS = ["focus_lost", "too_sparse", "rate_dropped", "low_activation"];

/** @type {Record<string, string>} */
const FINDING_LABELS = {
  focus_lost: "Focus lost",
  out_of_range: "Out of z range",
  saturated: "Saturated",
  too_dense: "Too dense",
  too_sparse: "Too sparse",
  rising_background: "Background rising",
  used_up: "Bleached",
  low_activation: "Low activation",
  rate_dropped: "Rate dropped",
  repeated_frames: "Repeated frames",
  camera_mismatch: "Check camera gain",
  falling_behind: "Falling behind",
};

/**
 * Return whether `finding` still needs action. Those of an ended run describe its data, which a lag does not affect.
 * @param {Finding} finding @param {Run} run
 */
export const isActionable = ({ current, kind }, run) =>
  current || (run.state !== "running" && kind !== "falling_behind");

/** @param {boolean} isFinal whether the run's analysis is complete @returns {Assessment} */
const reportMissingData = (isFinal) => ({ severity: "pending", headline: `Not enough data${isFinal ? "" : " yet"}` });

/** @param {number} nm @param {number[] | null} [rangeNm] */
const formatEstimate = (nm, rangeNm) => formatLength(nm) + (rangeNm ? ` (${formatLengthRange(rangeNm)})` : "");

/** @param {Run} run @param {Analysis} analysis @returns {Assessment} */
export function assessSample(run, { frames, findings, blinks, final, error }) {
  if (error) return { severity: "bad", headline: "Not analyzed", detail: error };
  const labels = findings
    .filter((finding) => isActionable(finding, run))
    .map(({ kind }) => FINDING_LABELS[kind] ?? kind);
  if (labels.length) {
    return { severity: "warn", headline: labels[0] + (labels.length > 1 ? ` +${labels.length - 1}` : "") };
  }
  if (getTableSource(run)?.warnings) return { severity: "warn", headline: "Check the table" };
  if (run.kind === "table") {
    return { severity: "neutral", headline: "Not checked", detail: "An imported table has no raw frames to check." };
  }
  if (run.frames_analyzed && !run.localizations) return { severity: "warn", headline: "No molecules" };
  if (!blinks) return reportMissingData(final);
  if (frames < MIN_CHECKED_FRACTION * run.frames_analyzed) {
    return {
      severity: "neutral",
      headline: "Catching up…",
      detail: `No problems in the first ${formatInteger(frames)} frames.`,
    };
  }
  return { severity: "good", headline: "Good", detail: "No problems with focus, density, background or camera." };
}

/**
 * @param {Analysis} analysis @param {boolean} isCorrected the state of the Correct drift switch @returns {Assessment}
 */
export function assessDrift({ drift, final }, isCorrected) {
  const detail = `${drift.text[0].toUpperCase()}${drift.text.slice(1).replaceAll(" nm", "\u00a0nm")}.`;
  if (drift.lost.length) return { severity: "bad", headline: "Sample lost", detail };
  if (drift.error_nm === null && !drift.applied) {
    return final ? { severity: "warn", headline: "Not measurable", detail } : reportMissingData(false);
  }
  if (final && !drift.complete) return { severity: "warn", headline: "Partly measured", detail };
  if (!drift.applied) return { severity: "good", headline: "Stable", detail };
  const headline = formatLength(drift.largest_nm);
  if (isCorrected) return { severity: "good", headline, detail };
  return { severity: "warn", headline, detail: "Not corrected: the image and downloads have raw positions." };
}

/** @param {Analysis} analysis @param {boolean} is3d @returns {Assessment} */
export function assessResolution({ frc, nena, final }, is3d) {
  const missing = reportMissingData(final);
  let precision = nena ? formatEstimate(nena.precision_nm, nena.precision_range_nm) : missing.headline.toLowerCase();
  if (nena?.z_precision_nm) precision += `, axial ${formatEstimate(nena.z_precision_nm, nena.z_precision_range_nm)}`;
  const precisionText = `Precision (NeNA): ${precision}.`;
  if (!frc?.resolution_nm) return { ...missing, detail: precisionText };
  const { resolution_nm, resolution_range_nm, limit_nm = 0 } = frc;
  const frcText = `${is3d ? "Lateral " : ""}FRC: ${formatEstimate(resolution_nm, resolution_range_nm)}.`;
  return {
    severity: "neutral",
    headline: formatLength(Math.max(resolution_nm, limit_nm)),
    detail: `${resolution_nm < limit_nm ? "Limited by the precision. " : ""}${frcText} ${precisionText}`,
  };
}

/** @param {Run} run @param {Analysis} analysis @returns {Assessment} */
export function assessStopping(run, { frc, findings, final }) {
  if (run.state !== "running") {
    return { severity: "neutral", headline: "Ended", detail: final ? "" : "Refining drift and resolution…" };
  }
  const hasFinding = (/** @type {string} */ name) => findings.some(({ kind, current }) => current && kind === name);
  if (hasFinding("used_up")) {
    if (run.feedback.level != null) return { severity: "good", headline: "Yes", detail: "The sample is bleached." };
    const detail = "The sample is bleached, unless a higher activation brings more blinks.";
    return { severity: "neutral", headline: "Probably", detail };
  }
  if (LOW_RATE_FINDINGS.some(hasFinding)) {
    return { severity: "warn", headline: "Not yet", detail: "Few molecules are blinking: see the Sample card." };
  }
  const forecast = frc?.forecast.findLast(({ minutes }) => minutes <= FORECAST_HORIZON_MINUTES);
  if (!frc || !forecast) {
    return { severity: "neutral", headline: "Not yet", detail: "Not enough data yet for a forecast." };
  }
  const { minutes, resolution_nm, range_nm, gain } = forecast;
  const duration = minutes < 1 ? `${Math.round(60 * minutes)}\u00a0s` : `${minutes}\u00a0min`;
  if (gain < MIN_RESOLUTION_GAIN && minutes === FORECAST_HORIZON_MINUTES) {
    const detail = `Another ${duration} would improve the resolution by under ${100 * MIN_RESOLUTION_GAIN}%.`;
    return { severity: "good", headline: "Yes", detail };
  }
  const limitText = resolution_nm === frc.limit_nm ? ", the precision's limit" : "";
  const estimate = formatEstimate(resolution_nm, range_nm[0] < range_nm[1] ? range_nm : null);
  const isAtLimit = (frc.resolution_nm ?? 0) <= (frc.limit_nm ?? 0);
  const detail = isAtLimit
    ? `At the precision's limit. Another ${duration} could still improve the FRC by ${Math.round(100 * gain)}%.`
    : `Another ${duration} should give ${estimate}${limitText}.`;
  return { severity: "neutral", headline: "Not yet", detail };
}

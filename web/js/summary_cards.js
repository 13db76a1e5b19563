/** The four summary cards (sample, drift, resolution, stopping), each with an assessment and supporting data. */

import { buildRunPath, getTableSource, hasZ, useFetchJson } from "./api.js";
import { assessDrift, assessResolution, assessSample, assessStopping, isActionable } from "./assessments.js";
import { Switch } from "./controls.js";
import { computePaddedRange, getTimeColumn, Plot } from "./plot.js";
import { formatCompact, formatInteger, formatLength, html } from "./ui.js";

/** @import { Analysis, Frc, History, Run, RunStatus } from "./api.js" */
/** @import { Assessment } from "./assessments.js" */
/** @import { SelectionProps } from "./selection.js" */

/** Span at least ±5 nm, so that a drift-free sample plots flat. @type {typeof computePaddedRange} */
const computeDriftRange = (min, max) => computePaddedRange(Math.min(min, -5), Math.max(max, 5));

/** @param {RunStatus & SelectionProps} props */
export function SummaryCards({ run, history, analysis, selection, updateSelection }) {
  const [fullAnalysis] = useFetchJson(buildRunPath(run.id, "analysis"), JSON.stringify([analysis.frc, analysis.final]));
  /** @type {Frc | undefined} */
  const frc = fullAnalysis?.frc;
  const timeColumn = getTimeColumn(run);
  const is3d = hasZ(run);
  const driftSeries = [history.drift_x_nm, history.drift_y_nm, history.drift_z_nm ?? []];
  return html`
    <div class="summary-cards">
      <${Card} title="Sample" ...${assessSample(run, analysis)}><${Findings} run=${run} analysis=${analysis} /><//>
      <${Card} title="Drift" ...${assessDrift(analysis, selection.drift)}>
        <${Plot} timeColumn=${timeColumn} label="Drift over time" data=${[history[timeColumn], ...driftSeries]}
          lines=${[{ colourName: "edge" }, { colourName: "accent" }, { colourName: "accepted" }]}
          computeYRange=${computeDriftRange} />
        <footer>
          <${Switch} label="Correct drift" on=${selection.drift}
            onChange=${(/** @type {boolean} */ drift) => updateSelection({ drift })} />
          <span><i class="x">x</i> <i class="y">y</i>${is3d && html` <i class="z">z</i>`}, nm</span>
        </footer>
      <//>
      <${Card} title="Resolution" ...${assessResolution(analysis, is3d)}>
        <${Plot} label="Fourier ring correlation" data=${buildFrcData(frc)} computeYRange=${() => [-0.1, 1.05]}
          lines=${[
            { colourName: "accepted", faint: true },
            { colourName: "accepted" },
            { colourName: "text", dashed: true },
          ]}
          formatTick=${(/** @type {number} */ perUm) => (perUm ? formatLength(Math.round(1000 / perUm)) : "")} />
      <//>
      <${Card} title="May I stop?" ...${assessStopping(run, analysis)}>
        <${Plot} timeColumn=${timeColumn} label="Resolution over time, and its forecast"
          data=${buildResolutionData(run, history, frc)}
          lines=${[
            { colourName: "accepted", dots: true },
            { colourName: "text", dashed: true, dots: true },
            { colourName: "text", faint: true },
            { colourName: "text", faint: true },
          ]} />
        <footer><span>Resolution, nm${run.state === "running" ? "; forecast dashed" : ""}</span></footer>
      <//>
    </div>
  `;
}

/** @param {Assessment & {title: string, children: unknown}} props */
function Card({ title, severity, headline, detail, children }) {
  return html`
    <section class="panel summary-card ${severity}" aria-label=${title}>
      <header><h2>${title}</h2><strong>${headline}</strong></header>
      ${detail && html`<p class="caption">${detail}</p>`}
      ${children}
    </section>
  `;
}

/** @param {{run: Run, analysis: Analysis}} props */
function Findings({ run, analysis: { findings, blinks } }) {
  const sortedFindings = findings.toSorted((a, b) => Number(b.current) - Number(a.current));
  return html`
    <ul class="findings" aria-live="polite">
      ${getTableSource(run)?.warnings?.map((warning) => html`<li>On opening: ${warning}.</li>`)}
      ${sortedFindings.map((finding) => {
        const { kind, message, action, first_frame, last_frame } = finding;
        const frames = `frames ${formatInteger(first_frame)} to ${formatInteger(last_frame)}`;
        if (!isActionable(finding, run)) {
          return html`<li key=${kind} class="resolved">Earlier, ${frames}: ${message}.</li>`;
        }
        return html`<li key=${kind}>${message}${run.state === "running" ? "" : ` (${frames})`}. <b>${action}.</b></li>`;
      })}
    </ul>
    ${
      blinks &&
      html`
      <dl>
        <div><dt>Blinks</dt><dd>${formatCompact(blinks.count)}</dd></div>
        <div><dt>Photons/blink</dt><dd>${blinks.photons ? formatCompact(blinks.photons) : "–"}</dd></div>
        <div><dt>On-time</dt><dd>${blinks.detections.toFixed(1)} frames</dd></div>
      </dl>
    `
    }
  `;
}

/** Return the FRC plot's columns, up to twice the frequency of the threshold crossing. @param {Frc} [frc] */
function buildFrcData(frc) {
  if (!frc?.curve) return [[], [], [], []];
  const { frequency_per_um, correlation, smoothed } = frc.curve;
  const frequencies = frequency_per_um.filter((perUm) => perUm <= 2000 / (frc.resolution_nm ?? 40));
  return [frequencies, correlation, smoothed, frequencies.map(() => frc.threshold)].map((values) =>
    values.slice(0, frequencies.length),
  );
}

/**
 * Return five columns: time, measured resolution, forecast resolution, and both ends of its range.
 * @param {Run} run @param {History} history @param {Frc} [frc]
 */
function buildResolutionData(run, history, frc) {
  const times = history[getTimeColumn(run)];
  const latestTime = times.at(-1);
  if (!frc?.course || !frc.resolution_nm || !latestTime) return [[], [], [], [], []];
  const [currentNm, ...earlierNm] = [frc.resolution_nm, ...frc.course.resolution_nm].map((nm) =>
    Math.max(nm, frc.limit_nm ?? 0),
  );
  const getFrameTime = (/** @type {number} */ frame) =>
    times[history.frame.findIndex((end) => end >= frame)] ?? latestTime;
  const historyRows = frc.course.frame.map((frame, index) => [getFrameTime(frame), earlierNm[index]]);
  const forecast = run.state === "running" ? frc.forecast : [];
  const rows = [
    ...historyRows,
    [latestTime, currentNm, ...(forecast.length ? [currentNm, currentNm, currentNm] : [])],
    ...forecast.map((row) => [latestTime + 60 * row.minutes, null, row.resolution_nm, ...row.range_nm]),
  ];
  return [0, 1, 2, 3, 4].map((column) => rows.map((row) => row[column] ?? null));
}

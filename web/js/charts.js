/** Charts of a run's statistics over time. */

import { useState } from "../vendor/hooks.js";
import { hasZ } from "./api.js";
import { computePaddedRange, getTimeColumn, Plot } from "./plot.js";
import { formatCompact, html } from "./ui.js";

/** @import { History, Run } from "./api.js" */
/** @typedef {{run: Run, history: History}} HistoryProps */
/**
 * @typedef {object} ChartSpec
 * @property {string} column
 * @property {string} title
 * @property {string} unit
 * @property {string} colourName
 * @property {string} [xColumn] the column of x values, if not the run's time column
 * @property {string} [dashedColumn] a second column, drawn dashed
 * @property {string} [tooltip]
 * @property {boolean} [excludeZero] whether the y axis fits the data instead of starting at zero
 */

const FEEDBACK_TIME_COLUMN = "feedback_time_s";
/** @type {ChartSpec} */
const DENSITY = { column: "density_per_um2", title: "Density", unit: "per µm²", colourName: "accent" };
/** @type {ChartSpec} */
const STRUCTURE_DENSITY = {
  ...DENSITY,
  column: "structure_per_um2",
  dashedColumn: "set_point_per_um2",
  tooltip: "On the labelled structure. The set point is dashed",
  xColumn: FEEDBACK_TIME_COLUMN,
};
/** @type {ChartSpec} */
const LASER = { column: "level", xColumn: FEEDBACK_TIME_COLUMN, title: "Laser", unit: "", colourName: "narrow" };
/** @type {ChartSpec[]} */
const INTENSITY_CHARTS = [
  { column: "photons", title: "Photons", unit: "", colourName: "accepted" },
  { column: "background", title: "Background", unit: "ph", colourName: "faint" },
];
/** @type {ChartSpec} */
const WIDTH = { column: "sigma_nm", title: "PSF σ", unit: "nm", colourName: "edge", excludeZero: true };
/** @type {ChartSpec} */
const MEAN_Z = { ...WIDTH, column: "z_nm", title: "Mean z" };
/** @type {ChartSpec} */
const PRECISION = { column: "precision_nm", title: "Precision", unit: "nm", colourName: "wide" };
/** @type {ChartSpec} */
const PRECISION_3D = { ...PRECISION, dashedColumn: "z_precision_nm", tooltip: "Lateral. The axial precision is dashed" };
/** @type {ChartSpec[]} */
const THROUGHPUT_CHARTS = [
  { column: "localizations_per_s", title: "Localizations", unit: "per s", colourName: "accepted" },
  { column: "fps", title: "Frame rate", unit: "fps", colourName: "edge" },
  { column: "lag_ms", title: "Latency", unit: "ms", colourName: "wide" },
];

/** @param {ChartSpec[]} specs @param {HistoryProps} historyProps */
const renderCharts = (specs, historyProps) =>
  specs.map((spec) => html`<${Chart} key=${spec.column} ...${spec} ...${historyProps} />`);

/** An imported table, or a run that crashed, has no structure density. @param {HistoryProps} props */
export function Trends({ run, history }) {
  const hasFeedbackHistory = history[FEEDBACK_TIME_COLUMN].length > 0;
  const laser = hasFeedbackHistory && run.feedback.laser ? [LASER] : [];
  const density = hasFeedbackHistory ? STRUCTURE_DENSITY : { ...DENSITY, title: "Field density" };
  const fitCharts = hasZ(run) ? [MEAN_Z, PRECISION_3D] : [WIDTH, PRECISION];
  return renderCharts([density, ...laser, ...INTENSITY_CHARTS, ...fitCharts], { run, history });
}

/** @param {HistoryProps} props */
export const ThroughputCharts = ({ run, history }) => renderCharts(THROUGHPUT_CHARTS, { run, history });

/** The header shows the latest value, or the one under the pointer. @param {ChartSpec & HistoryProps} props */
function Chart({
  column,
  title,
  unit,
  colourName,
  dashedColumn,
  tooltip,
  excludeZero,
  run,
  history,
  xColumn = getTimeColumn(run),
}) {
  const [hoverIndex, setHoverIndex] = useState(/** @type {number | null} */ (null));
  const value = history[column].at(hoverIndex ?? -1);
  return html`
    <section class="panel chart">
      <header>
        <h2 title=${tooltip}>${title}</h2>
        <span class="readout"><b>${value == null ? "–" : formatCompact(value)}</b> ${unit}</span>
      </header>
      <${Plot}
        timeColumn=${getTimeColumn(run)}
        label="${title} over time"
        data=${[history[xColumn], history[column], dashedColumn ? history[dashedColumn] : []]}
        lines=${[
          { colourName, fill: !excludeZero },
          { colourName: "text", dashed: true },
        ]}
        computeYRange=${excludeZero ? computePaddedRange : undefined}
        onHover=${setHoverIndex}
      />
    </section>
  `;
}

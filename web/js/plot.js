/** A line plot that fills its parent. */

import { useEffect, useRef } from "../vendor/hooks.js";
import uPlot from "../vendor/uplot.js";
import { formatCompact, formatDuration, getCssColour, html } from "./ui.js";

/** @import { Run } from "./api.js" */
/** @typedef {{colourName: string, fill?: boolean, dashed?: boolean, faint?: boolean, dots?: boolean}} LineStyle */
/**
 * Options are read once. Only `data` may change: give the plot a new `key` to change the options.
 * @typedef {object} PlotOptions
 * @property {LineStyle[]} lines
 * @property {"time_s" | "frame"} [timeColumn] x is the run's time column, and the cursor is synced between such plots
 * @property {(x: number) => string} [formatTick] formats a tick on the x axis
 * @property {(min: number, max: number) => [number, number]} [computeYRange] the default starts at zero
 * @property {(index: number | null) => void} [onHover] receives the index of the value under the pointer
 */

const TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200, 86400, 604800];

/** An imported table has frame numbers, but no timestamps. @param {Run} run */
export const getTimeColumn = (run) => (run.kind === "table" ? "frame" : "time_s");

/**
 * Return `min` to `max` with a margin, for an axis that need not include zero.
 * @type {NonNullable<PlotOptions["computeYRange"]>}
 */
export function computePaddedRange(min, max) {
  const margin = Math.max(0.15 * (max - min), 0.03 * Math.abs(max)) || 1;
  return [min - margin, max + margin];
}

/** @param {PlotOptions & {label: string, data: (number | null)[][]}} props `data` is x, then a column per line */
export function Plot({ label, data, ...plotOptions }) {
  const containerRef = useRef(/** @type {HTMLElement | null} */ (null));
  const plotRef = useRef(/** @type {uPlot | null} */ (null));

  useEffect(() => {
    const element = /** @type {HTMLElement} */ (containerRef.current);
    const chart = new uPlot(buildUplotOptions(plotOptions), [[], ...plotOptions.lines.map(() => [])], element);
    const resizeObserver = new ResizeObserver(() =>
      chart.setSize({ width: element.clientWidth, height: element.clientHeight }),
    );
    resizeObserver.observe(element);
    plotRef.current = chart;
    return () => {
      resizeObserver.disconnect();
      chart.destroy();
    };
  }, []);
  useEffect(() => plotRef.current?.setData(/** @type {uPlot.AlignedData} */ (data)), [data.join()]);

  return html`<div class="plot ${data[0].length ? "" : "no-data"}" role="img" aria-label=${label}
    ref=${containerRef} />`;
}

/** @param {PlotOptions} plotOptions @returns {uPlot.Options} */
function buildUplotOptions({
  lines,
  timeColumn,
  formatTick = formatCompact,
  computeYRange = (_, max) => [0, 1.15 * max || 1],
  onHover,
}) {
  const axis = {
    stroke: getCssColour("muted"),
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    ticks: { show: false },
    grid: { stroke: getCssColour("line"), width: 1 },
    gap: 3,
  };
  const x = {
    ...axis,
    grid: { show: false },
    size: 22,
    gap: 5,
    space: timeColumn ? 38 : 52,
    ...(timeColumn === "time_s" && { incrs: TICKS_S }),
  };
  return {
    width: 200,
    height: 100,
    padding: [7, 16, 0, 0],
    legend: { show: false },
    cursor: {
      show: Boolean(onHover),
      y: false,
      drag: { x: false, y: false },
      ...(timeColumn && { sync: { key: "time" } }),
    },
    scales: {
      x: {
        time: false,
        range: (_, first, last) => (timeColumn ? [0, Math.max(last ?? 0, 5)] : [first ?? 0, last ?? 1]),
      },
      y: { range: (_, min, max) => computeYRange(min ?? 0, max ?? 0) },
    },
    axes: [
      { ...x, values: (_, ticks) => ticks.map(timeColumn === "time_s" ? formatDuration : formatTick) },
      { ...axis, size: 38, space: 15, values: (_, ticks) => ticks.map(formatCompact) },
    ],
    series: [{}, ...lines.map(buildSeries)],
    hooks: { setCursor: [(chart) => onHover?.(chart.cursor.idx ?? null)] },
  };
}

/** @param {LineStyle} line @returns {uPlot.Series} */
function buildSeries({ colourName, fill, dashed, faint, dots }) {
  const stroke = getCssColour(colourName);
  return {
    stroke: faint ? `${stroke}50` : stroke,
    fill: fill ? `${stroke}18` : undefined,
    dash: dashed ? [4, 4] : undefined,
    width: dashed || faint ? 1 : 1.5,
    points: { show: (chart) => dots || chart.data[0].length === 1, size: 4, fill: stroke },
  };
}

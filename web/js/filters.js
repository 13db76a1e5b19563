/** Histograms of a run's localizations, each with two handles that set a filter range. */

import { buildRunPath, hasZ, useFetchJson } from "./api.js";
import { formatCompact, formatPercent, html } from "./ui.js";

/** @import { RunStatus } from "./api.js" */
/** @import { InputChange } from "./controls.js" */
/** @import { SelectionProps } from "./selection.js" */

const COLUMNS = [
  { name: "photons", title: "Photons", unit: "", colourName: "accepted" },
  { name: "background", title: "Background", unit: "photons", colourName: "faint" },
  { name: "sigma_nm", title: "Width σ", unit: "nm", colourName: "edge" },
  { name: "precision_nm", title: "Precision", unit: "nm", colourName: "wide" },
  { name: "z_nm", title: "z", unit: "nm", colourName: "accent" },
  { name: "z_precision_nm", title: "z precision", unit: "nm", colourName: "narrow" },
];
const TAIL_FRACTION = 0.0005; // of the rows, which may lie beyond each end of an axis

const sum = (/** @type {number[]} */ counts) => counts.reduce((total, count) => total + count, 0);

/** @param {RunStatus & SelectionProps} props */
export function Filters({ run, revision, selection, updateSelection }) {
  const { merged, drift, remove_fiducials } = selection;
  const path = buildRunPath(run.id, "histograms", { merged, drift, remove_fiducials });
  const [histograms, error] = useFetchJson(path, revision);
  if (!histograms) return html`<p class="panel empty">${error || "Loading…"}</p>`;
  return COLUMNS.filter(({ name }) => hasZ(run) || !name.startsWith("z_")).map(
    (column) => html`<${Histogram} ...${{ ...column, ...histograms[column.name], selection, updateSelection }} />`,
  );
}

/**
 * Return the first and last edge index after trimming `tailFraction` of `counts` from each end.
 * @param {number[]} counts
 */
export function findOccupiedRange(counts, tailFraction = TAIL_FRACTION) {
  const total = sum(counts);
  let runningTotal = 0;
  const cumulative = counts.map((count) => (runningTotal += count));
  const first = cumulative.findIndex((count) => count > tailFraction * total);
  const last = cumulative.findIndex((count) => count >= (1 - tailFraction) * total) + 1;
  return total ? [Math.max(first - 1, 0), Math.min(last + 1, counts.length)] : [0, counts.length];
}

/**
 * A handle at the end of its axis sets no limit.
 * @param {typeof COLUMNS[0] & SelectionProps & {edges: number[], counts: number[]}} props
 */
function Histogram({ name, title, unit, colourName, edges, counts, selection: { ranges }, updateSelection }) {
  const [first, last] = findOccupiedRange(counts);
  const [minValue, maxValue] = [ranges[`${name}_min`] ?? null, ranges[`${name}_max`] ?? null];
  const findEdgeIndex = (/** @type {number} */ value) => edges.filter((edge) => edge < value).length;
  const [from, to] = [
    minValue === null ? 0 : findEdgeIndex(minValue),
    maxValue === null ? counts.length : findEdgeIndex(maxValue),
  ];
  const setLimit = (/** @type {string} */ end, /** @type {number | null} */ value) =>
    updateSelection({ ranges: { ...ranges, [`${name}_${end}`]: value } });
  const handleLowerInput = (/** @type {InputChange} */ { target }) => {
    const edge = Math.min(target.valueAsNumber, Math.min(to, last) - 1);
    setLimit("min", edge > first ? edges[edge] : null);
  };
  const handleUpperInput = (/** @type {InputChange} */ { target }) => {
    const edge = Math.max(target.valueAsNumber, Math.max(from, first) + 1);
    setLimit("max", edge < last ? edges[edge] : null);
  };

  const maxCount = Math.max(...counts, 1);
  const buildBarPath = (/** @type {number} */ start, /** @type {number} */ stop) =>
    `M${start} 1${counts
      .slice(start, stop)
      .map((count) => `V${1 - count / maxCount}h1`)
      .join("")}V1z`;
  const [start, stop] = [edges[first], edges[last]];
  const interpolateAxis = (/** @type {number} */ fraction) =>
    name === "z_nm" ? start + fraction * (stop - start) : start * (stop / start) ** fraction;
  const ticks = edges.length ? [0, 0.25, 0.5, 0.75, 1].map(interpolateAxis) : [];
  const [low, high] = [minValue, maxValue].map((value) => (value === null ? "" : formatCompact(value)));
  const separator = name === "z_nm" ? "to" : "–"; // z may be negative
  const rangeText = low && high ? `${low} ${separator} ${high}` : low ? `over ${low}` : high && `under ${high}`;
  const unfilteredText = edges.length ? "all" : "no values";
  const keptPercent = formatPercent(sum(counts.slice(from, to)), sum(counts));
  return html`
    <section class="panel histogram" aria-label=${title} style=${{ "--series-colour": `var(--${colourName})` }}>
      <header>
        <h2>${title} <span class="caption">${unit}</span></h2>
        <span class="readout">${rangeText ? html`<b>${rangeText}</b> keeps ${keptPercent}` : unfilteredText}</span>
      </header>
      <div class="bars">
        <svg viewBox="${first} 0 ${last - first} 1" preserveAspectRatio="none">
          <path class="all" d=${buildBarPath(first, last)} /><path d=${buildBarPath(from, to)} />
        </svg>
        <input type="range" aria-label="Least ${title}" aria-valuetext=${low || "no limit"}
          min=${first} max=${last} value=${from} onInput=${handleLowerInput} />
        <input type="range" aria-label="Most ${title}" aria-valuetext=${high || "no limit"}
          min=${first} max=${last} value=${to} onInput=${handleUpperInput} />
      </div>
      <p class="ticks">${ticks.map((tick) => html`<span>${formatCompact(tick)}</span>`)}</p>
    </section>
  `;
}

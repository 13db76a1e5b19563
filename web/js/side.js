/** The side view of the band around the drawn line, and its profile along z. */

import { buildRunPath, useFetchJson } from "./api.js";
import { useColourSettings } from "./colour_settings.js";
import { findOccupiedRange } from "./filters.js";
import { buildLineQuery, formatFwhm, formatFwhmEvidence, LineControls, NO_LINE_MESSAGE, ProfilePlot } from "./profile.js";
import { buildSelectionQuery } from "./selection.js";
import { formatInteger, formatLength, html } from "./ui.js";
import { Viewer } from "./viewer.js";

/** @import { RunStatus } from "./api.js" */
/** @import { CanvasState } from "./image_canvas.js" */
/** @import { ImageOptions } from "./image_poller.js" */
/** @import { SelectionProps } from "./selection.js" */
/** @import { Segment } from "./shape_overlay.js" */

const EMPTY_MESSAGE = "No localizations along this line.";
const TAIL_FRACTION = 0.005; // of the rows, which may lie beyond each end of the z range
const MARGIN_NM = 100;
const MIN_TICK_SPACING_PX = 24;
const LABEL_HEIGHT_PX = 14;
const STABLE_RANGE_ROW_COUNT = 10000; // above this, the z range is not refreshed until the analysis is final

/** @param {RunStatus & SelectionProps & {connected: boolean}} props */
export function SideView(props) {
  const { run, analysis, selection } = props;
  const { line, ranges, drift } = selection;
  const magnitude = run.localizations > STABLE_RANGE_ROW_COUNT || Math.floor(Math.log10(run.localizations));
  const revision = `${magnitude} ${analysis.final}`;
  const [histograms, error] = useFetchJson(buildRunPath(run.id, "histograms", { drift }), revision);
  if (!line) return NO_LINE_MESSAGE;
  const { edges = [], counts = [] } = histograms?.z_nm ?? {};
  if (!edges.length) return html`<p class="panel empty">${error || "Loading…"}</p>`;
  const [low, high] = findOccupiedRange(counts, TAIL_FRACTION).map((edge) => edges[edge]);
  const z_bottom_nm = (ranges.z_nm_min ?? low) - MARGIN_NM;
  const z_top_nm = Math.max(ranges.z_nm_max ?? high, z_bottom_nm) + MARGIN_NM;
  const key = `${line} ${z_bottom_nm} ${z_top_nm}`;
  return html`<${SectionView} key=${key} ...${{ ...props, line, z_bottom_nm, z_top_nm, name: key }} />`;
}

/**
 * @param {Parameters<typeof SideView>[0] & {line: Segment, z_bottom_nm: number, z_top_nm: number, name: string}} props
 */
function SectionView({ run, revision, connected, selection, updateSelection, line, z_bottom_nm, z_top_nm, name }) {
  const section = { ...buildLineQuery(line, selection.width_nm), z_bottom_nm, z_top_nm };
  const { colourOptions, paletteSelect } = useColourSettings(run, selection, "side");
  const [profile] = useFetchJson(
    buildRunPath(run.id, "z-profile", { ...section, ...buildSelectionQuery(selection) }),
    revision,
  );
  const width = Math.hypot(section.x1_nm - section.x0_nm, section.y1_nm - section.y0_nm);
  const query = { ...colourOptions.query, ...section };
  const drawAxes = createZAxis(z_top_nm);
  return html`
    <${Viewer}
      run=${run}
      connected=${connected}
      imageOptions=${{ kind: "side", ...colourOptions, query, revision, intervalMs: 400, drawAxes }}
      field=${{ width, height: z_top_nm - z_bottom_nm, name }}
      minScale=${0.1}
      title="Side view"
      unit="per µm²"
      renderCaption=${() => `${formatLength(width)} long, from the line's dot`}
      getEmptyMessage=${(/** @type {CanvasState} */ { image }) => (image?.values.some(Boolean) ? "" : EMPTY_MESSAGE)}
      renderTools=${(/** @type {() => void} */ saveSnapshot) => html`<button onClick=${saveSnapshot}>Snapshot</button>`}
      renderFooter=${() =>
        html`${paletteSelect}<${LineControls} selection=${selection} updateSelection=${updateSelection} />`}
    />
    <section class="panel chart" aria-label="Along z">
      <header>
        <h2>Along z, nm</h2>
        <span class="readout">FWHM <b>${formatFwhm(profile)}</b></span>
      </header>
      <${ProfilePlot} label="Localizations along z" formatTick=${formatInteger} profile=${profile} />
      <p class="caption evidence">${formatFwhmEvidence(profile)}</p>
    </section>
  `;
}

/**
 * Draw z ticks at round values along the canvas's left edge.
 * @param {number} top_nm @returns {ImageOptions["drawAxes"]}
 */
const createZAxis = (top_nm) => (context, viewport) => {
  const { y, scale } = viewport.transform;
  const minStepNm = MIN_TICK_SPACING_PX * scale;
  const decade = 10 ** Math.floor(Math.log10(minStepNm));
  const step = Math.max(decade * ([1, 2, 5].find((factor) => factor * decade >= minStepNm) ?? 10), 1);
  const halfRangeNm = ((viewport.height - LABEL_HEIGHT_PX) / 2) * scale;
  Object.assign(context, { font: "11px sans-serif", textBaseline: "middle" });
  for (let z = Math.ceil((top_nm - y - halfRangeNm) / step) * step; z <= top_nm - y + halfRangeNm; z += step) {
    const [, v] = viewport.toScreen(0, top_nm - z);
    const label = `${formatInteger(z || 0)} nm`;
    context.fillStyle = "#000000c0";
    context.fillRect(0, v - LABEL_HEIGHT_PX / 2, context.measureText(label).width + 11, LABEL_HEIGHT_PX);
    context.fillStyle = "#c8c8c8";
    context.fillRect(0, v - 0.5, 5, 1);
    context.fillText(label, 8, v);
  }
};

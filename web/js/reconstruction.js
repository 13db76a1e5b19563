/** The super-resolution image and its controls. */

import { useState } from "../vendor/hooks.js";
import { hasZ, isViewOnly } from "./api.js";
import { buildQuantileFunction, GREY } from "./colour.js";
import { useColourSettings, useManualContrast } from "./colour_settings.js";
import { Contrast } from "./contrast.js";
import { NumberField, Switch } from "./controls.js";
import { updateGoal } from "./feedback.js";
import { formatRowCount, formatSentences, NO_ROWS_MESSAGE, useRowCount } from "./row_count.js";
import { isFiltered } from "./selection.js";
import { useSessionState } from "./session_state.js";
import { buildRegion } from "./shape_overlay.js";
import { html } from "./ui.js";
import { Viewer } from "./viewer.js";

/** @import { Mutate, Run, RunStatus } from "./api.js" */
/** @import { CanvasState } from "./image_canvas.js" */
/** @import { ImageOptions } from "./image_poller.js" */
/** @import { SelectionProps } from "./selection.js" */
/** @import { DrawingOptions, Segment } from "./shape_overlay.js" */

const MAX_Z_NM = 1e7;

/** @type {ImageOptions} */
const WIDEFIELD_OPTIONS = {
  kind: "widefield",
  palette: GREY,
  intervalMs: 1000,
  computeAutoLimits(values) {
    const quantile = buildQuantileFunction(values, -Infinity);
    return { low: quantile(0.01), high: Math.max(quantile(0.998), quantile(0.01) + 1) };
  },
};

/** @param {Run} run */
function getEmptyMessage(run) {
  if (run.localizations) return "";
  if (run.frames_analyzed) return "No molecules found. Check the focus, the laser and the camera's offset and gain.";
  if (run.frames_previewed) return "Nothing is recorded yet.";
  return run.state === "running" ? "Waiting for the first 16 frames…" : "This run has no frames.";
}

/** Edits the same filter as the handles of the z histogram. @param {SelectionProps} props */
function ZRange({ selection: { ranges }, updateSelection }) {
  const renderField = (/** @type {string} */ name, /** @type {string} */ label, /** @type {object} */ limits) => html`
    <${NumberField} aria-label=${label} placeholder="all" value=${ranges[name] ?? null} ...${limits}
      onCommit=${(/** @type {number | null} */ value) => updateSelection({ ranges: { ...ranges, [name]: value } })} />
  `;
  return html`
    <span class="z-range" title="Show only this range of z, and spread the colours over it">
      z ${renderField("z_nm_min", "Lowest z, nm", { min: -MAX_Z_NM, max: ranges.z_nm_max ?? MAX_Z_NM })}
      to ${renderField("z_nm_max", "Highest z, nm", { min: ranges.z_nm_min ?? -MAX_Z_NM, max: MAX_Z_NM })} nm
    </span>
  `;
}

/** @param {RunStatus & SelectionProps & {connected: boolean, mutate: Mutate}} props */
export function Reconstruction({ run, revision, analysis, connected, mutate, selection, updateSelection }) {
  const { colourOptions, paletteSelect } = useColourSettings(run, selection, "image");
  const [{ manualLimits }, updateContrast] = useManualContrast(run);
  const [rowCount, countError] = useRowCount(run, analysis, selection);
  const [{ showWidefield, fraction }, updateState] = useSessionState(`${run.id} image`, {
    showWidefield: false,
    fraction: 0.5,
  });
  const [tool, setTool] = useState(/** @type {DrawingOptions["tool"]} */ (null));
  const filtered = isFiltered(selection);
  const isRunning = run.state === "running";
  const hasFiducials = Boolean(run.fiducial_localizations || analysis.fiducials?.count || selection.remove_fiducials);

  const onDraw = (/** @type {Segment | null} */ segment) => {
    setTool(null);
    if (!segment) return;
    const region = buildRegion(segment);
    if (tool === "line") updateSelection({ line: segment, tab: hasZ(run) ? "Side view" : "Profile" });
    else if (region.width_nm && region.height_nm) updateGoal(mutate, run, { region });
  };
  /** @param {DrawingOptions["tool"]} name @param {string} label @param {string} title */
  const renderToolButton = (name, label, title) => html`
    <button title=${title} aria-pressed=${tool === name}
      onClick=${() => setTool(tool === name ? null : name)}>${label}</button>
  `;
  const clearFilters = () => updateSelection({ ranges: {} });
  const fileProblems = countError ? [countError] : rowCount?.damaged ? rowCount.warnings : [];
  const lineResult = hasZ(run) ? "side view" : "profile";
  const renderTools = (/** @type {() => void} */ saveSnapshot) => html`
    ${filtered && html`<button class="filtered" onClick=${clearFilters}>Clear filters</button>`}
    ${
      isRunning &&
      !isViewOnly() &&
      (run.feedback.goal.region
        ? html`<button onClick=${() => updateGoal(mutate, run, { region: null })}>Clear region</button>`
        : renderToolButton("region", "Region", "Draw a rectangle in which to measure the activation density"))
    }
    ${renderToolButton("line", "Line", `Draw a line across a structure, for its ${lineResult}`)}
    <button title="Save this view as a PNG, with its scale bar" onClick=${saveSnapshot}>Snapshot</button>
  `;
  const renderFooter = (/** @type {CanvasState} */ { limits }) => html`
    ${paletteSelect}
    ${hasZ(run) && html`<${ZRange} selection=${selection} updateSelection=${updateSelection} />`}
    <${Contrast} limits=${limits} manualLimits=${manualLimits} decades=${7} onChange=${updateContrast} />
    <${Switch} label="Widefield" title="Compare with the mean camera frame" on=${showWidefield}
      disabled=${run.kind === "table"}
      onChange=${(/** @type {boolean} */ showWidefield) => updateState({ showWidefield })} />
    <${Switch} label="Merge blinks" title="One point for each blink, instead of one for each of its frames"
      on=${selection.merged} onChange=${(/** @type {boolean} */ merged) => updateSelection({ merged })} />
    ${
      hasFiducials &&
      html`<${Switch} label="Remove fiducials" on=${selection.remove_fiducials}
        title="Leave beads out of the image, the profile and the downloads. Drift correction still uses them"
        onChange=${(/** @type {boolean} */ remove_fiducials) => updateSelection({ remove_fiducials })} />`
    }
    ${fileProblems.length > 0 && html`<p class="alert failed" role="alert">${formatSentences(fileProblems)}</p>`}
  `;
  const renderCaption = (/** @type {CanvasState} */ { image }) => {
    const count = rowCount ? formatRowCount(rowCount, selection) : countError ? "Not counted" : "Counting…";
    const drawnFraction = image?.complete ?? 1;
    const progress = drawnFraction < 1 ? `, ${Math.floor(100 * drawnFraction)}% drawn` : "";
    return `${count}${progress}`;
  };
  return html`
    <${Viewer}
      run=${run}
      connected=${connected}
      imageOptions=${{ kind: "image", ...colourOptions, manualLimits, revision }}
      comparison=${showWidefield ? { imageOptions: WIDEFIELD_OPTIONS, fraction } : null}
      onDividerMove=${(/** @type {number} */ fraction) => updateState({ fraction })}
      drawing=${{ tool, onDraw, line: selection.line, width_nm: selection.width_nm }}
      minScale=${0.1}
      title="Reconstruction"
      unit="per µm²"
      getEmptyMessage=${() => (rowCount?.total && !rowCount.selected ? NO_ROWS_MESSAGE : getEmptyMessage(run))}
      ...${{ renderCaption, renderTools, renderFooter }}
    />
  `;
}

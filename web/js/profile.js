/** The profile of localizations along a drawn line, and the width of its highest peak. */

import { buildRunPath, useFetchJson } from "./api.js";
import { NumberField } from "./controls.js";
import { Plot } from "./plot.js";
import { buildSelectionQuery } from "./selection.js";
import { formatLength, formatLengthRange, html } from "./ui.js";

/** @import { RunStatus } from "./api.js" */
/** @import { SelectionProps } from "./selection.js" */
/** @import { Segment } from "./shape_overlay.js" */

/** @param {Segment} line @param {number} width_nm */
export const buildLineQuery = ([[x0_nm, y0_nm], [x1_nm, y1_nm]], width_nm) => ({
  x0_nm,
  y0_nm,
  x1_nm,
  y1_nm,
  width_nm,
});

/** @param {{fwhm_nm: number | null} | null} profile */
export const formatFwhm = (profile) => (profile?.fwhm_nm ? formatLength(profile.fwhm_nm) : "–");

/**
 * Return the FWHM's uncertainty, or why there is no FWHM.
 * @param {{fwhm_range_nm: number[] | null, status: string} | null} profile
 */
export function formatFwhmEvidence(profile) {
  if (profile?.fwhm_range_nm) return `95% interval: ${formatLengthRange(profile.fwhm_range_nm)}`;
  return profile ? `${profile.status[0].toUpperCase()}${profile.status.slice(1)}.` : "";
}

export const NO_LINE_MESSAGE = html`
  <p class="panel empty">Press Line above the image, and drag across a structure.</p>
`;

/** @param {RunStatus & SelectionProps} props */
export function Profile(props) {
  const { line } = props.selection;
  return line ? html`<${LineProfile} ...${props} line=${line} />` : NO_LINE_MESSAGE;
}

/** @param {RunStatus & SelectionProps & {line: Segment}} props */
function LineProfile({ run, revision, selection, updateSelection, line }) {
  const query = { ...buildLineQuery(line, selection.width_nm), ...buildSelectionQuery(selection) };
  const [profile, error] = useFetchJson(buildRunPath(run.id, "profile", query), revision);
  return html`
    <section class="panel profile">
      <div>
        <dl><dt>FWHM of the highest peak</dt><dd>${error ? "–" : formatFwhm(profile)}</dd></dl>
        <p class="caption">${error || formatFwhmEvidence(profile)}</p>
        <${LineControls} selection=${selection} updateSelection=${updateSelection} />
      </div>
      <${ProfilePlot} label="Localizations along the line" formatTick=${formatLength} profile=${profile} />
    </section>
  `;
}

/** @param {SelectionProps} props */
export const LineControls = ({ selection, updateSelection }) => html`
  <label>
    Width, nm
    <${NumberField} min="1" max="10000" required value=${selection.width_nm}
      onCommit=${(/** @type {number} */ width_nm) => updateSelection({ width_nm })} />
  </label>
  <button onClick=${() => updateSelection({ line: null, tab: "Trends" })}>Remove line</button>
`;

/**
 * Plot `profile`, with a bar at its highest peak's half maximum. Other props go to the plot.
 * @param {{profile: any}} props
 */
export function ProfilePlot({ profile, ...rest }) {
  const { distance_nm = [], counts = [], fwhm_nm, from_nm, to_nm, half } = profile ?? {};
  const halfMaximumBar = distance_nm.map((/** @type {number} */ nm) =>
    fwhm_nm && nm >= from_nm && nm <= to_nm ? half : null,
  );
  const lines = [{ colourName: "accepted", fill: true }, { colourName: "text" }];
  return html`<${Plot} ...${rest} data=${[distance_nm, counts, halfMaximumBar]} lines=${lines} />`;
}

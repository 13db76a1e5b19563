/** A run's frame counts and current settings. */

import { getTableSource } from "./api.js";
import { formatSetting } from "./setting_fields.js";
import { getCurrentSettings } from "./settings.js";
import { formatInteger, formatLength, html } from "./ui.js";

/** @import { Run } from "./api.js" */

/** @param {{run: Run}} props */
export function RunDetails({ run }) {
  const { camera, box, psf, psf_sigma_nm, transport, frames_previewed: previewedCount } = run;
  const source = getTableSource(run);
  const offsetText = source?.moved_nm?.map(formatLength).join(", ") ?? "no";
  const tableFields = { Table: source?.table, "Moved into view (undone in tables)": offsetText };
  const acquisitionFields = {
    ...(psf
      ? { "z range, nm": psf.z_range_nm.map(formatInteger).join(" to ") }
      : { "PSF width σ": psf_sigma_nm ? formatLength(psf_sigma_nm) : "–" }),
    Box: box ? `${box} × ${box} px` : "–",
    Method: formatSetting("method", getCurrentSettings(run).method),
    Frame: `${run.width} × ${run.height} px`,
    "Pixel size": formatLength(camera.pixel_size_nm),
    "EM gain": camera.em_gain > 1 ? formatInteger(camera.em_gain) : "none",
  };
  const psfText = `${psf?.model}, ${psf?.file}`;
  const fields = run.kind === "table" ? tableFields : acquisitionFields;
  return html`
    <section class="panel details">
      <dl class="frame-counts">
        <div><dt>Frames acquired</dt><dd>${formatInteger(run.frames_offered)}</dd></div>
        <div><dt>Analyzed</dt><dd>${formatInteger(run.frames_analyzed)}</dd></div>
        ${previewedCount > 0 && html`<div><dt>Previewed</dt><dd>${formatInteger(previewedCount)}</dd></div>`}
        <div class=${run.frames_dropped ? "error" : ""}>
          <dt>Dropped</dt><dd>${formatInteger(run.frames_dropped)}</dd>
        </div>
      </dl>
      <dl>
        ${Object.entries(fields).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
        ${psf && html`<div><dt>PSF calibration</dt><dd>${psfText}</dd></div>`}
      </dl>
      <footer>
        ${transport && html`<span title="How frames reach streamloc">Via ${transport.replace("-", " ")}</span>`}
        <p class="run-directory">${run.folder}</p>
      </footer>
    </section>
  `;
}

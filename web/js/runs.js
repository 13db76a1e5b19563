/** The list of stored runs, and the form that imports another program's table as a run. */

import { useState } from "../vendor/hooks.js";
import { appendQuery, isViewOnly, useFetchJson, useMutation, VIEW_ONLY_MESSAGE } from "./api.js";
import { formatDateTime, formatInteger, html } from "./ui.js";

/** @import { Run } from "./api.js" */
/** @import { InputChange } from "./controls.js" */
/** @typedef {(id: string | null) => void} SelectRun null follows the newest run */

/** @param {Run} run */
export const getRunName = (run) => run.name || "Unnamed run";

/** @param {{revision: unknown, currentRunId?: string, onSelect: SelectRun}} props */
export function RunList({ revision, currentRunId, onSelect }) {
  const [summaries, error] = useFetchJson("runs", revision);
  const [searchText, setSearchText] = useState("");
  const runs = /** @type {Run[]} */ (summaries ?? []).toReversed();
  const matchesSearch = (/** @type {Run} */ run) =>
    [getRunName(run), formatDateTime(run.started), run.microscope]
      .join(" ")
      .toLowerCase()
      .includes(searchText.toLowerCase());
  const renderRow = (/** @type {Run} */ run) => html`
    <tr key=${run.id} aria-current=${run.id === currentRunId}>
      <td><button title=${run.folder} onClick=${() => onSelect(run.id)}>${getRunName(run)}</button></td>
      <td>${formatDateTime(run.started)}${run.microscope && html`<small>${run.microscope}</small>`}</td>
      <td class="number" data-unit="frames">
        ${formatInteger(run.frames_analyzed)}
        ${run.frames_previewed > 0 && html`<small>+ ${formatInteger(run.frames_previewed)} previewed</small>`}
      </td>
      <td class="number" data-unit="localizations">${formatInteger(run.localizations)}</td>
      <td><span class="state ${run.state}">${run.kind === "table" ? "table" : run.state}</span></td>
    </tr>
  `;
  return html`
    <fieldset disabled=${isViewOnly()}><${TableImportForm} onSelect=${onSelect} /></fieldset>
    ${isViewOnly() && html`<p class="caption">${VIEW_ONLY_MESSAGE}</p>`}
    ${error && html`<p class="caption">${error}</p>`}
    ${
      runs.length > 0 &&
      html`
      <input type="search" aria-label="Find a run" placeholder="Find a run by name or date" value=${searchText}
        onInput=${(/** @type {InputChange} */ { target }) => setSearchText(target.value)} />
      <table class="runs">
        <thead>
          <tr>
            <th>Run</th><th>Started</th>
            <th class="number">Frames</th><th class="number">Localizations</th><th>State</th>
          </tr>
        </thead>
        <tbody>${runs.filter(matchesSearch).map(renderRow)}</tbody>
      </table>
    `
    }
  `;
}

/** @param {{onSelect: SelectRun}} props */
function TableImportForm({ onSelect }) {
  const [files, setFiles] = useState(/** @type {File[]} */ ([]));
  const [pixelNm, setPixelNm] = useState("");
  const [mappingText, setMappingText] = useState("");
  const [busy, setBusy] = useState(false);
  const [mutate, mutationError] = useMutation();
  const sidecars = files.filter(({ name }) => /\.(ya?ml|json)$/i.test(name));
  const tables = files.filter((file) => !sidecars.includes(file));
  const isValid = tables.length === 1 && sidecars.length <= 1;
  const alertText = files.length && !isValid ? "Choose one table, with its YAML file if it has one." : mutationError;
  const isText = isValid && /\.(csv|tsv|txt|dat|xls)$/i.test(tables[0].name);

  const importTable = async (/** @type {Event} */ event) => {
    event.preventDefault();
    setBusy(true);
    const query = { name: tables[0].name, sidecar_bytes: sidecars[0]?.size, pixel_size_nm: pixelNm || null };
    const assignments = isText ? mappingText.split("\n").filter((line) => line.trim()) : [];
    const columns = assignments.map((assignment) => `&column=${encodeURIComponent(assignment)}`).join("");
    const run = await mutate("POST", appendQuery("tables", query) + columns, new Blob([...sidecars, ...tables]));
    setBusy(false);
    if (run) onSelect(run.id);
  };
  return html`
    <form class="table-import" onSubmit=${importTable}>
      <p class="caption">
        Open a table of ThunderSTORM, Picasso (with its YAML), SMAP, DECODE, rapidSTORM, Elyra, N-STORM or ONI,
        or any CSV.
      </p>
      <div class="row">
        <input type="file" multiple aria-label="Table"
          onChange=${(/** @type {InputChange} */ { target }) => setFiles([...(target.files ?? [])])} />
        <label title="The camera pixel. Needed for Picasso without its YAML, SMAP's CSV and positions in pixels">
          Pixel, nm
          <input type="number" min="1" step="any" placeholder="auto" value=${pixelNm}
            onInput=${(/** @type {InputChange} */ { target }) => setPixelNm(target.value)} />
        </label>
        <button class="primary" disabled=${busy || !isValid}>${busy ? "Opening…" : "Open"}</button>
      </div>
      ${
        isText &&
        html`
        <label class="column-mapping">
          Column mapping, one per line, if the format is not recognized
          <textarea rows="4" spellcheck=${false} placeholder=${"x=HEADING:nm\ny=HEADING:nm\nframe=HEADING"}
            value=${mappingText} onInput=${(/** @type {InputChange} */ { target }) => setMappingText(target.value)} />
        </label>
      `
      }
      ${alertText && html`<p class="alert" role="alert">${alertText}</p>`}
    </form>
  `;
}

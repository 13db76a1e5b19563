/** Selects or uploads the PSF calibration that makes an analysis 3D. */

import { useState } from "../vendor/hooks.js";
import { appendQuery, useFetchJson } from "./api.js";
import { Select } from "./controls.js";
import { formatInteger, html } from "./ui.js";

/** @import { Psf, Run } from "./api.js" */
/** @import { InputChange } from "./controls.js" */

/**
 * @param {object} props
 * @param {string | null} props.selectedFile
 * @param {Run | null} props.openRun
 * @param {(file: string | null) => void} props.onSelect
 * @param {(file: File) => Promise<void>} props.onUpload
 */
export function PsfSelector({ selectedFile, openRun, onSelect, onUpload }) {
  const [uploadCount, setUploadCount] = useState(0);
  const [records] = useFetchJson(appendQuery("psfs", { run: openRun?.id, uploads: uploadCount }));
  const psfs = /** @type {Psf[]} */ (records ?? []);

  const handleUpload = async (/** @type {InputChange} */ { target }) => {
    const [file] = target.files ?? [];
    if (file) await onUpload(file);
    target.value = "";
    setUploadCount(uploadCount + 1);
  };

  const names = new Set([...psfs.map(({ file }) => file), selectedFile].filter(Boolean));
  const choices = { "": "None (2D)", ...Object.fromEntries([...names].map((name) => [name, name])) };
  const psf = psfs.find(({ file }) => file === selectedFile);
  const zRange = psf?.z_range_nm.map(formatInteger).join(" to ");
  const description = psf
    ? `${psf.file}: Model ${psf.model}, z from ${zRange} nm, pixel size ${psf.pixel_size_nm} nm.`
    : "For 3D, upload a bead calibration from streamloc calibrate psf.";
  const scopeNote = openRun?.recording ? " The run that is recording keeps its own: this is for the next." : "";
  return html`
    <div class="calibration">
      <label for="psf">PSF calibration</label>
      <${Select} id="psf" value=${selectedFile ?? ""} choices=${choices}
        onChange=${(/** @type {string} */ name) => onSelect(name || null)} />
      <label class="upload">Upload and use…<input type="file" accept=".psf" onChange=${handleUpload} /></label>
      <small>${description + scopeNote}</small>
    </div>
  `;
}

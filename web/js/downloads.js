/** Download links for a run's tables, images and report. */

import { useState } from "../vendor/hooks.js";
import { buildRunPath, fetchApi, getViewToken, hasZ } from "./api.js";
import { useColourQuery } from "./colour_settings.js";
import { NumberField } from "./controls.js";
import { formatRowCount, formatSentences, NO_ROWS_MESSAGE, useRowCount } from "./row_count.js";
import { buildSelectionQuery, isFiltered } from "./selection.js";
import { downloadBlob, formatLength, html } from "./ui.js";

/** @import { Analysis, Run } from "./api.js" */
/** @import { Selection } from "./selection.js" */

const MAX_FETCHED_ROWS = 5e6; // a longer table may exceed the browser's memory
const FILES = [
  ["report.html", "Report", "One HTML file: image, plots, settings and methods"],
  ["image.png", "PNG image", "The whole field, in the screen's colours"],
  ["image.tif", "TIFF image", "The whole field, calibrated for Fiji"],
  ["image.colour.tif", "Colour TIFF", "In the screen's colours, calibrated for Fiji"],
  ["image.stack.tif", "z-stack TIFF", "Slices through the whole field, for Fiji"],
  ["table.csv", "ThunderSTORM table", "CSV"],
  ["table.hdf5", "Picasso table", "HDF5 and YAML, in a zip"],
  ["table.smap.csv", "SMAP table", "CSV"],
  ["table.parquet", "Parquet table", "For pandas, Polars or R"],
];

/** @param {{run: Run, analysis: Analysis, selection: Selection}} props */
export function Downloads({ run, analysis, selection }) {
  const [pixelNm, setPixelNm] = useState(/** @type {number | null} */ (null));
  const [z_slice_nm, setSliceNm] = useState(/** @type {number | null} */ (null));
  const [message, setMessage] = useState("");
  const [streamedCount, setStreamedCount] = useState(0);
  const [rowCount, countError] = useRowCount(run, analysis, selection, streamedCount);
  const colourQuery = useColourQuery(run, selection);
  if (!run.localizations) return html`<p class="caption">This run has no localizations to download.</p>`;

  /** Download a file, and return its row count and warnings as text. @param {string} path @param {string} file */
  const fetchFile = async (path, file) => {
    const response = await fetchApi(path);
    const [warning, note, rows] = ["Warning", "Note", "Rows"].map((key) => response.headers.get(`Streamloc-${key}`));
    const stem = `${run.folder.split(/[\\/]/).at(-1)}${warning ? "_incomplete" : ""}`;
    const fileName = `${stem}.${file.replace(/^\w+\./, "").replace("hdf5", "zip")}`;
    downloadBlob(await response.blob(), fileName);
    const [selected, total] = (rows ?? "").split("/").map(Number);
    const problems = formatSentences([warning ?? "", note ?? ""].filter(Boolean));
    return `Saved ${fileName} with ${formatRowCount({ selected, total }, selection)}. ${problems}`;
  };
  const renderLink = (/** @type {string[]} */ [file, name, description]) => {
    const isTable = file.startsWith("table");
    const path = buildRunPath(run.id, `download/${file}`, {
      ...buildSelectionQuery(selection),
      ...(!isTable && colourQuery),
      ...(file.startsWith("image") && { image_pixel_nm: pixelNm, z_slice_nm }),
      token: getViewToken(),
    });
    const handleClick = async (/** @type {Event} */ event) => {
      setMessage(`${name}: it appears among the browser's downloads when it is ready. A long run takes a while.`);
      // The browser streams a long table itself, so a new count checks the run's files.
      if (isTable && run.localizations > MAX_FETCHED_ROWS) return setStreamedCount(streamedCount + 1);
      event.preventDefault();
      setMessage(await fetchFile(path, file).catch((error) => `Not done: ${error.message}`));
    };
    return html`<a href="api/${path}" download onClick=${handleClick}><b>${name}</b> <small>${description}</small></a>`;
  };
  const files = FILES.filter(([file]) => hasZ(run) || !/^image\.\w+\.tif/.test(file));
  const { applied, largest_nm } = analysis.drift;
  const driftLabel = applied ? `drift of ${formatLength(largest_nm)} corrected` : "drift corrected where significant";
  const selectionLabels = [
    rowCount ? formatRowCount(rowCount, selection) : countError ? "not counted" : "counting…",
    selection.drift ? driftLabel : "raw positions",
    selection.merged ? "blinks merged" : "blinks not merged",
    ...(selection.remove_fiducials ? ["fiducials removed"] : []),
    isFiltered(selection) ? "filtered" : "not filtered",
  ];
  const warnings = rowCount && (rowCount.damaged || run.state !== "running") ? rowCount.warnings : [];
  const warning = countError
    ? formatSentences([countError])
    : `${formatSentences(warnings)} ${rowCount?.total && !rowCount.selected ? NO_ROWS_MESSAGE : ""}`;
  return html`
    <p class="caption">
      As on the screen: <b>${selectionLabels.join(", ")}</b>.
      ${run.state === "running" && " Files hold what is stored so far."}
    </p>
    ${warning.trim() && html`<p class="alert" role="alert">${warning}</p>`}
    <div class="downloads">${files.map(renderLink)}</div>
    <div class="row">
      <label>Image pixel, nm <${NumberField} min="0.5" placeholder="auto"
        value=${pixelNm} onCommit=${setPixelNm} /></label>
      ${
        hasZ(run) &&
        html`<label>Slice, nm <${NumberField} min="1" placeholder="50"
          value=${z_slice_nm} onCommit=${setSliceNm} /></label>`
      }
    </div>
    ${message && html`<p class="alert download-result" role="alert">${message}</p>`}
  `;
}

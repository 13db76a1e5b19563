/** Instructions shown before the first run, and the list of keyboard shortcuts. */

import { html } from "./ui.js";

const SHORTCUTS = {
  "Alt+O": "Laser off",
  "Tab, Space": "Move to a control, and activate it",
  Arrows: "Pan an image, move a slider, or change tabs",
  "+ and −": "Zoom, as do the wheel and a pinch",
  0: "Show the whole field of view, as does a double-click",
  Enter: "After Line or Region: set an end point at the crosshair",
  Escape: "Cancel drawing, or close this panel",
};

const CAMERA_FLAGS = "--pixel-size 100 --offset 100 --electrons-per-adu 0.5";

export const KeyboardHelp = () => html`
  <dl class="keys">${Object.entries(SHORTCUTS).map(([key, action]) => html`<dt>${key}</dt><dd>${action}</dd>`)}</dl>
`;

/** @param {{address: string, children: unknown}} props */
export function EmptyState({ address, children }) {
  const pythonLines = [
    "camera = streamloc.Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5)",
    `with streamloc.Client("${address}", camera) as client:`,
    "    for frame in frames:",
    "        client.send(frame)",
  ];
  return html`
    <div class="empty-state">
      <h2>Waiting for frames</h2>
      <p>The image appears here as soon as an acquisition starts. Watch the directory that Micro-Manager saves to:</p>
      <pre>streamloc watch DIRECTORY --to ${address} ${CAMERA_FLAGS}</pre>
      <p>Or replay a saved movie. In both, use your camera's pixel size, offset and gain:</p>
      <pre>streamloc replay movie.tif --to ${address} ${CAMERA_FLAGS}</pre>
      <p>Or send frames from Python:</p>
      <pre>${pythonLines.join("\n")}</pre>
      <h2>Earlier runs</h2>
      ${children}
    </div>
  `;
}

/** The panel shared by all images: a canvas, zoom buttons, a scale bar and a colour bar. */

import { useEffect, useRef, useState } from "../vendor/hooks.js";
import { ImageCanvas } from "./image_canvas.js";
import { ShapeOverlay } from "./shape_overlay.js";
import { downloadBlob, formatCompact, formatInteger, formatLength, html } from "./ui.js";
import { ZOOM_STEP } from "./viewport.js";

/** @import { RasterImage } from "./api.js" */
/** @import { ContrastLimits, Palette } from "./colour.js" */
/** @import { InputChange } from "./controls.js" */
/** @import { CanvasConfig, CanvasState } from "./image_canvas.js" */
/** @import { DrawingOptions } from "./shape_overlay.js" */
/** @import { Viewport } from "./viewport.js" */
/**
 * @typedef {object} ViewerProps
 * @property {number} minScale the zoom limit, in nm per CSS pixel
 * @property {string} title
 * @property {string} unit of the colour bar
 * @property {(state: CanvasState) => unknown} renderCaption
 * @property {(state: CanvasState) => string} getEmptyMessage returns why there is nothing to show, or ""
 * @property {(state: CanvasState) => unknown} renderFooter the controls below the image
 * @property {(saveSnapshot: () => void) => unknown} [renderTools] the buttons above the image
 * @property {DrawingOptions} [drawing]
 * @property {(fraction: number) => void} [onDividerMove] receives the comparison divider's position
 */

/** A viewer is bound to one run: give it a new `key` for another. @param {CanvasConfig & ViewerProps} props */
export function Viewer({
  minScale,
  title,
  unit,
  renderCaption,
  getEmptyMessage,
  renderFooter,
  renderTools,
  drawing,
  onDividerMove,
  ...config
}) {
  const { run, connected, imageOptions, comparison } = config;
  const canvas = useRef(/** @type {HTMLCanvasElement | null} */ (null));
  const imageCanvas = useRef(/** @type {ImageCanvas | null} */ (null));
  const [state, setState] = useState(/** @type {CanvasState} */ ({ scale: 0, limits: null, loaded: false, error: "" }));

  useEffect(() => {
    imageCanvas.current = new ImageCanvas(
      /** @type {HTMLCanvasElement} */ (canvas.current),
      config,
      minScale,
      setState,
    );
    return () => imageCanvas.current?.stop();
  }, []);
  if (imageCanvas.current) imageCanvas.current.config = config;

  const errorMessage = connected && state.error && `No picture: ${state.error}`;
  const message = errorMessage || (state.loaded ? getEmptyMessage(state) : "Loading…");
  const viewport = imageCanvas.current?.viewport;
  const { limits, image } = state;
  const region = config.field ? null : run.feedback.goal.region;
  const colourLabel = formatColourLabel(image);
  const saveSnapshot = () =>
    viewport && downloadView(viewport, `${run.name || run.id} ${imageOptions.kind}`, colourLabel, imageOptions.palette);
  return html`
    <section class="panel viewer ${imageOptions.kind}" aria-label=${title}>
      <header>
        <h2>${title}</h2>
        <span class="caption">${renderCaption(state)}</span>
        <div class="tools">
          ${renderTools?.(saveSnapshot)}
          <button title="Key: −" aria-label="Zoom out" onClick=${() => viewport?.zoom(1 / ZOOM_STEP)}>−</button>
          <button title="Key: +" aria-label="Zoom in" onClick=${() => viewport?.zoom(ZOOM_STEP)}>+</button>
          <button title="Show the whole field (0, or double-click)" onClick=${() => viewport?.fit()}>Fit</button>
        </div>
      </header>
      <div class="canvas-container">
        <canvas ref=${canvas} tabindex="0" role="img" aria-label="${title}: arrow keys pan, + and − zoom" />
        ${viewport && html`<${ShapeOverlay} viewport=${viewport} region=${region} ...${drawing} />`}
        ${
          comparison &&
          html`
          <div class="divider" style=${{ width: `${100 * comparison.fraction}%` }}><span>Widefield</span></div>
          <input class="divider-slider" type="range" aria-label="Divider" min="0" max="1" step="0.005"
            value=${comparison.fraction}
            onInput=${(/** @type {InputChange} */ { target }) => onDividerMove?.(target.valueAsNumber)} />
        `
        }
        ${message && html`<p class="message">${message}</p>`}
        ${
          limits &&
          viewport &&
          html`
          <${ScaleBar} ...${computeScaleBar(viewport)} />
          <div class="colour-bar">
            ${colourLabel || `${formatLimits(limits)} ${unit}`}
            <i style=${{ background: imageOptions.palette.css }} />
          </div>
        `
        }
      </div>
      <footer>${renderFooter(state)}</footer>
    </section>
  `;
}

/** @param {ContrastLimits} limits */
const formatLimits = ({ low, high }) => `${formatCompact(Math.round(low))} – ${formatCompact(high)}`;

/** Return the colour bar's label, or "" if the colours show intensity. @param {RasterImage} [image] */
function formatColourLabel(image) {
  if (!image?.by || !image.colourPlane.length) return "";
  const [low, high] = (image.span ?? []).map(formatInteger);
  const labels = { time: `frames ${low} – ${high}`, depth: `z ${low} to ${high} nm`, azimuth: `${low}° to ${high}°` };
  return labels[image.by];
}

/** Return the label and the CSS pixels of the longest round length that fits. @param {Viewport} viewport */
function computeScaleBar({ transform, width }) {
  const maxLengthNm = transform.scale * Math.min(160, width / 4);
  const decade = 10 ** Math.floor(Math.log10(maxLengthNm));
  const nm = decade * ([5, 2].find((step) => step * decade <= maxLengthNm) ?? 1);
  return { label: formatLength(nm), pixels: nm / transform.scale };
}

/** @param {ReturnType<typeof computeScaleBar>} props */
const ScaleBar = ({ label, pixels }) =>
  html`<div class="scale-bar">${label}<i style=${{ width: `${pixels}px` }} /></div>`;

/**
 * Download the viewport's canvas as a PNG, with a scale bar, and with a colour bar if `colourLabel` is not empty.
 * @param {Viewport} viewport @param {string} name @param {string} colourLabel @param {Palette} palette
 */
async function downloadView(viewport, name, colourLabel, { stops }) {
  const { canvas, width, height } = viewport;
  const copy = new OffscreenCanvas(canvas.width, canvas.height);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (copy.getContext("2d"));
  context.fillRect(0, 0, copy.width, copy.height);
  context.drawImage(canvas, 0, 0);
  context.scale(devicePixelRatio, devicePixelRatio);
  const { label, pixels } = computeScaleBar(viewport);
  Object.assign(context, { fillStyle: "#fff", font: "14px sans-serif", textAlign: "center" });
  context.fillRect(16, height - 20, pixels, 4);
  context.fillText(label, 16 + pixels / 2, height - 26);
  if (colourLabel) {
    context.fillText(colourLabel, width - 86, height - 26);
    const gradient = context.createLinearGradient(width - 156, 0, width - 16, 0);
    stops.forEach((stop, index) => gradient.addColorStop(index / (stops.length - 1), stop));
    context.fillStyle = gradient;
    context.fillRect(width - 156, height - 20, 140, 6);
  }
  downloadBlob(await copy.convertToBlob(), `${name}.png`);
}

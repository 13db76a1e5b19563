/** The latest camera frame with its spots marked, and the legend of spot counts by status. */

import { buildQuantileFunction, GREY } from "./colour.js";
import { Contrast } from "./contrast.js";
import { Switch } from "./controls.js";
import { useSessionState } from "./session_state.js";
import { formatInteger, formatPercent, getCssColour, html } from "./ui.js";
import { Viewer } from "./viewer.js";

/** @import { Run } from "./api.js" */
/** @import { ContrastLimits } from "./colour.js" */
/** @import { CanvasState } from "./image_canvas.js" */
/** @import { ImageOptions } from "./image_poller.js" */

/** Each status has a CSS variable of the same name for its colour. */
const STATUS_DESCRIPTIONS = {
  accepted: "One molecule, localized",
  overlap: "Too elliptical for one molecule: if these are many, lower the activation",
  dense: "In a region with too many molecules to tell apart: lower the activation",
  edge: "Too close to the frame's border to measure",
  faint: "Not significant once measured",
  narrow: "Sharper than the optics allow: a hot pixel or a cosmic ray",
  wide: "Far out of focus, or a blotch of background",
  unsettled: "The estimate did not converge, or left the spot",
  saturated: "Has saturated pixels, which this estimator cannot leave out: use mle, or lower the gain",
  out_of_range: "Beyond the z range of the PSF calibration: if these are many, refocus",
  misfit: "Explained worse by its fit than the minimum p-value in the settings allows",
  too_dim: "Fewer photons than the settings allow",
  too_bright: "More photons than the settings allow",
};

/** For the statuses whose own name is not the usual term. @type {Record<string, string>} */
const STATUS_LABELS = { unsettled: "failed fit", misfit: "poor fit" };

/** Only some settings produce these statuses, so the legend hides them while their count is zero. */
const OPTIONAL_STATUSES = ["out_of_range", "misfit", "too_dim", "too_bright"];

/**
 * Keep a frame without spots dark, instead of stretching its noise to white.
 * @type {ImageOptions["computeAutoLimits"]}
 */
function computeAutoLimits(values) {
  const quantile = buildQuantileFunction(values, -Infinity);
  const low = quantile(0.02);
  return { low, high: Math.max(quantile(0.997), low + 6 * (quantile(0.5) - low), low + 1) };
}

/**
 * Mark accepted spots with circles and rejected ones with squares, so that colour is not the only cue.
 * @param {Run} run @returns {ImageOptions["drawOverlay"]}
 */
const createSpotOverlay = (run) => (context, image, viewport) => {
  const radius = Math.max(3, (3.5 * run.camera.pixel_size_nm) / viewport.transform.scale);
  context.lineWidth = 1.2;
  for (const [status, positions] of Object.entries(image.spots ?? {})) {
    context.strokeStyle = getCssColour(status);
    context.beginPath();
    for (const position of positions) {
      const [u, v] = viewport.toScreen(...position);
      context.moveTo(u + radius, v);
      if (status === "accepted") context.arc(u, v, radius, 0, 2 * Math.PI);
      else context.rect(u - radius, v - radius, 2 * radius, 2 * radius);
    }
    context.stroke();
  }
};

/** @param {{run: Run, connected: boolean}} props */
export function CameraFrame({ run, connected }) {
  const [{ showSpots, manualLimits }, updateState] = useSessionState("camera", {
    showSpots: true,
    manualLimits: /** @type {ContrastLimits | null} */ (null),
  });
  const drawOverlay = showSpots ? createSpotOverlay(run) : undefined;
  const noFrameMessage = run.state === "running" ? "Waiting for a frame…" : "Camera frames are not stored with a run.";
  return html`
    <${Viewer}
      run=${run}
      connected=${connected}
      imageOptions=${{ kind: "frame", palette: GREY, computeAutoLimits, manualLimits, drawOverlay }}
      minScale=${run.camera.pixel_size_nm / 40}
      title="Camera"
      unit="photons"
      renderCaption=${(/** @type {CanvasState} */ { image }) => image && `frame ${formatInteger(image.frame ?? 0)}`}
      getEmptyMessage=${(/** @type {CanvasState} */ { image }) => (image ? "" : noFrameMessage)}
      renderFooter=${(/** @type {CanvasState} */ { limits }) => html`
        <${Switch} label="Spots" title="Mark the spots that were found" on=${showSpots}
          onChange=${(/** @type {boolean} */ showSpots) => updateState({ showSpots })} />
        <${Contrast} limits=${limits} manualLimits=${manualLimits} decades=${5} onChange=${updateState} />
      `}
    />
  `;
}

/** @param {{run: Run}} props */
export function Legend({ run }) {
  /** @type {Record<string, number>} */
  const counts = { ...run.rejected, accepted: run.localizations };
  const total = Object.values(counts).reduce((sum, count) => sum + count);
  return html`
    <ul class="panel legend" aria-label="Spots in this run, by status">
      ${Object.entries(STATUS_DESCRIPTIONS).map(([status, description]) => {
        const count = counts[status] ?? 0;
        const isHidden = !count && OPTIONAL_STATUSES.includes(status);
        return html`
          <li hidden=${isHidden} class="${status} ${count ? "" : "zero-count"}"
            title="${description} (${formatPercent(count, total)} of spots)">
            <i style=${{ color: `var(--${status})` }} />
            <span>${STATUS_LABELS[status] ?? status.replaceAll("_", " ")}</span>
            ${status === "accepted" && html`<small>${formatPercent(count, total)}</small>`}
            <b>${formatInteger(count)}</b>
          </li>
        `;
      })}
    </ul>
  `;
}

/** Polls the server for one kind of image of a view, one request at a time, and draws the responses. */

import { fetchImage } from "./api.js";

/** @import { Query, RasterImage, Run } from "./api.js" */
/** @import { ContrastLimits, Palette } from "./colour.js" */
/** @import { Viewport } from "./viewport.js" */
/**
 * Which image to request, and how to draw it.
 * @typedef {object} ImageOptions
 * @property {"image" | "side" | "frame" | "widefield"} kind
 * @property {Palette} palette
 * @property {(values: Float32Array) => ContrastLimits} computeAutoLimits
 * @property {ContrastLimits | null} [manualLimits] overrides the automatic contrast
 * @property {Query} [query] additional query parameters
 * @property {number} [intervalMs] between requests during a live run
 * @property {number} [revision] changes when the same request would return a different image
 * @property {boolean} [smooth] whether to interpolate between pixels
 * @property {(context: CanvasRenderingContext2D, image: RasterImage, viewport: Viewport) => void} [drawOverlay]
 * @property {(context: CanvasRenderingContext2D, viewport: Viewport) => void} [drawAxes] not clipped to the field
 */
/** @typedef {{image: RasterImage, autoLimits: ContrastLimits, canvas?: OffscreenCanvas, renderKey?: string}} Layer */

const REFRESH_MS = 80;
const RETRY_MS = 1000;
const CONTRAST_SMOOTHING = 0.25; // fraction of the change in contrast applied per live image, to reduce flicker

/** Return the values of `image` with NaN on its fiducials, unless nothing else is lit. @param {RasterImage} image */
function excludeFiducials({ values, fiducial_spans }) {
  if (!fiducial_spans?.length) return values;
  const maskedValues = values.slice();
  for (const [start, stop] of fiducial_spans) maskedValues.fill(NaN, start, stop);
  return maskedValues.some((value) => value > 0) ? maskedValues : values;
}

export class ImagePoller {
  /** @type {Layer | null} */
  #layer = null;
  /** @type {Layer | null} the whole field, drawn behind `#layer` while the view moves */
  #overviewLayer = null;
  #lastRequest = { view: "", query: "", progress: "" };
  #lastRequestMs = 0;
  #nextRequestMs = 0;
  responseCount = 0;
  loaded = false;
  error = "";

  /** @param {ImageOptions} imageOptions */
  constructor(imageOptions) {
    this.imageOptions = imageOptions;
  }

  get image() {
    return this.#layer?.image;
  }

  get limits() {
    return this.#layer && (this.imageOptions.manualLimits ?? this.#layer.autoLimits);
  }

  /** Request an image if the view changed or a refresh is due. @param {Run} run @param {Viewport} viewport */
  async refresh(run, viewport) {
    const startMs = performance.now();
    if (startMs < this.#nextRequestMs) return;
    const { kind, query, revision, intervalMs = REFRESH_MS } = this.imageOptions;
    const view = viewport.getView();
    const progress = `${run.state} ${run.frames_analyzed} ${revision}`;
    const currentRequest = { view: JSON.stringify(view), query: JSON.stringify(query), progress };
    const queryChanged = currentRequest.query !== this.#lastRequest.query;
    const viewChanged = queryChanged || currentRequest.view !== this.#lastRequest.view;
    const isLive = run.state === "running";
    const isIncomplete = this.error || (this.image?.complete ?? 1) < 1;
    const isDue = isLive ? startMs >= this.#lastRequestMs + intervalMs : progress !== this.#lastRequest.progress;
    if (!viewChanged && !isIncomplete && !isDue) return;

    const { isFitted } = viewport;
    let delayMs = RETRY_MS;
    this.#lastRequest = currentRequest;
    this.#lastRequestMs = startMs;
    this.#nextRequestMs = Infinity;
    try {
      const image = await fetchImage(run.id, kind, { ...view, ...query });
      this.#layer = image && { image, autoLimits: this.#updateLimits(image, isLive && !viewChanged) };
      if (isFitted || queryChanged) this.#overviewLayer = isFitted ? this.#layer : null;
      this.loaded = true;
      this.error = "";
      // Wait as long as the request took, so that on a busy machine the analysis has priority.
      const elapsedMs = performance.now() - startMs;
      delayMs = viewChanged ? 0 : Math.min(elapsedMs, RETRY_MS);
    } catch (error) {
      this.error = /** @type {Error} */ (error).message;
    }
    this.#nextRequestMs = performance.now() + delayMs;
    this.responseCount++;
  }

  /** @param {RasterImage} image @param {boolean} isSmoothed @returns {ContrastLimits} */
  #updateLimits(image, isSmoothed) {
    const { low, high } = this.imageOptions.computeAutoLimits(excludeFiducials(image));
    const previous = (isSmoothed && this.#layer?.autoLimits) || { low, high };
    return {
      low: previous.low + CONTRAST_SMOOTHING * (low - previous.low),
      high: previous.high + CONTRAST_SMOOTHING * (high - previous.high),
    };
  }

  /** @param {CanvasRenderingContext2D} context @param {Viewport} viewport */
  draw(context, viewport) {
    const { palette, manualLimits, smooth, drawOverlay } = this.imageOptions;
    const renderKey = JSON.stringify([palette.css, manualLimits]);
    for (const layer of new Set([this.#overviewLayer, this.#layer])) {
      if (!layer) continue;
      const { image } = layer;
      if (!layer.canvas || layer.renderKey !== renderKey) {
        layer.canvas = palette.render(image, manualLimits ?? layer.autoLimits);
      }
      layer.renderKey = renderKey;
      const zoom = image.pixel_nm / viewport.transform.scale;
      context.imageSmoothingEnabled = smooth || zoom < 2;
      const corner = viewport.toScreen(image.left_nm, image.top_nm);
      context.drawImage(layer.canvas, ...corner, image.width * zoom, image.height * zoom);
    }
    if (this.image) drawOverlay?.(context, this.image, viewport);
  }
}

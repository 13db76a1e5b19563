/** A canvas that shows polled images, and optionally a comparison image left of a divider. */

import { ImagePoller } from "./image_poller.js";
import { loadSessionValue, saveSessionValue } from "./session_state.js";
import { Viewport } from "./viewport.js";

/** @import { RasterImage, Run } from "./api.js" */
/** @import { ContrastLimits } from "./colour.js" */
/** @import { ImageOptions } from "./image_poller.js" */
/** @typedef {{imageOptions: ImageOptions, fraction: number}} Comparison `fraction` of the canvas's width */
/**
 * @typedef {object} CanvasConfig
 * @property {Run} run
 * @property {boolean} connected
 * @property {ImageOptions} imageOptions
 * @property {Comparison | null} [comparison]
 * @property {Field} [field]
 */
/** @typedef {{width: number, height: number, name: string}} Field in nm, if not the camera's */
/**
 * @typedef {object} CanvasState
 * @property {number} scale
 * @property {ContrastLimits | null} limits
 * @property {RasterImage} [image]
 * @property {boolean} loaded
 * @property {string} error
 */

export class ImageCanvas {
  /** @type {ImagePoller | null} */
  #comparisonPoller = null;
  #lastDrawKey = "";
  #animationId = 0;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {CanvasConfig} config may later be replaced by another config for the same run
   * @param {number} minScale the zoom limit, in nm per CSS pixel
   * @param {(state: CanvasState) => void} onChange called whenever the canvas changes
   */
  constructor(canvas, config, minScale, onChange) {
    const { run, imageOptions } = config;
    const pixelNm = run.camera.pixel_size_nm;
    const [rows, columns] = (imageOptions.kind === "image" && run.psf?.field) || [run.height, run.width];
    const { field = { width: columns * pixelNm, height: rows * pixelNm, name: imageOptions.kind } } = config;
    this.storageKey = `${run.id} ${field.name} view`;
    this.viewport = new Viewport(canvas, field, minScale, loadSessionValue(this.storageKey));
    this.config = config;
    this.poller = new ImagePoller(imageOptions);
    this.onChange = onChange;
    this.#scheduleFrame(performance.now());
  }

  stop() {
    cancelAnimationFrame(this.#animationId);
  }

  /** Browsers pause animation frames in a hidden tab, so such a tab requests no images. @param {number} previousMs */
  #scheduleFrame(previousMs) {
    this.#animationId = requestAnimationFrame((nowMs) => {
      this.#scheduleFrame(nowMs);
      const { run, connected, imageOptions, comparison } = this.config;
      this.poller.imageOptions = imageOptions;
      this.#comparisonPoller = comparison ? (this.#comparisonPoller ?? new ImagePoller(comparison.imageOptions)) : null;
      this.viewport.animate(Math.max(nowMs - previousMs, 0));
      if (connected) for (const poller of [this.poller, this.#comparisonPoller]) poller?.refresh(run, this.viewport);
      this.#draw();
    });
  }

  #draw() {
    const { viewport, poller } = this;
    const { canvas, field, transform, width, height } = viewport;
    const { imageOptions, comparison } = this.config;
    const contentKey = [
      poller.responseCount,
      imageOptions.palette.css,
      imageOptions.manualLimits,
      !imageOptions.drawOverlay,
      this.#comparisonPoller?.responseCount,
    ];
    const drawKey = JSON.stringify([transform, width, height, devicePixelRatio, comparison?.fraction, contentKey]);
    if (drawKey === this.#lastDrawKey) return;
    this.#lastDrawKey = drawKey;
    saveSessionValue(this.storageKey, viewport.isFitted ? null : viewport.target);

    canvas.width = Math.round(width * devicePixelRatio); // setting the size also clears the canvas
    canvas.height = Math.round(height * devicePixelRatio);
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    context.rect(...viewport.toScreen(0, 0), field.width / transform.scale, field.height / transform.scale);
    context.fill();
    context.clip();
    poller.draw(context, viewport);
    if (comparison) {
      context.beginPath();
      context.rect(0, 0, comparison.fraction * width, height);
      context.fill();
      context.clip();
      this.#comparisonPoller?.draw(context, viewport);
    }
    context.restore();
    imageOptions.drawAxes?.(context, viewport);
    const { limits, image, loaded, error } = poller;
    this.onChange({
      scale: transform.scale,
      limits,
      image,
      loaded,
      error: error || (this.#comparisonPoller?.error ?? ""),
    });
  }
}

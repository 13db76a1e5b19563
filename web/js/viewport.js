/** The part of the sample that a canvas shows, and its pan and zoom by mouse, touch and keyboard. */

/** @import { View } from "./api.js" */
/** @typedef {{x: number, y: number, scale: number}} Transform the centre in nm, and nm per CSS pixel */

const EASING_TIME_MS = 60;
const MAX_VIEW_SIZE_PX = 2048; // the server's limit on a view
const KEY_PAN_PX = 80;
export const ZOOM_STEP = 1.6;

export class Viewport {
  /** @type {Transform | null} the transform to animate to; null fits the whole field */
  #target = null;
  /** @type {Map<number, [number, number]>} */
  #pointers = new Map();

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {{width: number, height: number}} field in nm
   * @param {number} minScale the zoom limit, in nm per CSS pixel
   * @param {Transform | null} target
   */
  constructor(canvas, field, minScale, target) {
    this.#target = target;
    this.canvas = canvas;
    this.field = field;
    this.minScale = minScale;
    this.width = this.height = 1;
    this.#updateSize();
    /** @type {Transform} the displayed transform, which eases towards `target` */
    this.transform = this.target;

    canvas.onwheel = (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 5 : 1);
      this.zoom(Math.exp(-0.0025 * pixels), event.offsetX, event.offsetY);
    };
    canvas.ondblclick = () => this.fit();
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    };
    canvas.onpointermove = (event) => this.#handlePointerMove(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.#pointers.delete(event.pointerId);
    canvas.onkeydown = (event) => this.#handleKeyDown(event);
  }

  get #fittedTransform() {
    const { width, height } = this.field;
    return { x: width / 2, y: height / 2, scale: Math.max(width / this.width, height / this.height) };
  }

  get target() {
    return this.#target ?? this.#fittedTransform;
  }

  get isFitted() {
    return this.#target === null;
  }

  fit() {
    this.#target = null;
  }

  /** Zoom in by `factor` about the CSS pixel (u, v). @param {number} factor */
  zoom(factor, u = this.width / 2, v = this.height / 2) {
    const { x, y, scale } = this.target;
    const nextScale = Math.max(scale / factor, Math.min(this.minScale, scale));
    const scaleChange = scale - nextScale;
    if (nextScale >= this.#fittedTransform.scale) this.fit();
    else this.#setTarget(x + (u - this.width / 2) * scaleChange, y + (v - this.height / 2) * scaleChange, nextScale);
  }

  /** Move the image by (du, dv) CSS pixels. @param {number} du @param {number} dv */
  pan(du, dv) {
    const { x, y, scale } = this.target;
    if (du || dv) this.#setTarget(x - du * scale, y - dv * scale, scale);
  }

  /** Advance the animation towards `target`. @param {number} elapsedMs */
  animate(elapsedMs) {
    this.#updateSize();
    const { target, transform } = this;
    const { x, y, scale } = transform;
    const distancePx = Math.hypot(target.x - x, target.y - y, (target.scale - scale) * this.width) / target.scale;
    const step = 1 - Math.exp(-elapsedMs / EASING_TIME_MS);
    const eased = {
      x: x + (target.x - x) * step,
      y: y + (target.y - y) * step,
      scale: scale + (target.scale - scale) * step,
    };
    this.transform = distancePx < 0.5 || this.#pointers.size ? target : eased;
  }

  /** Convert a position in nm to CSS pixels. @param {number} x @param {number} y @returns {[number, number]} */
  toScreen(x, y) {
    const { transform } = this;
    return [
      (x - transform.x) / transform.scale + this.width / 2,
      (y - transform.y) / transform.scale + this.height / 2,
    ];
  }

  /**
   * Convert CSS pixels to the nearest position in the field, in nm.
   * @param {number} u @param {number} v @returns {[number, number]}
   */
  toField(u, v) {
    const { x, y, scale } = this.transform;
    return this.#clampToField(x + (u - this.width / 2) * scale, y + (v - this.height / 2) * scale);
  }

  /** @param {number} x @param {number} y @returns {[number, number]} */
  #clampToField(x, y) {
    return [Math.min(Math.max(x, 0), this.field.width), Math.min(Math.max(y, 0), this.field.height)];
  }

  /** Return `target` as the view parameters of an image request. @returns {View} */
  getView() {
    const { x, y, scale } = this.target;
    const pixelRatio = Math.min(devicePixelRatio, MAX_VIEW_SIZE_PX / Math.max(this.width, this.height));
    return {
      left_nm: x - (scale * this.width) / 2,
      top_nm: y - (scale * this.height) / 2,
      pixel_nm: scale / pixelRatio,
      width: Math.min(Math.ceil(this.width * pixelRatio), MAX_VIEW_SIZE_PX),
      height: Math.min(Math.ceil(this.height * pixelRatio), MAX_VIEW_SIZE_PX),
    };
  }

  #updateSize() {
    this.width = this.canvas.clientWidth || this.width;
    this.height = this.canvas.clientHeight || this.height;
  }

  /**
   * Clamp the centre to the field, so that the sample cannot be panned out of view.
   * @param {number} x @param {number} y @param {number} scale
   */
  #setTarget(x, y, scale) {
    [x, y] = this.#clampToField(x, y);
    this.#target = { x, y, scale };
  }

  /** One pointer pans; with two, the other is the pivot of a pinch. @param {PointerEvent} event */
  #handlePointerMove({ pointerId, offsetX: u, offsetY: v }) {
    const previous = this.#pointers.get(pointerId);
    if (!previous) return;
    const pivot = [...this.#pointers.values()].find((pointer) => pointer !== previous);
    this.#pointers.set(pointerId, [u, v]);
    const pointerCount = this.#pointers.size;
    this.pan((u - previous[0]) / pointerCount, (v - previous[1]) / pointerCount);
    if (!pivot) return;
    const getPivotDistance = (/** @type {number[]} */ [a, b]) => Math.hypot(a - pivot[0], b - pivot[1]) + 1;
    this.zoom(getPivotDistance([u, v]) / getPivotDistance(previous), (u + pivot[0]) / 2, (v + pivot[1]) / 2);
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    const action = {
      ArrowLeft: () => this.pan(KEY_PAN_PX, 0),
      ArrowRight: () => this.pan(-KEY_PAN_PX, 0),
      ArrowUp: () => this.pan(0, KEY_PAN_PX),
      ArrowDown: () => this.pan(0, -KEY_PAN_PX),
      "+": () => this.zoom(ZOOM_STEP),
      "=": () => this.zoom(ZOOM_STEP),
      "-": () => this.zoom(1 / ZOOM_STEP),
      0: () => this.fit(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

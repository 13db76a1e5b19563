/** An SVG overlay that shows the feedback region and the profile's line, and draws them by pointer or keyboard. */

import { useLayoutEffect, useState } from "../vendor/hooks.js";
import { html } from "./ui.js";

/** @import { Region } from "./api.js" */
/** @import { Viewport } from "./viewport.js" */
/** @typedef {[number, number]} Point */
/** @typedef {[Point, Point]} Segment */
/**
 * @typedef {object} DrawingOptions
 * @property {"region" | "line" | null} [tool] the active drawing tool
 * @property {(segment: Segment | null) => void} [onDraw] receives null if nothing was drawn
 * @property {Segment | null} [line]
 * @property {number} [width_nm] the line's width
 */

/** @param {DrawingOptions & {viewport: Viewport, region: Region | null}} props */
export function ShapeOverlay({ viewport, region, tool, onDraw, line, width_nm = 0 }) {
  const [dragSegment, setDragSegment] = useState(/** @type {Segment | null} */ (null));
  const [anchor, setAnchor] = useState(/** @type {Point | null} */ (null));
  const getPointerPosition = (/** @type {PointerEvent} */ event) => viewport.toField(event.offsetX, event.offsetY);
  const getViewCentre = () => viewport.toField(viewport.width / 2, viewport.height / 2);
  const finishDrawing = (/** @type {Segment | null} */ segment) =>
    onDraw?.(segment && `${segment[0]}` !== `${segment[1]}` ? segment : null);

  // `useEffect` runs after the next paint, and would reset a drag that began before it.
  useLayoutEffect(() => {
    setDragSegment(null);
    setAnchor(null);
    if (tool) viewport.canvas.focus();
  }, [tool]);
  useLayoutEffect(() => {
    const handleKeyDown = (/** @type {KeyboardEvent} */ { key, target }) => {
      const { x, y } = viewport.target;
      if (key === "Escape") finishDrawing(null);
      if (key !== "Enter" || target !== viewport.canvas) return;
      if (anchor) finishDrawing([anchor, [x, y]]);
      else setAnchor([x, y]);
    };
    if (tool) addEventListener("keydown", handleKeyDown);
    return () => removeEventListener("keydown", handleKeyDown);
  }, [tool, anchor]);

  const startDrag = (/** @type {PointerEvent & {target: Element}} */ event) => {
    event.target.setPointerCapture(event.pointerId);
    setDragSegment([getPointerPosition(event), getPointerPosition(event)]);
  };
  /** @type {Segment | null} */
  const draft = dragSegment ?? (anchor && [anchor, getViewCentre()]);
  const box = tool === "region" && draft ? buildRegion(draft) : region;
  const segment = tool === "line" && draft ? draft : line;
  return html`
    <svg
      class="shape-overlay ${tool ? "drawing" : ""}"
      onPointerDown=${startDrag}
      onPointerMove=${(/** @type {PointerEvent} */ event) =>
        dragSegment && setDragSegment([dragSegment[0], getPointerPosition(event)])}
      onPointerUp=${(/** @type {PointerEvent} */ event) =>
        dragSegment && finishDrawing([dragSegment[0], getPointerPosition(event)])}
      onPointerCancel=${() => setDragSegment(null)}
    >
      ${box && renderRegion(box, viewport)}
      ${segment && renderLine(segment, width_nm, viewport)}
      ${tool && html`<path class="crosshair" d="M${viewport.width / 2 - 8} ${viewport.height / 2}h16m-8-8v16" />`}
    </svg>
    ${tool && html`<p class="hint">Drag to draw. Or move with the arrows, and press Enter at each end.</p>`}
  `;
}

/** @param {Segment} corners @returns {Region} */
export function buildRegion([[x, y], [u, v]]) {
  return { left_nm: Math.min(x, u), top_nm: Math.min(y, v), width_nm: Math.abs(x - u), height_nm: Math.abs(y - v) };
}

/** @param {Region} region @param {Viewport} viewport */
function renderRegion({ left_nm, top_nm, width_nm, height_nm }, viewport) {
  const [x, y] = viewport.toScreen(left_nm, top_nm);
  const { scale } = viewport.transform;
  return html`<rect class="region" x=${x} y=${y} width=${width_nm / scale} height=${height_nm / scale} />`;
}

/** The dot marks distance zero. @param {Segment} segment @param {number} width_nm @param {Viewport} viewport */
function renderLine(segment, width_nm, viewport) {
  const [[x1, y1], [x2, y2]] = segment.map((end) => viewport.toScreen(...end));
  return html`
    <g class="line">
      <line class="band" ...${{ x1, y1, x2, y2 }} stroke-width=${width_nm / viewport.transform.scale} />
      <line ...${{ x1, y1, x2, y2 }} />
      <circle cx=${x1} cy=${y1} r="2" />
    </g>
  `;
}

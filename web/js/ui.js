/** The `html` template tag, formatters and DOM helpers. Values interpolated in `html` are always text, never markup. */

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export const html = htm.bind(h);

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const PERCENT_FORMAT = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1 });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const formatInteger = INTEGER_FORMAT.format;

/** Format in a few characters, such as 0.0125, 48.2k or 1.0e-19. @param {number} value */
export function formatCompact(value) {
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15) && Number.isFinite(value);
  return isExtreme ? value.toExponential(1) : COMPACT_FORMAT.format(value).replace("K", "k");
}

/** @param {number} count @param {number} total */
export const formatPercent = (count, total) => PERCENT_FORMAT.format(total ? count / total : 0);

/** @param {string} iso */
export const formatDateTime = (iso) => DATE_TIME_FORMAT.format(new Date(iso));

/** Format as a time of day, with the date unless it is today. @param {number} seconds since the Unix epoch */
export function formatUnixTime(seconds) {
  const time = new Date(1000 * seconds);
  return time.toDateString() === new Date().toDateString() ? time.toLocaleTimeString() : time.toLocaleString();
}

/** @param {number} nm */
export const formatLength = (nm) =>
  nm < 1000 ? `${formatCompact(nm)}\u00a0nm` : `${formatCompact(nm / 1000)}\u00a0µm`;

/** Format an interval of lengths, or return "" without one. @param {number[] | null} [rangeNm] */
export function formatLengthRange(rangeNm) {
  if (!rangeNm) return "";
  const [low, high] = rangeNm;
  return `${high < 1000 ? formatCompact(low) : formatLength(low)}\u00a0to\u00a0${formatLength(high)}`;
}

/** Format as m:ss, or as h:mm:ss from one hour. @param {number} seconds */
export function formatDuration(seconds) {
  const padTwoDigits = (/** @type {number} */ value) => String(Math.floor(value % 60)).padStart(2, "0");
  const hours = Math.floor(seconds / 3600);
  return `${hours ? `${hours}:${padTwoDigits(seconds / 60)}` : Math.floor(seconds / 60)}:${padTwoDigits(seconds)}`;
}

/** Download `blob` as a file called `name`. @param {Blob} blob @param {string} name */
export function downloadBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** Return the value of the CSS variable `--name`, for drawing on a canvas. @param {string} name */
export const getCssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** The browser tab's selection of a run's localizations, which applies to the image, the profile and the downloads. */

import { useSessionState } from "./session_state.js";

/** @import { Query } from "./api.js" */
/** @import { Segment } from "./shape_overlay.js" */
/**
 * @typedef {object} Selection
 * @property {boolean} drift whether drift is corrected
 * @property {boolean} merged
 * @property {boolean} remove_fiducials
 * @property {Record<string, number | null>} ranges such as `photons_min`
 * @property {Segment | null} line the profile's line
 * @property {number} width_nm the line's width
 * @property {string} tab the active tab below the image
 */
/** @typedef {{selection: Selection, updateSelection: (fields: Partial<Selection>) => void}} SelectionProps */

/** @type {Selection} */
const DEFAULT_SELECTION = {
  drift: true,
  merged: false,
  remove_fiducials: false,
  ranges: {},
  line: null,
  width_nm: 100,
  tab: "Trends",
};

/** Each run has its own selection, so that an old filter never hides part of the next run. @param {string} runId */
export function useSelection(runId) {
  const [selection, updateSelection] = useSessionState(`${runId} selection`, DEFAULT_SELECTION);
  return { selection, updateSelection };
}

/** @param {Selection} selection @returns {Query} */
export const buildSelectionQuery = ({ drift, merged, remove_fiducials, ranges }) => ({
  drift,
  merged,
  remove_fiducials,
  ...ranges,
});

/** @param {Selection} selection */
export const isFiltered = ({ ranges }) => Object.values(ranges).some((limit) => limit !== null);

/** Colour settings for the reconstruction and its side view. */

import { hasZ } from "./api.js";
import { buildQuantileFunction, PALETTES } from "./colour.js";
import { Select } from "./controls.js";
import { buildSelectionQuery } from "./selection.js";
import { useSessionState } from "./session_state.js";
import { html } from "./ui.js";

/** @import { Run } from "./api.js" */
/** @import { ContrastLimits } from "./colour.js" */
/** @import { ImageOptions } from "./image_poller.js" */
/** @import { Selection } from "./selection.js" */

/**
 * Return the chosen colour options, and the control that selects them. 2D and 3D runs each store their own choice.
 * @param {Run} run @param {Selection} selection @param {string} viewName
 */
export function useColourSettings(run, selection, viewName) {
  const defaultName = hasZ(run) ? "Depth" : "Hot";
  const [preference, setPreference] = useSessionState(`${viewName} colours, or ${defaultName}`, {
    paletteName: defaultName,
  });
  /** @type {Record<string, boolean>} */
  const isUnavailable = { Depth: !hasZ(run), Azimuth: !hasZ(run) || !run.columns.includes("azimuth_deg") };
  const names = Object.keys(PALETTES).filter((name) => !isUnavailable[name]);
  const paletteName = names.includes(preference.paletteName) ? preference.paletteName : defaultName;
  const palette = PALETTES[paletteName];
  const choices = Object.fromEntries(names.map((name) => [name, PALETTES[name].by ? `By ${PALETTES[name].by}` : name]));

  /**
   * Use only nonzero pixels, so that contrast does not depend on how much of the view is empty.
   * A saturated hue is darker than white, so more pixels may clip to it. @type {ImageOptions["computeAutoLimits"]}
   */
  const computeAutoLimits = (values) => ({
    low: 0,
    high: buildQuantileFunction(values, 0)(palette.by ? 0.99 : 0.997) || 1,
  });
  const paletteSelect = html`<${Select} aria-label="Colours" value=${paletteName} choices=${choices}
    onChange=${(/** @type {string} */ paletteName) => setPreference({ paletteName })} />`;
  return {
    colourOptions: {
      palette,
      computeAutoLimits,
      smooth: true,
      query: { ...buildSelectionQuery(selection), by: palette.by },
    },
    paletteName,
    paletteSelect,
  };
}

/** The reconstruction's contrast limits, which are null while they are automatic. @param {Run} run */
export const useManualContrast = (run) =>
  useSessionState(`${run.id} contrast`, { manualLimits: /** @type {ContrastLimits | null} */ (null) });

/**
 * Return the query that gives a download the colours of the reconstruction.
 * @param {Run} run @param {Selection} selection
 */
export function useColourQuery(run, selection) {
  const { paletteName } = useColourSettings(run, selection, "image");
  const [{ manualLimits }] = useManualContrast(run);
  return { palette: paletteName, black: manualLimits?.low, white: manualLimits?.high };
}

/** Contrast controls of an image. Changing any of them turns automatic contrast off. */

import { NumberField, Switch } from "./controls.js";
import { html } from "./ui.js";

/** @import { ContrastLimits } from "./colour.js" */
/** @import { InputChange } from "./controls.js" */

const roundLimit = (/** @type {number} */ value) => Number(value.toPrecision(3));

/**
 * @param {object} props
 * @param {ContrastLimits | null} props.limits the current limits; null while there is no image
 * @param {ContrastLimits | null} props.manualLimits
 * @param {number} props.decades the slider spans 1 to 10 ** `decades`
 * @param {(fields: {manualLimits: ContrastLimits | null}) => void} props.onChange
 */
export function Contrast({ limits, manualLimits, decades, onChange }) {
  const { low, high } = manualLimits ?? limits ?? { low: 0, high: 1 };
  const disabled = !limits && !manualLimits;
  const setBlack = (/** @type {number | null} */ value) =>
    onChange({ manualLimits: { low: value ?? 0, high: Math.max(high, (value ?? 0) + 1) } });
  const setWhite = (/** @type {number | null} */ value) =>
    onChange({ manualLimits: value === null ? null : { low: Math.min(low, value - 1), high: value } });
  const handleSlide = (/** @type {InputChange} */ { target }) =>
    setWhite(roundLimit(10 ** (decades - target.valueAsNumber)));
  return html`
    <div class="contrast" role="group" aria-label="Contrast">
      <${Switch} label="Auto" title="Automatic contrast" on=${!manualLimits} disabled=${disabled}
        onChange=${(/** @type {boolean} */ on) => onChange({ manualLimits: on ? null : { low, high } })} />
      <input type="range" aria-label="Brightness" title="Brightness" min="0" max=${decades} step="0.02"
        value=${decades - Math.log10(Math.max(high, 1))} disabled=${disabled} onInput=${handleSlide} />
      ${
        manualLimits &&
        html`
        <${NumberField} aria-label="Black" title="The value shown as black"
          value=${roundLimit(low)} onCommit=${setBlack} />
        <${NumberField} aria-label="White" title="The value shown as white"
          value=${roundLimit(high)} onCommit=${setWhite} />
      `
      }
    </div>
  `;
}

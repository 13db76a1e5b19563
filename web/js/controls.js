/** Input components shared by several panels. */

import { useEffect, useId, useState } from "../vendor/hooks.js";
import { html } from "./ui.js";

/** @typedef {{target: HTMLInputElement}} InputChange */

/** Return what `input` needs instead of its invalid value. @param {HTMLInputElement} input */
function describeValidValue({ validity, min, max }) {
  if (validity.rangeUnderflow) return `at least ${Number(Number(min).toPrecision(6))}`;
  if (validity.rangeOverflow) return `at most ${Number(Number(max).toPrecision(6))}`;
  return validity.stepMismatch ? "a whole number" : "a number";
}

/**
 * A number input that calls `onCommit` on Enter or blur, with null if it is empty. Other props go to the input.
 * After invalid text it shows `value` again, and is marked until it or `value` changes.
 * @param {{value: number | null, onCommit: (value: number | null) => unknown}} props
 */
export function NumberField({ value, onCommit, ...rest }) {
  const [draft, setDraft] = useState(/** @type {string | null} */ (null)); // or each status update would reset it
  const [error, setError] = useState("");
  const errorId = useId();
  useEffect(() => setError(""), [value]);
  const appliedText = value === null ? "" : String(Number(value.toPrecision(6)));
  const rejectInput = (/** @type {HTMLInputElement} */ input) => {
    setError(`${input.value || "That"} was not applied: enter ${describeValidValue(input)}.`);
    setDraft(null);
    input.value = appliedText; // text that is not a number reads as "", so rendering may see no change
  };
  const handleChange = async (/** @type {InputChange} */ { target }) => {
    if (!target.validity.valid) return rejectInput(target);
    await onCommit(target.value ? target.valueAsNumber : null);
    setDraft(null);
  };
  /** Such text in an empty field causes no change event. */
  const rejectNonNumber = (/** @type {InputChange} */ { target }) => target.validity.badInput && rejectInput(target);
  return html`
    <input
      type="number"
      step="any"
      ...${rest}
      aria-invalid=${Boolean(error)}
      aria-describedby=${error ? errorId : undefined}
      value=${draft ?? appliedText}
      onInput=${(/** @type {InputChange} */ { target }) => (setDraft(target.value), setError(""))}
      onChange=${handleChange}
      onBlur=${rejectNonNumber}
      onKeyUp=${(/** @type {InputChange & KeyboardEvent} */ event) => event.key === "Enter" && rejectNonNumber(event)}
    />
    ${error && html`<small id=${errorId} class="field-error" role="alert">${error}</small>`}
  `;
}

/** @param {{label: string, on: boolean, onChange: (on: boolean) => void, title?: string, disabled?: boolean}} props */
export function Switch({ label, on, onChange, title, disabled }) {
  const handleChange = (/** @type {InputChange} */ { target }) => onChange(target.checked);
  return html`
    <label class="switch" title=${title}>
      <input type="checkbox" role="switch" checked=${on} disabled=${disabled} onChange=${handleChange} />${label}
    </label>
  `;
}

/**
 * Other props go to the select element.
 * @param {{value: string, choices: Record<string, string>, onChange: (value: string) => void}} props
 */
export function Select({ value, choices, onChange, ...rest }) {
  return html`
    <select ...${rest} value=${value} onChange=${(/** @type {InputChange} */ { target }) => onChange(target.value)}>
      ${Object.entries(choices).map(([key, label]) => html`<option value=${key}>${label}</option>`)}
    </select>
  `;
}

/**
 * A button, and the drawer that it opens. The drawer is never modal, so that Laser off stays clickable.
 * Escape or an outside click closes it. Its content is mounted only while it is open.
 * @param {{name: string, label?: string, disabled?: boolean, children: (close: () => void) => unknown}} props
 */
export function Drawer({ name, label = name, disabled, children }) {
  const [isOpen, setIsOpen] = useState(false);
  const id = `drawer-${name.toLowerCase()}`;
  const close = () => document.getElementById(id)?.hidePopover();
  const handleToggle = (/** @type {ToggleEvent} */ event) => setIsOpen(event.newState === "open");
  return html`
    <button popovertarget=${id} aria-label=${name} class=${isOpen ? "open" : ""} disabled=${disabled}>
      ${label}
    </button>
    <section id=${id} class="drawer" popover="auto" role="dialog" aria-label=${name} onbeforetoggle=${handleToggle}>
      <header><h2>${name}</h2><button aria-label="Close" onClick=${close}>×</button></header>
      ${isOpen && children(close)}
    </section>
  `;
}

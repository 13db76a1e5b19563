/** The form for analysis settings, which apply to the displayed run while it is open, and to future runs. */

import { useState } from "../vendor/hooks.js";
import { appendQuery, isViewOnly, useFetchJson, useMutation, VIEW_ONLY_MESSAGE } from "./api.js";
import { Select } from "./controls.js";
import { PsfSelector } from "./psf.js";
import { FIELDS, FIELDS_2D_ONLY, formatSetting, relabelError } from "./setting_fields.js";
import { formatInteger, html } from "./ui.js";

/** @import { Run, Settings } from "./api.js" */
/** @import { InputChange } from "./controls.js" */
/** @typedef {Record<string, string | null>} Draft the edits that are not applied yet, with numbers as typed */

const BUSY_MESSAGE = "Applying. The first use of a method or PSF can take a minute.";

/** @param {Run} run */
export const getCurrentSettings = (run) => run.changes.at(-1)?.settings ?? run.settings;

/** @param {string} name @param {string | null} text */
const parseValue = (name, text) => (!FIELDS[name]?.findError ? text : text?.trim() ? Number(text) : null);

/** @param {Run | null} openRun @param {string[]} microscopes */
function describeScope(openRun, microscopes) {
  const owner = microscopes.length ? ` of ${microscopes.join(", ")}` : "";
  return `Applies to ${openRun ? "this run from its next frame, and to " : ""}later runs${owner}.`;
}

/** @param {{run: Run | null, draft: Draft, setDraft: (draft: Draft) => void}} props */
export function SettingsForm({ run, draft, setDraft }) {
  const openRun = run?.state === "running" ? run : null;
  const path = appendQuery("settings", { run: openRun?.id });
  const [fetchedResponse, fetchError] = useFetchJson(path);
  const [applied, setApplied] = useState({ after: null, response: null }); // supersedes the fetch that it follows
  const [busy, setBusy] = useState(false);
  const [isValidated, setIsValidated] = useState(/** @type {Record<string, boolean>} */ ({}));
  const [mutate, mutationError] = useMutation();
  if (!fetchedResponse) return html`<p class="caption">${fetchError || "Loading…"}</p>`;

  const { settings, preset, presets, choices, microscopes, psf_sigma_range_nm } =
    applied.after === fetchedResponse ? applied.response : fetchedResponse;
  const selectedPreset = draft.preset ?? preset;
  const values = {
    ...(openRun ? getCurrentSettings(openRun) : settings),
    psf: settings.psf,
    ...presets[draft.preset ?? ""]?.settings,
    ...draft,
  };
  const is3d = Boolean(values.psf || (openRun?.recording && openRun.psf));
  const isShown = (/** @type {string} */ name) => !is3d || !FIELDS_2D_ONLY.includes(name);
  const findError = (/** @type {string} */ name) => {
    const value = name in draft ? parseValue(name, draft[name]) : undefined;
    if (value === undefined || (value === null && FIELDS[name].placeholder)) return false;
    return FIELDS[name].findError?.(Number(value ?? NaN), psf_sigma_range_nm);
  };
  const names = Object.keys(FIELDS).filter(isShown);

  /** Apply `fields` to the open run and to future runs in one request, and remove them from the draft. */
  const applyFields = async (/** @type {Settings} */ fields, /** @type {Draft} */ remainingDraft) => {
    setBusy(true);
    const response = await mutate("PUT", path, fields);
    setBusy(false);
    if (!response) return;
    setApplied({ after: fetchedResponse, response });
    setDraft(remainingDraft);
  };
  const applyDraft = (/** @type {Event} */ event) => {
    event.preventDefault();
    const invalidNames = names.filter(findError);
    setIsValidated(Object.fromEntries(invalidNames.map((name) => [name, true])));
    if (invalidNames.length) return document.getElementById(invalidNames[0])?.focus();
    const entries = Object.entries(draft).filter(([name]) => isShown(name));
    applyFields(Object.fromEntries(entries.map(([name, text]) => [name, parseValue(name, text)])), {});
  };
  const buildPsfFields = (/** @type {string | null} */ psf) => ({
    psf,
    ...(psf && !choices.depth_method.includes(values.method) && { method: choices.depth_method[0] }),
  });
  const uploadPsf = async (/** @type {File} */ file) => {
    const stored = await mutate("POST", appendQuery("psfs", { name: file.name }), file);
    if (!stored) return;
    const fields = buildPsfFields(stored.file);
    await applyFields(fields, Object.fromEntries(Object.entries(draft).filter(([name]) => !(name in fields))));
  };
  const renderField = (/** @type {string} */ name) => {
    const { label, help, options, placeholder } = FIELDS[name];
    const setValue = (/** @type {string} */ value) => setDraft({ ...draft, [name]: value });
    const error = isValidated[name] && findError(name);
    const offered = /** @type {string[]} */ (name === "method" && is3d ? choices.depth_method : choices[name]);
    // A number is typed as text, since a number input reports "1,3" or "abc" as empty, which means "auto".
    const control = options
      ? html`<${Select} id=${name} value=${values[name]} onChange=${setValue}
          choices=${Object.fromEntries(offered.map((option) => [option, formatSetting(name, option)]))} />`
      : html`<input id=${name} type="text" inputmode="decimal" autocomplete="off" placeholder=${placeholder}
          value=${values[name] ?? ""} aria-invalid=${Boolean(error)} aria-describedby="${name}-help"
          onInput=${(/** @type {InputChange} */ { target }) => setValue(target.value)}
          onChange=${() => setIsValidated({ ...isValidated, [name]: true })} />`;
    return html`
      <label for=${name} class=${name in draft ? "edited" : ""}>${label}</label>
      ${control}
      <small id="${name}-help" class=${error ? "field-error" : ""}>${error || help}</small>
    `;
  };
  const hasDraft = Object.keys(draft).length > 0;
  return html`
    <form class="settings" onSubmit=${applyDraft}>
      ${isViewOnly() && html`<p class="alert">${VIEW_ONLY_MESSAGE}</p>`}
      <fieldset disabled=${busy || isViewOnly()}>
        <div class="row" role="group" aria-label="Preset">
          ${Object.keys(presets).map(
            (name) =>
              html`<button type="button" aria-pressed=${name === selectedPreset}
                onClick=${() => setDraft({ ...draft, preset: name })}>${name}</button>`,
          )}
        </div>
        <p class="caption">
          ${presets[selectedPreset]?.description ?? "A preset sets the method, the threshold and the set point"}.
          ${draft.preset && names.some((name) => name in draft) && " The values that you edited are kept."}
        </p>
        <${PsfSelector} selectedFile=${values.psf} openRun=${openRun} onUpload=${uploadPsf}
          onSelect=${(/** @type {string | null} */ psf) => setDraft({ ...draft, ...buildPsfFields(psf) })} />
        <div class="fields">${names.map(renderField)}</div>
        ${mutationError && html`<p class="alert" role="alert">${relabelError(mutationError)}</p>`}
        <div class="row">
          <button class="primary" disabled=${!hasDraft}>Apply</button>
          <button type="button" disabled=${!hasDraft} onClick=${() => setDraft({})}>Discard</button>
          <span class="caption">${busy ? BUSY_MESSAGE : describeScope(openRun, microscopes)}</span>
        </div>
      </fieldset>
      ${run && html`<${ChangeList} run=${run} />`}
    </form>
  `;
}

/** @param {{run: Run}} props */
function ChangeList({ run }) {
  const lines = run.changes.map(({ frame, settings }, index) => {
    const previous = run.changes[index - 1]?.settings ?? run.settings;
    const changedNames = Object.keys(settings).filter((name) => settings[name] !== previous[name]);
    const descriptions = changedNames.map(
      (name) => `${FIELDS[name]?.label ?? name} = ${formatSetting(name, settings[name])}`,
    );
    return html`<li>From frame ${formatInteger(frame)}: ${descriptions.join("; ") || "no change"}</li>`;
  });
  return lines.length > 0 && html`<ul class="changes" aria-label="Changes in this run">${lines}</ul>`;
}

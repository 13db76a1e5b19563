/** Activation feedback: the measured density, its set point, and the laser controls. */

import { useState } from "../vendor/hooks.js";
import { isViewOnly, VIEW_ONLY_MESSAGE } from "./api.js";
import { NumberField } from "./controls.js";
import { formatCompact, formatInteger, formatUnixTime, html } from "./ui.js";

/** @import { Feedback, Goal, Mutate, Run } from "./api.js" */

/** `scale` converts from the API's unit. `min` and `max` limit the set point, in the displayed unit. */
const UNITS = {
  overlap: { label: "% overlap", scale: 100, min: 0.01, max: 90 },
  per_um2: { label: "per µm²", scale: 1, min: 0.0001, max: 1e6 },
  per_frame: { label: "per frame", scale: 1, min: 0.0001, max: 1e6 },
};
const NORMAL_STATES = ["steering", "advising", "ended"];

/** A smoothed measurement decays towards zero without reaching it, so round it. @param {number} value */
const formatMeasurement = (value) => formatCompact(Number(value.toFixed(4)));

/** @param {Mutate} mutate @param {Run} run @param {Partial<Goal>} fields */
export const updateGoal = (mutate, run, fields) => mutate("PATCH", `runs/${run.id}/goal`, fields);

/** Return the laser's last reported level with its time, or "" if there is none. @param {Feedback} feedback */
function describeLastLevel({ level, level_time_s }) {
  if (level === null || level_time_s === null) return "";
  return `Last level: ${formatCompact(level)} at ${formatUnixTime(level_time_s)}.`;
}

/** Return the alert for a laser whose level was known and no longer is, or "". @param {Run} run */
export function describeUnknownLaser({ feedback }, advice = "Check it at the microscope.") {
  if (!feedback.laser || feedback.laser_state !== "unknown" || feedback.level === null) return "";
  return `The laser's state is unknown. ${advice} ${describeLastLevel(feedback)}`;
}

/** Return why feedback cannot be armed, or "". @param {Feedback} feedback @param {boolean} previewing */
function findArmObstacle({ laser, armed, state, goal }, previewing) {
  if (isViewOnly()) return VIEW_ONLY_MESSAGE;
  if (state === "ended") return "The acquisition has ended";
  if (!laser) return "The acquisition software gave streamloc no laser to control";
  if (goal.paint) return "DNA-PAINT has no activation laser";
  if (previewing) return "Turn Preview off first: it records nothing";
  return armed ? "Feedback is armed. Laser off disarms it" : "";
}

/** @param {{run: Run, mutate: Mutate, connected: boolean, previewing: boolean}} props */
export function FeedbackPanel({ run, mutate, connected, previewing }) {
  const { goal, laser, level, armed, state, message, notice, set_point, density, overlap_share } = run.feedback;
  const { label, scale, min, max } = UNITS[goal.unit];
  const [setPointError, setSetPointError] = useState("");
  const hasEnded = state === "ended";
  const isLocked = hasEnded || !connected || isViewOnly();
  const isLaserUnknown = run.feedback.laser_state === "unknown" || (!connected && Boolean(laser) && !hasEnded);

  const commitSetPoint = async (/** @type {number | null} */ value) => {
    const isValid = value === null || (value >= min && value <= max);
    setSetPointError(isValid ? "" : `${value} is not applied: enter ${min} to ${formatInteger(max)} ${label}.`);
    if (value === null) await updateGoal(mutate, run, { set_point: null, unit: "overlap" });
    else if (isValid) await updateGoal(mutate, run, { set_point: value / scale, unit: goal.unit });
  };
  // Convert the set point to the new unit, so that changing the unit does not change the laser level.
  const changeUnit = (/** @type {{target: HTMLSelectElement}} */ { target }) => {
    const unit = /** @type {Goal["unit"]} */ (target.value);
    setSetPointError("");
    updateGoal(mutate, run, { unit, set_point: run.feedback.set_points?.[unit] });
  };
  const togglePaint = (/** @type {{target: HTMLInputElement}} */ { target }) =>
    updateGoal(mutate, run, { paint: target.checked });
  const ceilingLabel = laser && html`<small>of ${formatCompact(laser.ceiling)}</small>`;
  const armObstacle = findArmObstacle(run.feedback, previewing);
  return html`
    <section class="panel feedback ${armed ? "armed" : ""}">
      <header>
        <h2>Activation</h2>
        <span class="caption">${armed ? "Armed" : "Manual"}</span>
        <div class="tools">
          <label>
            <input type="checkbox" checked=${goal.paint} disabled=${isLocked} onChange=${togglePaint} />DNA-PAINT
          </label>
          <button
            title=${armObstacle || `Let streamloc regulate the activation laser, up to ${laser?.ceiling}`}
            disabled=${Boolean(armObstacle) || !connected}
            onClick=${() => mutate("POST", `runs/${run.id}/arm`)}
          >Arm</button>
        </div>
      </header>
      <dl>
        <div title="Measured on the labelled structure, or in the drawn region">
          <dt>Density${goal.region && " in region"}</dt>
          <dd>${density ? formatMeasurement(scale * density[goal.unit]) : "–"} <small>${label}</small></dd>
        </div>
        <div title="Spots that are not round, are unresolved, or have a close neighbour">
          <dt>Overlapping</dt>
          <dd>${overlap_share === null ? "–" : formatMeasurement(100 * overlap_share)} <small>%</small></dd>
        </div>
        <div>
          <dt>Laser</dt>
          <dd>${isLaserUnknown ? "unknown" : html`${level === null ? "–" : formatCompact(level)} ${ceilingLabel}`}</dd>
        </div>
      </dl>
      <div class="goal">
        <label>
          Set point
          <${NumberField} disabled=${isLocked} value=${Number((scale * set_point).toPrecision(3))}
            aria-describedby="set-point-error" onCommit=${commitSetPoint} />
        </label>
        <select aria-label="Unit of the set point" value=${goal.unit} disabled=${isLocked || !density}
          onChange=${changeUnit}>
          ${Object.entries(UNITS).map(([unit, { label }]) => html`<option value=${unit}>${label}</option>`)}
        </select>
      </div>
      ${setPointError && html`<p id="set-point-error" class="field-error" role="alert">${setPointError}</p>`}
      <p class="feedback-message ${NORMAL_STATES.includes(state) ? "" : "on-hold"}">
        ${notice && html`<b>${notice}</b> `}${isLaserUnknown && `${describeLastLevel(run.feedback)} `}${message}
      </p>
    </section>
  `;
}

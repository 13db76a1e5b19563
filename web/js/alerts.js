/** The banners below the top bar. Each cause has its own, so that an old one never hides a new one. */

import { describeUnknownLaser } from "./feedback.js";
import { useSessionState } from "./session_state.js";
import { formatInteger, formatUnixTime, html } from "./ui.js";

/** @import { Notice, Run, Status } from "./api.js" */
/**
 * @typedef {object} Alert
 * @property {string} text
 * @property {string} [className]
 * @property {string} [id] identifies one occurrence; only an alert that has one can be dismissed
 */

const DISCONNECTED_MESSAGE =
  "The streamloc server does not answer. Check that it is still running; this page reconnects by itself.";
const ACCESS_MESSAGE =
  "This link has no valid token, so nothing can be shown or changed. Open the whole link that streamloc printed.";
const COMPILING_MESSAGE = "Compiling for this computer, the first time only. Frames are buffered meanwhile.";
const PREVIEW_MESSAGE =
  "Preview: nothing is being recorded. Find your cell and focus, then turn Preview off to record.";

/** @param {Notice} notice @returns {Alert} */
function buildNoticeAlert({ kind, message, time_s, run }) {
  const className = kind === "restart" ? "" : "failed";
  if (time_s === null) return { text: message, className };
  return { text: `${formatUnixTime(time_s)} · ${message}`, className, id: `${kind} ${run} ${time_s}` };
}

/** Return the alerts about lasers that may be on. @param {Status | null} status @returns {Alert[]} */
export function listLaserAlerts(status) {
  const notices = status?.notices.filter(({ kind }) => kind === "laser") ?? [];
  const ownNotice = notices.find(({ run }) => run === status?.run?.id);
  const unknownText = status?.run ? describeUnknownLaser(status.run, ownNotice?.message) : "";
  if (!unknownText) return notices.map(buildNoticeAlert);
  const otherAlerts = notices.filter((notice) => notice !== ownNotice).map(buildNoticeAlert);
  return [{ text: unknownText, className: "failed" }, ...otherAlerts];
}

/**
 * Return the alerts about the connection, the server and the displayed run.
 * @param {{status: Status | null, isDisconnected: boolean, accessError: string}} connection @returns {Alert[]}
 */
export function listStatusAlerts({ status, isDisconnected, accessError }) {
  if (isDisconnected) {
    const refusal = accessError.includes("token") ? ACCESS_MESSAGE : `Not shown: ${accessError}`;
    return [{ text: accessError ? refusal : DISCONNECTED_MESSAGE, className: "disconnected" }];
  }
  if (!status) return [];
  const { run, notices, preview, compiling } = status;
  const isRestartExplained = notices.some((notice) => notice.kind === "restart" && notice.run === run?.id);
  const texts = [
    preview && describePreview(status),
    run && !isRestartExplained && describeRunEnd(run),
    run && describeDroppedFrames(run),
    compiling && run?.state === "running" && COMPILING_MESSAGE,
  ];
  return [
    ...notices.filter(({ kind }) => kind !== "laser").map(buildNoticeAlert),
    ...texts.flatMap((text) => (text ? [{ text }] : [])),
  ];
}

/** @param {Status} status */
function describePreview({ run, run_previewing }) {
  if (run?.state !== "running") return PREVIEW_MESSAGE;
  if (!run_previewing) return "Another microscope is in Preview. This run is being recorded.";
  return `${PREVIEW_MESSAGE} Frames previewed: ${formatInteger(run.frames_previewed)}.`;
}

/** @param {Run} run */
function describeRunEnd({ state, error }) {
  const recoveryHint = "Everything analyzed until then is saved.";
  if (state === "failed") return `This run failed: ${error ?? "see streamloc's console"}. ${recoveryHint}`;
  return state === "interrupted" && `This run was interrupted before the acquisition ended. ${recoveryHint}`;
}

/** @param {Run} run */
const describeDroppedFrames = ({ state, frames_dropped }) =>
  frames_dropped > 0 &&
  state !== "failed" && // its error is the cause
  `Dropped frames: ${formatInteger(frames_dropped)}. streamloc was unreachable or could not keep up. ` +
    "If the lag is high, crop the camera's ROI, lower the frame rate, or start streamloc with more --workers.";

/** @param {{name: string, alerts: (Alert | null | false)[]}} props `name` separates the lists' dismissed alerts */
export function AlertList({ name, alerts }) {
  const [dismissed, updateDismissed] = useSessionState(`${name} dismissed`, /** @type {Record<string, true>} */ ({}));
  const visibleAlerts = alerts.flatMap((alert) => (alert && !dismissed[alert.id ?? ""] ? [alert] : []));
  return html`
    <div class="alerts">
      ${visibleAlerts.map(
        ({ text, className = "", id }) => html`
        <div key=${id} class="alert ${className}" role="alert">
          <p>${text}</p>
          ${id && html`<button aria-label="Dismiss" onClick=${() => updateDismissed({ [id]: true })}>×</button>`}
        </div>
      `,
      )}
    </div>
  `;
}

/** The page's root component: run selection and the top bar. */

import { useErrorBoundary } from "../vendor/hooks.js";
import { render } from "../vendor/preact.js";
import { AlertList, listLaserAlerts, listStatusAlerts } from "./alerts.js";
import { isViewOnly, useMutation, VIEW_ONLY_MESSAGE } from "./api.js";
import { Drawer, Switch } from "./controls.js";
import { Downloads } from "./downloads.js";
import { FeedbackPanel } from "./feedback.js";
import { CameraFrame, Legend } from "./frame.js";
import { EmptyState, KeyboardHelp } from "./help.js";
import { useLaserOff } from "./laser_off.js";
import { Reconstruction } from "./reconstruction.js";
import { getRunName, RunList } from "./runs.js";
import { useSelection } from "./selection.js";
import { useSessionState } from "./session_state.js";
import { SettingsForm } from "./settings.js";
import { useStatus } from "./status.js";
import { SummaryCards } from "./summary_cards.js";
import { TabPanel } from "./tab_panel.js";
import { formatDateTime, html } from "./ui.js";

/** @import { Mutate, RunStatus } from "./api.js" */
/** @import { SelectionProps } from "./selection.js" */
/** @import { Draft } from "./settings.js" */

const RENDER_ERROR_MESSAGE = "The page could not show this run. Recording is not affected: reload the page.";
const DRAFT_ALERT = { text: "Edited settings are not applied yet: open Settings to apply them.", className: "draft" };

/** Publish the header's height as `--header-height`, so that drawers open below its alerts. */
const headerObserver = new ResizeObserver(([{ target }]) =>
  document.documentElement.style.setProperty("--header-height", `${target.getBoundingClientRect().height}px`),
);
const observeHeader = (/** @type {Element | null} */ header) => void (header && headerObserver.observe(header));

function Page() {
  const [{ selectedRunId }, setRunChoice] = useSessionState("run", {
    selectedRunId: /** @type {string | null} */ (null),
  });
  const [{ draft }, updateDraft] = useSessionState("settings", { draft: /** @type {Draft} */ ({}) });
  const connection = useStatus(selectedRunId);
  const { status, isDisconnected, accessError } = connection;
  const [mutate, mutationError, mutationErrorTimeMs] = useMutation();
  const [turnLaserOff, laserOffFailure] = useLaserOff();
  const run = status?.run ?? null;
  const selectionProps = useSelection(run?.id ?? "");
  const previewing = Boolean(status?.run_previewing);
  const idleState = status ? "waiting" : "connecting";
  const state = isDisconnected ? "disconnected" : previewing ? "previewing" : (run?.state ?? idleState);
  const isRefused = isDisconnected && Boolean(accessError);
  const viewOnlyTitle = isViewOnly() && VIEW_ONLY_MESSAGE;
  const laserOffTitle = status?.lasers
    ? "Disarm feedback and switch the activation laser off (Alt+O)"
    : "No running acquisition has a laser";

  const renderRunList = (/** @type {() => void} */ close) => html`
    <${RunList} revision=${`${status?.run_ids} ${run?.state}`} currentRunId=${run?.id}
      onSelect=${(/** @type {string} */ selectedRunId) => (setRunChoice({ selectedRunId }), close())} />
  `;
  const downloadProps = { ...status, ...selectionProps };
  const setDraft = (/** @type {Draft} */ draft) => updateDraft({ draft });
  const renderSettings = () => html`<${SettingsForm} run=${run} draft=${draft} setDraft=${setDraft} />`;
  const runLabel = run
    ? html`<b title=${getRunName(run)}>${getRunName(run)}</b>
      <span class="caption">${` ${[run.microscope, formatDateTime(run.started)].filter(Boolean).join(", ")}`}</span>`
    : "Runs";
  const mutationAlert = mutationError && { text: mutationError, id: `request ${mutationErrorTimeMs}` };
  return html`
    <div class="pinned" ref=${observeHeader}>
      <header class="top-bar">
        <h1><img src="icon.svg" alt="" /><span>streamloc</span></h1>
        <${Drawer} name="Runs" label=${runLabel} disabled=${isRefused}>${renderRunList}<//>
        ${
          selectedRunId &&
          selectedRunId === run?.id &&
          html`<button onClick=${() => setRunChoice({ selectedRunId: null })}>Follow live</button>`
        }
        <span class="state ${state}" role="status">${state}</span>
        ${status && isViewOnly() && html`<span class="state" title=${VIEW_ONLY_MESSAGE}>view only</span>`}
        <span class="address">${status && !isDisconnected && html`Listening on <code>${status.address}</code>`}</span>
        <${Switch} label="Preview" title=${viewOnlyTitle || "Show and analyze frames without recording them"}
          on=${Boolean(status?.preview)} disabled=${!status || isDisconnected || isViewOnly()}
          onChange=${(/** @type {boolean} */ on) => mutate("PUT", "preview", { on })} />
        <${Drawer} name="Settings" disabled=${isRefused}>${renderSettings}<//>
        ${run && html`<${Drawer} name="Download">${() => html`<${Downloads} ...${downloadProps} />`}<//>`}
        <${Drawer} name="Keys" label="?">${KeyboardHelp}<//>
        <button class="laser-off" aria-keyshortcuts="Alt+O" title=${viewOnlyTitle || laserOffTitle}
          disabled=${!status?.lasers || isViewOnly()} onClick=${turnLaserOff}>Laser off</button>
      </header>
      <${AlertList} name="pinned" alerts=${[laserOffFailure, ...listLaserAlerts(status), mutationAlert]} />
    </div>
    <${AlertList} name="status" alerts=${[...listStatusAlerts(connection), Object.keys(draft).length && DRAFT_ALERT]} />
    ${
      run
        ? html`<${RunView} key=${run.id} ...${{ ...status, ...selectionProps, mutate, previewing }}
          connected=${!isDisconnected} />`
        : status && html`<${EmptyState} address=${status.address}>${renderRunList(() => {})}<//>`
    }
  `;
}

/**
 * The panels of one run. In preview, the camera frame takes the large panel.
 * @param {RunStatus & SelectionProps & {mutate: Mutate, connected: boolean, previewing: boolean}} props
 */
function RunView(props) {
  const { run, mutate, connected, previewing } = props;
  const [error] = useErrorBoundary(console.error); // so that a panel's error cannot unmount Laser off
  if (error) return html`<p class="alert failed" role="alert">${RENDER_ERROR_MESSAGE} (${error.message})</p>`;
  const hasFrames = run.kind === "acquisition";
  return html`
    <main class=${previewing ? "previewing" : hasFrames ? "" : "table"}>
      <${SummaryCards} ...${props} />
      <${Reconstruction} key=${run.psf?.file} ...${props} />
      ${
        hasFrames &&
        html`
        <${CameraFrame} run=${run} connected=${connected} />
        <aside><${FeedbackPanel} ...${{ run, mutate, connected, previewing }} /><${Legend} run=${run} /></aside>
      `
      }
      <${TabPanel} ...${props} />
    </main>
  `;
}

render(html`<${Page} />`, document.body);

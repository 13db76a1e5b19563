/** The tabs below the image. */

import { hasZ } from "./api.js";
import { ThroughputCharts, Trends } from "./charts.js";
import { RunDetails } from "./details.js";
import { Filters } from "./filters.js";
import { Profile } from "./profile.js";
import { SideView } from "./side.js";
import { html } from "./ui.js";

/** @import { RunStatus } from "./api.js" */
/** @import { SelectionProps } from "./selection.js" */

/** @type {Record<string, (props: RunStatus & SelectionProps & {connected: boolean}) => unknown>} */
const TABS = {
  Trends,
  Filters,
  Profile,
  "Side view": SideView,
  Frames: ({ run, history }) => html`
    <${RunDetails} run=${run} />
    ${run.kind === "acquisition" && html`<${ThroughputCharts} run=${run} history=${history} />`}
  `,
};

/** @param {RunStatus & SelectionProps} props */
export function TabPanel(props) {
  const { tab } = props.selection;
  const names = Object.keys(TABS).filter((name) => TABS[name] !== SideView || hasZ(props.run));
  const handleKeyDown = (/** @type {KeyboardEvent & {currentTarget: HTMLElement}} */ event) => {
    const offset = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    if (!offset) return;
    event.preventDefault();
    const nextIndex = (names.indexOf(tab) + offset + names.length) % names.length;
    props.updateSelection({ tab: names[nextIndex] });
    event.currentTarget.querySelectorAll("button")[nextIndex].focus();
  };
  return html`
    <div class="tabs">
      <div role="tablist" onKeyDown=${handleKeyDown}>
        ${names.map(
          (name) => html`
          <button role="tab" aria-selected=${name === tab} tabindex=${name === tab ? 0 : -1}
            onClick=${() => props.updateSelection({ tab: name })}>${name}</button>
        `,
        )}
      </div>
      <div role="tabpanel" aria-label=${tab}><${TABS[tab]} ...${props} /></div>
    </div>
  `;
}

/** The number of rows that the selection keeps. The server counts them as it does for a download. */

import { useEffect, useState } from "../vendor/hooks.js";
import { buildRunPath, fetchApi } from "./api.js";
import { buildSelectionQuery, isFiltered } from "./selection.js";
import { formatInteger } from "./ui.js";

/** @import { Analysis, Run } from "./api.js" */
/** @import { Selection } from "./selection.js" */
/** @typedef {{selected: number, total: number, warnings: string[], damaged: boolean}} RowCount */

const DEBOUNCE_MS = 150; // a dragged handle changes the selection many times a second
const MIN_INTERVAL_MS = 1000;
const INTERVAL_FACTOR = 10; // a count reads the whole run, so repeated ones use at most a tenth of the time

export const NO_ROWS_MESSAGE = "Nothing passes the filters. Widen them, or press Clear filters.";

/**
 * Return the count, which is null while it is unknown, and the error message of the last request.
 * @param {Run} run @param {Analysis} analysis @param {Selection} selection
 * @param {unknown} [revision] if given, the run's files are always read, and again whenever it changes
 * @returns {[RowCount | null, string]}
 */
export function useRowCount(run, analysis, selection, revision) {
  const path = buildRunPath(run.id, "count", buildSelectionQuery(selection));
  const [response, setResponse] = useState({ path: "", count: /** @type {RowCount | null} */ (null), error: "" });
  const isRunning = run.state === "running";
  const selectsAll = !isFiltered(selection) && !selection.merged && !selection.remove_fiducials;
  const isRequested = revision !== undefined || !(isRunning && selectsAll);

  useEffect(() => {
    if (!isRequested) return;
    const controller = new AbortController();
    const { signal } = controller;
    const requestCount = async () => {
      const startMs = performance.now();
      const result = await fetchApi(path, { signal })
        .then(async (reply) => ({ count: await reply.json(), error: "" }))
        .catch((error) => ({ count: null, error: error instanceof TypeError ? "" : error.message })); // or unreachable
      if (signal.aborted) return;
      setResponse({ path, ...result });
      const intervalMs = Math.max(MIN_INTERVAL_MS, INTERVAL_FACTOR * (performance.now() - startMs));
      if (isRunning || !result.count) timer = setTimeout(requestCount, intervalMs);
    };
    let timer = setTimeout(requestCount, DEBOUNCE_MS);
    return () => (clearTimeout(timer), controller.abort());
  }, [path, isRequested, isRunning, analysis.final, revision]);

  if (isRequested && response.path === path && (response.count || response.error)) {
    return [response.count, response.error];
  }
  const total = run.localizations;
  return [selectsAll ? { selected: total, total, warnings: [], damaged: false } : null, ""];
}

/**
 * Return "n of N localizations", or "N localizations" without filters.
 * @param {Pick<RowCount, "selected" | "total">} count @param {Selection} selection
 */
export function formatRowCount({ selected, total }, selection) {
  const prefix = isFiltered(selection) ? `${formatInteger(selected)} of ` : "";
  return `${prefix}${formatInteger(total)} ${selection.merged ? "blinks" : "localizations"}`;
}

/** @param {string[]} clauses the server's lower-case messages */
export const formatSentences = (clauses) =>
  clauses.map((clause) => `${clause[0].toUpperCase()}${clause.slice(1)}.`).join(" ");

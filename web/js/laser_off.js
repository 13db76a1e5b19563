/** The Laser off request. Its failure is kept apart from other errors, so that no other request clears it. */

import { useEffect, useState } from "../vendor/hooks.js";
import { describeRequestError, fetchApi } from "./api.js";
import { formatUnixTime } from "./ui.js";

/** @import { Alert } from "./alerts.js" */

const RESPONSE_TIMEOUT_MS = 3000;

/** Bind Alt+O. Return the function that turns the lasers off, and its failure. @returns {[() => void, Alert | null]} */
export function useLaserOff() {
  const [failure, setFailure] = useState(/** @type {Alert | null} */ (null));
  const reportFailure = (/** @type {string} */ cause) =>
    setFailure({
      text: `${formatUnixTime(Date.now() / 1000)} · Laser off failed: ${cause}. Switch it off at the microscope.`,
      className: "failed",
      id: `off ${Date.now()}`,
    });
  const turnOff = async () => {
    // The request is not aborted at the timeout, since a slow server can still act on it.
    const timer = setTimeout(() => reportFailure("the streamloc server does not answer"), RESPONSE_TIMEOUT_MS);
    try {
      const runIds = await (await fetchApi("off", { method: "POST" })).json();
      if (runIds.length) setFailure(null);
      else reportFailure("no acquisition with a laser is connected");
    } catch (error) {
      reportFailure(describeRequestError(error));
    }
    clearTimeout(timer);
  };
  useEffect(() => {
    const handleKeyDown = (/** @type {KeyboardEvent} */ event) => {
      if (!event.altKey || event.ctrlKey || event.code !== "KeyO") return; // Ctrl+Alt is AltGr, used for typing
      event.preventDefault();
      turnOff();
    };
    addEventListener("keydown", handleKeyDown);
    return () => removeEventListener("keydown", handleKeyDown);
  }, []);
  return [turnOff, failure];
}

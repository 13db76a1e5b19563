/** The status websocket. The page requests each status, so messages never queue for a slow tab. */

import { useEffect, useState } from "../vendor/hooks.js";
import { appendQuery, fetchApi, getViewToken } from "./api.js";

/** @import { Status } from "./api.js" */

const POLL_MS = 250;
const RETRY_MS = 1000;
const RESPONSE_TIMEOUT_MS = 5000;

/**
 * Return the latest status, which is retained while disconnected, and the state of the connection.
 * @param {string | null} runId null follows the newest run
 */
export function useStatus(runId) {
  const [status, setStatus] = useState(/** @type {Status | null} */ (null));
  const [isDisconnected, setIsDisconnected] = useState(false);
  const [accessError, setAccessError] = useState("");

  useEffect(() => {
    /** @type {WebSocket} */
    let socket;
    let timer = 0;
    /** @param {() => void} action @param {number} delayMs */
    const schedule = (action, delayMs) => {
      clearTimeout(timer);
      timer = setTimeout(action, delayMs);
    };
    const disconnect = () => {
      clearTimeout(timer);
      socket.onopen = socket.onmessage = socket.onclose = null;
      socket.close();
    };
    const reconnect = () => {
      disconnect();
      setIsDisconnected(true);
      // A refused websocket gives no reason, so get one over HTTP. A TypeError means that the server is unreachable.
      fetchApi("settings")
        .then(
          () => "",
          (error) => (error instanceof TypeError ? "" : error.message),
        )
        .then(setAccessError);
      schedule(connect, RETRY_MS);
    };
    const requestStatus = () => {
      if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ run: runId }));
      schedule(reconnect, RESPONSE_TIMEOUT_MS);
    };
    const connect = () => {
      const path = appendQuery("api/status", { token: getViewToken() });
      socket = new WebSocket(new URL(path, location.href.replace(/^http/, "ws")));
      socket.onopen = requestStatus;
      socket.onclose = reconnect;
      socket.onmessage = (event) => {
        setStatus(JSON.parse(event.data));
        setIsDisconnected(false);
        schedule(requestStatus, POLL_MS);
      };
    };
    connect();
    return disconnect;
  }, [runId]);

  return { status, isDisconnected, accessError };
}

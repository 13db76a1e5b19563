/** Client for the server's HTTP API, and the types of its responses; docs/http-api.md describes both. */

import { useEffect, useRef, useState } from "../vendor/hooks.js";

/**
 * @typedef {object} Run
 * @property {string} id
 * @property {string} name
 * @property {string | null} microscope
 * @property {"acquisition" | "table"} kind
 * @property {"shared-memory" | "socket" | null} transport null if unknown
 * @property {"running" | "finished" | "interrupted" | "failed"} state
 * @property {string | null} error
 * @property {string} started
 * @property {string} folder
 * @property {number} width
 * @property {number} height
 * @property {{pixel_size_nm: number, em_gain: number}} camera
 * @property {{table?: string, moved_nm?: number[], warnings?: string[]}} source
 * @property {Psf | null} psf
 * @property {boolean} recording whether the run has started recording
 * @property {string[]} columns optional columns, such as `z_nm`
 * @property {Settings} settings
 * @property {{frame: number, settings: Settings}[]} changes
 * @property {number} frames_offered
 * @property {number} frames_analyzed
 * @property {number} frames_dropped
 * @property {number} frames_previewed
 * @property {number} localizations
 * @property {number} fiducial_localizations included in `localizations`
 * @property {Record<string, number>} rejected
 * @property {number | null} psf_sigma_nm
 * @property {number | null} box
 * @property {Feedback} feedback
 */
/** @typedef {{file: string, model: string, pixel_size_nm: number, z_range_nm: number[], field: number[] | null}} Psf */
/** @typedef {{left_nm: number, top_nm: number, width_nm: number, height_nm: number}} Region */
/** @typedef {"overlap" | "per_um2" | "per_frame"} Unit */
/** @typedef {{set_point: number | null, unit: Unit, region: Region | null, paint: boolean}} Goal */
/**
 * @typedef {object} Feedback
 * @property {Goal} goal
 * @property {{ceiling: number} | null} laser
 * @property {"known" | "unknown" | null} laser_state
 * @property {number | null} level
 * @property {number | null} level_time_s
 * @property {boolean} armed
 * @property {string} state
 * @property {string} message
 * @property {string} notice
 * @property {number} set_point
 * @property {Record<Unit, number> | null} set_points
 * @property {Record<Unit, number> | null} density
 * @property {number | null} overlap_share
 */
/** @typedef {Record<string, string | number | null>} Settings */
/** @typedef {Record<string, number[]>} History */
/**
 * @typedef {object} Finding
 * @property {string} kind
 * @property {string} message
 * @property {string} action
 * @property {number} first_frame
 * @property {number} last_frame
 * @property {boolean} current
 */
/**
 * @typedef {object} Frc
 * @property {number | null} resolution_nm
 * @property {number[] | null} [resolution_range_nm] this and `limit_nm` are absent if an earlier version saved it
 * @property {number} [limit_nm]
 * @property {number} threshold
 * @property {{minutes: number, resolution_nm: number, range_nm: number[], gain: number}[]} forecast
 * @property {{frequency_per_um: number[], correlation: number[], smoothed: number[]}} [curve] HTTP only
 * @property {{frame: number[], resolution_nm: number[]}} [course] HTTP only
 */
/**
 * @typedef {object} Nena
 * @property {number} precision_nm
 * @property {number[]} [precision_range_nm]
 * @property {number | null} z_precision_nm
 * @property {number[] | null} [z_precision_range_nm]
 */
/**
 * @typedef {object} Drift
 * @property {string} text
 * @property {boolean} applied
 * @property {number | null} error_nm
 * @property {boolean} complete whether it was measured along every axis and in every frame
 * @property {number} largest_nm
 * @property {number[][]} lost
 */
/**
 * @typedef {object} Analysis
 * @property {number} frames
 * @property {boolean} final
 * @property {string | null} error
 * @property {Drift} drift
 * @property {Nena | null} nena
 * @property {Frc | null} frc
 * @property {{count: number, detections: number, photons: number | null} | null} blinks
 * @property {{count: number, localizations: number} | null} fiducials null until the run is closed
 * @property {Finding[]} findings
 */
/** @typedef {{run: Run, history: History, analysis: Analysis, revision: number}} RunStatus */
/**
 * @typedef {object} ServerStatus
 * @property {string} address
 * @property {string[]} run_ids
 * @property {number} lasers
 * @property {boolean} compiling
 * @property {boolean} preview
 * @property {boolean} run_previewing
 * @property {Notice[]} notices
 */
/** @typedef {{kind: string, message: string, time_s: number | null, run: string | null}} Notice */
/** @typedef {ServerStatus & (RunStatus | {run: null})} Status */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */
/** @typedef {{left_nm: number, top_nm: number, pixel_nm: number, width: number, height: number}} View */
/** @typedef {Record<string, [number, number][]>} Spots positions in nm, by spot status */
/**
 * @typedef {object} ImageHeader
 * @property {number} [frame]
 * @property {Spots} [spots]
 * @property {[number, number][]} [fiducial_spans] index ranges of `values` that automatic contrast ignores
 * @property {number} [complete]
 * @property {ColourProperty | null} [by]
 * @property {number[]} [span]
 */
/** @typedef {"time" | "depth" | "azimuth"} ColourProperty what an image can be coloured by */
/**
 * @typedef {View & ImageHeader & {values: Float32Array, colourPlane: Float32Array}} RasterImage
 * `colourPlane` is empty unless the query has `by`.
 */
/**
 * @typedef {(method: "POST" | "PUT" | "PATCH", path: string, body?: object) => Promise<any>} Mutate
 * Resolves to the response's JSON, or to null if the request failed.
 */

/** @param {Run} run */
export const hasZ = (run) => Boolean(run.psf) || run.columns.includes("z_nm");

/** Return `source` only for an imported table: a sender can put any keys in its own. @param {Run} run */
export const getTableSource = (run) => (run.kind === "table" ? run.source : null);

/** Move the token from the URL fragment, which browsers never send, to session storage and out of the address bar. */
function storeUrlToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  if (token !== sessionStorage.getItem("token")) sessionStorage.clear(); // its selections and edits were another link's
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}
storeUrlToken();
// A link that is pasted into an open tab changes only the fragment. The websocket must switch to its token too.
addEventListener("hashchange", () => location.reload());

/** Return the read-only part of the token, for URLs that cannot carry a header. */
export const getViewToken = () => sessionStorage.getItem("token")?.split(".")[0];
export const isViewOnly = () => !sessionStorage.getItem("token")?.includes(".");
export const VIEW_ONLY_MESSAGE = "This link is view-only. To make changes, open the dashboard's full link.";

/** @param {unknown} error from `fetchApi`, which is a TypeError if the server is unreachable */
export const describeRequestError = (error) =>
  error instanceof TypeError ? "the streamloc server does not answer" : /** @type {Error} */ (error).message;

/** @param {string} path @param {RequestInit} [options] */
export async function fetchApi(path, options) {
  // Polling continues while the server is stopped, when another program may have its port.
  const token = options?.method ? sessionStorage.getItem("token") : getViewToken();
  const contentType = options?.body instanceof Blob ? "application/octet-stream" : "application/json";
  const headers = { "Content-Type": contentType, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).detail : `the server answered ${response.status}; see its console`);
}

/** @param {string} path @param {Query} query null and undefined values are omitted */
export function appendQuery(path, query) {
  const entries = Object.entries(query).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(entries.map(([name, value]) => [name, String(value)]))}`;
}

/** @param {string} runId @param {string} resource @param {Query} query */
export const buildRunPath = (runId, resource, query = {}) =>
  appendQuery(`runs/${encodeURIComponent(runId)}/${resource}`, query);

/**
 * Return a function that sends a write request, the last one's error message, and the time of that error.
 * @returns {[Mutate, string, number]}
 */
export function useMutation() {
  const [failure, setFailure] = useState({ message: "", timeMs: 0 });
  /** @type {Mutate} */
  const mutate = async (method, path, body) => {
    try {
      const response = await fetchApi(path, { method, body: body instanceof Blob ? body : JSON.stringify(body) });
      setFailure({ message: "", timeMs: 0 });
      return await response.json();
    } catch (error) {
      setFailure({ message: `Not done: ${describeRequestError(error)}`, timeMs: Date.now() });
      return null;
    }
  };
  return [mutate, failure.message, failure.timeMs];
}

/**
 * Fetch JSON from `path`: at once when `path` changes, and within `intervalMs` when `revision` changes.
 * @param {string} path @param {unknown} [revision]
 * @returns {[any, string]} the latest data (null before the first response), and the last attempt's error message
 */
export function useFetchJson(path, revision = null, intervalMs = 1000) {
  const [data, setData] = useState(null);
  const [error, setError] = useState("");
  const latestRevision = useRef(revision);
  latestRevision.current = revision;

  useEffect(() => {
    let isActive = true;
    (async () => {
      for (
        let loadedRevision = /** @type {unknown} */ (NaN);
        isActive;
        await new Promise((resolve) => setTimeout(resolve, intervalMs))
      ) {
        const requestedRevision = latestRevision.current;
        if (requestedRevision === loadedRevision) continue;
        try {
          const json = await (await fetchApi(path)).json();
          if (isActive) setData(json);
          loadedRevision = requestedRevision;
          setError("");
        } catch (fetchError) {
          setError(/** @type {Error} */ (fetchError).message);
        }
      }
    })();
    return () => void (isActive = false);
  }, [path]);
  return [data, error];
}

/**
 * @param {string} runId @param {string} kind @param {Query} query
 * @returns {Promise<RasterImage | null>} null if there is nothing to show
 */
export async function fetchImage(runId, kind, query) {
  const response = await fetchApi(buildRunPath(runId, kind, query));
  const bytes = await response.arrayBuffer();
  if (response.status === 204) return null;
  const headerSize = new DataView(bytes).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(bytes, 4, headerSize)));
  const planes = new Float32Array(bytes, 4 + headerSize);
  const pixelCount = header.width * header.height;
  return { ...header, values: planes.subarray(0, pixelCount), colourPlane: planes.subarray(pixelCount) };
}

/** State in session storage: it survives a reload, and is separate for each browser tab. */

import { useState } from "../vendor/hooks.js";

/**
 * @template {object} T
 * @param {string} key
 * @param {T} defaults
 * @returns {[T, (fields: Partial<T>) => void]}
 */
export function useSessionState(key, defaults) {
  const [, setVersion] = useState(0);
  const updateState = (/** @type {Partial<T>} */ fields) => {
    saveSessionValue(key, { ...loadSessionValue(key), ...fields });
    setVersion((version) => version + 1);
  };
  return [{ ...defaults, ...loadSessionValue(key) }, updateState];
}

/** @param {string} key */
export const loadSessionValue = (key) => JSON.parse(sessionStorage.getItem(key) ?? "null");

/** @param {string} key @param {unknown} value */
export const saveSessionValue = (key, value) => sessionStorage.setItem(key, JSON.stringify(value));

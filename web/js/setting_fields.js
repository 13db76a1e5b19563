/** The labels, help and limits of the analysis settings. */

import { formatInteger } from "./ui.js";

/**
 * @typedef {object} Field
 * @property {string} label
 * @property {string} help
 * @property {Record<string, string>} [options] labels of a list's values; a field without them is a number
 * @property {string} [placeholder] what an empty number means; without one, the number is required
 * @property {(value: number, sigmaRangeNm: number[]) => string | false} [findError]
 */

/** @type {Record<string, Field>} */
export const FIELDS = {
  method: {
    label: "Method",
    help: "How each spot is localized. Maximum likelihood is the most precise",
    options: {
      mle: "Maximum likelihood",
      "separable-mle": "Separable MLE",
      "least-squares": "Least squares",
      "weighted-least-squares": "Weighted least squares",
      "gaussian-mask": "Gaussian mask",
      radial: "Radial symmetry",
      centroid: "Centroid",
      "virtual-window": "Virtual window centroid",
      fluorobancroft: "FluoroBancroft",
      "fourier-phase": "Phasor (Fourier phase)",
    },
  },
  psf_shape: {
    label: "PSF model",
    help: "The shape that is fitted to each spot",
    options: {
      gaussian: "Gaussian",
      "fixed-width": "Gaussian, fixed width",
      "free-width": "Gaussian, free width",
      elliptical: "Elliptical Gaussian",
      "rotated-elliptical": "Rotated elliptical",
      airy: "Airy",
    },
  },
  overlaps: {
    label: "Overlapping spots",
    help: "Multi-emitter fitting needs a likelihood or least-squares method",
    options: { fit: "Multi-emitter fit", reject: "Reject", keep: "Keep as one" },
  },
  threshold: {
    label: "Detection threshold",
    help: "In standard deviations of the noise. Lower it for dim molecules",
    findError: (value) => !(value >= 2 && value <= 1000) && "Enter 2 to 1,000 standard deviations",
  },
  psf_sigma_nm: {
    label: "PSF width σ, nm",
    help: "Typically 110 to 180 nm. Leave empty to measure it from the data",
    placeholder: "auto",
    findError: (value, range) =>
      !(value >= range[0] && value <= range[1]) && `Enter ${range.map(formatInteger).join(" to ")} nm, not pixels`,
  },
  box: {
    label: "Fit box size, px",
    help: "Leave empty to derive it from the PSF width",
    placeholder: "auto",
    findError: (value) => !(value >= 5 && value <= 31 && value % 2 === 1) && "Enter an odd number from 5 to 31 px",
  },
  min_photons: {
    label: "Min. photons",
    help: "Dimmer spots are rejected",
    placeholder: "off",
    findError: (value) => !(value >= 0) && "Enter 0 or more photons",
  },
  max_photons: {
    label: "Max. photons",
    help: "Brighter spots are rejected",
    placeholder: "off",
    findError: (value) => !(value > 0) && "Enter more than 0 photons",
  },
  min_p_value: {
    label: "Min. p-value",
    help: "Goodness of fit: rejects poor fits, and this fraction of good ones. 0.001 is typical",
    placeholder: "off",
    findError: (value) => !(value > 0 && value <= 0.5) && "Enter a probability above 0, up to 0.5",
  },
};

/** A PSF calibration replaces these settings. */
export const FIELDS_2D_ONLY = ["psf_shape", "psf_sigma_nm", "min_p_value"];

/** @param {string} name @param {string | number | null} value */
export const formatSetting = (name, value) =>
  value === null ? (FIELDS[name]?.placeholder ?? "auto") : (FIELDS[name]?.options?.[value] ?? String(value));

/** Return the server's error `message` with each field's label in place of its name. @param {string} message */
export const relabelError = (message) =>
  message
    .replace("Settings: ", "")
    .replace(/\b[a-z_]+(?=:)|\b[a-z]+_[a-z_]+\b/g, (name) => FIELDS[name]?.label ?? name);

/** Palettes that map intensities to colours, and quantiles for automatic contrast. */

/** @import { ColourProperty, RasterImage } from "./api.js" */
/** @typedef {{low: number, high: number}} ContrastLimits */

const LEVEL_COUNT = 1024;
const MAX_QUANTILE_SAMPLES = 30000;

export class Palette {
  /** @type {ColourProperty | null} */
  by = null;

  /**
   * @param {string[]} stops evenly spaced colours, dark to bright
   * @param {number} gamma a value below 1 brightens faint structure
   */
  constructor(stops, gamma) {
    const context = getContext2d(new OffscreenCanvas(LEVEL_COUNT, 1));
    const gradient = context.createLinearGradient(0, 0, LEVEL_COUNT, 0);
    stops.forEach((stop, index) => gradient.addColorStop(index / (stops.length - 1), stop));
    context.fillStyle = gradient;
    context.fillRect(0, 0, LEVEL_COUNT, 1);
    const linearColours = new Uint32Array(context.getImageData(0, 0, LEVEL_COUNT, 1).data.buffer);
    const applyGamma = (/** @type {number} */ index) => (index / (LEVEL_COUNT - 1)) ** gamma;
    this.colours = linearColours.map((_, index) => linearColours[Math.round(applyGamma(index) * (LEVEL_COUNT - 1))]);
    const cssStops = stops.map((stop, index) => `${stop} ${100 * (index / (stops.length - 1)) ** (1 / gamma)}%`);
    this.stops = stops;
    this.css = `linear-gradient(to right, ${cssStops.join()})`;
  }

  /** @param {RasterImage} image @param {ContrastLimits} limits */
  render(image, limits) {
    const imageData = new ImageData(image.width, image.height);
    this.fill(new Uint32Array(imageData.data.buffer), image, limits);
    const canvas = new OffscreenCanvas(image.width, image.height);
    getContext2d(canvas).putImageData(imageData, 0, 0);
    return canvas;
  }

  /** @param {Uint32Array} pixels @param {RasterImage} image @param {ContrastLimits} limits */
  fill(pixels, { values }, { low, high }) {
    const { colours } = this;
    const scale = (LEVEL_COUNT - 1) / (high - low);
    for (let index = 0; index < values.length; index++) {
      pixels[index] = colours[clampLevel((values[index] - low) * scale)];
    }
  }
}

/** Maps the image's colour plane (frame, z or azimuth) over its `span` to a hue, scaled by the intensity. */
class PropertyPalette extends Palette {
  /** @param {string[]} stops @param {ColourProperty} by */
  constructor(stops, by) {
    super(stops, 1);
    this.by = by;
  }

  /** @param {Uint32Array} pixels @param {RasterImage} image @param {ContrastLimits} limits */
  fill(pixels, image, limits) {
    GREY.fill(pixels, image, limits);
    const { colourPlane, span } = image;
    const [first, last] = span ?? [0, 1];
    const scale = (LEVEL_COUNT - 1) / (last - first || 1);
    for (let index = 0; index < colourPlane.length; index++) {
      const brightness = pixels[index] & 0xff;
      if (!brightness) continue;
      const hue = this.colours[clampLevel((colourPlane[index] - first) * scale)];
      pixels[index] =
        0xff000000 |
        ((((hue & 0xff00ff) * brightness) >>> 8) & 0xff00ff) |
        ((((hue & 0xff00) * brightness) >>> 8) & 0xff00);
    }
  }
}

/** @param {number} level */
const clampLevel = (level) => (level > 0 ? (level < LEVEL_COUNT ? level | 0 : LEVEL_COUNT - 1) : 0);

const RAINBOW = ["#4a6bff", "#22d3ee", "#3ee85c", "#f5e13a", "#ff4438"];

export const GREY = new Palette(["#000", "#fff"], 0.75);

/** @type {Record<string, Palette>} */
export const PALETTES = {
  Hot: new Palette(["#000", "#3a0a1e", "#8f1d21", "#dc4f12", "#fa9b28", "#fddc7a", "#fffdf0"], 0.7),
  Grey: GREY,
  Cyan: new Palette(["#000", "#063a5e", "#0a86b4", "#4fdbee", "#f2ffff"], 0.7),
  Green: new Palette(["#000", "#0b4a16", "#1c9e2c", "#7be85c", "#f6fff0"], 0.7),
  Magenta: new Palette(["#000", "#47104f", "#a3209f", "#f26be0", "#fff3fd"], 0.7),
  Ocean: new Palette(["#000", "#2a1263", "#3b528b", "#21918c", "#5ec962", "#fde725"], 0.7),
  Time: new PropertyPalette(RAINBOW, "time"),
  Depth: new PropertyPalette(RAINBOW, "depth"),
  Azimuth: new PropertyPalette(
    ["#ff4438", "#f5e13a", "#3ee85c", "#22d3ee", "#4a6bff", "#e84fe0", "#ff4438"],
    "azimuth",
  ),
};

/** @param {OffscreenCanvas} canvas */
function getContext2d(canvas) {
  return /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
}

/**
 * Return the quantile function of a strided sample of the `values` above `floor`. It returns 0 if there are none.
 * @param {Float32Array} values @param {number} floor
 */
export function buildQuantileFunction(values, floor) {
  let count = 0;
  for (let index = 0; index < values.length; index++) if (values[index] > floor) count++;
  // The stride is odd, so that the sample is not confined to a few columns.
  const stride = Math.ceil(count / MAX_QUANTILE_SAMPLES) | 1;
  const sample = new Float32Array(Math.ceil(count / stride));
  for (let index = 0, skip = 0, sampleCount = 0; index < values.length; index++) {
    if (values[index] > floor && skip-- === 0) {
      sample[sampleCount++] = values[index];
      skip = stride - 1;
    }
  }
  sample.sort();
  return (/** @type {number} */ probability) => sample[Math.round(probability * (sample.length - 1))] ?? 0;
}

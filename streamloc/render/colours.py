"""Render an exported image with the dashboard's colour maps."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from streamloc.core.localizations import Localizations
from streamloc.render.colour_planes import ColourProperty, compute_means
from streamloc.render.image import PropertyImage
from streamloc.render.kernels import Floats
from streamloc.render.palettes import PALETTES, ColourOptions

WHITE_QUANTILE, FULL_COLOUR_QUANTILE = 0.997, 0.99
DEFAULT_COLOUR_OPTIONS = ColourOptions()
_CONTRAST_SAMPLE_COUNT = 1 << 22
_BAR_LABELS = {"time": ("frame {:,.0f}", "{:,.0f}"), "depth": ("z = {:g}", "{:g} nm"), "azimuth": ("{:g}°", "{:g}°")}


class ColourImage(NamedTuple):
    image: Image.Image
    description: dict[str, Any]  # the palette, contrast and colour range that were used


def render_colour(
    batches: Iterable[Localizations],
    pixel_nm: float,
    shape: tuple[int, int],
    options: ColourOptions = DEFAULT_COLOUR_OPTIONS,
) -> ColourImage:
    """Render `batches` in colour. If the hue shows a property, its colour bar is appended below the field.

    Fiducials are drawn, but set the automatic contrast and colour range only if there is no molecule.
    """
    first_batch = next(remaining_batches := iter(batches), Localizations.empty())
    palette = PALETTES[palette_name := options.get_palette_name("z_nm" in first_batch)]
    molecules, fiducials = (PropertyImage(pixel_nm, shape, palette.by) for _ in range(2))
    for batch in chain([first_batch], remaining_batches):
        molecules.add(batch.select_molecules())
        fiducials.add(batch[batch.is_fiducial])
    reference, pixel_area_um2 = molecules if molecules.row_count else fiducials, pixel_nm**2 / 1e6
    quantile, black, white = FULL_COLOUR_QUANTILE if palette.by else WHITE_QUANTILE, options.black, options.white
    if white is None:
        white = max(compute_white_level(reference.planes[0], quantile) / pixel_area_um2, black + 1e-3)
    if molecules.row_count and fiducials.row_count:
        reference.planes += fiducials.planes
    levels = quantize_image(reference.planes[0], white * pixel_area_um2, black * pixel_area_um2, palette.gamma)
    colours, applied = palette.build_lookup_table(), {"palette": palette_name, "black": black, "white": white}
    if not palette.by:
        (image := Image.fromarray(levels)).putpalette(colours.tobytes())
        return ColourImage(image, {"colours": applied})
    low, high = reference.compute_colour_span()
    low = low if options.colour_min is None else options.colour_min
    high = high if options.colour_max is None else options.colour_max
    font_size = max(shape[1] // 60, 10)
    pixels = np.zeros((shape[0] + 2 * font_size, shape[1], 3), np.uint8)
    for row, sums, row_levels in zip(pixels, reference.planes.swapaxes(0, 1), levels, strict=False):
        hues = ((compute_means(palette.by, sums) - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)
        row[:] = colours[hues] * row_levels[:, None].astype(np.uint16) // 255
    description: dict[str, Any] = {"colours": applied | {"colour_min": low, "colour_max": high}}
    description |= {"colours_z_nm": (low, high)} if palette.by == "depth" else {}
    return ColourImage(_draw_colour_bar(pixels, colours, palette.by, (low, high), font_size), description)


def _draw_colour_bar(
    pixels: NDArray[np.uint8], colours: NDArray[np.uint8], by: ColourProperty, span: tuple[float, float], font_size: int
) -> Image.Image:
    """Return `pixels` as an image with a labelled colour bar in its last 2 × `font_size` rows."""
    left, right, middle = pixels.shape[1] // 3, 2 * pixels.shape[1] // 3, len(pixels) - font_size
    pixels[middle - font_size // 3 : middle + font_size // 3, left:right] = colours[
        np.linspace(0, 255, right - left, dtype=int)
    ]
    draw, font = ImageDraw.Draw(image := Image.fromarray(pixels)), ImageFont.load_default(font_size)
    low_label, high_label = map(str.format, _BAR_LABELS[by], span, strict=True)
    draw.text((left - font_size / 2, middle), low_label, "white", font, "rm")
    draw.text((right + font_size / 2, middle), high_label, "white", font, "lm")
    return image


def compute_white_level(image: Floats, quantile: float) -> float:
    """Return the `quantile` of the nonzero pixels of `image`."""
    sample = image.ravel()[:: (image.size // _CONTRAST_SAMPLE_COUNT) | 1]
    nonzero = sample[sample > 0]
    return float(np.quantile(nonzero, quantile) if len(nonzero) else image.max() or 1)


def quantize_image(image: Floats, white_level: float, black_level: float = 0, gamma: float = 1) -> NDArray[np.uint8]:
    """Return `image` as gamma-corrected 8-bit levels, with `black_level` mapped to 0 and `white_level` to 255."""
    result, level_range = np.empty(image.shape, np.uint8), max(white_level - black_level, 1e-20)
    for row, values in zip(result, image, strict=True):  # row by row, to avoid a temporary float image
        row[:] = np.rint(255 * ((values - black_level) / level_range).clip(0, 1) ** gamma)
    return result

"""The scale bar of a figure."""

import math

from PIL import Image, ImageColor, ImageDraw, ImageFont

MAX_WIDTH_FRACTION = 0.25
MIN_IMAGE_SIZE_PX = 32  # a smaller image has no room for a bar


def choose_bar_length_nm(width_nm: float) -> float:
    """Return the longest of 1, 2 or 5 times a power of 10 that fits in `MAX_WIDTH_FRACTION` of `width_nm`."""
    limit_nm = MAX_WIDTH_FRACTION * width_nm
    decade_nm = 10.0 ** math.floor(math.log10(limit_nm))
    return decade_nm * max(factor for factor in (1, 2, 5) if factor == 1 or factor * decade_nm <= limit_nm)


def draw_scale_bar(image: Image.Image, pixel_nm: float, field_height: int) -> float | None:
    """Draw a labelled bar in the lower right corner of the first `field_height` rows, and return its length in nm.

    Return None if `image` is too small. An indexed image gets the first and last colours of its palette.
    """
    if min(image.width, field_height) < MIN_IMAGE_SIZE_PX:
        return None
    length_nm, font_size = choose_bar_length_nm(image.width * pixel_nm), max(image.width // 40, 10)
    black, white = (0, 255) if image.mode == "P" else (ImageColor.getrgb("black"), ImageColor.getrgb("white"))
    right, bottom, outline = image.width - font_size, field_height - font_size, max(font_size // 12, 1)
    left, top = right - round(length_nm / pixel_nm), bottom - max(font_size // 4, 2)
    draw = ImageDraw.Draw(image)
    draw.rectangle((left - outline, top - outline, right - 1 + outline, bottom - 1 + outline), black)
    draw.rectangle((left, top, right - 1, bottom - 1), white)
    # Pillow's built-in font has no micro sign.
    label = f"{length_nm:.10g} nm"
    font, position = ImageFont.load_default(font_size), (right, top - outline - font_size // 3)
    draw.text(position, label, white, font, "rs", stroke_width=outline, stroke_fill=black)
    return length_nm

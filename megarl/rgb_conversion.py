"""A decoded image of any mode as 8-bit RGB, with all that a viewer would show of it."""

from typing import Any

_BITS_PER_SAMPLE = 258  # a TIFF tag
_PHOTOMETRIC = 262  # another
_WHITE_IS_ZERO = 0  # one of its values
LIGHT, DARK = 230, 25  # the luminances beyond which a pixel is lost on white and on black
VISIBLE_ALPHA = 16
LOST_SHARE = 0.05  # more than this is content, not noise


def as_rgb(stored: Any) -> Any:
    """Upright, opaque and in RGB. Raises `ValueError` for pixels that have no agreed brightness."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # converting would clip it
        image = _eight_bit(image, stored.format, getattr(stored, "tag_v2", {}))
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _background(image)), image)
    return image.convert("RGB")


def _eight_bit(image: Any, file_format: str | None, tags: Any) -> Any:
    import numpy as np
    from PIL import Image

    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    elif image.mode == "I" and file_format == "PPM":  # Pillow scales any depth above 8 bits to 16
        white = 65535
    elif image.mode == "F" and low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 255 and not (values % 1).any():  # 8-bit values in a wider type
        white = 255
    else:
        kind = "floating-point" if image.mode == "F" else "32-bit or signed"
        raise ValueError(
            f"its {kind} values, from {low:g} to {high:g}, do not say what is white; save it with 8 or 16 bits"
        )
    levels = (values.astype(np.float32) * 255 / white).round().astype(np.uint8)
    grey = Image.fromarray(255 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels)
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _background(image: Any) -> str:
    """White, unless light content borders on what is transparent. Then black, or grey if there is dark content too."""
    from PIL import ImageChops, ImageFilter

    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return "white"
    visible = alpha.point(lambda value: 255 * (value >= VISIBLE_ALPHA))
    near_clear = alpha.point(lambda value: 255 * (value < 255)).filter(ImageFilter.BoxBlur(1))
    luminance = image.convert("L")
    outline = luminance.histogram(ImageChops.darker(visible, near_clear))
    if sum(outline[LIGHT:]) <= LOST_SHARE * sum(outline):
        return "white"
    return "gray" if sum(luminance.histogram(visible)[: DARK + 1]) else "black"

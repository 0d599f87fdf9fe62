"""Images of more than 8 bits, and transparent ones, from files and as Pillow's objects."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from megarl import images
from megarl.errors import UsageError
from tests.data.test_images import content

LEVELS = np.arange(256).reshape(16, 16)


def pgm(white):
    return f"P5 16 16 {white}\n".encode() + (LEVELS * white / 255).round().astype(">u2").tobytes()


def tiff(values, dtype, **options):
    return content(Image.fromarray(values.astype(dtype)), "TIFF", **options)


def both_ways(stored):
    """As the file is read, and as a tool or a caller's row would hand it over."""
    return [np.asarray(images.decode(one)) for one in (stored, images.encode(Image.open(io.BytesIO(stored))))]


GRADIENTS = {
    "16-bit PGM": pgm(65535),
    "10-bit PGM": pgm(1023),
    "16-bit PNG": content(Image.fromarray((LEVELS * 257).astype("<u2"))),
    "big-endian TIFF": tiff(LEVELS * 257, ">u2"),
    "TIFF whose zero is white": tiff(65535 - LEVELS * 257, "<u2", tiffinfo={262: 0}),
    "float TIFF": tiff(LEVELS / 255, "f4"),
    "float PFM": content(Image.fromarray((LEVELS / 255).astype("f4")), "PPM"),
    "8-bit values as floats": tiff(LEVELS, "f4"),
    "8-bit values in 32 bits": tiff(LEVELS, "i4"),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_keeps_its_levels(name):
    for image in both_ways(GRADIENTS[name]):
        assert (image == LEVELS[..., None]).all()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [(LEVELS << 23, "i4"), (LEVELS - 9, "i4"), (LEVELS / 200, "f4"), (np.where(LEVELS, LEVELS / 255, np.nan), "f4")],
)
def test_values_with_no_agreed_white_are_refused(values, dtype):
    for read, source in (
        (images.decode, tiff(values, dtype)),
        (images.encode, Image.fromarray(values.astype(dtype))),
    ):
        with pytest.raises(UsageError, match="do not say what is white; save it with 8 or 16 bits"):
            read(source)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("inks", "behind"), [([0], 255), ([120], 255), ([255], 0), ([245], 0), ([255, 0], 128)])
def test_what_is_drawn_on_transparency_stays_visible(mode, inks, behind):
    image = Image.new("RGBA", (20, 20))
    for place, ink in enumerate(inks):
        ImageDraw.Draw(image).rectangle((2 + 8 * place, 2, 5 + 8 * place, 17), (ink, ink, ink, 255))
    for shown in both_ways(content(image.convert(mode))):
        assert shown[0, 0].tolist() == [behind] * 3 and shown[9, 3 : 8 * len(inks) : 8, 0].tolist() == inks


def test_white_inside_a_dark_outline_keeps_white_behind_it():
    image = Image.new("RGBA", (20, 20))
    ImageDraw.Draw(image).rectangle((2, 2, 17, 17), "white", "black")
    assert images.decode(content(image)).getpixel((0, 0)) == (255, 255, 255)


def test_a_16_bit_image_keeps_its_transparent_level():
    stored = content(Image.fromarray(np.array([[257 * 9, 257 * 50]], "<u2")), transparency=257 * 9)
    assert [image[0, :, 0].tolist() for image in both_ways(stored)] == [[255, 50]] * 2

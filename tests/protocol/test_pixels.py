"""A file gives the pixels that a viewer shows, however a camera or a screenshot tool wrote it."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.frontend.images.pictures import noise, saved
from tokenyard.protocol.pixels import open_image, rgb_pixels

RED, GREY, WHITE = (255, 0, 0), (100, 100, 100), (255, 255, 255)


def flag(left=RED, right=WHITE, mode="RGB"):
    image = Image.new(mode, (64, 32), right)
    image.paste(Image.new(mode, (32, 32), left))
    return image


def held_sideways(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(flag().transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def with_mistyped_tag():
    """Its EXIF gives a resolution as text, so Pillow can read it and cannot write it again."""
    tags = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    tags += struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return saved(flag().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def with_clear_colour(format):
    image = flag(0, 1, "P")
    image.putpalette([*RED, 0, 0, 0])
    return saved(image, format, transparency=1)


FILES = {
    **{format: (saved(flag(), format), RED) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"rotated {format}": (held_sideways(format), RED) for format in ("PNG", "JPEG", "WEBP")},
    **{f"alpha {format}": (saved(flag((*RED, 255), (0, 0, 0, 0), "RGBA"), format), RED) for format in ("PNG", "WEBP")},
    **{f"clear colour {format}": (with_clear_colour(format), RED) for format in ("PNG", "GIF")},
    "rotated, with a mistyped tag": (with_mistyped_tag(), RED),
    **{f"garbled EXIF {format}": (saved(flag(), format, exif=b"not EXIF at all"), RED) for format in ("PNG", "WEBP")},
    "progressive": (saved(flag(), "JPEG", progressive=True), RED),
    "with a depth map": (saved(flag(), "MPO", save_all=True, append_images=[flag(GREY)]), RED),
    "animated": (saved(flag(), "GIF", save_all=True, append_images=[flag(GREY)]), RED),
    "CMYK": (saved(flag().convert("CMYK"), "JPEG"), RED),
    "grey": (saved(flag(100, 255, "L"), "JPEG"), GREY),
    "grey with alpha": (saved(flag((100, 255), (0, 0), "LA")), GREY),
    "16-bit grey": (saved(flag(100 * 257, 65535, "I;16")), GREY),
    "1 bit": (saved(flag(0, 1, "1")), (0, 0, 0)),
}


@pytest.mark.parametrize(("data", "left"), FILES.values(), ids=FILES)
def test_a_file_is_upright_rgb_on_white(data, left):
    image = rgb_pixels(data)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([image.getpixel((8, 16)), image.getpixel((56, 16))], [left, WHITE], atol=4)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = saved(noise(3, 2), exif=exif)
    np.testing.assert_array_equal(rgb_pixels(data), ImageOps.exif_transpose(open_image(data)))

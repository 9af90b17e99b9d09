"""Turns an image file into the pixels that a model sees. A frontend checks a file with the code that a worker runs."""

import io
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from .checkpoint import read_json

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_UPRIGHTING = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image_processor(folder: Path) -> dict[str, Any]:
    """The settings of a model's image processor, from either file that may have them. Empty if it has none."""
    nested = read_json(folder / "processor_config.json", dict[str, Any], default={}).get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json", dict[str, Any], default={})


def open_image(data: bytes) -> Image.Image:
    """Reads the file's header, which gives its size, and decodes nothing."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def upright(data: bytes) -> Image.Image:
    """Decodes an image, or the first frame of an animation, and turns it as its EXIF orientation says.

    Pillow's `exif_transpose` also writes the other tags anew, and so fails on a photo in which any has a wrong type.
    """
    image = open_image(data)
    image.load()
    try:
        turn = _UPRIGHTING.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows the pixels as they are if it cannot read the EXIF
        return image
    return image if turn is None else image.transpose(turn)


def rgb_pixels(data: bytes) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    image = upright(data)
    if image.mode == "I;16":  # `convert` would clip 16-bit grey, and turn nearly all of it white
        return image.point(lambda level: level / 257).convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Image files for tests, and the parts of each dialect that carry them."""

import base64
import io

import numpy as np
from msgspec.structs import replace
from PIL import Image

from tests.frontend.families import ROOMY

SEEING = replace(ROOMY, takes_images=True)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_part(data):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data)}}


def responses_part(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def anthropic_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}

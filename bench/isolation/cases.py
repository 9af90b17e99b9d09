"""What a case of the benchmark is, and the made-up content that fills its fields."""

import base64
import io
import random
from typing import Any, Literal, NamedTuple, TypeAlias

from PIL import Image

from ..paragraphs import SHORT_WORDS
from ..workloads import TOKEN_IDS

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODER = "ibm-granite/granite-3.1-1b-a400m-instruct"  # it fills in the middle
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

HELLO = [{"role": "user", "content": "Hello"}]

Fault: TypeAlias = Literal["unread log", "full folder", "cleaned folder"]
Fields: TypeAlias = dict[str, Any]


class Case(NamedTuple):
    """A request, and the conditions under which it is sent."""

    path: str
    body: Fields
    tokens: int | None = None  # that its full answer has, if that is known
    may_overflow: bool = False  # a 400 for a prompt that does not fit the context is a fair answer
    unread_s: float = 0.0  # how long its client waits before it reads
    repeats: int = 1
    fault: Fault | None = None

    @property
    def model(self) -> str:
        return str(self.body.get("model", GENERATOR))


def words(count: int) -> str:
    """A text of about `count` tokens."""
    return " ".join(random.choices(SHORT_WORDS, k=count))


def ids(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


def distinct_ids(count: int) -> list[int]:
    return random.sample(range(1000, 40_000), count)


def schema(properties: int) -> Fields:
    names = [f"field_{number}" for number in range(properties)]
    kinds = {name: {"type": "string", "enum": [f"{name}_{each}" for each in range(4)]} for name in names}
    return {"type": "object", "properties": kinds, "required": names, "additionalProperties": False}


def labels(count: int) -> list[str]:
    return [f"label {number} {words(2)}" for number in range(count)]


def turns(count: int) -> list[Fields]:
    return [{"role": ("user", "assistant")[turn % 2], "content": words(8)} for turn in range(count)]


def image_url(width: int, height: int) -> str:
    """A JPEG as a data URL. It is enlarged noise, which compresses about as well as a photograph."""
    noise = Image.frombytes("RGB", (width // 16, height // 16), random.randbytes(3 * (width // 16) * (height // 16)))
    noise.resize((width, height), Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

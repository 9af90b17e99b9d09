"""How each family of models lays an image out as tokens. That follows from the image's size, with no need of torch."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Container
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from .checkpoint import convert_json, read_json
from .pixels import read_image_processor

log = logging.getLogger(__name__)


class ImageText(NamedTuple):
    """An image's place in a prompt."""

    text: str  # has the layout's `pad` once for each run of image tokens
    run_tokens: int  # how many tokens each `pad` stands for
    columns: int | None = None  # see `PromptImage`


class ImageLayout(ABC):
    """A family's layout, with the settings of one checkpoint's processor."""

    markup: ClassVar[str]  # what the family's chat templates write for an image
    pad: ClassVar[str]  # the token whose embedding the vision tower replaces

    @abstractmethod
    def __init__(self, settings: "_Processor") -> None:
        """Raises `NotImplementedError`, with the name of the setting, for one whose layout is not implemented."""

    @abstractmethod
    def text(self, width: int, height: int) -> ImageText:
        """What replaces the `markup` of an image of this size. Raises `ValueError` if the model cannot take it."""


class _Edges(Struct):
    shortest_edge: int | None = None
    longest_edge: int | None = None


class _Processor(Struct):
    """The fields of a processor's files that the layouts read. Unset ones have the defaults of its class."""

    size: _Edges | None = None
    do_resize: bool | None = None
    do_image_splitting: bool | None = None
    max_image_size: _Edges | None = None
    image_seq_len: int = 169
    patch_size: int = 14
    merge_size: int = 2
    min_pixels: int | None = None
    max_pixels: int | None = None
    do_pan_and_scan: bool | None = None
    image_seq_length: int = 256


class TiledLayout(ImageLayout):
    """SmolVLM and Idefics3 scale an image to a fixed longer side, and show its tiles by rows, and then the whole."""

    markup = pad = "<image>"
    _FENCE = "<fake_token_around_image>"
    _LONGEST_SIDE = 4096

    def __init__(self, settings: _Processor) -> None:
        self._side = (settings.size or _Edges(longest_edge=1456)).longest_edge or 0
        if not 0 < self._side <= self._LONGEST_SIDE:
            raise NotImplementedError("size")
        self._tile = (settings.max_image_size or _Edges()).longest_edge or 364
        self._splits = settings.do_image_splitting is not False
        self._run_tokens = settings.image_seq_len

    def text(self, width: int, height: int) -> ImageText:
        whole = f"{self._FENCE}<global-img>{self.pad}{self._FENCE}"
        columns, rows = self._grid(width, height) if self._splits else (1, 1)
        lines = [
            "".join(f"{self._FENCE}<row_{row + 1}_col_{column + 1}>{self.pad}" for column in range(columns))
            for row in range(rows)
        ]
        return ImageText(whole if columns == rows == 1 else "\n".join([*lines, "", whole]), self._run_tokens)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tiles. The image is resized twice, and each rounding can change their number."""
        shorter = _shorter_side(width, height, self._side)
        shorter = max(shorter + shorter % 2, 1)
        width, height = (self._side, shorter) if width >= height else (shorter, self._side)
        along = math.ceil(max(width, height) / self._tile)
        across = math.ceil(_shorter_side(width, height, along * self._tile) / self._tile)
        if not across:
            raise ValueError("it is too narrow for its length")
        return (along, across) if width >= height else (across, along)


def _shorter_side(width: int, height: int, longer: int) -> int:
    """An image's shorter side once its longer one is `longer`, with the floating-point error that transformers has."""
    return int(longer / (width / height) if width >= height else longer * (width / height))


class GridLayout(ImageLayout):
    """Qwen keeps an image's shape, within bounds on its area, and has a token for each square of patches."""

    pad = "<|image_pad|>"
    markup = f"<|vision_start|>{pad}<|vision_end|>"
    _MAX_ASPECT = 200

    def __init__(self, settings: _Processor) -> None:
        size = settings.size or _Edges()
        self._square = settings.patch_size * settings.merge_size
        self._least_pixels = settings.min_pixels or size.shortest_edge or 56 * 56
        self._most_pixels = settings.max_pixels or size.longest_edge or 28 * 28 * 1280

    def text(self, width: int, height: int) -> ImageText:
        if max(width, height) > self._MAX_ASPECT * min(width, height):
            raise ValueError(f"one side may be at most {self._MAX_ASPECT} times the other")
        square, sides = self._square, (width, height)
        columns, rows = (round(side / square) for side in sides)
        if columns * rows * square**2 > self._most_pixels:
            shrink = math.sqrt(width * height / self._most_pixels)
            columns, rows = (max(math.floor(side / shrink / square), 1) for side in sides)
        elif columns * rows * square**2 < self._least_pixels:
            grow = math.sqrt(self._least_pixels / (width * height))
            columns, rows = (math.ceil(side * grow / square) for side in sides)
        return ImageText(self.markup, columns * rows, columns)


class FixedLayout(ImageLayout):
    """Gemma 3 squeezes every image into one square."""

    markup = "<start_of_image>"
    pad = "<image_soft_token>"

    def __init__(self, settings: _Processor) -> None:
        if settings.do_pan_and_scan:
            raise NotImplementedError("do_pan_and_scan")
        self._run_tokens = settings.image_seq_length

    def text(self, width: int, height: int) -> ImageText:
        return ImageText(f"\n\n{self.markup}{self.pad}<end_of_image>\n\n", self._run_tokens)


LAYOUTS: dict[str, type[ImageLayout]] = {
    "idefics3": TiledLayout,
    "smolvlm": TiledLayout,
    "qwen3_vl": GridLayout,
    "qwen3_vl_moe": GridLayout,
    "qwen3_5": GridLayout,
    "qwen3_5_moe": GridLayout,
    "gemma3": FixedLayout,
}
"""By `model_type`."""


def read_layout(folder: Path, model_type: str | None, markers: Container[str]) -> ImageLayout | None:
    """The layout of the model in a folder, or None if it takes no images. Raises `SetupError` for a bad file."""
    if model_type not in LAYOUTS or LAYOUTS[model_type].pad not in markers:
        return None
    processor = read_json(folder / "processor_config.json", dict[str, Any], default={})
    if not (of_images := read_image_processor(folder)):
        log.warning("%s has no preprocessor_config.json, so the model takes no images.", folder)
        return None
    settings = convert_json(of_images | processor, _Processor, f"The image processor's config in {folder}")
    try:
        if settings.do_resize is False:
            raise NotImplementedError("do_resize")
        return LAYOUTS[model_type](settings)
    except NotImplementedError as setting:
        log.warning("The image processor's `%s` in %s is not supported, so the model takes no images.", setting, folder)
        return None

"""Puts images into a rendered prompt.

Each image's mark is replaced by the model's text for an image, with one pad token for each run of image tokens. Once
that text is tokenized, each pad is repeated to the length of its run.
"""

import re
from collections.abc import Sequence

from ...protocol.image_layouts import ImageLayout, ImageText
from ...protocol.prompt import PromptImage
from ..core.errors import InvalidRequest
from ..text.image_marks import MARK
from ..text.tokenizer import Tokenizer
from .loading import Image


class PlacedImages:
    """The images of one prompt, in the order in which it shows them."""

    def __init__(
        self, rendered: str, images: Sequence[Image], layout: ImageLayout, tokenizer: Tokenizer, field: str
    ) -> None:
        """`rendered` has each image's mark, after the template's own markup for it if the template wrote any."""
        self._pad = tokenizer.markers[layout.pad]
        self._layout = layout
        self._field = field
        self._images: list[tuple[Image, int, ImageText]] = []  # each with the number of its runs
        marked = re.compile(f"(?:{re.escape(layout.markup)})?{MARK.pattern}")
        self.text = marked.sub(lambda mark: self._place(images[int(mark["number"])]), rendered)

    def expand_pads(self, tokens: list[int]) -> list[int]:
        """Takes the tokens of `text`, and repeats each pad token to the length of its run."""
        lengths = [text.run_tokens for _, runs, text in self._images for _ in range(runs)]
        if tokens.count(self._pad) != len(lengths):
            raise InvalidRequest(f"The prompt has {self._layout.pad} where there is no image.", self._field)
        remaining = iter(lengths)
        return [each for token in tokens for each in [token] * (next(remaining) if token == self._pad else 1)]

    def located_in(self, tokens: list[int]) -> tuple[PromptImage, ...]:
        """The images, each with the positions of its runs in the final prompt, which may have been truncated."""
        if tokens.count(self._pad) != sum(runs * text.run_tokens for _, runs, text in self._images):
            raise InvalidRequest("Truncating the prompt would cut an image. Send fewer images.", self._field)
        located, end = [], 0
        for image, runs, text in self._images:
            places = []
            for _ in range(runs):
                start = tokens.index(self._pad, end)
                places.append((start, end := start + text.run_tokens))
            located.append(PromptImage(image.digest, image.data, tuple(places), text.columns))
        return tuple(located)

    def _place(self, image: Image) -> str:
        try:
            text = self._layout.text(*image.size)
        except ValueError as error:
            size = "{} by {} pixels".format(*image.size)
            raise InvalidRequest(f"The image in `{image.field}` is {size}, but {error}.", image.field) from error
        self._images.append((image, text.text.count(self._layout.pad), text))
        return text.text

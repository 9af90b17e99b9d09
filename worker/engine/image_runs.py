"""The contract between the scheduler and an image encoder. It has no tensors.

The unit of work is a *run* of image tokens: a tile, or a whole image.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...protocol.prompt import Prompt, PromptImage

MAX_ENCODING = 2
"""How many runs may be part of the way through the tower. With two, a small image need not wait for a large one."""

Pixels: TypeAlias = Future[Any]
"""An image as its encoder has preprocessed it."""

ImageKey: TypeAlias = tuple[str, bytes]
"""A prompt's salt and an image's digest. Only prompts with the same salt share an image's pixels or its encodings."""


class BadImage(Exception):
    """The image itself is at fault. The message is for the client, and goes on from "Image 2 of the prompt"."""


class RunKey(NamedTuple):
    """Names a run's encoding. With the salt in it, a quick answer does not reveal what another tenant has sent."""

    salt: str
    digest: bytes
    place: int  # among its image's runs
    tokens: int

    @property
    def image(self) -> ImageKey:
        return self.salt, self.digest


class Run(NamedTuple):
    """A run of image tokens in a prompt."""

    key: RunKey
    start: int
    stop: int
    image: PromptImage


def runs_from(prompt: Prompt, position: int) -> Iterator[Run]:
    """The runs that have a token at this position or later, in order."""
    for image in prompt.images:
        for place, (start, stop) in enumerate(image.runs if image.stop > position else ()):
            if stop > position:
                yield Run(RunKey(prompt.salt, image.digest, place, stop - start), start, stop, image)


class EncodeWork(NamedTuple):
    """What one step does for one run."""

    key: RunKey
    pixels: Pixels  # they are ready
    progress: float  # the share of the run's work that is done by then; at 1 its encoding is there for the runner


class ImageEncoder(Protocol):
    """A vision tower, and the encodings that it has made."""

    max_run_tokens: int
    capacity_tokens: int  # of all the runs that are encoded or being encoded; at least `max_run_tokens`
    is_bidirectional: bool  # a run's tokens attend to each other both ways, so no chunk may end inside one

    def cost(self, run_tokens: int) -> int:
        """How many prompt tokens take as long to compute as a run takes to encode. At least 1."""

    def preprocess(self, image: PromptImage) -> Pixels:
        """Starts to decode and resize an image, on another thread."""

    def encode(self, work: EncodeWork) -> None:
        """Raises if the preprocessing or the tower has failed. The run must then be dropped."""

    def drop(self, key: RunKey) -> None:
        """Forgets a run's encoding, or the work so far on it."""


def misplaced_images(prompt: Prompt, encoder: ImageEncoder | None) -> str | None:
    """Why a prompt's images cannot be run, or None if they can."""
    if prompt.images and encoder is None:
        return "This model takes no images."
    if not all(image.runs for image in prompt.images):
        return "An image has no tokens."
    end = 0
    for start, stop in (run for image in prompt.images for run in image.runs):
        if not end <= start < stop < len(prompt.tokens):
            return "The images must lie within the prompt, in order, with some text after the last."
        if encoder and stop - start > encoder.max_run_tokens:
            return (
                f"An image has {stop - start} tokens in a row, and this model's have at most {encoder.max_run_tokens}."
            )
        end = stop
    return None

"""Decides when images are preprocessed and encoded, and which encodings stay. It has no tensors, and never waits.

The unit is a *run* of image tokens: a tile, or a whole image. A run is encoded over as many steps as its cost takes,
out of the budget that prompts share, and its tokens can be computed from the step after.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...protocol.prompt import Prompt, PromptImage
from .sequence import Sequence

MAX_PREPROCESSED = 4
"""How many images' pixels a worker holds at once. Those of a large photo take hundreds of megabytes."""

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


class ImagePlanner:
    """The scheduler's part in images.

    A running sequence *pins* the runs that it has yet to compute, up to the first that is not encoded. So whatever is
    pinned can be used up, which makes room for the others. The other encodings stay until their room is needed.
    """

    def __init__(self, encoder: ImageEncoder, running: Collection[Sequence]) -> None:
        """`running` is the scheduler's own collection."""
        self.encoder, self._running = encoder, running
        self._encoded: dict[RunKey, None] = {}  # the least recently used first
        self._spent: dict[RunKey, int] = {}  # so far, on each run that is being encoded
        self._pixels: dict[ImageKey, Pixels] = {}
        # These are about the step that is being planned.
        self.work: list[EncodeWork] = []
        self.work_tokens = 0  # what that work is charged
        self.awaited: list[Pixels] = []
        self._pinned: set[RunKey] = set()
        self._is_full = False  # a run has found no room, so none that comes after it may take any

    def begin_step(self) -> None:
        """Counts the last step's `work` as done, and lets go of the pixels and the work that nobody needs any more."""
        self.work, self.work_tokens, self.awaited, self._pinned, self._is_full = [], 0, [], set(), False
        for key in [key for key in self._spent if not self._cost_left(key)]:
            del self._spent[key]
            self._encoded[key] = None
        needed = set()
        for sequence in self._running:
            has_images_left = sequence.num_computed_tokens < sequence.images_end
            if has_images_left and not sequence.is_loading and (run := self._pin(sequence)):
                needed.add(run.key.image)
        for key in self._spent.keys() - self._pinned:
            self.forget(key)
        for image in self._pixels.keys() - needed:
            self._pixels.pop(image).cancel()

    def chunk_end(self, sequence: Sequence, wanted: int) -> int:
        """Where a sequence's next chunk ends, if its budget takes it to the position `wanted`.

        It stops at a run that is not encoded. It goes past its budget to finish a bidirectional one.
        """
        missing = self._pin(sequence)
        sequence.awaits_image = missing is not None and missing.start < wanted
        end = min(wanted, max(missing.start, sequence.num_computed_tokens)) if missing else wanted
        return run.stop if (run := self.cut_run(sequence, end)) else end

    def cut_run(self, sequence: Sequence, end: int) -> Run | None:
        """The bidirectional run, if any, that a chunk would cut by ending at this position."""
        run = next(runs_from(sequence.request.prompt, end), None) if self.encoder.is_bidirectional else None
        return run if run and max(run.start, sequence.num_computed_tokens) < end else None

    def encoding_cost(self, sequence: Sequence) -> int:
        """What is left to spend on a sequence's images."""
        return sum(self._cost_left(run.key) for run in self._runs(sequence) if run.key not in self._encoded)

    def plan_encoding(self, sequence: Sequence, budget: int) -> int:
        """Spends up to `budget` on a sequence's next runs, and returns how much."""
        left = budget
        for run in self._runs(sequence):
            if (key := run.key) in self._encoded:
                self._pinned.add(key)
                continue
            pixels = self._ready_pixels(run)
            if not pixels or left <= 0 or not (key in self._spent or self._begin(key)):
                break
            if grant := min(self._cost_left(key), left):
                self._spent[key] += grant
                left -= grant
                self.work.append(EncodeWork(key, pixels, self._spent[key] / self.encoder.cost(key.tokens)))
            if self._cost_left(key):
                break
        self.work_tokens += budget - left
        return budget - left

    def needing(self, key: RunKey) -> list[tuple[Sequence, PromptImage]]:
        """The running sequences that have yet to compute a run, each with the run's image."""
        found = ((each, next((run for run in self._runs(each) if run.key == key), None)) for each in self._running)
        return [(sequence, run.image) for sequence, run in found if run]

    def forget(self, key: RunKey) -> None:
        self._spent.pop(key, None)
        self._encoded.pop(key, None)
        self.encoder.drop(key)

    def _runs(self, sequence: Sequence) -> Iterator[Run]:
        return runs_from(sequence.request.prompt, sequence.num_computed_tokens)

    def _cost_left(self, key: RunKey) -> int:
        return self.encoder.cost(key.tokens) - self._spent.get(key, 0)

    def _pin(self, sequence: Sequence) -> Run | None:
        """Pins a sequence's runs up to the first that is not encoded, which it returns."""
        for run in self._runs(sequence):
            self._pinned.add(run.key)
            if run.key not in self._encoded:
                return run
            self._encoded[run.key] = self._encoded.pop(run.key)
        return None

    def _ready_pixels(self, run: Run) -> Pixels | None:
        """The pixels of a run's image, or None until they are ready. The first call that finds room starts on them."""
        if (image := run.key.image) not in self._pixels and len(self._pixels) < MAX_PREPROCESSED:
            self._pixels[image] = self.encoder.preprocess(run.image)
        if (pixels := self._pixels.get(image)) and not pixels.done():
            self.awaited.append(pixels)
            return None
        return pixels

    def _begin(self, key: RunKey) -> bool:
        """Makes room for a run's encoding, if that can be done."""
        spare = [each for each in self._encoded if each not in self._pinned]
        free = self.encoder.capacity_tokens - sum(each.tokens for each in (*self._encoded, *self._spent))
        unfinished = sum(self._cost_left(each) > 0 for each in self._spent)
        self._is_full |= unfinished >= MAX_ENCODING or free + sum(each.tokens for each in spare) < key.tokens
        if self._is_full:
            return False
        for each in spare:
            if free >= key.tokens:
                break
            self.forget(each)
            free += each.tokens
        self._spent[key] = 0
        self._pinned.add(key)
        return True

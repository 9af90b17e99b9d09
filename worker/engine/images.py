"""Decides when images are preprocessed and encoded, and which encodings stay. It has no tensors, and never waits.

A run of image tokens is encoded over as many steps as its cost takes, out of the token budget that prompts share. Its
tokens can be computed from the step after that.
"""

from collections.abc import Collection, Iterator

from ...protocol.prompt import PromptImage
from .image_runs import MAX_ENCODING, EncodeWork, ImageEncoder, ImageKey, Pixels, Run, RunKey, runs_from
from .sequence import Sequence

MAX_PREPROCESSED = 4
"""How many images' pixels a worker holds at once. Those of a large photo take hundreds of megabytes."""


class ImagePlanner:
    """The scheduler's part in images.

    A running sequence *pins* the runs that it has yet to compute, up to the first that is not encoded. It can therefore
    always compute its pinned encodings and unpin them, so a full cache cannot deadlock. Encodings that are not pinned
    stay cached until their room is needed.
    """

    def __init__(self, encoder: ImageEncoder, running: Collection[Sequence]) -> None:
        """`running` is the scheduler's own collection."""
        self.encoder, self._running = encoder, running
        self._encoded: dict[RunKey, None] = {}  # the least recently used first
        self._spent: dict[RunKey, int] = {}  # the token budget spent so far on each run that is being encoded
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
        """The token budget that encoding the rest of a sequence's images will take."""
        return sum(self._cost_left(run.key) for run in self._runs(sequence) if run.key not in self._encoded)

    def plan_encoding(self, sequence: Sequence, budget: int) -> int:
        """Adds to `work` as much encoding of a sequence's next runs as `budget` covers. Returns what that spends."""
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

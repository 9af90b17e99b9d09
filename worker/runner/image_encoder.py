"""Runs a vision tower for the engine, a share of a run at a time, and keeps the encodings on the device."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.pixels import rgb_pixels
from ...protocol.prompt import PromptImage
from ..engine.image_runs import MAX_ENCODING, BadImage, EncodeWork, Pixels, RunKey
from ..models.decoder import Decoder
from ..models.vision.tower import Patches, Pieces, Tower

CACHE_BYTES = 256 << 20
"""The room for encodings, unless the largest image needs more."""

_PREPROCESSING_THREADS = 2


@dataclass(slots=True)
class _Job:
    pieces: Pieces
    flops: int = 0  # done so far


class TowerEncoder:
    """The `ImageEncoder` of a real model. Only the first rank has one.

    Each run goes through the tower by itself, so its bits depend on nothing but its pixels. Encodings never move
    between workers, so a request that resumes inside an image has it encoded again. With a recurrent model that is
    usual after a remote prefill, since the last snapshot lies some tokens before the end of the prompt.
    """

    def __init__(self, tower: Tower, model: Decoder, context: int) -> None:
        config, spec = model.config, model.config.images
        assert spec
        self.encodings: dict[RunKey, Tensor] = {}  # [1 + deepstack_layers, tokens, hidden_size]
        self.max_run_tokens = min(tower.max_run_tokens, context)
        self.is_bidirectional = spec.bidirectional_tokens > 0
        token_bytes = (1 + spec.deepstack_layers) * config.hidden_size * model.ops.dtype.itemsize
        # The extra half lets small images pass the largest.
        self.capacity_tokens = max(CACHE_BYTES // token_bytes, self.max_run_tokens * 3 // 2)
        working_bytes = tower.working_bytes(min(MAX_ENCODING * self.max_run_tokens, self.capacity_tokens))
        self.most_bytes = self.capacity_tokens * token_bytes + working_bytes  # beside the weights
        self._tower, self._jobs = tower, dict[RunKey, _Job]()
        # A layer multiplies a token by about 12 * hidden_size ** 2 weights, with experts or without.
        self._token_flops = 24 * config.layers * config.hidden_size**2 / model.tp.tp_size
        self._flops = functools.cache(tower.flops)  # the scheduler asks for each run of a prompt, in every step
        self._threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "images")

    def cost(self, run_tokens: int) -> int:
        return math.ceil(self._flops(run_tokens) / self._token_flops)

    def preprocess(self, image: PromptImage) -> Pixels:
        return self._threads.submit(self._patches, image)

    @torch.inference_mode()
    def encode(self, work: EncodeWork) -> None:
        if (key := work.key) in self.encodings:
            return
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = _Job(self._tower.encode(work.pixels.result()[key.place]))
        wanted_flops = work.progress * self._flops(key.tokens) if work.progress < 1 else math.inf
        try:
            while job.flops < wanted_flops:
                job.flops += next(job.pieces)
        except StopIteration as end:
            self.encodings[key] = end.value
            del self._jobs[key]

    def drop(self, key: RunKey) -> None:
        self.encodings.pop(key, None)
        self._jobs.pop(key, None)

    def _patches(self, image: PromptImage) -> list[Patches]:
        try:
            runs = self._tower.preprocess(rgb_pixels(image.data))
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            raise BadImage(f"cannot be decoded and resized ({type(error).__name__})") from error
        made = [(len(each.pixels) // self._tower.patches_per_token, each.token_columns) for each in runs]
        if made != [(stop - start, image.columns) for start, stop in image.runs]:
            raise BadImage("does not have the tokens that the model's image processor gives it")
        return runs

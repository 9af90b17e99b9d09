"""What a step's images change in its rows, as arrays on the device."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...protocol.prompt import Prompt
from ..engine.image_runs import RunKey, runs_from
from ..engine.step import SchedulerOutput
from ..kv_cache.allocation import ReqIndex
from ..models.batch import BatchImages, ForwardBatch
from ..models.decoder import Decoder
from ..ops.arrays import Ints
from .input_batch import ChunkArrays


class ImageInputs:
    """The embeddings of the image rows, and how far images move each row's rotary positions and last key.

    Its tensors never move, so graphs can replay over them. Zeros stand for plain text, so a step in which no prompt has
    an image copies nothing.
    """

    def __init__(self, model: Decoder, encodings: Mapping[RunKey, Tensor], sequences: int, max_rows: int) -> None:
        """Only the first rank has the `encodings`, and it passes each step's rows to the others."""
        assert model.config.images
        self._spec, self._ops, self._tp, self._encodings = model.config.images, model.ops, model.tp, encodings
        zeros = partial(torch.zeros, device=model.ops.device)
        depth = 1 + self._spec.deepstack_layers
        self._embeddings = zeros(depth, max_rows, model.config.hidden_size, dtype=model.ops.dtype)
        self._is_image = zeros(max_rows, 1, dtype=torch.bool)
        self._keys_ahead = zeros(max_rows, dtype=torch.int32)  # a row's last key, less its position
        self._shifts = zeros(max_rows, 3, dtype=torch.int64)  # its three rotary positions, less its position
        self._rows = torch.arange(max_rows, dtype=torch.int32, device=model.ops.device)
        self._axes = model.ops.upload(np.array(self._spec.rotary_axes, np.int64))
        self._image_rows = self._shifted_rows = 0  # how many leading rows the last step set; the rest are zeros
        self._prompts: dict[ReqIndex, Prompt] = {}  # of the requests that have images
        self._prompt_shifts: dict[ReqIndex, Ints] = {}  # see `rotary_shifts`
        self._text_shifts = np.zeros(sequences, np.int64)  # of each request's tokens after its last image

    def fill(self, step: SchedulerOutput, batch: ChunkArrays) -> Ints | None:
        """Lays out a step's images. Returns how many keys after its own each row attends to, if any row does."""
        self._update_requests(step)
        if self._image_rows:
            self._embeddings[:, : self._image_rows].zero_()
            self._is_image[: self._image_rows].zero_()
            self._keys_ahead[: self._image_rows].zero_()
        if self._shifted_rows:
            self._shifts[: self._shifted_rows].zero_()
        self._image_rows = self._shifted_rows = 0
        if not self._prompts:
            return None
        if self._spec.rotary_axes:
            self._fill_shifts(batch)
        return self._fill_runs(batch)

    def add_to(self, batch: ForwardBatch) -> ForwardBatch:
        """Returns the batch with the images that `fill` has laid out. This runs inside a captured graph."""
        size, positions = len(batch.tokens), batch.attention[0].positions
        changes: dict[str, Tensor] = {}
        caches = batch.cos_sin_caches
        if self._spec.bidirectional_tokens:
            changes["last_keys"] = positions + self._keys_ahead[:size]
        if self._spec.rotary_axes:  # each row gets a table entry of its own, with each frequency from its axis
            places = (self._shifts[:size] + positions[:, None]).index_select(1, self._axes)
            table = next(iter(caches.values())).gather(0, places[:, None].expand(-1, 2, -1))
            changes["rotary_rows"], caches = self._rows[:size], dict.fromkeys(caches, table)
        return batch._replace(
            cos_sin_caches=caches,
            attention=[each._replace(**changes) for each in batch.attention],
            images=BatchImages(self._is_image[:size], self._embeddings[:, :size].unbind()),
        )

    def _update_requests(self, step: SchedulerOutput) -> None:
        for req_index in (*step.freed, *(new.req_index for new in step.new_requests)):
            self._prompts.pop(req_index, None)
            self._prompt_shifts.pop(req_index, None)
            self._text_shifts[req_index] = 0
        for new in step.new_requests:
            if (prompt := new.request.prompt).images:
                self._prompts[new.req_index] = prompt
                if self._spec.rotary_axes:
                    self._prompt_shifts[new.req_index], self._text_shifts[new.req_index] = rotary_shifts(prompt)

    def _fill_shifts(self, batch: ChunkArrays) -> None:
        shifts, row = self._text_shifts[batch.req_indices].repeat(batch.counts)[:, None].repeat(3, axis=1), 0
        for chunk in batch.chunks:
            if (own := self._prompt_shifts.get(chunk.req_index)) is not None and chunk.start < len(own):
                part = own[chunk.start : chunk.end]
                shifts[row : row + len(part)] = part
            row += chunk.end - chunk.start
        self._shifted_rows = len(shifts)
        self._shifts[: len(shifts)].copy_(self._ops.upload(shifts))

    def _fill_runs(self, batch: ChunkArrays) -> Ints | None:
        keys_ahead, row = np.zeros(batch.counts.sum(), np.int32), 0
        for chunk in batch.chunks:
            prompt = self._prompts.get(chunk.req_index)
            for run in runs_from(prompt, chunk.start) if prompt and chunk.start < prompt.images[-1].stop else ():
                if run.start >= chunk.end:
                    break
                start, end = max(run.start, chunk.start), min(run.stop, chunk.end)
                rows = slice(row + start - chunk.start, row + end - chunk.start)
                self._image_rows = rows.stop
                self._is_image[rows].fill_(True)
                if self._tp.rank == 0:
                    self._embeddings[:, rows] = self._encodings[run.key][:, start - run.start : end - run.start]
                keys_ahead[rows] = run.stop - 1 - np.arange(start, end)
            row += chunk.end - chunk.start
        if not self._image_rows:
            return None
        for embeddings in self._embeddings[:, : self._image_rows]:  # the other ranks add zeros
            self._tp.all_reduce(embeddings)
        if not self._spec.bidirectional_tokens:
            return None
        self._keys_ahead[: self._image_rows].copy_(self._ops.upload(keys_ahead[: self._image_rows]))
        return keys_ahead


def rotary_shifts(prompt: Prompt) -> tuple[Ints, int]:
    """How far Qwen's three rotary positions lie from a token's place in the prompt.

    An image that begins at the position p has (p, p + row, p + column), and text goes on after the largest of those.
    Returns [tokens up to the last image's end, 3], and the one shift of all the later tokens.
    """
    shifts, shift, end = np.zeros((prompt.images[-1].stop, 3), np.int32), 0, 0
    for image in prompt.images:
        tokens = np.arange(image.stop - image.start)
        places = np.stack([0 * tokens, *np.divmod(tokens, image.columns or 1)], axis=1)
        shifts[end : image.start], shifts[image.start : image.stop] = shift, shift + places - tokens[:, None]
        shift, end = shift + int(places.max()) + 1 - len(tokens), image.stop
    return shifts, shift

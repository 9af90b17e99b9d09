"""Turns hidden states into tokens, on the device. A row's token depends on its own request and logits alone."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import Generate, Sampling, TokenLogprobs
from ..engine.step import Bitmasks, Limits, SchedulerOutput
from ..kv_cache.allocation import ReqIndex
from ..ops.arrays import Floats, Ints, count_up_to
from ..ops.plain.sample import processed_logits
from .backend import ModelBackend
from .graphs import Graphs, sizes_up_to
from .input_batch import ChunkArrays
from .logits_processors import LogitsProcessors, SampleRow, SampleRows, changes_logits
from .logprobs import sample_logprobs

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow

_Logprobs: TypeAlias = dict[ReqIndex, list[TokenLogprobs]]


class Sampler:
    """Computes logits and samples from them: in one graph, unless a row needs its logits changed or reported."""

    def __init__(self, backend: ModelBackend, limits: Limits) -> None:
        self._backend, self._ops = backend, backend.ops
        self.requests: dict[ReqIndex, Generate] = {}
        self._needing_host: set[ReqIndex] = set()  # the requests whose logits are always changed or reported
        self._processors = LogitsProcessors(self._ops, limits.sequences, backend.vocab_size)
        self._noise = self._ops.noise(limits.sequences + 1)
        # By request, with a spare for the rows that pad a batch, which is greedy.
        self._spare_index = limits.sequences
        self._prompt_lengths = np.zeros(limits.sequences + 1, np.int32)
        self._cuts = np.array([self._cuts_of(Sampling(temperature=0))] * (limits.sequences + 1), np.float32)

        most_samples = min(max(limits.sequences, 1 + limits.drafts), limits.step_tokens)
        sizes = sizes_up_to(backend.sampling_graph_sizes, most_samples)
        none = np.zeros(0, np.int32)
        padding = self._inputs(none, none, none, size=max([most_samples, *sizes]))
        self._indices, self._settings = (self._ops.upload(each) for each in padding)
        self._graphs = Graphs(self._ops, self._sample_plainly, sizes)

    def update_states(self, step: SchedulerOutput) -> None:
        self._needing_host.difference_update(step.freed)
        for new in step.new_requests:
            self.requests[new.req_index] = request = new.request
            self._processors.add_request(new)
            self._noise.seed(new.req_index, request.sampling.seed, request.sampling.choice)
            self._prompt_lengths[new.req_index] = len(request.prompt.tokens)
            self._cuts[new.req_index] = self._cuts_of(request.sampling)
            if request.logprobs is not None or changes_logits(request):
                self._needing_host.add(new.req_index)

    def __call__(
        self, batch: ChunkArrays, row_ends: Ints, bitmasks: Bitmasks
    ) -> Callable[[], tuple[dict[ReqIndex, list[int]], _Logprobs]]:
        """Samples for the chunks whose hidden states end at `row_ends`. Returns a function that waits for that."""
        req_indices = batch.req_indices.repeat(batch.num_samples)
        if not len(req_indices):
            ended = self._ops.download(self._indices[:1])  # the step's blocks may be lent once this has been waited for

            def nothing() -> tuple[dict[ReqIndex, list[int]], _Logprobs]:
                ended()
                return {}, {}

            return nothing
        rows = count_up_to(row_ends, batch.num_samples)
        positions = rows + (batch.ends + 1 - row_ends - self._prompt_lengths[batch.req_indices]).repeat(
            batch.num_samples
        )
        samples = self._rows_needing_host(batch, bitmasks) if bitmasks or self._needing_host else {}
        size = len(rows) if samples else self._graphs.padded(len(rows))
        self._backend.plan_logits(req_indices, size)
        indices, settings = self._inputs(rows, req_indices, positions, size)
        self._indices[:size].copy_(self._ops.upload(indices))
        self._settings[:size].copy_(self._ops.upload(settings))
        tokens, logprobs = self._sample_with_host(size, samples) if samples else (self._graphs(size), dict)
        sampled = self._ops.download(tokens)
        return lambda: (_by_request(batch, sampled()), logprobs())

    def _cuts_of(self, sampling: Sampling) -> tuple[float, ...]:
        """The settings that `Ops.sample` takes, but for the noise."""
        vocab_size = self._backend.vocab_size
        if sampling.temperature < _GREEDY_BELOW:
            return 0, vocab_size, 1, 0
        return sampling.temperature, min(sampling.top_k or vocab_size, vocab_size), sampling.top_p, sampling.min_p

    def _inputs(self, rows: Ints, req_indices: Ints, positions: Ints, size: int) -> tuple[Ints, Floats]:
        """For each sample, padded to `size`: its row of hidden states and its request, and then its settings."""
        count, numbers = len(rows), np.zeros((3, size), np.int32)
        numbers[:, :count], numbers[1, count:] = (rows, req_indices, positions), self._spare_index
        _, req_indices, positions = numbers
        return numbers[:2].T.copy(), np.concatenate(
            [self._cuts.take(req_indices, 0), self._noise(req_indices, positions)], 1
        )

    def _rows_needing_host(self, batch: ChunkArrays, bitmasks: Bitmasks) -> SampleRows:
        samples, first_row = {}, 0
        for chunk in batch.chunks:
            if (req_index := chunk.req_index) in bitmasks or req_index in self._needing_host:
                request, tokens = self.requests[req_index], chunk.tokens or []
                position = chunk.end + 1 - chunk.num_samples - len(request.prompt.tokens)
                for ahead, bitmask in enumerate(chunk.split_bitmasks(bitmasks.get(req_index))):
                    drafts = tokens[1 : 1 + ahead]
                    samples[first_row + ahead] = SampleRow(req_index, request, position + ahead, drafts, bitmask)
            first_row += chunk.num_samples
        return samples

    def _sample_plainly(self, size: int) -> Tensor:
        """Samples from the model's own logits. This is the function that a graph captures."""
        return self._sample(self._logits(size))

    def _sample_with_host(self, size: int, samples: SampleRows) -> tuple[Tensor, Callable[[], _Logprobs]]:
        """Samples all rows, after processing the logits of the `samples`. Also starts on the logprobs they ask for."""
        logits = self._logits(size).float()
        asking = {row: sample for row, sample in samples.items() if sample.request.logprobs is not None}
        asking_rows = self._ops.upload(np.array(list(asking), np.int64))
        reported = logits[asking_rows]
        count_tokens = self._processors(logits, samples)
        for place, (row, sample) in enumerate(asking.items()):
            if sample.request.after_sampling:
                reported[place] = processed_logits(logits[row], self._settings[row])
        tokens = self._sample(logits)
        count_tokens(indices := tokens.clamp(min=0))  # `NO_TOKEN` ends its request, but must not index anything
        if not asking:
            return tokens, dict
        wait = sample_logprobs(self._ops, reported, indices[asking_rows], [each.request for each in asking.values()])

        def logprobs() -> _Logprobs:
            by_request: _Logprobs = {}
            for sample, entry in zip(asking.values(), wait(), strict=True):
                by_request.setdefault(sample.req_index, []).append(entry)
            return by_request

        return tokens, logprobs

    def _logits(self, size: int) -> Tensor:
        return self._backend.logits(torch.index_select(self._backend.hidden, 0, self._indices[:size, 0]))

    def _sample(self, logits: Tensor) -> Tensor:
        size = logits.shape[0]
        tokens = self._ops.sample(logits, self._settings[:size])
        if self._backend.lookahead:  # any of a request's several samples may land here, but it then sits out a step
            self._backend.latest_tokens[self._indices[:size, 1]] = tokens
        return tokens


def _by_request(batch: ChunkArrays, sampled: Tensor) -> dict[ReqIndex, list[int]]:
    if len(batch.chunks) > 32 and (batch.num_samples == 1).all():  # for fewer, the loop is quicker
        return dict(zip(batch.req_indices.tolist(), sampled.numpy()[:, None].tolist(), strict=False))
    by_request, start, tokens = {}, 0, sampled.tolist()
    for chunk in batch.chunks:
        if count := chunk.num_samples:
            by_request[chunk.req_index] = tokens[start : start + count]
            start += count
    return by_request

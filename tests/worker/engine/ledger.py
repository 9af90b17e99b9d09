"""A runner whose KV is the tokens themselves, so that any wrong block shows at once."""

import contextlib

import msgspec

from tokenyard.protocol.generation import TokenLogprobs
from tokenyard.protocol.model import ModelCard
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.step import Limits, ModelRunnerOutput, RunnerLost
from tokenyard.worker.runner.ngram import NgramProposer

BLOCK_SIZE = 4
VOCAB_SIZE = 5
CELL_BYTES = 8
STATE_BYTES = 20 * CELL_BYTES


def fingerprint(tokens):
    return (hash(tuple(tokens)) % 2**64).to_bytes(CELL_BYTES)


def next_token(tokens):
    """A made-up model's next token. It mostly repeats earlier text, so that drafts are both accepted and rejected."""
    quotient, fresh = divmod(hash(tuple(tokens)), VOCAB_SIZE)
    return tokens[-3] if len(tokens) >= 3 and quotient % 6 else fresh


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@contextlib.contextmanager
def lost_if_wrong():
    try:
        yield
    except (AssertionError, LookupError) as error:
        raise RunnerLost from error  # or the engine would try again, and hide it


class RequestState(msgspec.Struct):
    attempt: int
    tokens: list
    tables: list


class LedgerRunner:
    """Each cell of a block holds a fingerprint of all the tokens up to it. A step checks every cell that it reads.

    A state slot holds the fingerprint of all the tokens before it, and is checked in the same way.
    """

    def __init__(self, limits, lookahead):
        self.lookahead = lookahead
        self.computed_tokens = 0
        self.steps = []
        self.poisoned = set()  # attempts whose chunks make a step fail, with nothing but garbage stored
        self._limits = limits
        self._cells = [{} for _ in limits.windows]  # for each group, by block and place in it
        self._states = {}  # by slot
        self._requests = {}
        self._proposer = NgramProposer(limits.drafts)

    def forward(self, step):
        with lost_if_wrong():
            self._forward(step)

    def sample(self, bitmasks):
        step, output = self.steps[-1], ModelRunnerOutput({}, {}, {})
        with lost_if_wrong():
            for chunk in step.chunks:
                self._attend(chunk, self._requests[chunk.req_index], output)
        return lambda: msgspec.structs.replace(output, drafts=self._proposer.propose(step, output.tokens))

    def _forward(self, step):
        self.steps.append(step)
        tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        assert 0 < tokens <= self._limits.step_tokens
        self.computed_tokens += tokens
        for new in step.new_requests:
            assert 0 <= new.req_index < self._limits.sequences
            tokens, tables = new.request.prompt.tokens + new.request.generated, [{} for _ in self._cells]
            self._requests[new.req_index] = RequestState(new.request.attempt, tokens, tables)
        for req_index, first_place, block_ids in step.new_blocks:
            for table, blocks in zip(self._requests[req_index].tables, block_ids, strict=True):
                table.update(enumerate(blocks, first_place))
        if any(self._requests[chunk.req_index].attempt in self.poisoned for chunk in step.chunks):
            for chunk in step.chunks:
                for cells, table in zip(self._cells, self._requests[chunk.req_index].tables, strict=True):
                    for index in range(chunk.start // BLOCK_SIZE, -(-chunk.end // BLOCK_SIZE)):
                        cells.update({(table[index], place): bytes(CELL_BYTES) for place in range(BLOCK_SIZE)})
            self._states.update(dict.fromkeys(step.states.targets if step.states else (), bytes(CELL_BYTES)))
            raise ValueError(step.chunks[0].tokens)
        for chunk in step.chunks:
            self._store(chunk, self._requests[chunk.req_index])
        if self._limits.state_slots:
            self._advance_states(step)

    def _advance_states(self, step):
        """Holds the step to the rules of `StateMetadata`, on which the kernels rely."""
        sources, rows, targets = step.states
        assert rows == sorted(set(rows)) and len(set(targets)) == len(targets)
        assert all(0 <= slot < self._limits.state_slots for slot in targets)
        target_of, first = dict(zip(rows, targets, strict=True)), 0
        for chunk, source in zip(step.chunks, sources, strict=True):
            tokens, last = self._requests[chunk.req_index].tokens, first + chunk.end - chunk.start - 1
            assert self._states[source] == fingerprint(tokens[: chunk.start]) if chunk.start else source is None
            assert source not in targets or (source == target_of[last] and sources.count(source) == 1)
            assert last in target_of
            for row, end in enumerate(range(chunk.start + 1, chunk.end + 1), first):
                if row in target_of:
                    self._states[target_of[row]] = fingerprint(tokens[:end])
            first = last + 1

    def read_blocks(self, block_ids, out):
        out[:] = b"".join(cells.get(key, bytes(CELL_BYTES)) for cells, key in self._wire_order(block_ids))

    def write_blocks(self, block_ids, contents):
        for number, (cells, key) in enumerate(self._wire_order(block_ids)):
            cells[key] = bytes(contents[number * CELL_BYTES : (number + 1) * CELL_BYTES])

    def _wire_order(self, block_ids):
        assert len(block_ids) == len(self._limits.wire_bytes)
        for cells, blocks in zip(self._cells, block_ids, strict=False):
            yield from ((cells, (block, place)) for block in blocks for place in range(BLOCK_SIZE))
        for slot in block_ids[-1] if self._limits.state_slots else ():
            yield from [(self._states, slot)] * (STATE_BYTES // CELL_BYTES)

    def _store(self, chunk, state):
        if chunk.num_samples > 1:
            state.tokens += chunk.tokens[1:]
        assert (chunk.tokens or state.tokens[-1:]) == state.tokens[chunk.start : chunk.end]
        for cells, table, blocks in zip(self._cells, state.tables, self._limits.group_blocks, strict=True):
            for position in range(chunk.start, chunk.end):
                index, place = divmod(position, BLOCK_SIZE)
                assert 0 <= table[index] < blocks
                cells[table[index], place] = fingerprint(state.tokens[: position + 1])

    def _attend(self, chunk, state, output):
        for cells, table, window in zip(self._cells, state.tables, self._limits.windows, strict=True):
            for position in range(max(chunk.start + 1 - window, 0) if window else 0, chunk.end):
                index, place = divmod(position, BLOCK_SIZE)
                assert cells[table[index], place] == fingerprint(state.tokens[: position + 1])
        if chunk.prompt_logprob_ids:
            output.prompt_logprobs[chunk.req_index] = [TokenLogprobs(-each, []) for each in chunk.prompt_logprob_ids]
        if chunk.num_samples:
            assert chunk.end == len(state.tokens)
            known = chunk.end + 1 - chunk.num_samples
            output.tokens[chunk.req_index] = [next_token(state.tokens[:end]) for end in range(known, chunk.end + 1)]
            drafts, state.tokens = state.tokens[known:], state.tokens[:known]
            for token, draft in zip(output.tokens[chunk.req_index], [*drafts, None], strict=True):
                state.tokens.append(token)
                if token != draft:
                    break


class LateRunner(LedgerRunner):
    """Like a GPU at its slowest, it writes nothing of a step until that step's output is waited for."""

    def forward(self, step):
        self._launched = step

    def sample(self, bitmasks):
        step = self._launched

        def run():
            LedgerRunner.forward(self, step)
            return LedgerRunner.sample(self, bitmasks)()

        return run


def ledger_blocks(tokens, count):
    """What one cache group's first `count` blocks of these tokens must hold."""
    return b"".join(fingerprint(tokens[: position + 1]) for position in range(count * BLOCK_SIZE))


def ledger_engine(
    blocks=64,
    sequences=8,
    step_tokens=64,
    lookahead=0,
    drafts=0,
    identity="ledger",
    kind=LedgerRunner,
    windows=(None,),
    window_blocks=None,
    shares_blocks=True,
    state_slots=0,
):
    paged_bytes = (BLOCK_SIZE * CELL_BYTES,) * len(windows)
    groups = windows, window_blocks, (*paged_bytes, STATE_BYTES) if state_slots else paged_bytes, state_slots
    limits = Limits(blocks, blocks * BLOCK_SIZE, sequences, step_tokens, drafts, *groups)
    runner = kind(limits, lookahead)
    card = ModelCard(identity, BLOCK_SIZE, VOCAB_SIZE, limits.model_len, shares_blocks)
    return Engine(card, limits, runner, sum(paged_bytes)), runner

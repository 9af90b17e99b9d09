"""A runner whose KV is the tokens themselves, so that any wrong block shows at once."""

import msgspec

from tokenyard.protocol.generation import TokenLogprobs
from tokenyard.protocol.model import ModelCard
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.step import Limits, ModelRunnerOutput, RunnerLost

BLOCK_SIZE = 4
VOCAB_SIZE = 5
CELL_BYTES = 8


def fingerprint(tokens):
    return (hash(tuple(tokens)) % 2**64).to_bytes(CELL_BYTES)


def next_token(tokens):
    """It mostly repeats itself, so that guesses both hit and miss."""
    chance, fresh = divmod(hash(tuple(tokens)), VOCAB_SIZE)
    return tokens[-3] if len(tokens) >= 3 and chance % 6 else fresh


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Tenant(msgspec.Struct):
    attempt: int
    tokens: list
    table: dict


class LedgerRunner:
    """Each cell of a block holds a fingerprint of all the tokens up to it. A step checks every cell that it reads."""

    def __init__(self, limits, lookahead):
        self.lookahead = lookahead
        self.computed_tokens = 0
        self.steps = []
        self.poisoned = set()  # attempts whose chunks make a step fail, with nothing but garbage stored
        self._limits = limits
        self._blocks = [[bytes(CELL_BYTES)] * BLOCK_SIZE for _ in range(limits.blocks)]
        self._tenants = {}

    def launch(self, step):
        try:
            return self._launch(step)
        except (AssertionError, LookupError) as error:
            raise RunnerLost from error  # or the engine would try again, and hide it

    def _launch(self, step):
        self.steps.append(step)
        tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        assert 0 < tokens <= self._limits.step_tokens
        self.computed_tokens += tokens
        for join in step.joins:
            assert 0 <= join.slot < self._limits.sequences
            self._tenants[join.slot] = Tenant(
                join.request.attempt, join.request.prompt.tokens + join.request.generated, dict(enumerate(join.blocks))
            )
        if any(self._tenants[chunk.slot].attempt in self.poisoned for chunk in step.chunks):
            for block in (block for chunk in step.chunks for block in chunk.blocks):
                self._blocks[block] = [bytes(CELL_BYTES)] * BLOCK_SIZE
            raise ValueError(step.chunks[0].tokens)
        for chunk in step.chunks:
            self._store(chunk, self._tenants[chunk.slot])
        outcome = ModelRunnerOutput({}, {}, {})
        for chunk in step.chunks:
            self._attend(chunk, self._tenants[chunk.slot], outcome)
        return lambda: outcome

    def read_blocks(self, blocks):
        contents = b"".join(cell for block in blocks for cell in self._blocks[block])
        return lambda: memoryview(contents)

    def write_blocks(self, blocks, contents):
        cells = [bytes(contents[start : start + CELL_BYTES]) for start in range(0, len(contents), CELL_BYTES)]
        for index, block in enumerate(blocks):
            self._blocks[block] = cells[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]

    def _store(self, chunk, tenant):
        if chunk.draws > 1:
            tenant.tokens += chunk.tokens[1:]
        assert (chunk.tokens or tenant.tokens[-1:]) == tenant.tokens[chunk.start : chunk.end]
        tenant.table.update(enumerate(chunk.blocks, chunk.start // BLOCK_SIZE))
        for position in range(chunk.start, chunk.end):
            index, cell = divmod(position, BLOCK_SIZE)
            self._blocks[tenant.table[index]][cell] = fingerprint(tenant.tokens[: position + 1])

    def _attend(self, chunk, tenant, outcome):
        for position in range(chunk.end):
            index, cell = divmod(position, BLOCK_SIZE)
            assert self._blocks[tenant.table[index]][cell] == fingerprint(tenant.tokens[: position + 1])
        if chunk.targets:
            outcome.scores[chunk.slot] = [TokenLogprobs(-each, []) for each in chunk.targets]
        if chunk.draws:
            assert chunk.end == len(tenant.tokens)
            known = chunk.end + 1 - chunk.draws
            outcome.tokens[chunk.slot] = [next_token(tenant.tokens[:end]) for end in range(known, chunk.end + 1)]
            guesses, tenant.tokens = tenant.tokens[known:], tenant.tokens[:known]
            for token, guess in zip(outcome.tokens[chunk.slot], [*guesses, None], strict=True):
                tenant.tokens.append(token)
                if token != guess:
                    break


def ledger_engine(blocks=64, sequences=8, step_tokens=64, lookahead=0, drafts=0, identity="ledger"):
    limits = Limits(blocks, blocks * BLOCK_SIZE, sequences, step_tokens, drafts)
    runner = LedgerRunner(limits, lookahead)
    card = ModelCard(identity, BLOCK_SIZE, VOCAB_SIZE, limits.model_len)
    return Engine(card, limits, runner, BLOCK_SIZE * CELL_BYTES), runner

"""The scheduler's part in images, on an encoder that only checks what it is asked for."""

from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.worker.engine.ledger import VOCAB_SIZE, LedgerRunner, continuation, ledger_engine
from tests.worker.images import asking
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.generation import FinishReason, Tenant
from tokenyard.protocol.prompt import Prompt, PromptImage
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.image_runs import MAX_ENCODING, BadImage, runs_from
from tokenyard.worker.engine.images import MAX_PREPROCESSED

RUN_TOKENS = 10


class LedgerEncoder:
    """Each run costs five times its tokens. An image named b"bad" cannot be decoded, and b"fatal" breaks the tower."""

    max_run_tokens = RUN_TOKENS

    def __init__(self, capacity_tokens, is_bidirectional):
        self.capacity_tokens, self.is_bidirectional = capacity_tokens, is_bidirectional
        self.progress, self.begun, self.preprocessed = {}, [], []
        self.spent = 0  # since the test last looked
        self.is_slow = False  # then the test finishes the preprocessing

    def cost(self, run_tokens):
        return 5 * run_tokens

    def preprocess(self, image):
        self.preprocessed.append(pixels := Future())
        if image.digest == b"bad":
            pixels.set_exception(BadImage("is bad"))
        elif not self.is_slow:
            pixels.set_result(None)
        return pixels

    def encode(self, work):
        work.pixels.result(timeout=0)
        if work.key.digest == b"fatal":
            raise MemoryError
        self.begun += [work.key] * (work.key not in self.progress)
        self.spent += round((work.progress - self.progress.get(work.key, 0)) * self.cost(work.key.tokens))
        self.progress[work.key] = work.progress

    def drop(self, key):
        self.progress.pop(key, None)


class SeeingRunner(LedgerRunner):
    """Checks that each chunk's images are encoded, and that it cuts none that it must not."""

    def _forward(self, step):
        super()._forward(step)
        self.prompts |= {new.req_index: new.request.prompt for new in step.new_requests}
        for chunk in step.chunks:
            for run in runs_from(self.prompts[chunk.req_index], chunk.start):
                if run.start < chunk.end:
                    assert self.encoder.progress[run.key] == 1
                    assert run.stop <= chunk.end or not self.encoder.is_bidirectional


def seeing_engine(budget=16, capacity_tokens=100, is_bidirectional=False, **sizes):
    step_tokens = budget + (RUN_TOKENS - 1) * is_bidirectional
    blind, runner = ledger_engine(step_tokens=step_tokens, kind=SeeingRunner, **sizes)
    runner.prompts, runner.encoder = {}, LedgerEncoder(capacity_tokens, is_bidirectional)
    return (
        Engine(blind.card, blind.limits, runner, blind.block_bytes, image_encoder=runner.encoder),
        runner.encoder,
        runner,
    )


def showing(*parts, salt=""):
    """A part is a number of text tokens, or an image's name. An image has a run for each letter of that."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += random_prompt(part, part, VOCAB_SIZE)
            continue
        starts = range(len(tokens), len(tokens) + len(part) * (RUN_TOKENS + 1), RUN_TOKENS + 1)
        images.append(PromptImage(part, b"", tuple((start, start + RUN_TOKENS) for start in starts)))
        tokens += ([0] * RUN_TOKENS + [1]) * len(part)
    return Prompt(tokens, salt, tuple(images))


_PARTS = st.lists(
    st.one_of(st.integers(1, 9), st.sampled_from([b"a", b"b", b"c", b"d", b"e", b"fg"])), min_size=1, max_size=4
)
_CACHES = [{}, {"windows": (None, 6), "window_blocks": 14}, {"windows": (6,), "window_blocks": 14}, {"state_slots": 12}]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(_PARTS, st.integers(0, 12), st.sampled_from("xy"), st.booleans()), min_size=1, max_size=7),
    st.sampled_from([3, 16]),
    st.sampled_from([RUN_TOKENS, 35]),
    st.booleans(),
    st.sampled_from(_CACHES),
    st.sampled_from([0, 1]),
    st.sampled_from([26, 100]),
)
def test_every_request_ends_with_its_own_tokens_within_the_budget_and_the_memory(
    arrivals, budget, capacity, is_bidirectional, cache, lookahead, blocks
):
    engine, encoder, runner = seeing_engine(
        budget, capacity, is_bidirectional, lookahead=lookahead, blocks=blocks, **cache
    )
    streams, expected = {}, {}

    def step():
        steps, encoder.spent = len(runner.steps), 0
        deltas = engine.step(recovers=False)
        rows = sum(chunk.end - chunk.start for each in runner.steps[steps:] for chunk in each.chunks)
        assert rows + encoder.spent <= engine.limits.step_tokens
        assert sum(key.tokens for key in encoder.progress) <= capacity
        assert sum(each < 1 for each in encoder.progress.values()) <= MAX_ENCODING
        for delta in deltas or ():
            streams.setdefault(delta.attempt, []).append(delta)
        return deltas is not None

    for parts, steps, tenant, is_cancelled in arrivals:
        engine.add(generate := asking(showing(*parts), 6, tenant=Tenant(tenant)))
        for _ in range(steps):
            step()
        if is_cancelled:
            engine.cancel(generate.attempt)
        else:
            expected[generate.attempt] = continuation(generate.prompt.tokens, 6)
    assert not all(step() for _ in range(5000))
    assert {attempt: tokens_of(streams.get(attempt, [])) for attempt in expected} == expected
    assert engine.scheduler.kv_cache.num_used_blocks == 0 and all(each == 1 for each in encoder.progress.values())


def test_a_stream_gets_a_token_in_every_step_while_an_image_is_preprocessed_and_encoded():
    engine, encoder, _ = seeing_engine()
    encoder.is_slow = True
    engine.add(stream := request([1, 2], 100))
    engine.step()
    engine.add(asking(showing(b"abc")))
    for step in range(12):
        if step == 3:
            encoder.preprocessed[0].set_result(None)
        assert [delta.attempt for delta in engine.step()] == [stream.attempt]
    assert 100 < encoder.spent < 150


def test_a_short_prompt_does_not_wait_for_an_image_with_few_tokens():
    engine, _, _ = seeing_engine()
    engine.add(asking(showing(b"a")))
    engine.step()
    engine.add(short := request([1, 2, 3]))
    assert [delta.attempt for delta in engine.step()] == [short.attempt]


def test_a_second_question_skips_the_tower():
    engine, encoder, _ = seeing_engine(capacity_tokens=RUN_TOKENS)
    run_one(engine, asking(showing(2, b"abc", 5)))
    run_one(engine, asking(showing(b"z")))  # which takes all the room for encodings
    assert run_one(engine, asking(showing(2, b"abc", 5, 7)))[0].prompt.cached_tokens == 40
    assert (len(encoder.begun), len(encoder.preprocessed)) == (4, 2)


def test_an_image_is_encoded_once_wherever_it_lies_but_never_across_salts():
    engine, encoder, _ = seeing_engine()
    engine.run([asking(showing(3, b"a", b"a")), asking(showing(5, b"a"))])
    run_one(engine, asking(showing(7, b"a")))
    assert len(encoder.begun) == 1
    run_one(engine, asking(showing(7, b"a", salt="another tenant")))
    assert len(encoder.begun) == 2


def test_choices_share_the_encoding_and_the_prompt():
    engine, encoder, runner = seeing_engine(budget=64)
    engine.run([asking(prompt := showing(2, b"abc", 2), 1), asking(prompt, 1), asking(prompt, 1)])
    assert len(encoder.begun) == 3 and runner.computed_tokens == len(prompt.tokens) + 2


def test_only_a_few_images_are_preprocessed_at_once():
    engine, encoder, _ = seeing_engine()
    encoder.is_slow = True
    for name in b"abcdefg":
        engine.add(asking(showing(bytes([name]))))
    assert engine.step() == [] and len(encoder.preprocessed) == MAX_PREPROCESSED


@pytest.mark.parametrize(("name", "fault"), [(b"bad", "Image 2 of the prompt is bad."), (b"fatal", None)])
def test_an_image_that_fails_ends_only_the_requests_that_show_it(name, fault):
    engine, encoder, _ = seeing_engine()
    failing, others = [asking(showing(size, b"a", name)) for size in (1, 2)], [asking(showing(b"a")), request([1], 50)]
    streams = engine.run([*failing, *others])
    for each in failing:
        assert [(delta.finish, delta.fault) for delta in streams[each.attempt]] == [(FinishReason.ERROR, fault)]
    for each in others:
        assert tokens_of(streams[each.attempt]) == continuation(each.prompt.tokens, each.stopping.max_tokens)
    assert engine.scheduler.preemptions == 0 and {key.digest for key in encoder.progress} == {b"a"}


@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_a_prompt_with_images_outlives_a_step_that_another_request_fails(is_bidirectional):
    engine, _, runner = seeing_engine(is_bidirectional=is_bidirectional)
    engine.add(innocent := asking(showing(2, b"abc")))
    engine.step()
    engine.add(poisoned := request([1, 2]))
    runner.poisoned.add(poisoned.attempt)
    deltas = [delta for step in iter(engine.step, None) for delta in step]
    assert [delta.attempt for delta in deltas if delta.finish is FinishReason.ERROR] == [poisoned.attempt]
    assert tokens_of(deltas) == continuation(innocent.prompt.tokens, 8)


@pytest.mark.parametrize(
    ("runs", "cause"),
    [((), "no tokens"), (((5, 8), (6, 9)), "in order"), (((15, 20),), "text after"), (((0, 11),), "at most 10")],
)
def test_misplaced_images_are_refused(runs, cause):
    prompt = structs.replace(showing(20), images=(PromptImage(b"a", b"", runs),))
    assert cause in seeing_engine()[0].validate(asking(prompt))


@pytest.mark.parametrize(("salts", "preprocessed"), [("aa", 1), ("ab", 2)])
def test_only_prompts_with_one_salt_share_an_images_pixels(salts, preprocessed):
    """Otherwise a quick answer would tell a tenant that another has just sent the same image."""
    engine, encoder, _ = seeing_engine()
    encoder.is_slow = True
    for length, salt in enumerate(salts, 1):
        engine.add(asking(showing(length, b"a", 2, salt=salt), 1))
    for _ in range(3):
        engine.step()
    assert len(encoder.preprocessed) == preprocessed

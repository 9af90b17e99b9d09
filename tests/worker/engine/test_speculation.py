"""Whatever is drafted, a request gets the tokens and logprobs of plain decoding."""

import pytest
from llguidance import LLMatcher

from tests.worker.checkpoints import VOCAB_SIZE, make_checkpoint
from tests.worker.engine.ledger import BLOCK_SIZE, continuation, ledger_engine
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import FinishReason, Sampling, Stopping
from tokenyard.worker.engine.grammar import GrammarCompiler
from tokenyard.worker.engine.step import DraftToken

PROMPT = [1, 2, 3] * 4
FEW_TOKENS = {5: 60.0, 6: 58.0}
"""Biases that make a random model repeat itself, though not so surely that no draft misses."""

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1, temperature=0.8, top_p=0.95, logit_bias=FEW_TOKENS),
    Sampling(seed=2, temperature=3, top_k=3, logit_bias=FEW_TOKENS),
    Sampling(seed=3, logit_bias=FEW_TOKENS, frequency_penalty=0.1),
    Sampling(temperature=0, logit_bias=FEW_TOKENS, presence_penalty=0.5, frequency_penalty=0.2, repetition_penalty=1.1),
]


def answer(deltas):
    return tokens_of(deltas), logprobs_of(deltas), deltas[-1].finish


def drafted(runner):
    return sum(max(chunk.num_samples - 1, 0) for step in runner.steps for chunk in step.chunks)


@pytest.mark.parametrize("after_sampling", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS[1:])
def test_tokens_and_logprobs_are_those_of_plain_decoding(make_engine, sampling, after_sampling):
    generate = request(random_prompt(20), 90, sampling, logprobs=3, after_sampling=after_sampling)
    plain, fast = (run_one(make_engine(speculate=count), generate) for count in (0, None))
    assert answer(fast) == answer(plain)
    assert len(fast) < len(plain) == 90


@pytest.mark.parametrize(
    "settings",
    [{}, {"speculate": 40}, {"kv_cache_memory_bytes": 9 * 8192}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 6}],
    ids=str,
)
def test_so_are_those_of_a_crowd(make_engine, settings):
    crowd = [request(random_prompt(9, seed), 40 + 9 * seed, each, logprobs=1) for seed, each in enumerate(SAMPLINGS)]
    plain, fast = make_engine(speculate=0).run(crowd), make_engine(**settings).run(crowd)
    assert [answer(fast[attempt]) for attempt in plain] == list(map(answer, plain.values()))
    assert sum(map(len, fast.values())) < sum(map(len, plain.values()))


@pytest.mark.parametrize("min_tokens", range(20, 28))
def test_an_ending_is_banned_up_to_min_tokens_even_within_a_step(make_engine, min_tokens):
    sampling, stopping = Sampling(logit_bias={3: 100, 4: 60}), Stopping(50, min_tokens, eos_tokens=frozenset([3]))
    deltas = run_one(make_engine(), request(PROMPT, sampling=sampling, stopping=stopping))
    assert tokens_of(deltas) == [4] * min_tokens + [3]
    assert len(deltas) < min_tokens


def test_drafts_stop_at_the_end_of_the_context(make_engine):
    deltas = run_one(make_engine(max_model_len=48), request(PROMPT, 48 - len(PROMPT), Sampling(logit_bias={4: 100})))
    assert (tokens_of(deltas), deltas[-1].finish) == ([4] * 36, FinishReason.LENGTH)


@pytest.mark.parametrize("stop", range(12, 16))
def test_nothing_follows_a_stop_token_that_was_drafted(make_engine, stop):
    """The prompt holds the answer, so every draft is right, and goes on past the stop token."""
    counting = {token: 5000 - 100 * token for token in range(30)}
    sampling = Sampling(temperature=0, logit_bias=counting, presence_penalty=5000)
    generate = request(list(range(30)), sampling=sampling, stopping=Stopping(30, stop_tokens=frozenset([stop])))
    deltas = run_one(make_engine(), generate)
    assert (tokens_of(deltas), deltas[-1].finish) == (list(range(stop + 1)), FinishReason.STOP)
    assert len(deltas) < stop


def test_blocks_cached_amid_rejected_drafts_hold_the_kv_of_plain_decoding(make_engine):
    first, engines = request(PROMPT, 100, SAMPLINGS[1]), [make_engine(speculate=count) for count in (0, 7)]
    contents = []
    for engine in engines:
        run_one(engine, first)
        stored, _ = engine.scheduler.kv_cache.take_changes()
        contents.append((stored, bytes(engine.copier.read(stored))))
    assert contents[0] == contents[1] and len(stored) == 6


def test_under_a_grammar_the_tokens_and_logprobs_are_those_of_plain_decoding(tiny, make_engine):
    """The text repeats, but the grammar rules some drafts out, and the samples reject others."""
    grammar, stopping = LLMatcher.grammar_from_regex("(a{9}[bc]x{5}){5}"), Stopping(99, eos_tokens=frozenset([2]))
    held = request(PROMPT, 0, Sampling(seed=1), stopping, grammar=grammar, logprobs=2, after_sampling=True)
    streams = []
    for count in 0, 7:
        engine = make_engine(speculate=count)
        engine.add(held, GrammarCompiler(tiny, VOCAB_SIZE).compile(held))
        streams.append(engine.run([])[held.attempt])
    plain, fast = streams
    assert answer(fast) == answer(plain) and plain[-1].finish == FinishReason.END_OF_SEQUENCE
    assert len(fast) < len(plain) * 0.7


@pytest.mark.parametrize("lookahead", [0, 1])
def test_no_more_is_drafted_than_was_asked_for(lookahead):
    engine, runner = ledger_engine(lookahead=lookahead, drafts=3)
    assert tokens_of(run_one(engine, request(PROMPT, 200))) == continuation(PROMPT, 200)
    assert max(chunk.num_samples for step in runner.steps for chunk in step.chunks) == 1 + 3


def test_a_full_batch_drafts_nothing():
    engine, runner = ledger_engine(blocks=200, step_tokens=200, drafts=7)
    engine.run(request(PROMPT, 40) for _ in range(8))
    assert drafted(runner) == 0
    engine.run(request(PROMPT, 40) for _ in range(2))
    assert drafted(runner) > 0


def test_a_draft_preempts_nobody():
    engine, runner = ledger_engine(blocks=2 * (12 + 40) // BLOCK_SIZE, drafts=7)
    engine.run(request(PROMPT, 40, cache_salt=salt) for salt in "ab")
    assert drafted(runner) > 0 and engine.scheduler.preemptions == 0


def test_the_transformers_path_refuses_to_speculate(tmp_path, make_engine):
    with pytest.raises(SetupError, match="no --speculate"):
        make_engine(make_checkpoint(tmp_path, hidden_act="gelu"), speculate=2)


def steps_of(runner, req_index):
    return [number for number, step in enumerate(runner.steps) if req_index in {each.req_index for each in step.chunks}]


def test_one_sequences_drafts_do_not_stop_the_steps_of_another_from_overlapping():
    engine, runner = ledger_engine(blocks=200, lookahead=1, drafts=7)
    proposals, overlapped, forward = runner._proposer.propose, [], runner.forward

    def propose(step, sampled):
        """The first sequence's drafts are sure, and the other has none."""
        proposals(step, sampled)
        tokens = runner._proposer._tokens.get(0)
        return {0: [DraftToken(token, 1.0) for token in continuation(tokens, 5)]} if tokens else {}

    runner._proposer.propose = propose
    runner.forward = lambda step: overlapped.append(bool(engine._in_flight)) or forward(step)
    streams = engine.run([drafting := request(PROMPT, 60), plain := request(PROMPT[::-1], 100)])
    assert tokens_of(streams[drafting.attempt]) == continuation(PROMPT, 60)
    assert tokens_of(streams[plain.attempt]) == continuation(PROMPT[::-1], 100)
    assert steps_of(runner, 1) == list(range(100)) and all(overlapped[1:])
    assert steps_of(runner, 0)[-1] < 30

import math
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.worker.checkpoints import VOCAB_SIZE, reference_logits, reference_model
from tests.worker.ops.reference import distribution
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.generation import FinishReason, Sampling, Stopping

PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def model(tiny):
    return reference_model(tiny)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5, "frequency_penalty": 1.5},
        {"presence_penalty": -2.0, "frequency_penalty": 0.3},
        {"logit_bias": {7: 5.0, 8: 4.0}, "presence_penalty": 2.0},
    ],
)
def test_penalties_and_biases_match_their_definitions(make_engine, model, fields):
    sampling, expected = Sampling(temperature=0, **fields), []
    for _ in range(40):
        logits = reference_logits(model, PROMPT + expected)[-1:]
        for token, bias in sampling.logit_bias.items():
            logits[0, token] += bias
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
            torch.tensor([PROMPT + expected]), logits
        )
        for token, count in Counter(expected).items():
            logits[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        expected.append(logits.argmax().item())
    engine = make_engine()
    assert tokens_of(run_one(engine, request(PROMPT, 40, sampling))) == expected
    assert tokens_of(run_one(engine, request(PROMPT, 40))) != expected


def test_samples_over_many_seeds_follow_the_models_distribution(make_engine, model):
    streams = make_engine().run(request(PROMPT, 1, Sampling(seed=seed, temperature=0.8)) for seed in range(4000))
    sampled = torch.tensor([tokens_of(deltas)[0] for deltas in streams.values()])
    expected = (reference_logits(model, PROMPT)[-1] / 0.8).softmax(0)
    assert (sampled.bincount(minlength=VOCAB_SIZE) / 4000 - expected).abs().max() < 0.02


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-40}])
def test_the_narrowest_setting_of_each_cut_is_greedy(make_engine, fields):
    engine = make_engine()
    greedy = tokens_of(run_one(engine, request(PROMPT, 20)))
    assert tokens_of(run_one(engine, request(PROMPT, 20, Sampling(**fields)))) == greedy


def test_no_ending_token_is_sampled_before_min_tokens(make_engine):
    stopping = Stopping(20, min_tokens=5, eos_tokens=frozenset([3, VOCAB_SIZE]), stop_tokens=frozenset([4]))
    deltas = run_one(make_engine(), request(PROMPT, sampling=Sampling(logit_bias={3: 100, 4: 80}), stopping=stopping))
    assert [token in (3, 4) for token in tokens_of(deltas)] == [False] * 5 + [True]
    assert deltas[-1].finish is FinishReason.END_OF_SEQUENCE


def assert_logprobs(reported, tokens, expected, top):
    for each, token, row in zip(reported, tokens, expected, strict=True):
        assert each.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [token for token, _ in each.top] == row.topk(top).indices.tolist()
        assert [logprob for _, logprob in each.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)


def test_logprobs_are_the_models_own_whatever_the_sampling(make_engine, model):
    sampling = Sampling(temperature=2, logit_bias={5: 3.0}, repetition_penalty=1.5)
    deltas = run_one(make_engine(), request(PROMPT, 10, sampling, logprobs=3))
    tokens = tokens_of(deltas)
    expected = reference_logits(model, PROMPT + tokens[:-1])[len(PROMPT) - 1 :].log_softmax(1)
    assert_logprobs(logprobs_of(deltas), tokens, expected, top=3)


@pytest.mark.parametrize("step_tokens", [37, 512])
def test_prompt_logprobs_cover_every_position_even_when_the_prompt_is_cached(make_engine, model, step_tokens):
    engine, prompt = make_engine(max_num_batched_tokens=step_tokens), random_prompt(200)
    first, second = (run_one(engine, request(prompt, 0, prompt_logprobs=2), [request([1, 2, 3])]) for _ in range(2))
    assert_logprobs(first[0].prompt.logprobs, prompt[1:], reference_logits(model, prompt)[:-1].log_softmax(1), top=2)
    assert second[0].prompt.logprobs == first[0].prompt.logprobs
    assert tokens_of(first) == []


def test_a_prompt_tokens_rank_is_its_place_among_the_references_logits(make_engine, model):
    prompt = random_prompt(40)
    [delta] = run_one(make_engine(), request(prompt, 0, prompt_logprobs=0))
    order = reference_logits(model, prompt)[:-1].argsort(descending=True).tolist()
    expected = [row.index(token) + 1 for row, token in zip(order, prompt[1:], strict=True)]
    assert [each.rank for each in delta.prompt.logprobs] == expected


def test_named_tokens_replace_the_likeliest_for_their_own_request_only(make_engine, model):
    requests = [request(PROMPT, 1, logprobs=2, logprob_tokens=named) for named in ([7, 0, 150], [], [9])]
    streams, expected = make_engine().run(requests), reference_logits(model, PROMPT)[-1].log_softmax(0)
    for each in requests:
        [entry] = logprobs_of(streams[each.attempt])
        tokens = sorted(each.logprob_tokens, key=lambda token: -expected[token]) or expected.topk(2).indices.tolist()
        assert [token for token, _ in entry.top] == tokens
        assert [logprob for _, logprob in entry.top] == pytest.approx(expected[tokens].tolist(), abs=1e-4)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(5, 1, 0), (VOCAB_SIZE, 0.6, 0), (15, 0.9, 0.3), (1, 1, 0)])
def test_logprobs_after_sampling_are_those_of_the_distribution_sampled_from(make_engine, model, top_k, top_p, min_p):
    logits = reference_logits(model, PROMPT)[-1]
    sampling = Sampling(temperature=0.5, top_k=top_k, top_p=top_p, min_p=min_p, logit_bias={int(logits.argmax()): -1})
    plain, after = (request(PROMPT, 1, sampling, logprobs=20, after_sampling=flag) for flag in (False, True))
    streams = make_engine().run([plain, request(PROMPT, 1), after])
    [own], [sampled] = (logprobs_of(streams[each.attempt]) for each in (plain, after))
    assert own.top[0][1] == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)

    logits[logits.argmax()] -= 1
    expected = distribution(logits, 0.5, top_k, top_p, min_p)
    assert [math.exp(logprob) for _, logprob in sampled.top] == pytest.approx(
        expected.topk(20).values.tolist(), abs=1e-4
    )
    assert math.exp(sampled.logprob) == pytest.approx(expected[tokens_of(streams[after.attempt])].item(), abs=1e-4)


def test_after_sampling_a_greedy_token_is_certain(make_engine):
    [entry] = logprobs_of(run_one(make_engine(), request(PROMPT, 1, logprobs=2, after_sampling=True)))
    assert (entry.logprob, entry.top[1][1]) == (0, -math.inf)

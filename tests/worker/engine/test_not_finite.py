"""A request for which the model computes NaN fails with an error that says so, and the others go on unchanged."""

import shutil

import pytest

from tests.worker.checkpoints import DAMAGED, damage, make_checkpoint, make_encoder
from tests.worker.requests import GREEDY, answer, pooling_request, request, run_one, tokens_of
from tests.worker.runner.modelled_time import modelled_time
from tokenyard.protocol.generation import NO_TOKEN, FinishReason, Sampling
from tokenyard.worker.engine.failure import NOT_FINITE
from tokenyard.worker.engine.step import Chunk
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine

PROMPT = list(range(3, 40))
PENALISED = Sampling(seed=1, frequency_penalty=1, logit_bias={DAMAGED: -100})


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("damaged"), tie_word_embeddings=False)
    return damage(folder, "model.embed_tokens.weight")


def assert_failed(deltas):
    assert (deltas[-1].finish, deltas[-1].failure, deltas[-1].tokens) == (FinishReason.ERROR, NOT_FINITE, [])


@pytest.mark.parametrize(
    "fields", [{}, {"sampling": PENALISED, "logprobs": 2}, {"max_tokens": 0, "prompt_logprobs": 0}]
)
def test_only_the_request_with_nan_logits_fails(make_engine, damaged, fields, caplog):
    engine, healthy = make_engine(damaged), request(PROMPT, 12, PENALISED, logprobs=2)
    alone = answer(run_one(engine, healthy))
    streams = engine.run([broken := request([*PROMPT, DAMAGED, 5], **fields), healthy])
    assert_failed(streams[broken.attempt])
    assert tokens_of(streams[broken.attempt]) == []
    assert answer(streams[healthy.attempt]) == alone
    assert NOT_FINITE in caplog.text
    assert engine.scheduler.occupancy().blocks_in_use == 0


def test_a_failed_request_leaves_no_nan_in_the_cache_for_the_next_with_its_prefix(make_engine, damaged):
    engine, healthy = make_engine(damaged), request([*PROMPT[:32], 5], logprobs=2)
    assert_failed(run_one(engine, request([*PROMPT[:32], DAMAGED])))
    assert engine.scheduler.occupancy().blocks_cached == 0
    assert answer(run_one(engine, healthy)) == answer(run_one(make_engine(damaged), healthy))


def test_a_stream_keeps_the_tokens_that_came_before_the_nan(make_engine, damaged):
    sampling = Sampling(seed=3, temperature=8, logit_bias={5: 100, 6: 100, DAMAGED: 80}, presence_penalty=1)
    tokens = tokens_of(plain := run_one(make_engine(damaged), request(PROMPT, 200, sampling)))
    assert tokens.index(DAMAGED) == len(tokens) - 1 > 2
    assert_failed(plain)
    with modelled_time():
        drafted = run_one(make_engine(damaged, draft_folder=str(damaged)), request(PROMPT, 200, sampling))
    assert tokens_of(drafted) == tokens[: len(tokens_of(drafted))]  # a draft's NaN may spread to the rows before it
    assert_failed(drafted)


def test_no_token_after_an_accepted_draft_waits_for_a_step_of_its_own():
    chunk = Chunk(0, 10, 13, [1, 2, 3], num_samples=3)
    assert chunk.accepted([2, NO_TOKEN, NO_TOKEN]) == [2]
    assert chunk.accepted([9, NO_TOKEN, NO_TOKEN]) == [9]
    assert chunk.accepted([NO_TOKEN] * 3) == [NO_TOKEN]


def test_a_draft_model_that_computes_nan_changes_no_answer(make_engine, tiny, tmp_path):
    drafter = damage(shutil.copytree(tiny, tmp_path / "drafter"), "model.embed_tokens.weight")  # tied, so every row
    generate = request(PROMPT, 100, GREEDY, logprobs=1)
    with modelled_time():
        drafted = run_one(make_engine(draft_folder=str(drafter)), generate)
    assert answer(drafted) == answer(run_one(make_engine(), generate))


def test_an_embedding_with_nan_fails_its_request_alone(tmp_path):
    folder = damage(make_encoder(tmp_path), "embeddings.word_embeddings.weight")
    engine = start_engine(EngineSettings(str(folder)), rendezvous=None)
    engine.add(broken := pooling_request([3, 4], [5, DAMAGED]))
    engine.add(healthy := pooling_request([3, 4]))
    deltas = {delta.attempt: delta for step in iter(engine.step, None) for delta in step}
    assert_failed([deltas[broken.attempt]])
    assert deltas[healthy.attempt].finish is FinishReason.STOP

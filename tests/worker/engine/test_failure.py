"""An exception ends the request that caused it, and no other."""

from collections import defaultdict

import pytest

from tests.worker.engine.ledger import VOCAB_SIZE, continuation, ledger_engine
from tests.worker.requests import logprobs_of, random_prompt, request, tokens_of
from tokenyard.protocol.generation import FinishReason, Sampling
from tokenyard.worker.engine.step import RunnerLost

PROMPT = random_prompt(20, vocab_size=VOCAB_SIZE)


def serve(engine, *requests):
    """Runs the requests as a worker does, recovering from any step that fails."""
    for each in requests:
        engine.add(each)
    streams = defaultdict(list)
    for deltas in iter(engine.step, None):
        for delta in deltas:
            streams[delta.attempt].append(delta)
    assert engine.scheduler.kv_cache.num_used_blocks == 0
    return streams


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("lookahead", [0, 1])
def test_those_that_shared_a_failed_step_and_its_blocks_go_on(lookahead, caplog):
    engine, runner = ledger_engine(lookahead=lookahead)
    poisoned, *others = [request(PROMPT, 9, request_id=f"id-{number}") for number in range(3)]
    runner.poisoned.add(poisoned.attempt)
    streams = serve(engine, poisoned, *others)
    assert [delta.finish for delta in streams[poisoned.attempt]] == [FinishReason.ERROR]
    assert [tokens_of(streams[each.attempt]) for each in others] == [continuation(PROMPT, 9)] * 2
    assert [each.request_id for each in caplog.records if each.levelname == "ERROR"] == ["id-0"]
    assert "ValueError" in caplog.text and "ledger.py" in caplog.text and str(PROMPT) not in caplog.text


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_failure_that_does_not_recur_ends_nobody(lookahead):
    engine, runner = ledger_engine(lookahead=lookahead)
    sample = runner.sample
    runner.sample = lambda masks: (
        (wait := sample(masks)) and (failing(MemoryError()) if len(runner.steps) == 4 else wait)
    )
    streams = serve(engine, request(PROMPT, 9), request(PROMPT, 9))
    assert list(map(tokens_of, streams.values())) == [continuation(PROMPT, 9)] * 2


def test_on_a_real_model_the_others_keep_their_tokens_and_logprobs(make_engine):
    sampling = Sampling(seed=1, frequency_penalty=0.5)
    others = [request(random_prompt(30, seed), 20, sampling, logprobs=2) for seed in range(3)]
    alone, engine = make_engine().run(others), make_engine(max_num_seqs=3)
    poisoned = request(PROMPT, 5, Sampling(logit_bias={10**9: 1.0}))  # a service would have refused it
    streams = serve(engine, request(PROMPT, 7), *others[:2], poisoned, others[2])
    assert streams[poisoned.attempt][-1].finish is FinishReason.ERROR
    for attempt, deltas in alone.items():
        assert (tokens_of(streams[attempt]), logprobs_of(streams[attempt])) == (tokens_of(deltas), logprobs_of(deltas))


@pytest.mark.parametrize("error", [RuntimeError("the device has gone"), RunnerLost()])
def test_a_runner_that_can_run_nothing_takes_the_worker_down_and_blames_no_request(error):
    engine, runner = ledger_engine()
    runner.forward = failing(error)
    with pytest.raises(type(error)):
        serve(engine, request(PROMPT))


def test_a_warm_up_or_a_benchmark_hears_of_a_failed_step():
    engine, runner = ledger_engine()
    runner.poisoned.add((poisoned := request(PROMPT)).attempt)
    with pytest.raises(ValueError):
        engine.run([poisoned])

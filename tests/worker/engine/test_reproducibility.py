"""One seeded request on the real model, under each circumstance that could change its bits."""

import pytest
from msgspec import structs

from tests.worker.requests import answer, random_prompt, request, run_one
from tokenyard.protocol.generation import Sampling, Tenant
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

PROMPT = random_prompt(45, vocab_size=9000)
SAMPLING = Sampling(seed=5, temperature=0.9, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2)


@pytest.fixture(scope="module")
def loaded(smollm2):
    return load(EngineSettings(str(smollm2)))


@pytest.fixture(scope="module")
def fresh(loaded):
    """Makes engines with empty caches, which take turns on one copy of the weights."""
    runner = loaded.runner
    return lambda **limits: Engine(loaded.card, structs.replace(loaded.limits, **limits), runner, runner.block_bytes)


def seeded(sampling=SAMPLING, **fields):
    return request(PROMPT, 24, sampling, logprobs=5, **fields)


@pytest.fixture(scope="module")
def alone(fresh):
    return answer(run_one(fresh(), seeded()))


def test_in_a_crowd(fresh, alone):
    crowd = [request(random_prompt(3 + 7 * each, each), 6 + 3 * each, Sampling(seed=each)) for each in range(8)]
    assert answer(run_one(fresh(step_tokens=29), seeded(), crowd)) == alone


def test_from_the_cache(fresh, alone):
    engine = fresh()
    run_one(engine, request(PROMPT, 1))
    deltas = run_one(engine, seeded())
    assert deltas[0].prompt.cached_tokens == 32
    assert answer(deltas) == alone


def test_after_preemption(fresh, alone):
    engine = fresh(blocks=7)
    assert answer(run_one(engine, seeded(), [request(random_prompt(30), 70)])) == alone
    assert engine.scheduler.preemptions > 0


def test_after_losing_its_slot_to_another_tenant(fresh, alone):
    engine = fresh(sequences=2)
    for each in (request(random_prompt(5), 24), stream := seeded()):
        engine.add(each)
    begun = [delta for _ in range(7) for delta in engine.step() if delta.attempt == stream.attempt]
    streams = engine.run([other := request(random_prompt(9), 3, tenant=Tenant("other"))])
    assert engine.scheduler.preemptions == 1 and list(streams).index(other.attempt) < list(streams).index(
        stream.attempt
    )
    assert answer(begun + streams[stream.attempt]) == alone


def test_resumed_on_another_engine(fresh, alone):
    assert answer(run_one(fresh(), seeded(generated=[token for token, _ in alone[:13]]))) == alone[13:]


def test_resumed_from_fetched_blocks(fresh, alone):
    source, target = fresh(), fresh()
    run_one(source, seeded())
    target.scheduler.kv_cache.allocate(
        -1, [], 20 * 16
    )  # so that the blocks land elsewhere in the memory that both engines use
    target.scheduler.add(resumed := seeded(generated=[token for token, _ in alone[:13]], fetch_from="source"))
    target.step()
    [load] = target.scheduler.transfers.take_loads()
    assert target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes)) == 3
    target.scheduler.transfers.end_fetch(load.attempt)
    assert answer(target.run([])[resumed.attempt]) == alone[13:]


def test_with_and_without_drafts(fresh):
    repeating = request(PROMPT[:12] * 4, 24, structs.replace(SAMPLING, temperature=0.5), logprobs=5)
    plain, fast = (run_one(fresh(drafts=drafts), repeating) for drafts in (0, 5))
    assert answer(fast) == answer(plain)
    assert len(fast) < len(plain)


@pytest.mark.parametrize("change", [{"seed": 6}, {"choice": 1}])
def test_but_another_seed_or_choice_differs(fresh, alone, change):
    assert answer(run_one(fresh(), seeded(structs.replace(SAMPLING, **change)))) != alone

"""Which adapters are on the device, on a runner that checks each row's slot."""

import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.adapters import store_adapter, write_adapter
from tests.worker.engine.ledger import LateRunner, continuation, ledger_engine
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.protocol.adapter import LoraSupport
from tokenyard.protocol.generation import FinishReason, Tenant
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.simulation import simulated_engine

PROMPT = random_prompt(6, vocab_size=5)


class SlotRunner(LateRunner):
    """A step runs as late as it can, and must then find each sequence's own adapter in that sequence's slot."""

    def __init__(self, limits, lookahead):
        super().__init__(limits, lookahead)
        self.slots, self.loads, self._adapters = {}, [], {}
        self.may_load = threading.Event()
        self.may_load.set()

    def load_adapter(self, slot, adapter):
        self.slots[slot] = "half written"
        self.may_load.wait()
        self.slots[slot] = adapter
        self.loads.append(adapter)

    def _forward(self, step):
        self._adapters |= {new.req_index: (new.adapter_slot, new.request.prompt.adapter) for new in step.new_requests}
        for slot, adapter in (self._adapters[chunk.req_index] for chunk in step.chunks):
            assert self.slots.get(slot) == adapter
        super()._forward(step)


def engine_with(slots, **options):
    plain, runner = ledger_engine(kind=SlotRunner, **options)
    card = structs.replace(plain.card, lora=LoraSupport(slots, 8))
    return Engine(card, plain.limits, runner, plain.block_bytes, runner.load_adapter), runner


def step(engine):
    """One step, after which any load that it has started has ended."""
    deltas = engine.step(recovers=False) or []
    engine.adapter_loader._thread.submit(int).result()
    return deltas


def steps_until_output(engine, generate, each_step=lambda: None, limit=200):
    engine.add(generate)
    for count in range(limit):
        each_step()
        if any(delta.attempt == generate.attempt for delta in step(engine)):
            return count
    pytest.fail("It has starved.")


@settings(max_examples=60, deadline=None)
@given(
    st.integers(1, 3),
    st.integers(0, 1),
    st.lists(
        st.tuples(st.sampled_from([None, *"abcde"]), st.integers(1, 12), st.integers(0, 1), st.integers(0, 3)),
        max_size=20,
    ),
)
def test_every_request_runs_on_its_own_adapter(slots, lookahead, arrivals):
    engine, _ = engine_with(slots, lookahead=lookahead, blocks=14, sequences=4)
    requests, deltas = [], []
    for adapter, length, priority, pause in arrivals:
        requests.append(request(PROMPT, length, adapter=adapter, priority=priority, tenant=Tenant(str(pause % 2))))
        engine.add(requests[-1])
        deltas += [delta for _ in range(pause) for delta in step(engine)]
    deltas += [delta for stream in engine.run([]).values() for delta in stream]
    for each in requests:
        tokens = tokens_of([delta for delta in deltas if delta.attempt == each.attempt])
        assert tokens == continuation(PROMPT, each.stopping.max_tokens)
    assert engine.scheduler.occupancy().adapter_slots_in_use == 0


def test_steps_go_on_while_an_adapter_loads():
    engine, runner = engine_with(1)
    runner.may_load.clear()
    engine.add(adapted := request(PROMPT, adapter="a"))
    engine.add(base := request(PROMPT))
    try:
        attempts = [delta.attempt for deltas in iter(engine.step, None) for delta in deltas]
        assert attempts == [base.attempt] * 8
    finally:
        runner.may_load.set()
    assert list(engine.run([])) == [adapted.attempt]


def test_the_least_recently_used_adapter_gives_way():
    engine, runner = engine_with(2)
    for adapter in "abacab":
        engine.run([request(PROMPT, adapter=adapter)])
    assert runner.loads == list("abcb")
    assert set(engine.scheduler.occupancy().adapters) == set("ab")


def test_a_popular_adapter_starves_no_other():
    engine, _ = engine_with(1, sequences=16, blocks=256)
    steps_until_output(engine, request(PROMPT, adapter="popular"))
    rare = request(PROMPT, adapter="rare")
    assert steps_until_output(engine, rare, lambda: engine.add(request(PROMPT, adapter="popular"))) < 12
    assert engine.scheduler.preemptions == 0


@pytest.mark.parametrize(("fields", "most_steps"), [({"priority": -1}, 3), ({"tenant": Tenant("other")}, 140)])
def test_a_slot_is_taken_from_those_who_owe_their_room(fields, most_steps):
    engine, _ = engine_with(1, blocks=256)
    steps_until_output(engine, request(PROMPT, 900, adapter="a"))
    assert steps_until_output(engine, request(PROMPT, adapter="b", **fields)) < most_steps


def test_an_adapter_that_cannot_be_loaded_fails_only_its_own_requests(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 200, "max_position_embeddings": 64}))
    store, plain = tmp_path / "store", EngineSettings(str(tmp_path), "simulated", simulated_step_s=0)
    good, other, large = (
        store_adapter(store, write_adapter(tmp_path / "a", seed, r=rank)) for seed, rank in enumerate([4, 4, 5])
    )
    engine = simulated_engine(structs.replace(plain, adapter_store=str(store), max_loras=1, max_lora_rank=4))
    requests = [request(PROMPT, adapter=each) for each in (large, "0" * 32, large, good, other, None)]
    streams = engine.run(requests)
    ends = [streams[each.attempt][-1] for each in requests]
    assert [each.finish for each in ends] == [FinishReason.ERROR] * 3 + [FinishReason.LENGTH] * 3
    assert "--max-lora-rank" in ends[2].fault and "cannot read" in ends[1].fault
    assert len({tuple(tokens_of(streams[each.attempt])) for each in requests[3:]}) == 3
    assert "--enable-lora" in simulated_engine(plain).validate(requests[3])

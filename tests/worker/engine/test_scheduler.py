from collections import Counter
from itertools import accumulate, chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.engine.ledger import BLOCK_SIZE, VOCAB_SIZE, LateRunner, LedgerRunner, continuation, ledger_engine
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.generation import FinishReason, Sampling, Stopping, Tenant
from tokenyard.protocol.prompt import block_hashes
from tokenyard.worker.engine.step import ModelRunnerOutput
from tokenyard.worker.kv_cache.spec import KVCacheSpec, LatentSpec, StateSpec, group_layers, window_span


def prompt_of(length, seed=0):
    return random_prompt(length, seed, VOCAB_SIZE)


class Trial:
    """Throws events at an engine in a random order, with a peer that answers fetches late, in part or never."""

    def __init__(self, rng, windows, has_state=False):
        self.rng = rng
        self.scale = 3 if has_state else 2 if any(windows) else 1  # so that sequences pass several windows or snapshots
        sizes = self.scale * rng.randint(8, 20), rng.randint(1, 5), rng.choice([1, 3, 8, 50]), rng.randint(0, 2)
        least = window_span(max(each or 0 for each in windows), 1, BLOCK_SIZE)
        groups = {"windows": windows, "window_blocks": least + rng.choice([0, 1, 4, 12, 40])}
        groups["state_slots"] = rng.choice([3, 4, 7, 12, 40]) if has_state else 0
        options = {"kind": rng.choice([LedgerRunner, LateRunner]), "shares_blocks": rng.random() < 0.85}
        self.engine, self.runner = ledger_engine(*sizes, drafts=rng.choice([0, 2, 7]), **groups, **options)
        self.peer, _ = ledger_engine(blocks=self.scale * 12, **groups)
        self.streams, self.requests, self.loads, self.announced = {}, {}, [], set()

    def add(self):
        rng = self.rng
        prompt = prompt_of(self.scale * 20, rng.randrange(3))[: rng.randint(1, self.scale * 20)]
        max_tokens = rng.randint(0, self.scale * 12)
        generate = request(
            prompt,
            max_tokens,
            generated=continuation(prompt, rng.choice([0, rng.randrange(max_tokens or 1)])),
            prompt_logprobs=rng.choice([None, None, 0]),
            fetch_from=rng.choice([None, "peer"]),
            tenant=rng.choice([Tenant(), Tenant(), Tenant("other", 3)]),
            priority=rng.choice([0, 0, 0, -1, 1]),
        )
        if rng.random() < 0.7:
            run_one(self.peer, request(prompt, 12))
        self.requests[generate.attempt], self.streams[generate.attempt] = generate, []
        if rng.random() < 0.05:
            self.runner.poisoned.add(generate.attempt)
        self.engine.scheduler.add(generate)

    def cancel(self):
        if self.streams:
            attempt = self.rng.choice(list(self.streams))
            self.engine.scheduler.cancel(attempt)
            del self.streams[attempt]

    def step(self):
        deltas = self.engine.step()
        for delta in deltas or []:
            self.streams[delta.attempt].append(delta)
        self.loads += self.engine.scheduler.transfers.take_loads()
        stored, removed = self.engine.scheduler.kv_cache.take_changes()
        assert self.announced.isdisjoint(stored) and self.announced.issuperset(removed)
        self.announced = self.announced.union(stored).difference(removed)
        assert_blocks_are_accounted_for(self.engine)
        return deltas

    def transfer(self):
        if self.loads:
            load = self.rng.choice(self.loads)
            hashes = load.hashes[: self.rng.randint(1, 3)]
            del load.hashes[: self.engine.copier.write(load.attempt, hashes, self.peer.copier.read(hashes))]

    def end_fetch(self):
        if self.loads:
            load = self.loads.pop(0)
            self.engine.copier.end_fetch(load.attempt, retry_blocks=self.rng.randint(0, len(load.prefix)))


def slots_of(state):
    snapshot = [] if state.current in (None, state.working) else [state.current]
    return [*{state.working, *state.reserved, *state.verified.values()}, *snapshot, *(state.pending or ())[1:]]


def assert_blocks_are_accounted_for(engine):
    """Each block is held, cached or free, and no sequence holds more of a window group than its span."""
    kv_cache, limits = engine.scheduler.kv_cache, engine.limits
    for pool in kv_cache._pools:
        assert sorted([*pool._ref_counts, *pool._cached, *pool._free]) == list(range(pool.total))
    if limits.state_slots:
        held = [slots_of(each.state) for each in kv_cache._allocations.values()]
        assert Counter(chain(*held)) == kv_cache._pools[-1]._ref_counts
    for group, (pool, window) in enumerate(zip(kv_cache._paged, limits.windows, strict=True)):
        held = [each.block_tables[group][each.first_held[group] :] for each in kv_cache._allocations.values()]
        assert Counter(chain(*held)) == pool._ref_counts
        if window:
            assert max(map(len, held), default=0) <= window_span(window, limits.step_tokens, BLOCK_SIZE)
            assert set(pool._passed) == set(pool._cached) - pool._kept


@settings(max_examples=200)
@given(rng=st.randoms(use_true_random=True))
@pytest.mark.parametrize(
    "choices",
    [[(None,)], [(None, None), (None, 6), (9, None), (1,), (2,), (8,), (13, None, 5), (None, 200)]],
    ids=["one full group", "other groups"],
)
def test_every_request_ends_once_with_its_own_tokens_and_frees_its_blocks(choices, rng):
    run_trial(Trial(rng, rng.choice(choices)))


@settings(max_examples=50)
@given(rng=st.randoms(use_true_random=True))
def test_no_block_or_state_slot_leaks_from_a_pool_with_all_four_kinds_of_group(rng):
    full, latent, state = KVCacheSpec(BLOCK_SIZE, 1, 8, 4), LatentSpec(BLOCK_SIZE, 8, 4), StateSpec(())
    window = KVCacheSpec(BLOCK_SIZE, 1, 8, 4, window=rng.choice([2, 9, 30]))
    specs = rng.sample([full, window, latent, state], 4) if rng.random() < 0.5 else [state, full]
    run_trial(Trial(rng, tuple(group.spec.window for group in group_layers(specs)), has_state=True))


def run_trial(trial):
    rng = trial.rng
    events = [trial.add, trial.cancel, trial.step, trial.transfer, trial.end_fetch]
    for event in rng.choices(events, weights=[4, 1, 10 * trial.scale, 4 * trial.scale**2, 1], k=80 * trial.scale):
        event()
    while trial.step() is not None or trial.loads:
        trial.end_fetch()

    for attempt, deltas in trial.streams.items():
        generate = trial.requests[attempt]
        if attempt in trial.runner.poisoned:
            assert [(delta.tokens, delta.finish) for delta in deltas] == [([], FinishReason.ERROR)]
            continue
        assert generate.generated + tokens_of(deltas) == continuation(
            generate.prompt.tokens, generate.stopping.max_tokens
        )
        lengths = (len(delta.tokens) for delta in deltas[:-1])
        assert [delta.position for delta in deltas] == list(accumulate(lengths, initial=len(generate.generated)))
        assert [delta.finish for delta in deltas] == [None] * (len(deltas) - 1) + [FinishReason.LENGTH]
        if generate.prompt_logprobs is not None and not generate.generated:
            assert [-each.logprob for each in deltas[0].prompt.logprobs] == generate.prompt.tokens[1:]
    kv_cache, occupancy = trial.engine.scheduler.kv_cache, trial.engine.scheduler.occupancy()
    assert (occupancy.running, occupancy.waiting, occupancy.queued_tokens, kv_cache.num_used_blocks) == (0, 0, 0, 0)
    assert trial.announced == {key for pool in kv_cache._pools for key in pool._block_of}
    assert sum(pool.cached for pool in kv_cache._pools) == len(trial.announced)
    assert not kv_cache.has_one_full_group or occupancy.blocks_cached == len(trial.announced)
    assert [pool.available for pool in kv_cache._paged] == trial.engine.limits.group_blocks
    assert kv_cache._pools[-1].available == kv_cache._pools[-1].total


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, runner = ledger_engine()
    requests = [request([*prompt_of(40), last], max_tokens=1) for last in range(4)]
    streams = engine.run(requests)
    assert runner.computed_tokens == 40 + 4
    assert [streams[each.attempt][0].prompt.cached_tokens for each in requests] == [0, 40, 40, 40]


def test_generated_tokens_are_cached_for_the_next_turn():
    engine, _ = ledger_engine()
    answer = tokens_of(run_one(engine, request(prompt_of(10), 11)))
    assert run_one(engine, request([*prompt_of(10), *answer, 0]))[0].prompt.cached_tokens == 20


def test_a_cache_salt_keeps_prefixes_apart():
    engine, _ = ledger_engine()
    cached = [run_one(engine, request(prompt_of(9), cache_salt=salt))[0].prompt.cached_tokens for salt in "aba"]
    assert cached == [0, 0, 8]


def test_a_long_prompt_never_keeps_a_decode_out_of_a_step():
    engine, runner = ledger_engine(step_tokens=8)
    engine.run([request([1], 30), request(prompt_of(100), 1)])
    assert len(runner.steps) == 30


def test_the_newest_sequence_is_the_one_preempted():
    engine, _ = ledger_engine(blocks=10)
    older, newer = request(prompt_of(4, seed=1), 30), request(prompt_of(4, seed=2), 30)
    engine.scheduler.add(older)
    engine.scheduler.add(newer)
    steps = [{delta.attempt for delta in deltas} for deltas in iter(engine.step, None)]
    assert engine.scheduler.preemptions > 0
    assert all(older.attempt in step for step in steps[:30])


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize(
    ("field", "finish"), [("eos_tokens", FinishReason.END_OF_SEQUENCE), ("stop_tokens", FinishReason.STOP)]
)
def test_an_ending_token_is_the_last_one_sent(lookahead, field, finish):
    engine, _ = ledger_engine(lookahead=lookahead)
    free = continuation([1, 2], 50)
    deltas = run_one(engine, request([1, 2], stopping=Stopping(50, **{field: frozenset([free[5]])})))
    assert tokens_of(deltas) == free[: free.index(free[5]) + 1]
    assert deltas[-1].finish is finish
    assert engine.scheduler.kv_cache.num_used_blocks == 0


def test_a_resumed_sequence_recomputes_at_most_a_block_after_a_fetch():
    (source, _), (target, runner) = ledger_engine(), ledger_engine()
    generated = tokens_of(run_one(source, request(prompt_of(30), 13)))
    target.scheduler.add(resumed := request(prompt_of(30), 14, generated=generated, fetch_from="source"))
    assert target.step() is None
    [load] = target.scheduler.transfers.take_loads()
    target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes))
    target.scheduler.transfers.end_fetch(load.attempt)
    assert tokens_of(target.run([])[resumed.attempt]) == continuation(prompt_of(30), 14)[-1:]
    assert runner.computed_tokens <= BLOCK_SIZE


def test_a_sibling_waits_for_a_fetch_without_holding_up_the_queue():
    engine, runner = ledger_engine()
    siblings, other = [request(prompt_of(30), fetch_from="peer") for _ in range(2)], request(prompt_of(9, seed=1), 1)
    assert list(engine.run([*siblings, other])) == [other.attempt]
    assert (len(engine.scheduler.transfers.take_loads()), runner.computed_tokens) == (1, 9)


def queue_with_a_load(**limits):
    """A scheduler with two long prompts queued, and behind them one that a peer has."""
    scheduler = ledger_engine(step_tokens=16, **limits)[0].scheduler
    for seed in (1, 2):
        scheduler.add(request(prompt_of(60, seed), 1))
    scheduler.add(request(prompt_of(30), 1, fetch_from="peer"))
    return scheduler


@pytest.mark.parametrize(
    ("limits", "loads"), [({}, 1), ({"sequences": 2}, 0), ({"blocks": 36}, 0)], ids=["room", "no slot", "no blocks"]
)
def test_a_load_starts_while_the_queue_is_computed_if_that_leaves_room_for_the_queue(limits, loads):
    scheduler = queue_with_a_load(**limits)
    scheduler.schedule()
    assert len(scheduler.transfers.take_loads()) == loads


def test_endless_loads_that_pass_the_queue_do_not_starve_it():
    engine, _ = ledger_engine(blocks=4000, sequences=200, step_tokens=16)
    engine.add(long := request(prompt_of(100), 1))
    for seed in range(1, 100):  # each load finds nothing, and leaves a step's worth to compute
        engine.add(request(prompt_of(16, seed), 1, fetch_from="peer"))
        if long.attempt in [delta.attempt for delta in engine.step() or []]:
            return
        for load in engine.scheduler.transfers.take_loads():
            engine.scheduler.transfers.end_fetch(load.attempt)
    pytest.fail("the long prompt never ended")


def test_steps_are_short_only_while_a_tier_loads():
    engine, _ = ledger_engine(step_tokens=32)
    scheduler, saved = engine.scheduler, request(prompt_of(30), 1)
    scheduler.transfers.is_in_tier = block_hashes(saved.prompt, engine.card).__contains__
    for each in (request(prompt_of(100, seed=1), 1), saved):
        scheduler.add(each)
    short = scheduler.schedule()
    scheduler.transfers.end_fetch(saved.attempt)
    assert [sum(chunk.end - chunk.start for chunk in step.chunks) for step in (short, scheduler.schedule())] == [9, 32]


def test_a_prompt_that_waits_for_room_is_not_looked_up_again_at_every_step(monkeypatch):
    engine, _ = ledger_engine(blocks=100, step_tokens=400)
    kv_cache = engine.scheduler.kv_cache
    looked_up, match = [], kv_cache.longest_hit
    monkeypatch.setattr(kv_cache, "longest_hit", lambda hashes: looked_up.append(len(hashes)) or match(hashes))
    streams = engine.run([request(prompt_of(200), 100), request(prompt_of(300, seed=1), 1)])
    assert len(streams) == 2 and sum(count > 1 for count in looked_up) < 10


def test_resumed_sequences_go_before_new_ones_and_keep_their_order():
    engine, _ = ledger_engine(sequences=1)
    new, *resumed = [request([1], 2, generated=generated) for generated in ([], [1], [2], [3])]
    assert list(engine.run([new, *resumed])) == [each.attempt for each in (*resumed, new)]


def test_a_peer_is_given_no_block_that_a_step_in_flight_has_yet_to_write():
    engine, _ = ledger_engine(step_tokens=2 * BLOCK_SIZE, lookahead=1)
    engine.add(generate := request(prompt_of(6 * BLOCK_SIZE + 1), 1))
    hashes, readable = block_hashes(generate.prompt, engine.card), []
    while engine.step() is not None:
        readable.append(
            (engine.scheduler.kv_cache.longest_hit(hashes), len(engine.copier.read(hashes)) // engine.block_bytes)
        )
    assert readable == [(2, 0), (4, 2), (6, 4), (6, 6), (6, 6)]


def test_a_fetch_waits_for_the_steps_that_may_still_touch_its_blocks():
    engine, _ = ledger_engine(blocks=4)
    scheduler, earlier = engine.scheduler, request(prompt_of(4 * BLOCK_SIZE), 1)
    scheduler.add(earlier)
    scheduler.schedule()
    scheduler.cancel(earlier.attempt)
    scheduler.add(fetching := request(prompt_of(3 * BLOCK_SIZE + 1, seed=1), 1, fetch_from="peer"))
    assert (scheduler.schedule(), scheduler.occupancy().running, scheduler.transfers.take_loads()) == (None, 1, [])
    hashes = block_hashes(fetching.prompt, engine.card)
    assert scheduler.transfers.receive(fetching.attempt, hashes) is None
    scheduler.update_from_output(ModelRunnerOutput({0: [1]}))
    assert [load.hashes for load in scheduler.transfers.take_loads()] == [hashes]
    assert [len(blocks) for blocks in scheduler.transfers.receive(fetching.attempt, hashes)] == [3]


def test_a_late_transfer_cannot_touch_the_blocks_of_the_next_request():
    (source, _), (target, _) = ledger_engine(), ledger_engine(blocks=10)
    run_one(source, request(prompt_of(30), 1))
    target.scheduler.add(request(prompt_of(30), 1, fetch_from="source"))
    target.step()
    [load] = target.scheduler.transfers.take_loads()
    target.scheduler.cancel(load.attempt)
    target.scheduler.add(successor := request(prompt_of(30, seed=1), 8))
    [first] = target.step()
    assert target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes)) == 0
    assert tokens_of([first, *target.run([])[successor.attempt]]) == continuation(successor.prompt.tokens, 8)


@pytest.mark.parametrize(
    ("generate", "complaint"),
    [
        (request([]), "empty"),
        (request([1] * 250, 7), "257 tokens, and the context holds 256"),
        (request([1], 2, generated=[1, 1]), "max_tokens is 2"),
        (request([1, 5]), "id 5 is not in the vocabulary of 5"),
        (request([1], generated=[-1]), "id -1"),
        (request([1], sampling=Sampling(logit_bias={9: 1.0})), "id 9"),
    ],
)
def test_an_engine_says_why_it_refuses_what_it_cannot_run(generate, complaint):
    engine, _ = ledger_engine()
    assert complaint in engine.validate(generate)
    assert engine.validate(request([1] * 250, 6)) is None

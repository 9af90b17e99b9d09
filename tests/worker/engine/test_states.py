"""Which snapshots of a recurrent state are kept and moved, on a runner that checks each state that it starts from.

Its blocks have 4 tokens, so snapshots lie at multiples of 16, and at least 8 tokens before a sequence's end.
"""

from itertools import pairwise

import pytest

from tests.worker.engine.ledger import BLOCK_SIZE, VOCAB_SIZE, LateRunner, continuation, ledger_engine
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.blocks import group_of
from tokenyard.protocol.generation import FinishReason
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.kv_cache.prefixes import keys_of

PROMPT = random_prompt(100, 0, VOCAB_SIZE)
in_every_mode = pytest.mark.parametrize(("lookahead", "drafts"), [(0, 0), (1, 0), (0, 7), (1, 7)])


def prompt_of(length, seed):
    return random_prompt(length, seed, VOCAB_SIZE)


def start(blocks=400, state_slots=40, **options):
    return ledger_engine(blocks, state_slots=state_slots, **options)


def cached_tokens(engine, prompt, count=1):
    deltas = run_one(engine, request(prompt, count))
    assert tokens_of(deltas) == continuation(prompt, count)
    return deltas[0].prompt.cached_tokens


def snapshots(engine, tokens, holds=None):
    """The positions in `tokens` after which a state is kept."""
    keys = keys_of(1, block_hashes(Prompt(tokens), engine.card))
    holds = holds or engine.scheduler.kv_cache.holds
    return [length * BLOCK_SIZE for length, key in enumerate(keys, 1) if holds(key)]


def fetch(target, source):
    [load] = target.scheduler.transfers.take_loads()
    assert target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes)) == len(load.hashes)
    target.copier.end_fetch(load.attempt)
    return [group_of(key) for key in load.hashes]


@in_every_mode
def test_only_the_prompts_last_snapshot_and_the_answers_latest_are_kept(lookahead, drafts):
    engine, _ = start(lookahead=lookahead, drafts=drafts, step_tokens=24)
    cached_tokens(engine, PROMPT, 150)
    assert snapshots(engine, PROMPT + continuation(PROMPT, 150)) == [80, 240]
    assert engine.scheduler.kv_cache._pools[-1].cached == 2


@in_every_mode
@pytest.mark.parametrize("kept", [100, 92, 250, 242], ids="{} tokens are kept".format)
def test_the_next_turn_starts_close_to_where_it_parts_from_the_last(lookahead, drafts, kept):
    engine, _ = start(lookahead=lookahead, drafts=drafts)
    cached_tokens(engine, PROMPT, 150)
    last_turn = PROMPT + continuation(PROMPT, 150)
    next_turn = [*last_turn[:kept], (last_turn[kept % 250] + 1) % VOCAB_SIZE, *prompt_of(30, 1)]
    assert kept - 6 * BLOCK_SIZE < cached_tokens(engine, next_turn) <= kept


@pytest.mark.parametrize("preempted_at", [None, 5])
def test_the_prompts_snapshot_outlasts_a_long_answer_while_other_requests_come_and_go(preempted_at):
    """A template that drops old reasoning resumes there, and nowhere in the answer."""
    engine, _ = start(state_slots=12)
    engine.add(request(PROMPT, 300))
    for seed in range(1, 31):
        if seed == preempted_at:
            engine.scheduler._admission.preempt()
        engine.add(request(prompt_of(30, seed), 1))
        for _ in range(10):
            engine.step()
    engine.run([])
    assert cached_tokens(engine, PROMPT + prompt_of(30, 0)) == 80


def test_a_snapshot_is_kept_where_a_second_prompt_parts_from_the_first():
    engine, _ = start()
    prompts = [[*PROMPT[:70], first, *prompt_of(60, first)] for first in range(4)]
    assert [cached_tokens(engine, each) for each in prompts] == [0, 0, 64, 64]
    assert snapshots(engine, prompts[3]) == [64, 112]


def test_prompts_that_arrive_together_compute_what_they_share_once():
    engine, runner = start(step_tokens=32)
    engine.run([request([*PROMPT[:70], first, *prompt_of(60, first)], 1) for first in range(4)])
    assert runner.computed_tokens == 131 + 3 * (131 - 64)


def test_the_choices_of_one_prompt_start_from_its_snapshot():
    engine, runner = start()
    engine.run([request(PROMPT, 1) for _ in range(4)])
    assert runner.computed_tokens == 100 + 3 * 20


def test_with_prefix_caching_off_a_sequence_takes_one_slot():
    engine, runner = start(shares_blocks=False)
    cached_tokens(engine, PROMPT, 50)
    assert len({slot for step in runner.steps for slot in step.states.targets}) == 1


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_rejected_draft_rolls_the_state_back_with_no_recompute(lookahead):
    engine, runner = start(lookahead=lookahead, drafts=7)
    cached_tokens(engine, PROMPT, 200)
    chunks = [chunk for step in runner.steps for chunk in step.chunks]
    verified = [(chunk, later.start) for chunk, later in pairwise(chunks) if chunk.num_samples > 1]
    assert any(start < chunk.end for chunk, start in verified) and any(start == chunk.end for chunk, start in verified)
    assert all(start > chunk.start for chunk, start in verified)


@in_every_mode
def test_a_preempted_sequence_goes_on_from_its_latest_snapshot(lookahead, drafts):
    engine, runner = start(lookahead=lookahead, drafts=drafts)
    engine.add(generate := request(PROMPT, 120))
    deltas = []
    while len(tokens_of(deltas)) < 70:
        deltas += engine.step()
    engine.scheduler._admission.preempt()
    before = len(runner.steps)
    deltas += engine.run([])[generate.attempt]
    assert tokens_of(deltas) == continuation(PROMPT, 120)
    assert runner.steps[before].chunks[0].start == 160


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_step_that_is_taken_back_leaves_no_snapshot_and_spoils_no_other_state(lookahead):
    engine, runner = start(lookahead=lookahead, step_tokens=128)
    engine.add(bystander := request(PROMPT, 120))
    deltas = [delta for _ in range(60) for delta in engine.step()]
    runner.poisoned.add((culprit := request(prompt_of(100, 1))).attempt)
    engine.add(culprit)
    before = len(runner.steps)
    deltas += [delta for step in iter(engine.step, None) for delta in step]
    assert [delta.finish for delta in deltas if delta.attempt == culprit.attempt] == [FinishReason.ERROR]
    assert tokens_of(delta for delta in deltas if delta.attempt == bystander.attempt) == continuation(PROMPT, 120)
    assert snapshots(engine, culprit.prompt.tokens) == []
    starts = {chunk.start for step in runner.steps[before:] for chunk in step.chunks}
    assert min(starts - {0}) == 144  # the bystander's latest snapshot
    assert runner.computed_tokens <= 220 + 2 * (100 + 17)  # each of two failures costs a prompt, and the way from there


def test_a_snapshot_is_not_lent_before_its_step_has_written_it():
    engine, _ = start(lookahead=1, kind=LateRunner, step_tokens=128)
    engine.add(request(PROMPT, 5))
    engine.step()
    key = engine.scheduler.kv_cache.prefixes.snapshot_key(block_hashes(Prompt(PROMPT), engine.card), 20)
    assert (snapshots(engine, PROMPT), len(engine.copier.read([key]))) == ([80], 0)
    engine.step()
    assert len(engine.copier.read([key])) == engine.wire_sizes.of(key)


@pytest.mark.parametrize(("generated", "resumes_at"), [(1, 80), (4, 80), (5, 96), (70, 160)])
def test_a_handover_moves_one_snapshot_and_the_blocks_before_it(generated, resumes_at):
    (source, _), (target, runner) = start(), start()
    first = tokens_of(run_one(source, request(PROMPT, generated)))
    target.run([resumed := request(PROMPT, 90, generated=first, fetch_from="source")])
    assert fetch(target, source) == [1] + [0] * (resumes_at // BLOCK_SIZE)
    assert first + tokens_of(target.run([])[resumed.attempt]) == continuation(PROMPT, 90)
    assert runner.steps[0].chunks[0].start == resumes_at


@pytest.mark.parametrize("moved_at", range(20, 37, 2))
def test_a_draining_worker_still_has_the_chosen_snapshot_after_it_has_gone_on_for_two_blocks(moved_at):
    (source, _), (target, _) = start(), start()
    source.add(request(PROMPT, 90))
    first = tokens_of([delta for _ in range(moved_at + 1) for delta in source.step()])
    target.run([resumed := request(PROMPT, 90, generated=first, fetch_from="source")])
    for _ in range(2 * BLOCK_SIZE):
        source.step()
    assert fetch(target, source)[0] == 1
    assert first + tokens_of(target.run([])[resumed.attempt]) == continuation(PROMPT, 90)


def test_a_slot_that_a_step_in_flight_uses_is_not_written_early():
    engine, _ = start(lookahead=1, kind=LateRunner, step_tokens=128)
    engine.add(leaving := request(PROMPT, 5))
    engine.step()
    engine.cancel(leaving.attempt)
    kv_cache = engine.scheduler.kv_cache
    slots = kv_cache.allocate_unowned(1, 1, spare=0)
    assert kv_cache.is_touched(slots)
    engine.step()
    assert not kv_cache.is_touched(slots)


def test_tiers_get_the_two_snapshots_and_a_peer_is_offered_none():
    engine, _ = start(step_tokens=24)
    engine.scheduler.transfers.is_in_tier = lambda _: False
    tokens = PROMPT + tokens_of(run_one(engine, request(PROMPT, 61, offer_to="peer")))
    saves = engine.report([], []).saves
    assert snapshots(engine, tokens, {key for each in saves for key in each.hashes}.__contains__) == [80, 144]
    assert {group_of(key) for each in saves if each.offer_to for key in each.hashes} == {0}


def test_sequences_wait_their_turn_when_slots_are_short():
    engine, runner = start(state_slots=3)
    requests = [request(prompt_of(60, seed), 40) for seed in range(6)]
    streams = engine.run(requests)
    assert all(tokens_of(streams[each.attempt]) == continuation(each.prompt.tokens, 40) for each in requests)
    assert max(len(step.chunks) for step in runner.steps) <= 3


def test_a_sequence_that_finds_draft_tokens_in_its_slot_starts_a_step_later():
    engine, _ = start(state_slots=11, drafts=7)
    engine.add(request(prompt_of(4, 0), 300))
    while engine.scheduler.kv_cache._pools[-1].available > 3:
        assert engine.step() is not None
    for seed in range(4):
        engine.add(request(prompt_of(4, seed), 50))
    engine.step()
    engine.step()
    assert engine.scheduler.occupancy().running == 5


def test_with_prefix_caching_off_draft_tokens_still_leave_a_slot_for_a_newcomer():
    engine, runner = start(state_slots=4, drafts=7, shares_blocks=False)
    cached_tokens(engine, PROMPT, 200)
    assert max(len(step.states.targets) for step in runner.steps) == 3


@pytest.mark.parametrize("lookahead", [0, 1])
def test_draft_tokens_are_counted_with_those_that_are_accepted(lookahead):
    engine, runner = start(lookahead=lookahead, drafts=7)
    deltas = run_one(engine, request(PROMPT, 200))
    occupancy = engine.scheduler.occupancy()
    assert occupancy.draft_tokens == sum(
        max(chunk.num_samples - 1, 0) for step in runner.steps for chunk in step.chunks
    )
    assert 0 < occupancy.accepted_draft_tokens == 200 - len(deltas) < occupancy.draft_tokens

"""What a window group holds, keeps and moves, on a runner that checks every position that it attends to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.worker.engine.ledger import BLOCK_SIZE, VOCAB_SIZE, LateRunner, continuation, ledger_blocks, ledger_engine
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.blocks import group_of
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.kv_cache.prefixes import PrefixRules, keys_of

WINDOW = 4 * BLOCK_SIZE
HYBRID, ALL_WINDOWS = (None, WINDOW), (WINDOW,)
both = pytest.mark.parametrize("windows", [HYBRID, ALL_WINDOWS], ids=["hybrid", "all windows"])


def prompt_of(length, seed=0):
    return random_prompt(length, seed, VOCAB_SIZE)


def start(windows=HYBRID, window_blocks=40, step_tokens=8, **sizes):
    return ledger_engine(400, step_tokens=step_tokens, windows=windows, window_blocks=window_blocks, **sizes)


def cached_tokens(engine, prompt, count=1):
    deltas = run_one(engine, request(prompt, count))
    assert tokens_of(deltas) == continuation(prompt, count)
    return deltas[0].prompt.cached_tokens


@given(st.lists(st.none() | st.integers(1, 20), min_size=1, max_size=3), st.sets(st.tuples(*[st.integers(0, 11)] * 2)))
def test_a_hit_is_the_longest_prefix_at_which_every_group_has_what_the_next_token_attends_to(windows, gaps):
    hashes = [bytes([place]) * 16 for place in range(12)]
    gone = {keys_of(group, hashes)[place] for group, place in gaps}

    def can_resume(length):
        end = length * BLOCK_SIZE
        return all(
            (group, position // BLOCK_SIZE) not in gaps
            for group, window in enumerate(windows)
            for position in range(end)
            if window is None or end - position < window
        )

    hit = PrefixRules(tuple(windows), BLOCK_SIZE).longest_hit(hashes, lambda key: key not in gone)
    assert hit == max(filter(can_resume, range(13)))


@both
@pytest.mark.parametrize(("lookahead", "drafts"), [(0, 0), (1, 0), (1, 4)])
def test_a_sequence_far_longer_than_the_window_pool_runs_in_whole_steps(windows, lookahead, drafts):
    engine, runner = start(windows, window_blocks=8, lookahead=lookahead, drafts=drafts)
    cached_tokens(engine, prompt_of(200), 100)
    assert engine.scheduler.preemptions == 0
    assert [step.chunks[0].end for step in runner.steps[:25]] == list(range(8, 201, 8))


def test_a_prompts_blocks_are_released_for_the_next_as_soon_as_it_decodes():
    engine, runner = start(window_blocks=24, step_tokens=64)
    engine.run([request(prompt_of(64), 20), request(prompt_of(64, seed=1), 20)])
    assert [len(step.chunks) for step in runner.steps[:3]] == [1, 2, 2]


@both
@pytest.mark.parametrize("kept", ["the answer", "the prompt", "most of the prompt"])
def test_the_next_turn_of_a_chat_hits_after_a_long_prompt_has_passed_through_the_pool(windows, kept):
    engine, _ = start(windows)
    prompt = prompt_of(100)
    answer = tokens_of(run_one(engine, request(prompt, 61)))
    cached_tokens(engine, prompt_of(500, seed=1))
    history = {"the answer": prompt + answer, "the prompt": prompt, "most of the prompt": prompt[:93]}[kept]
    other = ((prompt + answer + [0])[len(history)] + 1) % VOCAB_SIZE
    assert cached_tokens(engine, [*history, *[other] * 9]) == len(history) // BLOCK_SIZE * BLOCK_SIZE


@both
def test_a_system_prompt_longer_than_the_window_hits_and_then_outlasts_a_long_prompt(windows):
    engine, _ = start(windows, window_blocks=60)
    prompts = [[*prompt_of(80), first, *prompt_of(50, seed=first + 1)] for first in range(3)]
    assert [cached_tokens(engine, each) for each in prompts[:2]] == [0, 80]
    cached_tokens(engine, prompt_of(500, seed=9))
    assert cached_tokens(engine, prompts[2]) == 80


def test_a_window_that_was_evicted_where_prompts_part_is_computed_once_more_and_then_kept():
    engine, _ = start()
    prompts = [[*prompt_of(80), first, *prompt_of(300, seed=first + 1)] for first in range(4)]
    assert [cached_tokens(engine, each) for each in prompts] == [0, 0, 80, 80]


@both
def test_the_choices_of_one_prompt_compute_it_once(windows):
    engine, runner = start(windows)
    engine.run([request(prompt_of(101), 1) for _ in range(4)])
    assert runner.computed_tokens == 101 + 3


@both
def test_a_handover_moves_only_the_last_window(windows):
    (source, _), (target, runner) = start(windows), start(windows, window_blocks=8)
    first = tokens_of(run_one(source, request(prompt_of(200), 1)))
    target.run([resumed := request(prompt_of(200), 9, generated=first, fetch_from="source")])
    [load] = target.scheduler.transfers.take_loads()
    assert [group_of(key) for key in load.hashes] == ([1] * 4 + [0] * 50 if windows == HYBRID else [0] * 4)
    assert target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes)) == len(load.hashes)
    target.copier.end_fetch(load.attempt)
    assert first + tokens_of(target.run([])[resumed.attempt]) == continuation(prompt_of(200), 9)
    assert runner.computed_tokens == 8


def test_a_load_takes_only_the_window_if_the_pool_has_the_other_blocks():
    engine, _ = start(window_blocks=8)
    for seed in range(3):
        cached_tokens(engine, prompt_of(101, seed))
    engine.run([request(prompt_of(101), fetch_from="peer")])
    [load] = engine.scheduler.transfers.take_loads()
    assert ([group_of(key) for key in load.hashes], load.num_tokens) == ([1] * 4, 100)


def test_a_released_block_is_not_lent_before_its_step_has_written_it():
    engine, _ = start(ALL_WINDOWS, step_tokens=40, lookahead=2, kind=LateRunner)
    engine.add(request(prompt := prompt_of(100), 1))
    hashes, lent = block_hashes(Prompt(prompt), engine.card), []
    while engine.step() is not None:
        contents = engine.copier.read(hashes)
        lent.append(count := len(contents) // engine.block_bytes)
        assert contents == ledger_blocks(prompt, count)
        assert engine.copier.are_written(hashes) == [True] * count + [False] * (25 - count)
    assert lent == [0, 0, 10, 20, 25]


def test_a_load_waits_for_a_step_that_still_uses_the_blocks_which_its_window_has_released():
    source, _ = start(ALL_WINDOWS)
    engine, _ = start(ALL_WINDOWS, window_blocks=14, step_tokens=48, lookahead=2, kind=LateRunner)
    prompts = prompt_of(48), prompt_of(101, seed=1)
    run_one(source, request(prompts[1], 1))
    keys = block_hashes(Prompt(prompts[1]), engine.card)[-4:]
    engine.add(decoding := request(prompts[0], 9))
    engine.step()
    engine.add(fetching := request(prompts[1], 9, fetch_from="source"))
    deltas = engine.step()
    assert (engine.scheduler.occupancy().running, engine.scheduler.transfers.take_loads()) == (2, [])
    assert engine.copier.write(fetching.attempt, keys, source.copier.read(keys)) == 0
    deltas += engine.step()
    assert [load.hashes for load in engine.scheduler.transfers.take_loads()] == [keys]
    assert engine.copier.write(fetching.attempt, keys, source.copier.read(keys)) == 4
    engine.copier.end_fetch(fetching.attempt)
    streams = engine.run([])
    assert tokens_of(deltas + streams[decoding.attempt]) == continuation(prompts[0], 9)
    assert tokens_of(streams[fetching.attempt]) == continuation(prompts[1], 9)


def test_tiers_get_the_windows_at_the_ends_of_the_prompt_and_the_answer_and_a_peer_is_offered_none():
    engine, _ = start()
    engine.scheduler.transfers.is_in_tier = lambda _: False
    tokens = prompt_of(100) + tokens_of(run_one(engine, request(prompt_of(100), 61, offer_to="peer")))
    hashes, saves = block_hashes(Prompt(tokens), engine.card), engine.report([], []).saves
    assert {key for each in saves for key in each.hashes} == {*hashes, *keys_of(1, hashes[19:25] + hashes[34:40])}
    assert {key for each in saves if each.offer_to for key in each.hashes} == set(hashes[:24])

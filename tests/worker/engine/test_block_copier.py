"""Copies of KV that run beside the steps, against a runner that writes late, and with copies that hang or fail."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.worker.engine.ledger import BLOCK_SIZE, VOCAB_SIZE, LateRunner, continuation, ledger_blocks, ledger_engine
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.engine import block_copier
from tokenyard.worker.kv_cache.manager import KVCacheManager

PROMPT, OTHER = (random_prompt(6 * BLOCK_SIZE + 1, seed, VOCAB_SIZE) for seed in range(2))
BLOCKS = memoryview(ledger_blocks(PROMPT, 6))


def hashes_of(engine, tokens=PROMPT):
    return block_hashes(Prompt(tokens), engine.card)


def pinned(engine):
    return engine.scheduler.occupancy().blocks_pinned


@contextlib.contextmanager
def held(runner, method, call):
    """Starts `call` on a thread, and holds it inside the runner's `method` until the block ends. Yields its future."""
    entered, released, original = threading.Event(), threading.Event(), getattr(runner, method)
    setattr(runner, method, lambda *arguments: (entered.set(), released.wait(), original(*arguments))[-1])
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(call)
        try:
            assert entered.wait(60)
            yield future
        finally:
            released.set()


def lend_and_save_after_every_step():
    engine, _ = ledger_engine(step_tokens=2 * BLOCK_SIZE, lookahead=1, kind=LateRunner)
    engine.scheduler.transfers.is_in_tier = lambda _: False
    engine.add(request(PROMPT, 9))
    tokens, lent, saved = PROMPT + continuation(PROMPT, 9), set(), []
    while engine.step() is not None:
        contents = engine.copier.read(hashes_of(engine, tokens))
        lent.add(count := len(contents) // engine.block_bytes)
        assert contents == ledger_blocks(tokens, count), "A block was lent before it was written."
        for prefix in engine.report([], []).saves:
            assert engine.copier.read(prefix.hashes) == ledger_blocks(tokens, len(prefix.hashes))
            saved.append(len(prefix.hashes))
    return lent, saved


def test_only_written_blocks_are_lent_and_a_prefix_is_saved_as_soon_as_it_is_written():
    assert lend_and_save_after_every_step() == ({0, 2, 4, 6, 7, 8}, [2, 4, 6, 8])


def test_that_check_fails_if_a_planned_block_is_lent(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "_unwritten", lambda *_: [])
    with pytest.raises(AssertionError, match="lent before it was written"):
        lend_and_save_after_every_step()


def test_blocks_are_read_and_written_in_the_middle_of_a_step():
    engine, runner = ledger_engine()
    run_one(engine, request(OTHER, 1))
    engine.add(fetching := request(PROMPT, 3, fetch_from="peer"))
    engine.add(request([1], 1))
    reports = []
    with held(runner, "forward", lambda: engine.step(on_start=reports.append)):
        assert engine.copier.read(hashes_of(engine, OTHER)) == ledger_blocks(OTHER, 6)
        [load] = reports[0].loads
        assert engine.copier.write(load.attempt, load.hashes, BLOCKS) == 6
        engine.copier.end_fetch(load.attempt)
    deltas = engine.run([])[fetching.attempt]
    assert (tokens_of(deltas), deltas[0].prompt.cached_tokens) == (continuation(PROMPT, 3), 6 * BLOCK_SIZE)


def test_blocks_that_are_being_read_are_not_evicted():
    engine, runner = ledger_engine(blocks=8)
    run_one(engine, request(PROMPT, 1))
    with held(runner, "read_blocks", lambda: engine.copier.read(hashes_of(engine))) as reading:
        assert engine.run([waiting := request(OTHER, 2)]) == {} and pinned(engine) == 6
    assert reading.result() == BLOCKS and pinned(engine) == 0
    assert tokens_of(engine.run([])[waiting.attempt]) == continuation(OTHER, 2)


def test_a_read_that_outlasts_its_lease_holds_nothing_and_gives_nothing(monkeypatch):
    monkeypatch.setattr(block_copier, "LEASE_S", 0)
    engine, runner = ledger_engine(blocks=8)
    run_one(engine, request(PROMPT, 1))
    with held(runner, "read_blocks", lambda: engine.copier.read(hashes_of(engine))) as reading:
        assert tokens_of(run_one(engine, request(OTHER, 2))) == continuation(OTHER, 2) and pinned(engine) == 0
    assert reading.result() == b""


def test_a_destination_is_held_until_its_write_ends_though_its_request_is_cancelled(monkeypatch):
    monkeypatch.setattr(block_copier, "LEASE_S", 0)
    engine, runner = ledger_engine(blocks=8)
    engine.run([fetching := request(PROMPT, fetch_from="peer")])
    write = lambda: engine.copier.write(fetching.attempt, hashes_of(engine), BLOCKS)  # noqa: E731
    with held(runner, "write_blocks", write) as writing:
        engine.cancel(fetching.attempt)
        assert engine.run([waiting := request(OTHER, 2)]) == {} and pinned(engine) == 6
    assert (writing.result(), engine.scheduler.kv_cache.longest_hit(hashes_of(engine))) == (0, 0)
    assert tokens_of(engine.run([])[waiting.attempt]) == continuation(OTHER, 2)


def test_blocks_that_are_being_written_are_neither_lent_nor_computed():
    engine, runner = ledger_engine()
    engine.run([fetching := request(PROMPT, 2, fetch_from="peer")])
    write = lambda: engine.copier.write(fetching.attempt, hashes_of(engine), BLOCKS)  # noqa: E731
    ending = threading.Thread(target=engine.copier.end_fetch, args=[fetching.attempt])
    with held(runner, "write_blocks", write):
        ending.start()
        ending.join(0.05)
        assert (engine.copier.read(hashes_of(engine)), engine.step()) == (b"", None)
    ending.join()
    assert tokens_of(engine.run([])[fetching.attempt]) == continuation(PROMPT, 2) and runner.computed_tokens == 2


def test_a_read_leaves_the_order_of_eviction_alone():
    engine, _ = ledger_engine(blocks=8)
    run_one(engine, request(PROMPT, 1))
    for block_hash in hashes_of(engine):
        assert engine.copier.read([block_hash])
    run_one(engine, request(OTHER[: 4 * BLOCK_SIZE], 1))
    assert engine.scheduler.kv_cache.longest_hit(hashes_of(engine)) == 4


def test_every_step_of_a_prompt_but_its_last_is_offered():
    engine, _ = ledger_engine(step_tokens=2 * BLOCK_SIZE + 1, lookahead=1, kind=LateRunner)
    for prompt in PROMPT, OTHER[:5]:  # one at a time, since a short prompt would take part of a long one's steps
        engine.run([request(prompt, 1, offer_to="peer")])
    assert [(len(each.hashes), each.offer_to) for each in engine.report([], []).saves] == [(2, "peer"), (4, "peer")]


def test_blocks_that_come_early_wait_for_a_step_that_may_still_write_to_their_memory():
    engine, _ = ledger_engine(blocks=8, lookahead=1, kind=LateRunner)
    engine.add(leaving := request(OTHER[: 3 * BLOCK_SIZE - 1] * 2, 1))
    engine.step()
    engine.cancel(leaving.attempt)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(engine.copier.write_early, hashes_of(engine), BLOCKS)
        assert not wait([writing], timeout=0.05).done
        engine.run([])
    assert writing.result() == 6 and engine.scheduler.occupancy().blocks_in_use == 0
    deltas = run_one(engine, request(PROMPT, 2))
    assert (tokens_of(deltas), deltas[0].prompt.cached_tokens) == (continuation(PROMPT, 2), 6 * BLOCK_SIZE)


def test_blocks_that_come_early_give_way_to_their_requests_own_load():
    engine, runner = ledger_engine()
    with held(runner, "write_blocks", lambda: engine.copier.write_early(hashes_of(engine), BLOCKS)) as writing:
        engine.run([request(PROMPT, fetch_from="peer")])
    occupancy = engine.scheduler.occupancy()
    assert (writing.result(), occupancy.blocks_fetched, occupancy.blocks_cached, occupancy.blocks_in_use) == (
        0,
        0,
        0,
        7,
    )

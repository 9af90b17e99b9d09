"""Real workers fetch KV from one another, and from peers that fail them."""

import asyncio
import contextlib
import threading

import pytest
from msgspec.structs import replace

from tests.waiting import until
from tests.worker.checkpoints import make_checkpoint
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tests.worker.server.probe import ENDLESS, PROMPT, listening
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.generation import Cancel
from tokenyard.protocol.routing import Load
from tokenyard.protocol.sockets.listener import Listener
from tokenyard.protocol.transfer import Blocks, Fetch
from tokenyard.worker.kv_transfer import connector, transport
from tokenyard.worker.runner.model_runner import ModelRunner

pytestmark = pytest.mark.anyio


async def test_a_fetch_in_many_chunks_takes_what_the_peer_has_and_computes_the_rest(start, monkeypatch):
    monkeypatch.setattr(connector, "CHUNK_BYTES", 20_000)  # two blocks
    source, target = await asyncio.gather(start(), start())
    prompt = random_prompt(500)
    await source.generate(request(prompt[:340], 1))
    deltas = await target.generate(request(prompt, logprobs=2, fetch_from=source.info.blocks_address))
    assert deltas[0].prompt.cached_tokens == 21 * 16
    undisturbed = await source.generate(request(prompt, logprobs=2, cache_salt="fresh"))
    assert (tokens_of(deltas), logprobs_of(deltas)) == (tokens_of(undisturbed), logprobs_of(undisturbed))
    await asyncio.gather(source.emptied(), target.emptied())
    assert target.occupancy.blocks_fetched == 21
    assert target.all(Load)[-1].rates.fetch_tokens_per_s > 0


async def test_nothing_is_fetched_from_a_peer_with_other_weights(start, tmp_path):
    other = make_checkpoint(tmp_path, seed=1, max_position_embeddings=2 * ENDLESS)
    source, target = await asyncio.gather(start(other), start())
    await source.generate(request(PROMPT, 1))
    deltas = await target.generate(request(PROMPT, fetch_from=source.info.blocks_address))
    assert deltas[0].prompt.cached_tokens == 0


@pytest.mark.parametrize("peer", ["absent", "dying", "garbled", "frozen", "slow"])
async def test_a_failed_fetch_costs_a_recompute_and_nothing_else(start, monkeypatch, make_engine, long, peer):
    monkeypatch.setattr(transport, "SILENCE_S", 0.1 if peer == "frozen" else 1000)
    monkeypatch.setattr(connector, "MIN_TIMEOUT_S", 0.1 if peer == "slow" else 1000)

    def answer(asker, fetch):
        if peer == "dying":
            source.close()
        elif peer == "garbled":
            source.send(asker, Blocks(fetch.number, memoryview(b"not a whole block")))

    target = await start()
    with contextlib.closing(source := Listener(listening(), Fetch, answer)):
        address = source.address
        if peer == "absent":
            with listening() as bound:
                address = address_of(bound)
        deltas = await target.generate(generate := request(PROMPT, fetch_from=address))
    assert tokens_of(deltas) == tokens_of(run_one(make_engine(long), request(generate.prompt.tokens)))
    await target.emptied()
    assert target.all(Load)[-1].rates.unreachable == ([] if peer in ("garbled", "slow") else [address])


async def test_a_peer_is_reachable_while_its_chunks_keep_coming(monkeypatch):
    waits, wait = asyncio.Queue(), asyncio.wait

    async def wait_until_told(futures, timeout):
        """The timeout of the second read passes when the test says so."""
        await (waits.get() if futures == [fetch._replies.get(1)] else wait(futures))

    monkeypatch.setattr(transport.asyncio, "wait", wait_until_told)
    asked = []
    with (
        contextlib.closing(source := Listener(listening(), Fetch, lambda *question: asked.append(question))),
        contextlib.closing(fetch := transport.ZmqTransport(source.address)),
    ):
        first, second = (asyncio.create_task(fetch.read([])) for _ in range(2))
        await until(lambda: len(asked) == 2)
        source.send(asked[0][0], Blocks(0, memoryview(b"first")))
        assert await first == b"first"
        waits.put_nowait("a timeout in which another chunk came")
        await until(waits.empty)
        assert not second.done()
        waits.put_nowait("a timeout in which none came")
        with pytest.raises(ConnectionError):
            await second


async def test_cancelling_in_a_held_fetch_leaks_nothing_and_stalls_nobody(start, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 1000)
    monkeypatch.setattr(connector, "MIN_TIMEOUT_S", 1000)
    target, fetches = await start(kv_cache_memory_bytes=20 * 8192), []
    with contextlib.closing(source := Listener(listening(), Fetch, lambda _, fetch: fetches.append(fetch))):
        for count in range(1, 25):  # more often than the pool has blocks
            target.frontend.send(held := request(random_prompt(100, seed=count), fetch_from=source.address))
            await until(lambda: len(fetches) == count)  # noqa: B023
            assert len(await target.generate(request([1, 2, 3], 2))) == 2
            target.frontend.send(Cancel(held.attempt))
        await target.emptied()


async def test_a_lender_answers_in_the_middle_of_a_step(start, monkeypatch):
    source, target = await asyncio.gather(start(), start())
    await source.generate(request(PROMPT, 1))
    blocker, forward = request([1, 2, 3], 1), ModelRunner.forward
    entered, released = threading.Event(), threading.Event()

    def hang_on_the_blocker(runner, step):
        if any(new.request.attempt == blocker.attempt for new in step.new_requests):
            entered.set()
            released.wait()
        forward(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", hang_on_the_blocker)
    source.frontend.send(blocker)
    try:
        await until(entered.is_set)
        deltas = await target.generate(request(PROMPT, fetch_from=source.info.blocks_address))
    finally:
        released.set()
    assert deltas[0].prompt.cached_tokens == 96


@pytest.mark.parametrize("copy", ["read_blocks", "write_blocks"])
async def test_an_error_in_a_copy_costs_only_that_fetch(start, monkeypatch, caplog, copy):
    source, target = await asyncio.gather(start(), start())
    first, second = request(PROMPT), request(PROMPT, cache_salt="second")
    expected = [tokens_of(await source.generate(each)) for each in (first, second)]
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, copy, lambda *_: 1 / 0)
        failed = await target.generate(replace(first, fetch_from=source.info.blocks_address))
    fetched = await target.generate(replace(second, fetch_from=source.info.blocks_address))
    assert [tokens_of(failed), tokens_of(fetched)] == expected
    assert [each[0].prompt.cached_tokens for each in (failed, fetched)] == [0, 96]
    assert "A copy of KV has failed" in caplog.text
    await asyncio.gather(source.emptied(), target.emptied())


async def test_the_start_of_a_long_prompt_moves_while_the_rest_is_computed(start, monkeypatch):
    source, target = await asyncio.gather(start(max_num_batched_tokens=128), start())
    prompt, released, forward = random_prompt(300), threading.Event(), ModelRunner.forward

    def hang_on_the_last_part(runner, step):
        if step.chunks[0].start == 256:
            released.wait()
        forward(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", hang_on_the_last_part)
    source.frontend.send(prefill := request(prompt, 1, offer_to=target.info.blocks_address))
    try:
        await until(lambda: target.occupancy.blocks_fetched == 16)
    finally:
        released.set()
    assert (target.occupancy.running, target.occupancy.blocks_in_use) == (0, 0)
    first = tokens_of(await until(lambda: source.deltas(prefill)))
    rest = await target.generate(request(prompt, generated=first, logprobs=2, fetch_from=source.info.blocks_address))
    undisturbed = await source.generate(request(prompt, logprobs=2, cache_salt="fresh"))
    assert (first + tokens_of(rest), logprobs_of(rest)) == (tokens_of(undisturbed), logprobs_of(undisturbed)[1:])
    await target.emptied()
    assert target.occupancy.blocks_fetched == 18

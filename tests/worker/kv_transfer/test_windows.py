"""Real workers move a windowed sequence between peers and tiers, with only the window blocks that it needs."""

import asyncio

import pytest

from tests.waiting import until, wait_until
from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.requests import logprobs_of, random_prompt, request, tokens_of
from tests.worker.server.fleet import TOKENS, running_fleet
from tests.worker.server.probe import listening, tier_settings
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import Load
from tokenyard.worker.engine.perf_stats import PerfStats
from tokenyard.worker.kv_cache.prefixes import PrefixRules

pytestmark = pytest.mark.anyio

PROMPT = random_prompt(300)  # 18 whole blocks, of which a window of 20 tokens needs 2
SIZES = {"max_num_batched_tokens": 64, "max_model_len": 400}
FULL_BLOCKS = {"mistral": 0, "ministral": 18}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The groups of the second have one layer and two, so their blocks differ in size."""
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    return {
        name: make_checkpoint(tmp_path_factory.mktemp(name), name, max_position_embeddings=400, **fields)
        for name, fields in [("mistral", {}), ("ministral", layers)]
    }


async def answer(probe, prompt=PROMPT, **fields):
    deltas = await probe.generate(request(prompt, logprobs=3, **fields))
    return deltas[0].prompt and deltas[0].prompt.cached_tokens, tokens_of(deltas), logprobs_of(deltas)


@pytest.mark.parametrize("model", FULL_BLOCKS)
async def test_a_handover_moves_the_full_blocks_and_one_window(start, folders, model):
    source, target = await asyncio.gather(*(start(folders[model], **SIZES) for _ in range(2)))
    first = tokens_of(await source.generate(request(PROMPT, 1, offer_to=target.info.blocks_address)))
    await until(lambda: target.occupancy.blocks_fetched == min(FULL_BLOCKS[model], 16))
    _, tokens, logprobs = await answer(target, generated=first, fetch_from=source.info.blocks_address)
    _, *undisturbed = await answer(source, cache_salt="fresh")
    assert (first + tokens, logprobs) == (undisturbed[0], undisturbed[1][1:])
    await asyncio.gather(source.emptied(), target.emptied())
    assert target.occupancy.blocks_fetched == FULL_BLOCKS[model] + 2


@pytest.mark.parametrize("model", FULL_BLOCKS)
async def test_a_peer_that_has_only_the_start_of_a_prompt_gives_the_window_there(start, folders, model):
    source, target = await asyncio.gather(*(start(folders[model], **SIZES) for _ in range(2)))
    await source.generate(request(PROMPT[:200], 1))
    _, *computed = await answer(source, cache_salt="fresh")
    assert await answer(target, fetch_from=source.info.blocks_address) == (192, *computed)
    await target.emptied()
    assert target.occupancy.blocks_fetched == min(FULL_BLOCKS[model], 12) + 2


async def test_a_peer_that_is_gone_costs_a_recompute(start, folders):
    target = await start(folders["ministral"], **SIZES)
    with listening() as bound:
        address = address_of(bound)
    assert await answer(target, fetch_from=address) == await answer(target, cache_salt="fresh")
    await target.emptied()
    assert target.all(Load)[-1].rates.unreachable == [address]


@pytest.mark.parametrize(("model", "tier"), [("mistral", "host"), ("ministral", "host"), ("ministral", "disk")])
async def test_an_evicted_chat_goes_on_from_a_tier_here_and_on_a_peer(
    start, folders, tmp_path, monkeypatch, model, tier
):
    monkeypatch.setattr(PerfStats, "record", lambda *_: None)  # so that no tier is skipped as slow
    flags = tier_settings(tier, tmp_path)
    probe, peer = await asyncio.gather(
        start(folders[model], kv_cache_memory_bytes=300_000, **SIZES, **flags), start(folders[model], **SIZES)
    )
    card = probe.info.card
    hashes, prefixes = block_hashes(Prompt(PROMPT), card), PrefixRules(card.windows, card.block_size)

    def hit_in(place):
        return prefixes.longest_hit(hashes, probe.held_in(place).__contains__)

    async def evict(first_seed):
        for seed in range(first_seed, first_seed + 8):
            await probe.generate(request(random_prompt(100, seed), 1))
        await until(lambda: hit_in(None) == 0)

    await probe.generate(request(PROMPT, 1))
    await until(lambda: hit_in(tier) == 18)
    next_turn = PROMPT[:280] + random_prompt(30, seed=1)
    _, *computed = await answer(peer, next_turn, cache_salt="fresh")
    await evict(10)
    assert await answer(peer, next_turn, fetch_from=probe.info.blocks_address) == (272, *computed)
    assert await answer(probe, next_turn) == (272, *computed)
    await probe.emptied()


@pytest.mark.parametrize(("model", "full_blocks"), [("mistral", 0), ("ministral", 6)])
def test_a_stream_keeps_its_tokens_through_a_drain_and_then_a_kill(tmp_path, monkeypatch, model, full_blocks):
    folder, prompt = make_checkpoint(tmp_path, model, vocab_size=98), random_prompt(100, vocab_size=98)
    with running_fleet(folder, monkeypatch) as fleet:
        fleet.add("drained")
        stream = fleet.stream(prompt)
        fleet.add("killed")
        fleet.drain("drained")
        wait_until(lambda: fleet.status("killed")["blocks_fetched"] == full_blocks + 2)
        chunks = [next(stream) for _ in range(6)]  # the last is from the second worker
        fleet.add("last")
        fleet.kill("killed")
        fleet.go.set()
        text = "".join(chunk.choices[0].text for chunk in [*chunks, *stream])
        assert text == fleet.site.tokenizer.backend.decode(reference_greedy(reference_model(folder), prompt, TOKENS))

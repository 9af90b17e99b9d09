"""Real workers move a recurrent state, or latent blocks, between peers and tiers, and the bits stay the same."""

import asyncio

import pytest

from tests.waiting import until, wait_until
from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.kv_transfer.test_windows import PROMPT, SIZES, answer
from tests.worker.requests import random_prompt, request, tokens_of
from tests.worker.server.fleet import TOKENS, running_fleet
from tests.worker.server.probe import tier_settings
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.engine.perf_stats import PerfStats
from tokenyard.worker.kv_cache.prefixes import PrefixRules

pytestmark = pytest.mark.anyio

HYBRID, LATENT = "qwen3_5_text", "deepseek_v3"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: make_checkpoint(tmp_path_factory.mktemp(name), name, max_position_embeddings=400)
        for name in (HYBRID, LATENT)
    }


@pytest.mark.parametrize(("model", "moved", "shorter"), [(HYBRID, 16 + 1, 128), (LATENT, 18, 192)])
async def test_a_handover_and_a_fetch_of_a_shorter_prefix(start, folders, model, moved, shorter):
    source, target = await asyncio.gather(*(start(folders[model], **SIZES) for _ in range(2)))
    peer = source.info.blocks_address
    first = tokens_of(await source.generate(request(PROMPT, 1, offer_to=target.info.blocks_address)))
    await until(lambda: target.occupancy.blocks_fetched == 16)
    _, tokens, logprobs = await answer(target, generated=first, fetch_from=peer)
    _, *undisturbed = await answer(source, cache_salt="fresh")
    assert (first + tokens, logprobs) == (undisturbed[0], undisturbed[1][1:])
    await target.emptied()
    assert target.occupancy.blocks_fetched == moved

    await source.generate(request(PROMPT[:200], 1, cache_salt="shorter"))
    assert await answer(target, cache_salt="shorter", fetch_from=peer) == (shorter, *undisturbed)
    await asyncio.gather(source.emptied(), target.emptied())


async def test_the_prompts_snapshot_follows_a_stream_that_moves_late_in_its_answer(start, folders):
    source, target = await asyncio.gather(*(start(folders[HYBRID], **SIZES) for _ in range(2)))
    prompt = PROMPT[:100]
    first = tokens_of(await source.generate(request(prompt, 70)))
    await target.generate(request(prompt, 71, generated=first, fetch_from=source.info.blocks_address))
    await until(lambda: target.occupancy.blocks_fetched == 8 + 2)
    next_turn = prompt + random_prompt(30, seed=1)
    _, *computed = await answer(source, next_turn, cache_salt="fresh")
    assert await answer(target, next_turn) == (64, *computed)
    await asyncio.gather(source.emptied(), target.emptied())


@pytest.mark.parametrize(
    ("model", "tier", "hit"),
    [(HYBRID, "host", 256), (HYBRID, "disk", 256), pytest.param(LATENT, "disk", 272, marks=pytest.mark.slow)],
)
async def test_an_evicted_chat_goes_on_from_a_tier_here_and_on_a_peer(
    start, folders, tmp_path, monkeypatch, model, tier, hit
):
    monkeypatch.setattr(PerfStats, "record", lambda *_: None)  # so that no tier is skipped as slow
    flags = tier_settings(tier, tmp_path)
    probe, peer = await asyncio.gather(
        start(folders[model], kv_cache_memory_bytes=260_000, **SIZES, **flags), start(folders[model], **SIZES)
    )
    card = probe.info.card
    hashes, prefixes = block_hashes(Prompt(PROMPT), card), PrefixRules(card.windows, card.block_size, card.has_state)

    await probe.generate(request(PROMPT, 1))
    await until(lambda: prefixes.longest_hit(hashes, probe.held_in(tier).__contains__) * 16 >= hit)
    for seed in range(10, 20):
        await probe.generate(request(random_prompt(100, seed), 1))
    await until(lambda: probe.held_in(None).isdisjoint(prefixes.all_keys(hashes)))
    next_turn = PROMPT[:280] + random_prompt(30, seed=1)
    _, *computed = await answer(peer, next_turn, cache_salt="fresh")
    assert await answer(peer, next_turn, fetch_from=probe.info.blocks_address) == (hit, *computed)
    assert await answer(probe, next_turn) == (hit, *computed)
    await probe.emptied()


@pytest.mark.parametrize(("model", "moved"), [(HYBRID, 4 + 1), pytest.param(LATENT, 6, marks=pytest.mark.slow)])
def test_a_stream_keeps_its_tokens_through_a_drain_and_then_a_kill(tmp_path, monkeypatch, model, moved):
    folder, prompt = make_checkpoint(tmp_path, model, vocab_size=98), random_prompt(100, vocab_size=98)
    with running_fleet(folder, monkeypatch) as fleet:
        fleet.add("drained")
        stream = fleet.stream(prompt)
        fleet.add("killed")
        fleet.drain("drained")
        wait_until(lambda: fleet.status("killed")["blocks_fetched"] == moved)
        chunks = [next(stream) for _ in range(6)]  # the last is from the second worker
        fleet.add("last")
        fleet.kill("killed")
        fleet.go.set()
        text = "".join(chunk.choices[0].text for chunk in [*chunks, *stream])
        assert text == fleet.site.tokenizer.backend.decode(reference_greedy(reference_model(folder), prompt, TOKENS))

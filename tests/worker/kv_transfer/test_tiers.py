"""Real workers keep KV in host memory and on disk."""

import asyncio
import errno

import pytest
from msgspec.structs import replace

from tests.waiting import until
from tests.worker.checkpoints import DAMAGED, damage, make_checkpoint, make_encoder
from tests.worker.requests import logprobs_of, random_prompt, request, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import CacheEvents, Load
from tokenyard.worker.engine.failure import NOT_FINITE
from tokenyard.worker.engine.perf_stats import PerfStats
from tokenyard.worker.kv_transfer import connector
from tokenyard.worker.kv_transfer.disk_tier import DiskTier
from tokenyard.worker.kv_transfer.host_tier import HostTier
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.identity import tier_key

pytestmark = pytest.mark.anyio

PROMPT = random_prompt(300)  # 18 whole blocks
BLOCK_BYTES = {"torch": 8192, "simulated": 2 << 20}


def flags(tier, path, kind="torch"):
    """A pool that holds one prompt, and a tier that holds several."""
    size = 200 * BLOCK_BYTES[kind]
    own = {"kv_offloading_bytes": size} if tier == "host" else {"kv_disk_path": str(path), "kv_disk_bytes": size}
    return own | {"kind": kind, "kv_cache_memory_bytes": 20 * BLOCK_BYTES[kind]}


async def announced(probe, tier, prompt=PROMPT, change="stored"):
    wanted = set(block_hashes(Prompt(prompt), probe.info.card))

    def changed():
        return {block for each in probe.all(CacheEvents) if each.tier == tier for block in getattr(each, change)}

    await until(lambda: wanted <= changed())


async def answer(probe, **fields):
    deltas = await probe.generate(request(PROMPT, logprobs=3, **fields))
    return deltas[0].prompt.cached_tokens, tokens_of(deltas), logprobs_of(deltas)


async def evict(probe):
    await probe.generate(request(random_prompt(315, seed=1), 1))


@pytest.mark.parametrize("kind", BLOCK_BYTES)
@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_an_evicted_prefix_comes_back_from_a_tier_with_the_same_bits(start, tmp_path, tier, kind):
    probe = await start(**flags(tier, tmp_path, kind))
    _, *computed = await answer(probe)
    await announced(probe, tier)
    await evict(probe)
    assert await answer(probe) == (288, *computed)
    await until(lambda: probe.all(Load)[-1].rates.tier_tokens_per_s.get(tier))
    await probe.emptied()
    assert probe.occupancy.blocks_fetched == 0
    [use] = await until(lambda: [each for each in probe.all(Load)[-1].occupancy.tiers if each.blocks_loaded])
    assert (use.tier, use.blocks_loaded, use.used_bytes % BLOCK_BYTES[kind]) == (tier, 18, 0)
    assert 18 * BLOCK_BYTES[kind] <= use.used_bytes <= use.capacity_bytes


async def test_a_sibling_and_a_successor_load_what_a_worker_saved_and_compute_what_is_damaged(start, tmp_path):
    first, sibling = await asyncio.gather(*(start(**flags("disk", tmp_path)) for _ in range(2)))
    _, *computed = await answer(first)
    await announced(sibling, "disk")
    assert await answer(sibling) == (288, *computed)
    for probe in first, sibling:
        probe.worker.drain()
    await asyncio.gather(first.running, sibling.running)

    [victim] = tmp_path.rglob(block_hashes(Prompt(PROMPT), first.info.card)[10].hex())
    sound = victim.read_bytes()
    victim.write_bytes(sound[:100] + bytes(100) + sound[200:])
    assert await answer(await start(**flags("disk", tmp_path))) == (160, *computed)
    await until(lambda: victim.exists() and victim.read_bytes() == sound)


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_request_that_computes_nan_takes_its_prefix_out_of_the_tiers(start, tmp_path, tier):
    folder = make_checkpoint(tmp_path / "model", tie_word_embeddings=False)
    probe, prompt = await start(damage(folder, "model.embed_tokens.weight"), **flags(tier, tmp_path)), [*range(3, 70)]
    computed = tokens_of(await probe.generate(request(prompt, 1)))
    await announced(probe, tier, prompt)
    assert (await probe.generate(request([*prompt, DAMAGED], 1)))[-1].failure == NOT_FINITE
    await announced(probe, tier, prompt, change="removed")
    deltas = await probe.generate(request(prompt, 1))
    assert (deltas[0].prompt.cached_tokens, tokens_of(deltas)) == (0, computed)


async def test_a_peer_fetches_what_is_only_in_a_workers_tier(start, tmp_path):
    source, target = await asyncio.gather(start(**flags("host", tmp_path)), start())
    _, *computed = await answer(source)
    await announced(source, "host")
    await source.generate(request(random_prompt(150, seed=1), 1))  # which leaves the prefix's start in the pool
    assert await answer(target, fetch_from=source.info.blocks_address) == (288, *computed)


async def test_a_full_disk_costs_a_warning_and_host_memory_still_serves(start, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DiskTier, "write", full)
    probe = await start(**flags("host", tmp_path) | flags("disk", tmp_path))
    _, *computed = await answer(probe)
    await announced(probe, "host")
    await until(lambda: "No space left on device" in caplog.text)
    await evict(probe)
    assert await answer(probe) == (288, *computed)


async def test_a_tier_that_is_slower_than_a_recompute_is_skipped(start, tmp_path, monkeypatch):
    probe, reads = await start(**flags("host", tmp_path)), []
    _, *computed = await answer(probe)
    await announced(probe, "host")

    async def hang(*_):
        reads.append(1)
        await asyncio.Event().wait()

    monkeypatch.setattr(connector.KVConnector, "_read_tier", hang)
    monkeypatch.setattr(connector, "MIN_TIMEOUT_S", 0)
    monkeypatch.setattr(PerfStats, "record", lambda *_: None)  # so the rate that set the timeout is the one compared
    for _ in range(2):
        await evict(probe)
        assert await answer(probe) == (0, *computed)
    assert len(reads) == 1


async def test_an_error_in_a_tier_costs_a_recompute(start, tmp_path, monkeypatch):
    probe = await start(**flags("host", tmp_path))
    _, *computed = await answer(probe)
    await announced(probe, "host")
    await evict(probe)
    monkeypatch.setattr(HostTier, "read", lambda *_: 1 / 0)
    assert await answer(probe) == (0, *computed)


def test_a_disk_keeps_apart_what_peers_may_exchange():
    card, settings = ModelCard("identity", 16, 10, 10, numerics="cpu float32"), EngineSettings("folder")
    cards = card, replace(card, identity="other"), replace(card, numerics="other"), replace(card, fallbacks=("norm",))
    keys = [*(tier_key(each, settings) for each in cards), tier_key(card, replace(settings, tensor_parallel=2))]
    assert len(set(keys)) == 5
    assert tier_key(replace(card, max_model_len=5), replace(settings, folder="copy")) == keys[0]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kv_offloading_bytes": 1 << 58}, "--kv-offloading-size is .* of memory is free"),
        ({"kv_offloading_bytes": 100}, "--kv-offloading-size is .* too little to keep a block"),
        ({"kv_disk_path": ".", "kv_disk_bytes": 100}, "--kv-disk-size is .* too little to keep a block"),
        ({"kv_disk_path": "/dev/null/kv", "kv_disk_bytes": 1 << 20}, "/dev/null/kv cannot be used: .*Not a directory"),
        ({"kv_offloading_bytes": 1 << 20, "embeds": True}, "--kv-offloading-size keeps the blocks of a prefix cache"),
    ],
)
async def test_a_tier_that_cannot_work_is_refused_at_the_start(start, long, tmp_path, monkeypatch, settings, complaint):
    monkeypatch.chdir(tmp_path)
    folder = make_encoder(tmp_path) if settings.pop("embeds", False) else long
    probe = await start(folder, state="starting", **settings)
    with pytest.raises(SetupError, match=complaint):
        await probe.running

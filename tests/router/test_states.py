"""The router's picture of workers whose models have a recurrent state."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.router.messages import BLOCK_SIZE, CARD, blocks_of, hello, route
from tests.router.test_moving_kv import FAST_LINK, PROMPT, SLOW_LINK, busy, decoder, place, prefiller, router_with
from tokenyard.protocol.routing import Placement
from tokenyard.router.index import CacheGroups, TieredIndex
from tokenyard.worker.kv_cache.prefixes import PrefixRules, keys_of

HASHES = blocks_of(PROMPT)
_places = st.sets(st.integers(0, 39), max_size=6)


def hybrid(state_tokens=160):
    return replace(CARD, has_state=True, wire_bytes=(BLOCK_SIZE, state_tokens))


def with_snapshot(message, length):
    return replace(message, blocks=[*message.blocks, *keys_of(1, [HASHES[length - 1]])])


@given(
    st.sampled_from([(None,), (None, 40), (100, None, None)]),
    st.lists(st.tuples(st.integers(0, 40), _places, _places, _places), min_size=1, max_size=10),
)
def test_the_router_finds_the_snapshot_that_each_worker_would(windows, workers):
    index, hashes, groups = TieredIndex(), HASHES[:40], CacheGroups(windows, BLOCK_SIZE, state_tokens=1)
    prefixes, in_pools, in_either = PrefixRules(windows, BLOCK_SIZE, has_state=True), [], []
    for row, (length, gaps, *snapshots) in enumerate(workers):
        pool, host = ({prefixes.snapshot_key(hashes, place // 4 * 4 + 4) for place in each} for each in snapshots)
        for group, window in enumerate(windows):
            keys = keys_of(group, hashes)
            pool |= {keys[place] for place in range(length) if window is None or place not in gaps}
        index.update(row, None, list(pool), [])
        index.update(row, "host", list(host), [])
        in_pools.append(prefixes.longest_hit(hashes, pool.__contains__))
        in_either.append(prefixes.longest_hit(hashes, (pool | host).__contains__))
    assert index.match(hashes, len(workers), groups).tolist() == in_pools
    assert index.match_tiers(hashes, len(workers), groups)["host"].tolist() == in_either


def test_a_request_goes_to_the_longest_snapshot_and_not_to_the_most_blocks():
    blocks = with_snapshot(hello("blocks", PROMPT, card=hybrid()), 20)
    snapshot = with_snapshot(hello("snapshot", PROMPT[:2000], card=hybrid()), 120)
    assert place(blocks, snapshot, rates=SLOW_LINK).worker == "snapshot"


@pytest.mark.parametrize(("shared", "worker"), [(48, "idle"), (3000, "first")])
def test_a_prompt_in_a_queue_attracts_another_only_as_far_as_a_snapshot(shared, worker):
    router = router_with(hello("first", card=hybrid()), rates=SLOW_LINK)
    router.place(route(1, PROMPT[: shared + 1]), now_s=0)
    router.register(hello("idle", card=hybrid()), now_s=0)
    context = router._context_for(second := route(2, [*PROMPT[:shared], *[0] * 200]))
    assert context.expected_tokens.tolist() == [shared // 64 * 64, 0]
    assert router.place(second, now_s=0).worker == worker


@pytest.mark.parametrize(("state_tokens", "peer"), [(2400, "a"), (100_000, None)])
def test_a_fetch_must_pay_for_the_state_too(state_tokens, peer):
    card = hybrid(state_tokens)
    assert place(with_snapshot(busy("a", PROMPT, card=card), 248), hello("b", card=card)) == Placement(1, "b", peer)


@pytest.mark.parametrize(("state_tokens", "worker"), [(2400, "holder"), (20_000, "idle")])
def test_a_load_from_a_tier_must_pay_for_the_state_too(state_tokens, worker):
    card, saved = hybrid(state_tokens), {"disk": HASHES + keys_of(1, [HASHES[247]])}
    fleet = hello("idle", card=card), replace(hello("holder", card=card, queued_tokens=100), tier_blocks=saved)
    assert place(*fleet, rates=replace(SLOW_LINK, tier_tokens_per_s={"disk": 5000})) == Placement(1, worker)


@pytest.mark.parametrize(("state_tokens", "worker"), [(2400, "p"), (1_000_000, "d")])
def test_a_handover_must_pay_for_the_state_too(state_tokens, worker):
    card = hybrid(state_tokens)
    assert place(decoder(card=card, running=4), prefiller(card=card), rates=FAST_LINK).worker == worker


def test_a_stream_that_moves_is_expected_to_bring_its_last_snapshot():
    router = router_with(hello("a", card=hybrid(), state="draining"), hello("b", card=hybrid()))
    context = router._context_for(route(1, PROMPT[:1000], source="a", resuming=True))
    assert context.cached_tokens.tolist() == [960, 0]

"""The router's picture of workers whose models have windows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.router.messages import BLOCK_SIZE, CARD, blocks_of, hello
from tests.router.test_moving_kv import PROMPT, SLOW_LINK, place
from tokenyard.protocol.routing import Occupancy
from tokenyard.router.index import CacheGroups, TieredIndex
from tokenyard.worker.kv_cache.prefixes import PrefixRules, keys_of

HASHES = blocks_of(PROMPT)
_places = st.sets(st.integers(0, 39), max_size=6)


@given(
    st.lists(st.none() | st.integers(2, 200), min_size=1, max_size=3).map(tuple),
    st.lists(st.tuples(st.integers(0, 40), st.tuples(_places, _places, _places), _places), min_size=1, max_size=10),
)
def test_the_router_finds_the_hit_that_each_worker_would(windows, workers):
    index, hashes, groups = TieredIndex(), HASHES[:40], CacheGroups(windows, BLOCK_SIZE)
    prefixes, in_pools, in_either = PrefixRules(windows, BLOCK_SIZE), [], []
    for row, (length, gaps, saved) in enumerate(workers):
        pool, host = set(), set()
        for group, window in enumerate(windows):
            keys = keys_of(group, hashes)
            pool |= {keys[place] for place in range(length) if window is None or place not in gaps[group]}
            host |= {keys[place] for place in saved if window}
        index.update(row, None, list(pool), [])
        index.update(row, "host", list(host), [])
        in_pools.append(prefixes.longest_hit(hashes, pool.__contains__))
        in_either.append(prefixes.longest_hit(hashes, (pool | host).__contains__))
    assert index.match(hashes, len(workers), groups).tolist() == in_pools
    assert index.match_tiers(hashes, len(workers), groups)["host"].tolist() == in_either


def test_a_request_goes_where_the_window_is_held_too():
    card = replace(CARD, windows=(None, 64))
    without = hello("without", PROMPT, card=card)
    holder = replace(hello("holder", card=card, queued_tokens=100), blocks=HASHES + keys_of(1, HASHES[-4:]))
    assert place(without, holder, rates=SLOW_LINK).worker == "holder"


@pytest.mark.parametrize(("windows", "worker"), [((64,), "b"), ((None, 64), "a"), ((4096,), "a")])
def test_a_drained_stream_needs_room_only_for_what_it_will_hold(windows, worker):
    card = replace(CARD, windows=windows)
    small = replace(hello("b", card=card), occupancy=Occupancy(blocks_total=20))
    fleet = hello("a", card=card, state="draining"), small
    assert place(*fleet, source="a", resuming=True, may_stay=True).worker == worker

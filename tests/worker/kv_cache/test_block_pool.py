from hypothesis import given
from hypothesis import strategies as st

from tokenyard.worker.kv_cache.block_pool import BlockPool


@given(st.randoms(use_true_random=True))
def test_a_held_block_is_never_given_away_and_a_hash_always_finds_its_own_contents(rng):
    pool, contents, holdings = BlockPool(total=12), {}, []
    for _ in range(100):
        held = {block for blocks in holdings for block in blocks}
        assert (pool.in_use, pool.available) == (len(held), pool.total - len(held))
        if holdings and rng.random() < 0.45:
            pool.free(holdings.pop(rng.randrange(len(holdings))))
            continue
        chain = rng.randrange(4)
        hashes = [bytes([chain, depth]) for depth in range(rng.randint(1, 6))]
        reused = pool.match(hashes)
        assert [contents[block] for block in reused] == hashes[: len(reused)]
        fits = pool.can_allocate(len(hashes) - len(reused), reused)
        assert fits == (len(held.union(reused)) + len(hashes) - len(reused) <= pool.total)
        if fits:
            blocks = pool.allocate(len(hashes) - len(reused), reused)
            assert held.isdisjoint(blocks[len(reused) :]) and len(set(blocks)) == len(hashes)
            contents.update(zip(blocks, hashes, strict=True))
            for block, block_hash in zip(blocks, hashes, strict=True):
                pool.cache_block(block, block_hash)
            holdings.append(blocks)


def cache(pool, hashes):
    blocks = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    pool.free(blocks)


def test_eviction_takes_the_end_of_the_least_recently_used_chain():
    pool = BlockPool(total=4)
    cache(pool, [b"a1", b"a2"])
    cache(pool, [b"b1", b"b2"])
    pool.free(pool.allocate(0, pool.match([b"a1", b"a2"])))
    pool.take_changes()
    pool.allocate(1)
    assert pool.take_changes() == ([], [b"b2"])


def test_a_block_stored_and_evicted_between_two_looks_is_never_announced():
    pool = BlockPool(total=1)
    cache(pool, [b"brief"])
    cache(pool, [b"kept"])
    assert pool.take_changes() == ([b"kept"], [])

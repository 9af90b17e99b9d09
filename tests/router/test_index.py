from itertools import takewhile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tokenyard.router.index import STRIDE, CacheIndex, TieredIndex

ROWS = 17
rows = st.sampled_from([0, 1, 7, 8, 16])
# A prompt is a path of turns. A block is named by the whole path up to it, as its hash would be.
paths = st.lists(st.sampled_from([b"a", b"b", b"a" * (STRIDE - 1), b"a" * STRIDE]), max_size=5).map(b"".join)


def blocks_of(path):
    return [path[: end + 1] for end in range(len(path))]


class IndexBesidePlainSets(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index, self.sets = CacheIndex(), {row: set() for row in range(ROWS)}

    @rule(row=rows, path=paths)
    def store(self, row, path):
        self.index.update(row, blocks_of(path), [])
        self.sets[row].update(blocks_of(path))

    @rule(row=rows, path=paths)
    def evict_a_block_and_all_that_follow_it(self, row, path):
        removed = {block for held in self.sets.values() for block in held if block.startswith(path)}
        self.index.update(row, [], list(removed))
        self.sets[row] -= removed

    @rule(row=rows)
    def forget(self, row):
        self.index.forget(row)
        self.sets[row].clear()

    @rule(path=paths)
    def match(self, path):
        prefixes = [list(takewhile(held.__contains__, blocks_of(path))) for held in self.sets.values()]
        assert self.index.match(blocks_of(path), ROWS).tolist() == list(map(len, prefixes))

    @invariant()
    def keeps_no_block_that_nobody_holds(self):
        assert len(self.index) == len(set().union(*self.sets.values()))


TestIndexAgreesWithPlainSets = IndexBesidePlainSets.TestCase
TestIndexAgreesWithPlainSets.settings = settings(derandomize=True, deadline=None)


def test_each_of_a_thousand_workers_is_matched_to_its_own_depth():
    index, blocks = CacheIndex(), blocks_of(b"a" * 512)
    depths = [row % 513 for row in range(1000)]
    for row, depth in enumerate(depths):
        index.update(row, blocks[:depth], [])
    assert index.match(blocks, 1000).tolist() == depths


def test_blocks_after_a_gap_of_a_stride_count_for_nothing():
    index, blocks = CacheIndex(), blocks_of(b"a" * 100)
    index.update(0, blocks, removed=blocks[21 : 21 + STRIDE])
    assert index.match(blocks, 1).tolist() == [21]


def test_a_prefix_goes_on_from_the_pool_through_each_tier():
    index, blocks = TieredIndex(), blocks_of(b"a" * 100)
    index.update(0, "disk", blocks[50:90], [])
    index.update(0, "host", blocks[20:50], [])
    index.update(0, None, blocks[:20], [])
    index.update(1, "host", blocks[20:], [])
    assert index.match(blocks, 2).tolist() == [20, 0]
    assert [(tier, each.tolist()) for tier, each in index.match_tiers(blocks, 2).items()] == [
        ("host", [50, 0]),
        ("disk", [90, 0]),
    ]
    index.forget(0)
    assert index.match_tiers(blocks, 2)["disk"].tolist() == [0, 0]

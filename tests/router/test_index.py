from itertools import takewhile

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tokenyard.router.index import BlockIndex

ROWS = 17
holders = st.sampled_from([0, 1, 7, 8, 16])
block_lists = st.lists(st.sampled_from([bytes([n]) for n in range(6)]), max_size=8)


class IndexBesidePlainSets(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index, self.sets = BlockIndex(), {}

    @rule(holder=holders, added=block_lists, removed=block_lists)
    def change(self, holder, added, removed):
        self.index.add(holder, added)
        self.index.remove(holder, removed)
        self.sets[holder] = self.sets.get(holder, set()).union(added).difference(removed)

    @rule(holder=holders)
    def forget(self, holder):
        self.index.forget(holder)
        self.sets.pop(holder, None)

    @rule(blocks=block_lists)
    def match(self, blocks):
        prefixes = [list(takewhile(self.sets.get(row, ()).__contains__, blocks)) for row in range(ROWS)]
        assert self.index.match(blocks, ROWS).tolist() == list(map(len, prefixes))

    @invariant()
    def keeps_no_block_that_nobody_holds(self):
        assert len(self.index) == len(set().union(*self.sets.values()))


TestIndexAgreesWithPlainSets = IndexBesidePlainSets.TestCase


def test_each_of_a_thousand_holders_is_matched_to_its_own_depth():
    index, blocks = BlockIndex(), [n.to_bytes(2) for n in range(100)]
    depths = {holder: holder % 100 + 1 for holder in range(1000)}
    for holder, depth in depths.items():
        index.add(holder, blocks[:depth])
    assert index.match(blocks, 1000).tolist() == list(depths.values())

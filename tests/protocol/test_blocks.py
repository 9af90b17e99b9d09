from tokenyard.protocol.blocks import hash_blocks, root_hash

ROOT = root_hash("model", "")


def test_only_whole_blocks_are_hashed():
    assert [len(hash_blocks(ROOT, range(n), 4)) for n in (0, 3, 4, 7, 8)] == [0, 0, 1, 1, 2]


def test_a_hash_covers_everything_before_its_block():
    one, other = hash_blocks(ROOT, [1, 2, 3, 4, 5, 6], 2), hash_blocks(ROOT, [1, 2, 3, 0, 5, 6], 2)
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, False, False]


def test_a_chain_can_be_continued_from_any_block():
    whole = hash_blocks(ROOT, range(12), 4)
    assert hash_blocks(whole[0], range(4, 12), 4) == whole[1:]


def test_models_and_salts_never_share_a_root():
    assert len({root_hash("a", ""), root_hash("", "a"), root_hash("a", "b"), root_hash("ab", "")}) == 4

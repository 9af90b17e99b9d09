from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.prompt import Prompt, block_hashes


def hashes(tokens, block_size=4, identity="model", salt="", **others):
    return block_hashes(Prompt(list(tokens), salt), ModelCard(identity, block_size, 100, 100), **others)


def test_only_whole_blocks_are_hashed():
    assert [len(hashes(range(n))) for n in (0, 3, 4, 7, 8)] == [0, 0, 1, 1, 2]


def test_a_hash_covers_everything_before_its_block():
    one, other = hashes([1, 2, 3, 4, 5, 6], 2), hashes([1, 2, 3, 0, 5, 6], 2)
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, False, False]


def test_a_chain_can_be_continued_from_any_block_wherever_the_prompt_ends():
    whole = hashes(range(12))
    for end in range(13):
        for known in range(4):
            assert hashes(range(end), generated=range(end, 12), known=whole[:known]) == whole[known:]


def test_models_and_salts_never_share_a_block():
    pairs = [("a", ""), ("", "a"), ("a", "b"), ("ab", "")]
    assert len({hashes(range(4), identity=identity, salt=salt)[0] for identity, salt in pairs}) == 4

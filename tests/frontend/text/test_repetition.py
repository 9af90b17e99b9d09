import random

import pytest

from tokenyard.frontend.text.repetition import RepetitionDetector, RepetitionLimits


@pytest.mark.parametrize(("largest", "smallest", "count"), [(1, 0, 2), (4, 0, 3), (5, 3, 2), (2, 2, 4)])
def test_a_loop_is_found_exactly_where_the_tokens_end_with_copies_of_a_pattern(largest, smallest, count):
    tokens = random.Random(0).choices(range(2), k=2000)
    detector = RepetitionDetector(RepetitionLimits(largest, smallest, count))
    sizes = range(smallest or 1, largest + 1)
    expected = [
        any(
            size * count <= end and tokens[end - size * count : end] == tokens[end - size : end] * count
            for size in sizes
        )
        for end in range(1, len(tokens) + 1)
    ]
    assert list(map(detector.push, tokens)) == expected
    assert set(expected) == {False, True}

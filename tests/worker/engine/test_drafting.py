from itertools import islice

import pytest

from tests.worker.requests import random_prompt
from tokenyard.worker.engine.drafting import DraftToken, NgramProposer, allot

TEXT = list(range(100, 140))


def guessed(drafter, count):
    return [guess.token for guess in islice(drafter.guesses(), count)]


def offer(*chances):
    return iter([DraftToken(token, chance) for token, chance in enumerate(chances)])


@pytest.mark.parametrize("tokens", [[1], [1, 1], TEXT, [*TEXT, 100]])
def test_nothing_is_guessed_until_a_pair_of_tokens_recurs(tokens):
    assert guessed(NgramProposer(tokens), 3) == []


def test_a_copy_is_followed_and_taken_up_again_after_a_change():
    drafter = NgramProposer(tokens := TEXT + TEXT[:2])
    assert guessed(drafter, 3) == TEXT[2:5]
    tokens += [*TEXT[2:10], 7]
    assert guessed(drafter, 3) == []
    tokens += TEXT[11:13]
    assert guessed(drafter, 3) == TEXT[13:16]


def test_a_long_match_is_not_left_for_a_later_occurrence_of_its_last_pair():
    drafter = NgramProposer(tokens := [*TEXT, *TEXT[8:10], 7, *TEXT[:2]])
    tokens += TEXT[2:10]
    assert guessed(drafter, 2) == TEXT[10:12]


def test_a_loop_is_guessed_past_the_end_of_the_tokens():
    assert guessed(NgramProposer([1, 2, 3, 1, 2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_guesses_that_keep_missing_lose_their_rows_and_hits_win_them_back():
    tokens = random_prompt(50, vocab_size=50)
    drafter, rows = NgramProposer(tokens), []
    for token in random_prompt(2000, seed=1, vocab_size=50) + tokens[:40]:
        tokens.append(token)
        rows.append(len(allot({0: drafter.guesses()}, 8).get(0, [])))
    assert sum(rows[:2000]) < 2000 / 20
    assert rows[-1] == 7


def test_rows_go_to_the_likeliest_guesses_of_any_sequence():
    assert allot({"a": offer(0.9, 0.85, 0.8), "b": offer(0.95, 0.7), "c": offer()}, 6) == {"a": [0, 1], "b": [0]}


def test_a_guess_has_to_be_likelier_the_fuller_the_step():
    assert allot({0: offer(0.4)}, 8) == {0: [0]}
    assert allot({key: offer(0.4) for key in range(6)}, 8) == {}

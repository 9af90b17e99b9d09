from itertools import islice

import pytest

from tests.worker.requests import random_prompt
from tokenyard.worker.engine.drafting import select_drafts
from tokenyard.worker.engine.step import DraftToken
from tokenyard.worker.runner.ngram import NgramIndex

TEXT = list(range(100, 140))


def drafted(index, count):
    return [draft.token for draft in islice(index.drafts(), count)]


def proposal(*accept_probs):
    return [DraftToken(token, accept_prob) for token, accept_prob in enumerate(accept_probs)]


@pytest.mark.parametrize("tokens", [[1], [1, 1], TEXT, [*TEXT, 100]])
def test_nothing_is_drafted_until_a_pair_of_tokens_recurs(tokens):
    assert drafted(NgramIndex(tokens), 3) == []


def test_a_copy_is_followed_and_taken_up_again_after_a_change():
    index = NgramIndex(tokens := TEXT + TEXT[:2])
    assert drafted(index, 3) == TEXT[2:5]
    tokens += [*TEXT[2:10], 7]
    assert drafted(index, 3) == []
    tokens += TEXT[11:13]
    assert drafted(index, 3) == TEXT[13:16]


def test_a_long_match_is_not_left_for_a_later_occurrence_of_its_last_pair():
    index = NgramIndex(tokens := [*TEXT, *TEXT[8:10], 7, *TEXT[:2]])
    tokens += TEXT[2:10]
    assert drafted(index, 2) == TEXT[10:12]


def test_a_loop_is_drafted_past_the_end_of_the_tokens():
    assert drafted(NgramIndex([1, 2, 3, 1, 2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_drafts_that_keep_missing_lose_their_rows_and_hits_win_them_back():
    tokens = random_prompt(50, vocab_size=50)
    index, rows = NgramIndex(tokens), []
    for token in random_prompt(2000, seed=1, vocab_size=50) + tokens[:40]:
        tokens.append(token)
        rows.append(len(select_drafts({0: list(islice(index.drafts(), 7))}, 8).get(0, [])))
    assert sum(rows[:2000]) < 2000 / 20
    assert rows[-1] == 7


def test_rows_go_to_the_likeliest_drafts_of_any_sequence():
    assert select_drafts({"a": proposal(0.9, 0.85, 0.8), "b": proposal(0.95, 0.7), "c": proposal()}, 6) == {
        "a": proposal(0.9, 0.85),
        "b": proposal(0.95),
    }


def test_a_draft_has_to_be_likelier_the_fuller_the_step():
    assert select_drafts({0: proposal(0.4)}, 8) == {0: proposal(0.4)}
    assert select_drafts({key: proposal(0.4) for key in range(6)}, 8) == {}

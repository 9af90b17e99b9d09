import json

from hypothesis import given
from hypothesis import strategies as st

from tokenyard.frontend.serving.json_pieces import PIECE_ITEMS, LazyItems, concatenated, lazy_list, pieces

VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text("a\0,]", max_size=3),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text("k\0", max_size=2), inner, max_size=3),
)


def lazily(value, cut):
    """The same value, with each list in two runs of small pieces."""
    if isinstance(value, list):
        runs = [LazyItems(part, lambda item: lazily(item, cut), piece_items=2) for part in (value[:cut], value[cut:])]
        return concatenated(*runs)
    return {key: lazily(item, cut) for key, item in value.items()} if isinstance(value, dict) else value


@given(VALUES, st.integers(0, 4))
def test_the_pieces_are_the_json_of_the_plain_value(value, cut):
    assert json.loads(b"".join(pieces(lazily(value, cut)))) == value


def test_items_are_made_only_as_their_piece_is_asked_for():
    made = []
    encoded = iter(pieces({"numbers": lazy_list(range(10**9), made.append)}))
    assert (next(encoded), made) == (b'{"numbers":', [])
    next(encoded)
    assert len(made) == PIECE_ITEMS


def test_a_shared_run_is_made_once():
    made = []
    run = LazyItems(range(200), lambda number: made.append(number) or number, shared=True)
    assert json.loads(b"".join(pieces([concatenated(run)] * 3))) == [list(range(200))] * 3
    assert len(made) == 200

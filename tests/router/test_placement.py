from collections import Counter
from itertools import count

import pytest

from tests.router.messages import BLOCK_SIZE, hello, load, route
from tokenyard.router.core import Router
from tokenyard.router.demand import WINDOW
from tokenyard.router.policy import Decision

_numbers = count(1)


def fresh(tokens):
    """A prompt that shares nothing with any other."""
    return [next(_numbers)] * tokens


def router_with(*hellos, **options):
    router = Router(**options)
    for each in hellos:
        router.register(each, now_s=0)
    return router


def place(router, prompt, **options):
    return router.place(route(next(_numbers), prompt, **options), now_s=0).worker


def place_and_finish(router, prompt):
    placement = router.place(route(next(_numbers), prompt), now_s=0)
    router.update(load(placement.worker, arrived=[placement.attempt]), now_s=0)
    return placement.worker


def test_only_a_ready_worker_of_the_model_that_is_not_avoided_is_chosen():
    unfit = [hello("a", state="starting"), hello("b", state="draining"), hello("c", model="other"), hello("d")]
    assert place(router_with(*unfit), fresh(10), avoid=["d"]) is None
    assert place(router_with(*unfit, hello("e", running=99)), fresh(10), avoid=["d"]) == "e"


@pytest.mark.parametrize("send", [place, place_and_finish], ids=["together", "one after another"])
@pytest.mark.parametrize("tokens", [5, 2000])
def test_unrelated_requests_spread_evenly(send, tokens):
    router = router_with(*map(hello, "abc"))
    assert Counter(send(router, fresh(tokens)) for _ in range(12)) == {"a": 4, "b": 4, "c": 4}


@pytest.mark.parametrize("blocks", [1, 2, 100])
def test_a_repeated_prefix_goes_to_the_idle_worker_that_has_it(blocks):
    prefix = fresh(blocks * BLOCK_SIZE)
    router = router_with(hello("a"), hello("b", prefix), hello("c"))
    assert {place_and_finish(router, prefix + fresh(5)) for _ in range(4)} == {"b"}


def test_the_longest_cached_prefix_wins():
    prompt = fresh(1024)
    assert place(router_with(hello("a", prompt[:256]), hello("b", prompt[:512]), hello("c")), prompt) == "b"


def test_a_long_prefix_is_worth_sharing_a_worker_but_not_a_long_queue():
    prompt = fresh(2048)
    assert place(router_with(hello("a"), hello("b", prompt, running=2)), prompt) == "b"
    assert place(router_with(hello("a"), hello("b", prompt, running=2, queued_tokens=4096)), prompt) == "a"


def test_bursts_stay_together_by_prefix_before_any_worker_has_reported_them():
    router = router_with(*map(hello, "abcd"))
    first, second = fresh(2048), fresh(2048)
    workers = [place(router, prefix + fresh(32)) for prefix in [first, second] * 4]
    assert workers == ["a", "b"] * 4


def test_chats_that_share_only_a_short_system_prompt_spread():
    system = fresh(2 * BLOCK_SIZE)
    router = router_with(hello("a", system), hello("b"))
    assert Counter(place(router, system + fresh(12)) for _ in range(8)) == {"a": 4, "b": 4}


def test_a_hot_prefix_does_not_pile_onto_one_worker():
    prefix = fresh(2048)
    router = router_with(hello("a", prefix), *map(hello, "bcd"))
    # The others have yet to compute the prefix, which is worth 2048 / FLOOR_TOKENS requests.
    assert Counter(place(router, prefix) for _ in range(64)) == {"a": 22, "b": 14, "c": 14, "d": 14}


def test_a_long_prefix_is_copied_once_it_gets_more_than_its_holders_share():
    prefix = fresh(16_000)
    router = router_with(hello("a", prefix), hello("b"))
    assert [place(router, prefix) for _ in range(WINDOW + 1)] == ["a"] * WINDOW + ["b"]


def test_prefixes_that_each_get_a_fair_share_stay_where_they_are():
    first, second = fresh(16_000), fresh(16_000)
    router = router_with(hello("a", first, running=9), hello("b", second))
    assert [place(router, prefix) for prefix in [first, second] * 20] == ["a", "b"] * 20


def test_even_a_hot_prefix_goes_to_its_holder_while_that_is_idle():
    prefix = fresh(2048)
    router = router_with(hello("a"), hello("b", prefix))
    assert {place_and_finish(router, prefix + fresh(5)) for _ in range(4 * WINDOW)} == {"b"}


def test_each_choice_counts_as_a_request():
    router = router_with(hello("a"), hello("b"))
    assert place(router, fresh(5), choices=3) == "a"
    assert [place(router, fresh(5)) for _ in range(3)] == ["b"] * 3


def test_a_worker_without_room_is_passed_over_unless_none_has_any():
    full, busy = hello("full", running=1, blocks_in_use=9_999), hello("busy", running=50)
    assert place(router_with(full, busy), fresh(100)) == "busy"
    assert place(router_with(hello("fuller", running=9, blocks_in_use=10_000), full), fresh(100)) == "full"


def test_another_policy_can_be_put_in():
    router = router_with(hello("a"), hello("b"), policy=lambda context: Decision(1, context.route.tokens))
    assert [place(router, fresh(5)) for _ in range(3)] == ["b"] * 3

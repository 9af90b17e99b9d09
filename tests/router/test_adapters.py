"""Where requests with adapters go."""

from collections import Counter

from msgspec.structs import replace

from tests.router.messages import CARD, hello, load
from tests.router.test_placement import fresh, place, router_with
from tokenyard.protocol.adapter import LoraSupport


def worker(name, *adapters, in_use=0, slots=2, max_rank=16, **figures):
    card = replace(CARD, lora=LoraSupport(slots, max_rank), max_num_seqs=64)
    return hello(name, card=card, adapters=adapters, adapter_slots_in_use=in_use, **figures)


def place_adapter(router, adapter, rank=8, **options):
    return place(router, fresh(10), adapter=adapter, adapter_rank=rank, **options)


def test_a_request_goes_to_the_worker_that_has_its_adapter_until_that_is_twice_as_busy():
    assert place_adapter(router_with(worker("a", running=3), worker("b", "sql", running=7)), "sql") == "b"
    assert place_adapter(router_with(worker("a", running=3), worker("b", "sql", running=8)), "sql") == "a"


def test_a_burst_of_new_adapters_is_spread_and_each_keeps_to_one_worker():
    router = router_with(*(worker(name, running=4) for name in "abcd"))
    homes = {(adapter, place_adapter(router, adapter)) for _ in range(3) for adapter in "12345678"}
    assert Counter(home for _, home in homes) == dict.fromkeys("abcd", 2)


def test_a_worker_whose_slots_are_all_in_use_is_the_last_resort():
    crowded = worker("a", "x", "y", in_use=2, running=2)
    assert place_adapter(router_with(crowded, worker("b", "x", "y", in_use=1, running=30)), "sql") == "b"
    assert place_adapter(router_with(crowded), "sql") == "a"
    assert place_adapter(router_with(crowded), "sql", source="old", resuming=True, may_stay=True) == "old"


def test_an_evicted_adapter_attracts_nothing():
    router = router_with(worker("a", "sql", running=1), worker("b"))
    router.update(load("a", running=1, adapters=("other",)), now_s=0)
    assert place_adapter(router, "sql") == "b"


def test_only_a_worker_that_can_run_the_adapter_gets_it():
    unfit = hello("plain"), worker("small", max_rank=8)
    assert place_adapter(router_with(*unfit), "sql", rank=16) is None
    assert place_adapter(router_with(*unfit, worker("large", running=50)), "sql", rank=16) == "large"

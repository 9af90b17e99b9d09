import pytest

from tests.router.messages import blocks_of, hello, load, route
from tokenyard.protocol.routing import HEARTBEAT_S, SILENCE_S, CacheEvents, Placement, Rates, Resync
from tokenyard.router.core import Router
from tokenyard.router.policy import least_delay

PROMPT = range(64)
BLOCKS = blocks_of(PROMPT)


class WatchedRouter(Router):
    """A router that records what its policy sees. Its worker "a" has the whole prompt cached as of event 3."""

    def __init__(self):
        super().__init__(policy=self._watch)
        self.register(hello("a", PROMPT, event_number=3), now_s=0)

    def cached_tokens(self):
        """How much of the prompt the worker is credited with."""
        self.place(route(1, PROMPT), now_s=0)
        return self._seen

    def _watch(self, context):
        (self._seen,) = context.cached_tokens
        return least_delay(context)


@pytest.fixture
def router():
    return WatchedRouter()


def test_events_in_order_keep_the_index_up_to_date(router):
    assert router.update(CacheEvents("a", 4, stored=[], removed=BLOCKS[1:]), now_s=0) is None
    assert router.update(CacheEvents("a", 5, stored=BLOCKS[1:2], removed=[]), now_s=0) is None
    assert router.update(load("a", event_number=5), now_s=0) is None
    assert router.cached_tokens() == 32


def test_a_hello_replaces_all_that_was_known_of_a_cache(router):
    router.register(hello("a", PROMPT[:16]), now_s=0)
    assert router.cached_tokens() == 16


@pytest.mark.parametrize(
    "message",
    [CacheEvents("a", 5, [], []), load("a", event_number=4), load("a"), CacheEvents("new", 1, BLOCKS, []), load("new")],
    ids=["skipped event", "lost last event", "restarted count", "stranger's events", "stranger's load"],
)
def test_a_message_out_of_sequence_gets_a_resync_once_a_heartbeat(router, message):
    replies = [router.update(message, now_s) for now_s in (0, 0, HEARTBEAT_S / 2, HEARTBEAT_S, HEARTBEAT_S)]
    assert replies == [Resync(), None, None, Resync(), None]
    assert [member.worker.id for member in router.members()] == ["a"]


def test_a_snapshot_closes_a_gap(router):
    router.update(CacheEvents("a", 9, [], []), now_s=0)
    router.register(hello("a", PROMPT, event_number=9), now_s=0)
    assert router.update(CacheEvents("a", 10, stored=[], removed=BLOCKS[3:]), now_s=2 * HEARTBEAT_S) is None
    assert router.cached_tokens() == 48


def test_a_worker_out_of_sequence_still_lives_and_reports_its_load(router):
    router.update(load("a", event_number=9, running=7), now_s=SILENCE_S - 1)
    assert router.expire(SILENCE_S) == []
    assert router.members()[0].occupancy.running == 7


def test_a_silent_worker_is_forgotten_until_it_says_hello_again(router):
    assert router.expire(SILENCE_S - 0.1) == []
    assert [worker.id for worker in router.expire(SILENCE_S)] == ["a"]
    assert router.members() == []
    assert router.place(route(2, PROMPT), SILENCE_S).worker is None
    assert router.update(load("a", event_number=3), SILENCE_S) == Resync()
    router.register(hello("a"), SILENCE_S)
    assert router.cached_tokens() == 0


def test_a_dead_worker_is_not_chosen_or_fetched_from_for_its_cache():
    router = Router()
    for each in hello("a", PROMPT), hello("b"):
        router.register(each, now_s=0)
    router.update(load("b", rates=Rates(prefill_tokens_per_s=100)), now_s=1)
    assert router.place(route(1, PROMPT, avoid=["a"], source="a"), now_s=1) == Placement(1, "b")
    assert [worker.id for worker in router.expire(SILENCE_S)] == ["a"]
    assert router.place(route(2, PROMPT, source="a"), SILENCE_S) == Placement(2, "b")


def test_a_restarted_worker_is_credited_with_no_cache_and_no_reservations():
    router = Router()
    for each in hello("a", PROMPT), hello("b", PROMPT[:16]):
        router.register(each, now_s=0)
    assert router.place(route(1, PROMPT), now_s=0).worker == "a"
    router.register(hello("a", pid=2), now_s=0)
    assert router.place(route(2, PROMPT), now_s=0).worker == "b"
    assert router.place(route(3, range(1000, 1064)), now_s=0).worker == "a"


def test_a_newcomer_inherits_nothing_from_the_worker_whose_row_it_takes(router):
    router.expire(SILENCE_S)
    router.register(hello("new"), SILENCE_S)
    assert router.cached_tokens() == 0


def test_a_restarted_router_gets_back_every_worker_and_finds_the_warm_one():
    router = Router()
    for worker in "abc":
        assert router.update(load(worker, event_number=7), now_s=0) == Resync()
        router.register(hello(worker, PROMPT if worker == "b" else (), event_number=7), now_s=0)
    assert [member.worker.id for member in router.members()] == ["a", "b", "c"]
    assert router.place(route(1, PROMPT), now_s=0).worker == "b"


def test_the_fleet_has_a_new_version_only_when_membership_or_state_changes(router):
    version = router.fleet_version
    router.register(hello("a", running=1), now_s=0)
    router.update(load("a", running=2), now_s=0)
    router.expire(now_s=1)
    assert router.fleet_version == version
    router.register(hello("a", state="draining"), now_s=1)
    assert router.fleet_version > version

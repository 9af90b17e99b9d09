"""The dispatcher's response to each kind of fault, drain and remote prefill, one at a time."""

import pytest

from tests.frontend.fleet.world import CARD, PROMPT, World, lose_once, under_way
from tests.frontend.scripted import EOS, WORDS
from tokenyard.frontend.core.errors import Unavailable, WorkerFailed
from tokenyard.frontend.fleet.placer import WORKER_TIMEOUT_S
from tokenyard.protocol.generation import STUCK_S, Accepted, Cancel, Delta, Deltas, FinishReason, Generate
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import HEARTBEAT_S, SILENCE_S, Fleet, Placement


@pytest.fixture
def world():
    return World()


def test_siblings_are_routed_as_one_and_only_the_first_generate_can_be_refused(world):
    worker = world.add("a")
    submission = world.submit(prompts=2, n=3)
    world.run_until(lambda: submission.whole)
    blocks = {CARD.kv_key: block_hashes(Prompt(PROMPT), CARD)}
    assert [(route.choices, route.tokens, route.blocks) for route in world.routes] == [(3, len(PROMPT), blocks)] * 2
    assert [request.admitted for request in worker.requests] == [False] + [True] * 5
    assert {route.attempt for route in world.routes} < {request.attempt for request in worker.requests}


@pytest.mark.parametrize(
    ("condition", "arrivals"),
    [
        pytest.param(lambda message: isinstance(message, Placement), 1, id="placement"),
        pytest.param(lambda message: isinstance(message, Generate), 1, id="generate"),
        pytest.param(lambda message: isinstance(message, Accepted), 1, id="accepted"),
        pytest.param(lambda message: isinstance(message, Deltas) and message.deltas[0].position == 5, 2, id="delta"),
        pytest.param(lambda message: isinstance(message, Deltas) and message.deltas[0].finish, 2, id="last delta"),
    ],
)
def test_a_lost_message_loses_no_token(world, condition, arrivals):
    worker = world.add("a")
    lost = lose_once(world, condition)
    submission = world.submit()
    world.run_until(lambda: submission.whole)
    assert (len(lost), len(worker.requests)) == (1, arrivals)


def test_the_next_ping_makes_up_for_a_lost_cancel(world):
    worker = world.add("a")
    submission = under_way(world, max_tokens=100)
    lost = lose_once(world, lambda message: isinstance(message, Cancel))
    world.dispatcher.cancel(*submission.job.choices)
    assert world.run_until(lambda: not worker.runs) <= 2 * HEARTBEAT_S
    assert (len(lost), len(submission.tokens())) == (1, 3)


def test_a_frozen_worker_is_left_after_its_silence_and_used_again_once_it_recovers(world):
    frozen, successor = world.add("a"), world.add("b")
    submission = under_way(world)
    frozen.frozen = True
    assert SILENCE_S - HEARTBEAT_S < world.run_until(lambda: successor.requests) < SILENCE_S + HEARTBEAT_S
    assert (world.routes[-1].avoid, world.routes[-1].source, world.routes[-1].resuming) == (["a"], None, True)
    frozen.frozen = False
    world.run_until(lambda: submission.whole)
    assert not frozen.runs
    under_way(world)
    assert len(frozen.requests) == 2


def test_a_slow_worker_is_waited_for_but_a_stuck_one_is_not(world):
    slow, successor = world.add("a"), world.add("b")
    slow.pause_at, slow.step_s = 3, STUCK_S - 1
    submission = world.submit()
    world.run(10 * WORKER_TIMEOUT_S)
    assert successor.requests == submission.errors == []
    slow.step_s = STUCK_S + 1
    world.run_until(lambda: submission.whole)
    assert len(successor.requests[0].generated) == 3


def test_crashes_do_not_add_up_if_tokens_come_between_them(world):
    for name in "abcde":
        world.add(name)
    submission = world.submit()
    for name in "abcd":
        world.run_until(lambda name=name: world.nodes[name].runs)
        world.kill(name)
    world.run_until(lambda: submission.whole)
    assert submission.errors == []


@pytest.mark.parametrize(("dead", "survives"), [("abc", True), ("abcd", False)])
def test_workers_that_were_dead_already_count_for_less_than_a_crash(world, dead, survives):
    for name in "abcde":
        world.add(name)
    submission = under_way(world)
    for name in dead:
        world.nodes[name].frozen = True
    for name in dead:
        world.run_until(lambda name=name: world.dispatcher.membership.handles[name].attempts)
        world.kill(name)
    world.run_until(lambda: submission.whole or submission.errors)
    assert submission.whole is survives


def test_a_stream_stays_on_a_draining_worker_until_a_peer_has_a_slot(world):
    world.add("a")
    submission, place = under_way(world, max_tokens=100), world.place
    successor = world.add("b")
    world.place = lambda route: Placement(route.attempt, route.source) if route.may_stay else place(route)
    world.drain("a")
    world.run_until(lambda: len(submission.tokens()) > 30)
    assert successor.requests == []
    world.place = place
    world.run_until(lambda: submission.whole)
    assert [request.fetch_from for request in successor.requests] == ["blocks-of-a"]


def test_workers_that_fall_silent_together_count_as_one_crash(world):
    cut_off = [world.add("a"), world.add("b")]
    submission = under_way(world)
    for node in cut_off:
        node.frozen = True
    world.run(3 * SILENCE_S)
    world.add("c")
    world.run_until(lambda: submission.whole or submission.errors)
    assert submission.errors == []


def test_the_wait_for_a_worker_is_bounded(world):
    world.add("a")
    submission = under_way(world, n=2)
    world.kill("a")
    assert not world.dispatcher.membership.can_serve("smol")
    assert world.run_until(lambda: submission.errors) == WORKER_TIMEOUT_S
    assert [type(error) for error in submission.errors] == [Unavailable]
    assert not world.connected


def test_an_error_in_one_choice_fails_the_request_and_frees_the_others(world):
    worker = world.add("a")
    submission = under_way(world, n=2)
    world.hear("a", Deltas([Delta(worker.requests[0].attempt, 3, [], finish=FinishReason.ERROR)]))
    world.tick()
    assert [type(error) for error in submission.errors] == [WorkerFailed]
    assert submission.finishes() == []
    assert not worker.runs


def test_the_client_is_told_the_cause_of_a_failure_if_the_worker_knows_it(world):
    worker = world.add("a")
    submission = under_way(world)
    last = Delta(worker.requests[0].attempt, 3, [], finish=FinishReason.ERROR, failure="The model computed NaN.")
    world.hear("a", Deltas([last]))
    world.tick()
    assert [(error.status, str(error)) for error in submission.errors] == [(500, f"Server error. {last.failure}")]


def test_a_router_that_is_silent_or_has_forgotten_the_workers_stops_nothing(world):
    first, second = world.add("a"), world.add("b")
    world.router_up = False
    submissions = [world.submit(seed) for seed in range(4)]
    world.dispatcher.on_router_message(Fleet(2, []))
    world.run_until(lambda: all(submission.whole for submission in submissions))
    assert (len(first.requests), len(second.requests)) == (2, 2)


def test_a_prefix_is_fetched_from_the_peer_that_the_router_names_unless_it_is_dead(world):
    worker, _ = world.add("a"), world.add("b")
    world.place = lambda route: Placement(route.attempt, "a", fetch_from="b")
    under_way(world)
    world.kill("b")
    under_way(world)
    assert [request.fetch_from for request in worker.requests] == ["blocks-of-b", None]


def test_a_prefill_worker_is_told_where_to_offer_its_blocks(world):
    prefill, _ = world.add("p", "prefill"), world.add("d", "decode")
    world.place = lambda route: Placement(route.attempt, "p", prefill_only=True, likely_decoder="d")
    world.submit()
    world.run_until(lambda: prefill.requests)
    assert prefill.requests[0].offer_to == "blocks-of-d"


def test_a_prefill_worker_makes_one_token_and_a_decode_worker_fetches_and_makes_the_rest(world):
    prefill, decode = world.add("p", "prefill"), world.add("d", "decode")
    prefill.cached_tokens = 4
    submission = world.submit(n=2, min_tokens=5)
    world.run_until(lambda: submission.whole)
    assert [(request.stopping.max_tokens, request.stopping.min_tokens) for request in prefill.requests] == [(1, 1)] * 2
    assert [(each.source, each.resuming, each.tokens, each.choices) for each in world.routes[1:]] == [("p", True, 7, 2)]
    assert [(len(request.generated), request.fetch_from) for request in decode.requests] == [(1, "blocks-of-p")] * 2
    assert [request.stopping for request in decode.requests] == [
        choice.request.stopping for choice in submission.job.choices
    ]
    assert submission.deltas()[0].prompt.cached_tokens == 4


@pytest.mark.parametrize(
    ("first_token", "max_tokens", "reason"),
    [(EOS, 12, FinishReason.END_OF_SEQUENCE), (WORDS[0], 1, FinishReason.LENGTH), (WORDS[0], 0, FinishReason.LENGTH)],
)
def test_a_choice_that_really_ends_on_the_prefill_worker_goes_no_further(world, first_token, max_tokens, reason):
    prefill, decode = world.add("p", "prefill"), world.add("d", "decode")
    prefill.script = [first_token]
    submission = world.submit(max_tokens=max_tokens, eos_tokens=frozenset([EOS]))
    world.run(SILENCE_S)
    assert (submission.finishes(), decode.requests) == ([reason], [])


def test_a_draining_worker_keeps_its_attempt_until_the_successor_has_made_a_token(world):
    leaving, successor = world.add("a"), world.add("b")
    successor.pause_at = 0
    submission = under_way(world, max_tokens=50)
    world.drain("a")
    world.run(SILENCE_S)
    (request,) = successor.requests
    assert (world.routes[-1].source, request.fetch_from, len(leaving.runs)) == ("a", "blocks-of-a", 1)
    assert submission.tokens() == request.generated
    successor.pause_at = None
    world.tick()
    world.tick()
    assert not leaving.runs
    world.run_until(lambda: submission.whole)


def test_a_stream_on_a_draining_worker_outlasts_the_wait_and_moves_when_a_peer_comes(world):
    world.add("a")
    submission = under_way(world, max_tokens=400)
    world.drain("a")
    world.run(2 * WORKER_TIMEOUT_S)
    successor = world.add("b")
    world.run_until(lambda: submission.whole)
    assert [request.fetch_from for request in successor.requests] == ["blocks-of-a"]


def test_with_no_router_a_stream_finishes_on_its_draining_worker_rather_than_on_a_prefill_worker():
    world = World()
    world.add("d", "decode")
    submission = under_way(world, max_tokens=40)
    world.loses = lambda message: isinstance(message, Placement)
    prefill = world.add("p", "prefill")
    world.drain("d")
    world.run_until(lambda: submission.whole)
    assert prefill.requests == []

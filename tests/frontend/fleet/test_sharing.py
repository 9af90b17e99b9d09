"""What a job's choices share reaches a worker once, and again wherever it was lost."""

import pytest
from msgspec.structs import replace

from tests.frontend.fleet.world import World, lose_once, under_way
from tokenyard.protocol.generation import Generate


@pytest.fixture
def world():
    return World()


def submit_with(world, change, **options):
    """Submits a job, after `change` has been applied to each choice's request."""
    submit, world.dispatcher.submit = world.dispatcher.submit, lambda job: None
    submission = world.submit(**options)
    for choice in submission.job.choices:
        choice.request = change(choice.request)
    submit(submission.job)
    return submission


def test_siblings_move_to_another_worker_in_one_message(world):
    world.add("a")
    submission = under_way(world, n=5)
    heir = world.add("b")
    world.kill("a")
    world.run_until(lambda: submission.whole)
    assert [len(message.siblings) for message in heir.messages] == [4]


def test_a_worker_that_lacks_a_requests_rules_is_sent_them_again(world):
    node = world.add("a")
    submission = submit_with(world, lambda request: replace(request, grammar="rules"), prompts=3, n=2)
    world.run_until(lambda: submission.job.admitted)
    node.unpacker = type(node.unpacker)()  # as if other requests' rules had pushed them out
    world.run_until(lambda: submission.whole)
    assert [message.omits_rules for message in node.messages[:3]] == [False, True, True]
    assert {request.grammar for request in node.requests} == {"rules"}


def test_siblings_wait_for_their_prompts_logprobs_even_if_those_are_lost(world):
    node = world.add("a")
    lost = lose_once(world, lambda message: any(delta.prompt for delta in getattr(message, "deltas", ())))
    submission = submit_with(
        world, lambda request: replace(request, prompt_logprobs=None if request.sampling.choice else 1), n=3
    )
    world.run_until(lambda: submission.whole)
    assert lost
    assert [(message.prompt_logprobs, len(message.siblings)) for message in node.messages] == [
        (1, 0),
        (1, 0),
        (None, 1),
    ]


def test_a_paused_job_holds_no_worker_and_goes_on_where_it_was(world):
    node = world.add("a")
    submission = under_way(world, prompts=2, n=2)
    paused = world.dispatcher.pause(submission.job)
    world.run(120)
    assert (node.runs, len(submission.tokens()), submission.errors) == ({}, 3, [])
    world.dispatcher.proceed(paused)
    world.run_until(lambda: submission.whole)
    assert all(isinstance(message, Generate) and message.generated for message in node.messages[2:])

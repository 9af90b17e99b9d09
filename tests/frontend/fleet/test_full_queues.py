"""A frontend refuses a flood by itself for a moment, once the workers have refused it several times."""

import pytest

from tests.frontend.fleet.world import CARD, PROMPT, World
from tokenyard.frontend.core.errors import Overloaded
from tokenyard.frontend.fleet.full_queues import MAX_REFUSALS, MIN_BACKLOG_S
from tokenyard.frontend.fleet.jobs import Job
from tokenyard.protocol.generation import Generate, Sampling, Stopping, Tenant
from tokenyard.protocol.prompt import Prompt


def refused_world(refusals=MAX_REFUSALS, retry_after_s=3.0):
    """A world whose worker has refused so many requests since the dispatcher's last tick, and now has room."""
    world = World()
    worker = world.add("a")
    worker.frozen, worker.refusal = True, ("The queue is full.", retry_after_s)
    submissions = [world.submit() for _ in range(refusals)]
    world.tick()
    worker.frozen = False
    worker.tick()
    assert all(each.errors for each in submissions)
    worker.refusal = None
    return world


def test_a_flood_is_refused_without_the_router_or_a_worker_until_the_next_tick():
    world = refused_world()
    [error] = world.submit().errors
    assert (type(error), str(error), error.retry_after_s) == (Overloaded, "The queue is full.", 3)
    world.tick()
    assert len(world.routes) == MAX_REFUSALS
    later = world.submit()
    world.run_until(lambda: later.whole)


@pytest.mark.parametrize("fields", [{"tenant": Tenant("light")}, {"priority": -1}], ids=["tenant", "priority"])
def test_another_tenant_or_priority_still_reaches_the_worker(fields):
    world = refused_world()
    request = Generate(0, Prompt(PROMPT), Sampling(), Stopping(1), **fields)
    world.dispatcher.submit(job := Job("smol", CARD, [[request]], lambda _: None))
    world.run_until(lambda: job.admitted)


@pytest.mark.parametrize(
    "options",
    [{"refusals": MAX_REFUSALS - 1}, {"retry_after_s": MIN_BACKLOG_S / 2}, {"retry_after_s": None}],
    ids=["few refusals", "a queue that would run dry", "invalid requests"],
)
def test_other_refusals_leave_the_next_request_to_the_worker(options):
    world = refused_world(**options)
    submission = world.submit()
    world.run_until(lambda: submission.whole)

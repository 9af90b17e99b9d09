"""Under random faults in messages, workers and the router, each request ends once, with no token lost or repeated."""

import itertools
import random

import pytest

from tests.frontend.fleet.world import CARD, RETRAINED, World
from tokenyard.frontend.core.errors import ModelReplaced, Overloaded, Unavailable, WorkerFailed
from tokenyard.frontend.fleet.jobs import Admitted, Progress
from tokenyard.frontend.fleet.placer import WORKER_TIMEOUT_S
from tokenyard.protocol.generation import STUCK_S
from tokenyard.protocol.routing import Placement


class Chaos:
    """Submits requests to a `World` and injects faults into it, at random from a seed."""

    def __init__(self, seed):
        self.world = World()
        self.submissions = []
        self.cancelled = {}  # for each cancelled submission, how many updates it had by then
        self._rng = rng = random.Random(seed)
        self._names = map(str, itertools.count())
        self._cards = [CARD, RETRAINED] if seed % 2 else [CARD]
        loss, delay = rng.choice([0, 0.05, 0.3]), rng.choice([0, 0.3, 0.6])
        self.world.loses = lambda _: rng.random() < loss
        self.world.delays = lambda: rng.random() < delay
        self.world.place = self._place_anywhere

    def inject_faults(self, ticks):
        events = [self._submit, self._cancel, self._add, self._kill, self._drain, self._disturb, self._toggle_router]
        weights = [20, 2, 6, *(self._rng.choice([0, 2, 6]) for _ in range(4))]
        for _ in range(ticks):
            if self._rng.random() < 0.5:
                self._rng.choices(events, weights)[0]()
            self.world.tick()

    def stop_faults(self):
        self.world.loses = self.world.delays = lambda *_: False
        self.world.router_up = True
        for node in self.world.nodes.values():
            node.frozen, node.step_s = False, 0.0

    def _place_anywhere(self, route):
        """A random placement, as from a router whose view is stale or wrong."""
        pick, names = self._rng.choice, [*self.world.nodes, None, "gone"]
        return Placement(route.attempt, pick(names), pick(names), not route.resuming and pick([False, True]))

    def _submit(self):
        rng = self._rng
        options = {"prompts": rng.randint(1, 2), "n": rng.randint(1, 3), "max_tokens": rng.randint(0, 30)}
        self.submissions.append(self.world.submit(rng.getrandbits(32), **options))

    def _cancel(self):
        for submission in self._one_of(self.submissions):
            self.world.dispatcher.cancel(*submission.job.choices)
            self.cancelled.setdefault(submission, len(submission.updates))

    def _add(self):
        card = self._rng.choice(self._cards)
        self.world.add(next(self._names), card=card).tokens_per_step = self._rng.randint(1, 3)

    def _kill(self):
        for name in self._one_of(self.world.nodes):
            if self._rng.random() < 0.7:
                self.world.kill(name)
            else:  # its host has vanished, so no socket closes
                del self.world.nodes[name]

    def _drain(self):
        for name in self._one_of(self.world.nodes):
            self.world.drain(name)

    def _disturb(self):
        for node in self._one_of(self.world.nodes.values()):
            node.frozen = self._rng.random() < 0.4
            node.step_s = self._rng.choice([0, 0, 2 * STUCK_S])
            node.refusal = self._rng.choice([None, None, ("The queue is full.", 1.0)])

    def _toggle_router(self):
        self.world.router_up = not self.world.router_up
        if self._rng.random() < 0.5:
            self.world.dispatcher.on_router_closed()

    def _one_of(self, items):
        return self._rng.sample(list(items), min(len(items), 1))


def check(submission, updates_when_cancelled):
    kinds = [type(update) for update in submission.updates]
    assert kinds.count(Admitted) == submission.job.admitted
    assert Progress not in kinds or kinds.index(Admitted) < kinds.index(Progress)
    for choice in range(len(submission.job.choices)):
        tokens, deltas = submission.tokens(choice), submission.deltas(choice)
        assert tokens == submission.undisturbed(choice)[: len(tokens)]
        assert not any(delta.finish for delta in deltas[:-1])
        assert [delta.prompt is not None for delta in deltas] == [index == 0 for index in range(len(deltas))]
    if submission.errors:
        assert submission.errors == submission.updates[-1:]
        assert kinds[-1] in (WorkerFailed, Unavailable, ModelReplaced) or (
            kinds[-1] is Overloaded and Admitted not in kinds
        )
        assert not submission.whole
    if updates_when_cancelled is None:
        assert submission.whole or submission.errors
    else:
        assert len(submission.updates) == updates_when_cancelled


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_once_with_no_token_lost_or_repeated_and_nothing_left_behind(seed):
    chaos = Chaos(seed)
    chaos.inject_faults(ticks=200)
    chaos.stop_faults()
    chaos.world.run(2 * WORKER_TIMEOUT_S)
    assert chaos.submissions
    for submission in chaos.submissions:
        check(submission, chaos.cancelled.get(submission))
    assert not any(node.runs for node in chaos.world.nodes.values())
    assert not any(handle.attempts for handle in chaos.world.dispatcher.membership.handles.values())
    assert chaos.world.connected == chaos.world.nodes.keys()

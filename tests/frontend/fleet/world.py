"""A dispatcher among scripted workers and a stand-in for the router, with no sockets and in virtual time."""

import random
from collections import deque

from msgspec.structs import replace

from tests.frontend.scripted import ScriptedWorker, sampled
from tokenyard.frontend.core.errors import RequestError
from tokenyard.frontend.fleet.client import TICK_S
from tokenyard.frontend.fleet.dispatcher import Dispatcher
from tokenyard.frontend.fleet.jobs import Job, Progress
from tokenyard.protocol.generation import Generate, Sampling, Stopping
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.prompt import Prompt
from tokenyard.protocol.routing import Fleet, Member, Occupancy, Placement, Route, WorkerInfo

CARD = ModelCard("weights", block_size=4, vocab_size=49_152, max_model_len=512)
RETRAINED = replace(CARD, identity="retrained")
PROMPT = [11, 12, 13, 14, 15, 16]


class Wire:
    """One direction of a connection. It may delay and lose messages, but keeps their order."""

    def __init__(self, world, deliver):
        self._world, self._deliver, self._queue = world, deliver, deque()

    def send(self, message):
        if not self._world.loses(message):
            self._queue.append(message)

    def flow(self):
        while self._queue and not self._world.delays():
            self._deliver(self._queue.popleft())


class Node(ScriptedWorker):
    """A scripted worker in a `World`, with a wire in each direction."""

    def __init__(self, world, name, role, card):
        self.inbound = Wire(world, self.receive)
        self.outbound = Wire(world, lambda message: world.hear(name, message))
        super().__init__(self.outbound.send, card.identity)
        self.frozen = False
        self._info = WorkerInfo(name, "smol", name, "localhost", 1, role, card=card, blocks_address=f"blocks-of-{name}")

    @property
    def info(self):
        return replace(self._info, state="draining" if self.draining else "ready")

    def tick(self):
        if not self.frozen:
            self.inbound.flow()
            self.step()
            self.outbound.flow()


class Submission:
    """A job, and all the updates that the dispatcher has posted for it."""

    def __init__(self, seed, prompts, n, stopping):
        requests = [
            [Generate(0, Prompt(PROMPT), Sampling(seed + prompt, choice), stopping) for choice in range(n)]
            for prompt in range(prompts)
        ]
        self.updates = []
        self.job = Job("smol", CARD, requests, self.updates.append)

    @property
    def errors(self):
        return [update for update in self.updates if isinstance(update, RequestError)]

    def deltas(self, choice=0):
        return [update.delta for update in self.updates if isinstance(update, Progress) and update.choice == choice]

    def tokens(self, choice=0):
        return [token for delta in self.deltas(choice) for token in delta.tokens]

    def finishes(self, choice=0):
        return [delta.finish for delta in self.deltas(choice) if delta.finish]

    def undisturbed(self, choice=0):
        """The tokens that the choice would have if nothing went wrong."""
        request = self.job.choices[choice].request
        return [
            sampled(request.sampling, position, self.job.identity) for position in range(request.stopping.max_tokens)
        ]

    @property
    def whole(self):
        """Whether every choice has all its tokens and has finished exactly once."""
        choices = range(len(self.job.choices))
        return all(self.tokens(each) == self.undisturbed(each) and len(self.finishes(each)) == 1 for each in choices)


class World:
    """A simulated fleet, and the dispatcher's `Network`.

    Tests disturb it by `loses`, `delays`, `place` and the nodes.
    """

    def __init__(self):
        self.loses = lambda message: False
        self.delays = lambda: False
        self.place = self._place_on_the_first
        self.router_up = True
        self.nodes = {}
        self.routes = []
        self.connected = set()
        self.now_s = 0.0
        self.dispatcher = Dispatcher(self, random.Random(0), {"smol": "our tokenizer"})
        self._to_router = Wire(self, self._answer)
        self._from_router = Wire(self, self.dispatcher.on_router_message)

    def add(self, name, role="both", card=CARD):
        self.nodes[name] = Node(self, name, role, card)
        self.publish()
        return self.nodes[name]

    def kill(self, name):
        del self.nodes[name]
        if name in self.connected:
            self.dispatcher.on_worker_closed(name)

    def drain(self, name):
        self.nodes[name].draining = True
        self.publish()

    def publish(self):
        if self.router_up:
            self._from_router.send(Fleet(1, [Member(node.info, Occupancy()) for node in self.nodes.values()]))
            self._from_router.flow()

    def submit(self, seed=0, prompts=1, n=1, **stopping):
        submission = Submission(seed, prompts, n, Stopping(**{"max_tokens": 12} | stopping))
        self.dispatcher.submit(submission.job)
        return submission

    def tick(self):
        """One tick, in which each worker takes one step."""
        self._to_router.flow()
        self._from_router.flow()
        for node in self.nodes.values():
            node.tick()
        self.now_s += TICK_S
        self.dispatcher.tick(self.now_s)

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def run_until(self, condition):
        """Runs until the condition holds, and returns how many virtual seconds that took."""
        began_s = self.now_s
        while not condition():
            assert self.now_s < began_s + 600, "it never happened"
            self.tick()
        return self.now_s - began_s

    def hear(self, name, message):
        if name in self.connected:
            self.dispatcher.on_worker_message(name, message)

    def connect(self, worker):
        assert worker.id not in self.connected
        self.connected.add(worker.id)

    def disconnect(self, worker):
        self.connected.remove(worker)

    def to_worker(self, worker, message):
        assert worker in self.connected
        if worker in self.nodes:
            self.nodes[worker].inbound.send(message)

    def to_router(self, message):
        self._to_router.send(message)

    def _answer(self, message):
        if not isinstance(message, Route):
            self.publish()
        elif self.router_up:
            self.routes.append(message)
            self._from_router.send(self.place(message))

    def _place_on_the_first(self, route):
        """Places on the first ready worker, preferring a prefill worker only for a first token."""
        ready = [node.info for name, node in self.nodes.items() if not node.draining and name not in route.avoid]
        ready = [info for info in ready if info.card.kv_key in route.blocks]
        ready = [info for info in ready if info.card.max_model_len >= route.context_tokens]
        info = min(ready, key=lambda info: (info.role == "prefill") == route.resuming)
        return Placement(
            route.attempt, info.id, route.source, prefill_only=info.role == "prefill" and not route.resuming
        )


def lose_once(world, condition):
    """Loses the first message that meets the condition. Returns a list that gets that message."""
    lost = []

    def loses(message):
        if lost or not condition(message):
            return False
        lost.append(message)
        return True

    world.loses = loses
    return lost


def under_way(world, **options):
    """Submits a request, and runs until it has three tokens."""
    submission = world.submit(**options)
    world.run_until(lambda: len(submission.tokens()) == 3)
    return submission

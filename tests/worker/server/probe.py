"""A real worker on a thread of its own, and the far ends of its sockets."""

import asyncio
import socket

from tests.waiting import until
from tests.worker.requests import random_prompt
from tokenyard.protocol.generation import Deltas, FromWorker
from tokenyard.protocol.routing import CacheEvents, Hello, Load, ToRouter
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.protocol.sockets.listener import Listener
from tokenyard.worker.settings import EngineSettings, WorkerSettings
from tokenyard.worker.startup.startup import start_engine
from tokenyard.worker.worker import Worker

PROMPT = random_prompt(100)
ENDLESS = 100_000


def listening():
    return socket.create_server(("127.0.0.1", 0))


def tier_settings(tier, folder):
    """The settings that give a worker a small "host" tier, or a small "disk" tier in `folder`."""
    return {"kv_offloading_bytes": 2**23} if tier == "host" else {"kv_disk_path": str(folder), "kv_disk_bytes": 2**23}


class Probe:
    """Plays the router and a frontend to one worker, and keeps all that it says."""

    def __init__(self, folder, max_waiting, start=start_engine, use_nixl=False, **engine):
        self.heard = []
        self.router = Listener(listening(), ToRouter, self._hear_as_router)
        settings = EngineSettings(str(folder), colocated_workers=2, **engine)
        address = self.router.address
        self.worker = Worker(
            WorkerSettings("w", "model", address, settings, max_waiting=max_waiting, use_nixl=use_nixl)
        )
        self.frontend = Dialer(self.worker.address, FromWorker, self.heard.append)
        self.running = asyncio.ensure_future(asyncio.to_thread(self.worker.run, start))

    def all(self, kind):
        return [each for each in self.heard if isinstance(each, kind)]

    def held_in(self, tier):
        """The hashes that the worker has announced in a tier, or with None in its own cache."""
        held = set()
        for events in self.all(CacheEvents):
            if events.tier == tier:
                held = held.union(events.stored).difference(events.removed)
        return held

    def deltas(self, generate):
        return [delta for each in self.all(Deltas) for delta in each.deltas if delta.attempt == generate.attempt]

    @property
    def info(self):
        return next((each.worker for each in reversed(self.all(Hello))), None)

    @property
    def occupancy(self):
        return self.all(Load | Hello)[-1].occupancy

    async def ask(self, message, reply):
        before = len(self.all(reply))
        self.frontend.send(message)
        return (await until(lambda: self.all(reply)[before:]))[0]

    async def generate(self, generate):
        self.frontend.send(generate)
        await until(lambda: any(delta.finish for delta in self.deltas(generate)))
        return self.deltas(generate)

    async def emptied(self):
        await until(lambda: self.occupancy.running + self.occupancy.waiting + self.occupancy.blocks_in_use == 0)
        await until(lambda: self.occupancy.blocks_pinned == 0)

    def _hear_as_router(self, peer, message):
        self.peer = peer
        self.heard.append(message)

import asyncio
import contextlib
import os
import socket
import time

from tests.router.messages import hello, load, route
from tests.waiting import until
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.routing import SILENCE_S, Fleet, Placement, Resync, RouterToFrontend, Subscribe
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.router.server import TICK_S, RouterServer, serve

PROMPT = range(64)


class Peer:
    """A worker's or a frontend's end of a connection to the router."""

    def __init__(self, address):
        self.inbox = asyncio.Queue()
        self.dialer = Dialer(address, RouterToFrontend | Resync, self.inbox.put_nowait)

    async def ask(self, *messages):
        for message in messages:
            self.dialer.send(message)
        return await self.receive()

    async def receive(self):
        await until(self.inbox.qsize)
        return self.inbox.get_nowait()


@contextlib.contextmanager
def router_and_peers(**options):
    server = RouterServer(socket.create_server(("127.0.0.1", 0)), **options)
    worker, frontend = Peer(server.address), Peer(server.address)
    with contextlib.closing(server), contextlib.closing(worker.dialer), contextlib.closing(frontend.dialer):
        yield worker, frontend


async def skip(seconds):
    """Moves the loop's clock on at a stroke, as a pause does, and lets the timers that fall due run."""
    loop = asyncio.get_running_loop()
    offset_s = loop.time() - time.monotonic() + seconds
    loop.time = lambda: time.monotonic() + offset_s
    for _ in range(2):
        await asyncio.sleep(0)


async def live_through(seconds):
    for _ in range(round(seconds / TICK_S)):
        await skip(TICK_S)


def states(fleet):
    return {member.worker.id: member.worker.state for member in fleet.members}


def test_a_subscriber_hears_of_each_change_and_is_sent_to_the_cached_prefix():
    async def run():
        with router_and_peers() as (worker, frontend):
            assert await frontend.ask(Subscribe()) == Fleet(os.getpid(), [])
            assert await frontend.ask(route(1, PROMPT)) == Placement(1, None)
            for message in hello("a"), hello("b", state="starting"), hello("b", PROMPT):
                worker.dialer.send(message)
            assert [states(await frontend.receive()) for _ in range(3)] == [
                {"a": "ready"},
                {"a": "ready", "b": "starting"},
                {"a": "ready", "b": "ready"},
            ]
            assert await frontend.ask(route(2, PROMPT)) == Placement(2, "b")

    asyncio.run(run())


def test_the_server_disaggregates_as_it_is_told():
    async def run():
        with router_and_peers(disaggregate="always") as (worker, _):
            placement = await worker.ask(hello("d", role="decode"), hello("p", role="prefill"), route(1, PROMPT))
            assert placement == Placement(1, "p", prefill_only=True, likely_decoder="d")

    asyncio.run(run())


def test_a_new_router_asks_a_running_worker_for_its_snapshot():
    async def run():
        with router_and_peers() as (worker, _):
            assert await worker.ask(load("a", event_number=7)) == Resync()

    asyncio.run(run())


def test_only_current_subscribers_hear_that_a_worker_has_fallen_silent():
    async def run():
        with router_and_peers() as (lapsed, current):
            await lapsed.ask(hello("a"), Subscribe())
            await live_through(SILENCE_S / 2)
            assert states(await current.ask(Subscribe())) == {"a": "ready"}
            await live_through(SILENCE_S / 2)
            assert states(await current.receive()) == {}
            assert await lapsed.ask(route(1, PROMPT)) == Placement(1, None)

    asyncio.run(run())


def test_silence_is_a_warning_unless_the_worker_was_draining(caplog):
    async def run():
        with router_and_peers() as (worker, frontend):
            await worker.ask(hello("lost"), hello("retired", state="draining"), Subscribe())
            await live_through(SILENCE_S + TICK_S)
            fleet = await frontend.ask(Subscribe())
            assert (states(fleet), fleet.deaths) == ({}, {"smol": 1})

    asyncio.run(run())
    assert "lost" in caplog.text and "retired" not in caplog.text


def test_a_router_that_was_paused_keeps_its_workers():
    async def run():
        with router_and_peers() as (worker, frontend):
            await worker.ask(hello("a"), Subscribe())
            await skip(100 * SILENCE_S)
            assert await frontend.ask(route(1, PROMPT)) == Placement(1, "a")

    asyncio.run(run())


def test_serve_answers_until_it_is_cancelled():
    async def run():
        listening = socket.create_server(("127.0.0.1", 0))
        fleets, disconnected = [], asyncio.Event()
        with contextlib.closing(Dialer(address_of(listening), Fleet, fleets.append, disconnected.set)) as dialer:
            serving = asyncio.create_task(serve(listening))
            dialer.send(Subscribe())
            await until(lambda: fleets)
            serving.cancel()
            await until(disconnected.is_set)

    asyncio.run(run())

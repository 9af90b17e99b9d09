"""Carries blocks between workers over ZeroMQ, on connections of their own."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

from ...protocol.blocks import BlockHash
from ...protocol.errors import SetupError
from ...protocol.routing import SILENCE_S, Transport
from ...protocol.secret import current_secret
from ...protocol.sockets.dialer import Dialer
from ...protocol.sockets.listener import Listener, Peer
from ...protocol.transfer import Blocks, Fetch

log = logging.getLogger(__name__)


NOTHING = memoryview(b"")


class KVTransport(Protocol):
    """A connection to one peer's KV cache, which lasts for one fetch."""

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        """The leading blocks of `hashes` that the peer has. Raises `ConnectionError` if it does not answer."""

    def close(self) -> None: ...


class ZmqTransport:
    """A `KVTransport` to a peer's `ZmqBlockServer`."""

    def __init__(self, address: str) -> None:
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[memoryview]] = {}
        self._peer: Dialer[Blocks] | None = None
        try:
            self._peer = Dialer(address, Blocks, self._receive, on_disconnect=self.close)
        except SetupError as error:
            log.warning("Computing blocks that cannot be fetched. %s", error)

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        number = next(self._numbers)
        if self._peer is None or not self._peer.send(Fetch(number, hashes)):
            raise ConnectionError("The fetch could not be sent.")
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        await asyncio.wait([reply], timeout=SILENCE_S)
        if reply.cancelled() or not reply.done():
            raise ConnectionError("The peer has closed its connection, or has not answered in time.")
        return reply.result()

    def close(self) -> None:
        if self._peer is not None:
            self._peer.close()
        while self._replies:
            self._replies.popitem()[1].cancel()

    def _receive(self, blocks: Blocks) -> None:
        if reply := self._replies.pop(blocks.number, None):
            reply.set_result(blocks.contents)


class ZmqBlockServer:
    """Answers fetches with `read`, each as soon as its blocks are read."""

    def __init__(
        self, listening: socket.socket, read: Callable[[list[BlockHash]], Awaitable[memoryview]], plain: bool = False
    ) -> None:
        self._read = read
        self._answers: set[asyncio.Task[None]] = set()
        self._listener: Listener[Fetch] = Listener(listening, Fetch, self._receive, plain)
        self.address = self._listener.address
        self.transport: Transport = "zeromq-plain" if plain or current_secret() is None else "zeromq-encrypted"

    def close(self) -> None:
        for answer in self._answers:
            answer.cancel()
        self._listener.close()

    def _receive(self, peer: Peer, fetch: Fetch) -> None:
        self._answers.add(task := asyncio.create_task(self._answer(peer, fetch)))
        task.add_done_callback(self._answers.discard)

    async def _answer(self, peer: Peer, fetch: Fetch) -> None:
        self._listener.send(peer, Blocks(fetch.number, await self._read(fetch.hashes)))

"""Carries blocks between workers over ZeroMQ, on connections of their own."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

from ...protocol.addresses import Address
from ...protocol.blocks import BlockHash
from ...protocol.errors import SetupError
from ...protocol.routing import SILENCE_S, Transport
from ...protocol.secret import current_secret
from ...protocol.sockets.dialer import Dialer
from ...protocol.sockets.listener import Listener, Peer
from ...protocol.transfer import Blocks, Fetch, Held, Loan, Lookup, Offer, Return, Returned

log = logging.getLogger(__name__)

Read: TypeAlias = Callable[[list[BlockHash]], Awaitable[memoryview]]
LookUp: TypeAlias = Callable[[list[BlockHash]], Awaitable[list[BlockHash]]]
_Request: TypeAlias = Fetch | Lookup | Return | Offer
_Reply: TypeAlias = Blocks | Held | Loan | Returned

NOTHING = memoryview(b"")

_OFFER_S = 1.0  # an offer's connection is closed after this long, by when it has been sent or is of no use


class KVTransport(Protocol):
    """A connection to one peer's KV cache, which lasts for one fetch."""

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        """The leading blocks of `hashes` that the peer has. Raises `ConnectionError` if it does not answer."""

    async def look_up(self, hashes: list[BlockHash]) -> list[BlockHash]:
        """Those of `hashes` that the peer has. Raises `ConnectionError` if it does not answer."""

    def close(self) -> None: ...


def zeromq_to(address: str) -> Transport:
    """How ZeroMQ carries the blocks of the server at `address`."""
    return "zeromq-plain" if Address.parse(address).plain or current_secret() is None else "zeromq-encrypted"


class ZmqTransport:
    """A `KVTransport` to a peer's `ZmqBlockServer`.

    A snapshot of a recurrent state is never split across replies, and one that outgrows NIXL's buffers also comes this
    way. So its fetch fails if it is over `wire.MAX_BYTES`, or if no reply comes for `SILENCE_S`.
    """

    def __init__(self, address: str) -> None:
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[_Reply]] = {}
        self._num_replies = 0
        self._peer: Dialer[_Reply] | None = None
        try:
            self._peer = Dialer(address, _Reply, self._receive, on_disconnect=self.close)
        except SetupError as error:
            log.warning("Computing blocks that cannot be fetched. %s", error)

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        reply = await self._ask(Fetch(next(self._numbers), hashes))
        return reply.contents if isinstance(reply, Blocks) else NOTHING

    async def look_up(self, hashes: list[BlockHash]) -> list[BlockHash]:
        reply = await self._ask(Lookup(next(self._numbers), hashes))
        return reply.hashes if isinstance(reply, Held) else []

    def close(self) -> None:
        if self._peer is not None:
            self._peer.close()
        while self._replies:
            self._replies.popitem()[1].cancel()

    async def _ask(self, message: Fetch | Lookup | Return) -> _Reply:
        if self._peer is None or not self._peer.send(message):
            raise ConnectionError("The fetch could not be sent.")
        reply: asyncio.Future[_Reply] = asyncio.get_running_loop().create_future()
        self._replies[message.number] = reply
        replies_before = None
        while not reply.done() and replies_before != self._num_replies:  # on a busy link it waits behind the others
            replies_before = self._num_replies
            await asyncio.wait([reply], timeout=SILENCE_S)
        if reply.cancelled() or not reply.done():
            raise ConnectionError("The peer has closed its connection, or has not answered in time.")
        return reply.result()

    def _receive(self, message: _Reply) -> None:
        if reply := self._replies.pop(message.number, None):
            self._num_replies += 1
            reply.set_result(message)


class ZmqBlockServer:
    """Answers fetches with `read` and lookups with `look_up`, each as soon as it can. It also carries offers both ways.

    Without `look_up`, a lookup finds nothing.
    """

    def __init__(
        self,
        listening: socket.socket,
        read: Read,
        plain: bool = False,
        on_offer: Callable[[Offer], None] = lambda _: None,
        look_up: LookUp | None = None,
    ) -> None:
        self._on_offer, self._look_up = on_offer, look_up
        self._offering: set[Dialer[Blocks]] = set()
        self._read = read
        self._answers: set[asyncio.Task[None]] = set()
        self._listener: Listener[_Request] = Listener(listening, _Request, self._receive, plain)
        self.address = self._listener.address
        self.transport = zeromq_to(self.address)

    def offer(self, address: str, hashes: list[BlockHash]) -> None:
        """Tells the server at `address` that it may fetch these blocks from this one. The offer may be lost."""
        try:
            dialer: Dialer[Blocks] = Dialer(address, Blocks, lambda _: None)
        except SetupError as error:
            log.warning("Blocks cannot be offered to a peer. %s", error)
            return
        dialer.send(Offer(self.address, hashes))
        self._offering.add(dialer)
        asyncio.get_running_loop().call_later(_OFFER_S, self._end_offer, dialer)

    def close(self) -> None:
        for dialer in list(self._offering):
            self._end_offer(dialer)
        for answer in self._answers:
            answer.cancel()
        self._listener.close()

    def _end_offer(self, dialer: Dialer[Blocks]) -> None:
        if dialer in self._offering:
            self._offering.remove(dialer)
            dialer.close()

    def _receive(self, peer: Peer, message: _Request) -> None:
        if isinstance(message, Offer):
            self._on_offer(message)
            return
        self._answers.add(task := asyncio.create_task(self._answer(peer, message)))
        task.add_done_callback(self._answers.discard)

    async def _answer(self, peer: Peer, message: Fetch | Lookup | Return) -> None:
        if isinstance(message, Lookup):
            held = await self._look_up(message.hashes) if self._look_up else []
            self._listener.send(peer, Held(message.number, held))
        else:
            self._listener.send(peer, await self._reply_to(peer, message))

    async def _reply_to(self, peer: Peer, message: Fetch | Return) -> _Reply:
        if isinstance(message, Return):  # this server makes no loans
            return Returned(message.number, in_time=False)
        return Blocks(message.number, await self._read(message.hashes))

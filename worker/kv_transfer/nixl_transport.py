"""Carries blocks over NIXL: the lender copies them to a buffer, and the reader copies that to one of its own.

The messages go over ZeroMQ, and so does any chunk that NIXL cannot carry.
"""

import asyncio
import socket
import time
from collections.abc import Callable

import numpy as np

from ...protocol.blocks import BlockHash
from ...protocol.rate_limited_log import RateLimitedLog
from ...protocol.routing import SILENCE_S, Transport
from ...protocol.sockets.listener import Peer
from ...protocol.transfer import Blocks, Fetch, Loan, Offer, Reach, Return, Returned
from .nixl_agent import Buffer, NixlAgent, NixlError, poll_interval_s
from .transport import LookUp, Read, ZmqBlockServer, ZmqTransport, zeromq_to

LEASE_S = 2 * SILENCE_S
"""A lender takes back a buffer after this long, so a reader that vanishes leaks nothing."""

RETRY_S = 60.0
"""After a failed transfer, the peer is asked for no loan for this long."""

MIN_LOAN_BYTES = 64 << 10
"""Less than this goes in the reply itself, which saves a round trip."""


class NixlReader:
    """Makes a worker's `NixlTransport`s, and keeps what they learn from one fetch to the next."""

    def __init__(self, agent: NixlAgent) -> None:
        self.agent = agent
        self.last_transport: Transport | None = None  # of the latest chunk that was large enough for a loan
        self._retry_s: dict[str, float] = {}  # by address
        self._warnings = RateLimitedLog()

    def connect(self, address: str) -> "NixlTransport":
        return NixlTransport(address, self)

    def may_borrow(self, address: str) -> bool:
        self._retry_s = {each: at_s for each, at_s in self._retry_s.items() if time.monotonic() < at_s}
        return address not in self._retry_s

    def record_failure(self, address: str, reason: str) -> None:
        self._retry_s[address] = time.monotonic() + RETRY_S
        self._warnings.warn("NIXL cannot read from the peer at %s, so ZeroMQ is used for now. %s", address, reason)


class NixlTransport(ZmqTransport):
    """A `KVTransport` that asks for loans. A peer without NIXL, or out of its reach, sends the blocks instead."""

    def __init__(self, address: str, reader: NixlReader) -> None:
        super().__init__(address)
        self._address = address
        self._reader = reader

    async def read(self, hashes: list[BlockHash]) -> memoryview:
        reader, contents = self._reader, None
        if reader.may_borrow(self._address) and (buffer := reader.agent.take_buffer()) is not None:
            match await self._ask(Fetch(next(self._numbers), hashes, reader.agent.reach)):
                case Loan() as loan if await self._borrow(loan, buffer):
                    reader.last_transport = _nixl_between(reader.agent.reach, loan.reach)
                    return buffer.data[: loan.length]
                case Blocks() as blocks:
                    contents = blocks.contents
        if contents is None:
            contents = await super().read(hashes)
        if len(contents) >= MIN_LOAN_BYTES:
            reader.last_transport = zeromq_to(self._address)
        return contents

    async def _borrow(self, loan: Loan, buffer: Buffer) -> bool:
        """Reads a loan and returns it. The bytes are good only if the lender says that its lease held throughout."""
        was_read = True
        try:
            await self._reader.agent.read(loan, buffer)
        except NixlError as error:
            self._reader.record_failure(self._address, str(error))
            was_read = False
        reply = await self._ask(Return(next(self._numbers), loan.number))
        return was_read and isinstance(reply, Returned) and reply.in_time


class NixlBlockServer(ZmqBlockServer):
    """Answers a fetch with a loan, if NIXL can reach the reader and a buffer is free."""

    def __init__(
        self,
        agent: NixlAgent,
        listening: socket.socket,
        read: Read,
        plain: bool = False,
        on_offer: Callable[[Offer], None] = lambda _: None,
        look_up: LookUp | None = None,
    ) -> None:
        super().__init__(listening, read, plain, on_offer, look_up)
        self.transport = "nixl-rdma" if agent.reach.rdma else "nixl-shared-memory"
        self._agent = agent
        self._loans: dict[tuple[Peer, int], tuple[Buffer, float]] = {}  # each with its start, the oldest first
        self._minding: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._minding:
            self._minding.cancel()
        super().close()

    async def _reply_to(self, peer: Peer, message: Fetch | Return) -> Blocks | Loan | Returned:
        if isinstance(message, Return):
            return Returned(message.number, in_time=self._loans.pop((peer, message.loan), None) is not None)
        agent, contents = self._agent, await self._read(message.hashes)
        in_reach = message.reach and _nixl_between(agent.reach, message.reach)
        buffer = agent.take_buffer() if in_reach and len(contents) >= MIN_LOAN_BYTES else None
        if buffer is None or len(buffer) < len(contents):
            return Blocks(message.number, contents)
        await asyncio.to_thread(np.copyto, buffer[: len(contents)], np.frombuffer(contents, np.uint8))
        self._loans[peer, message.number] = buffer, time.monotonic()
        if self._minding is None or self._minding.done():
            self._minding = asyncio.create_task(self._mind_loans())
        return Loan(message.number, agent.name, agent.metadata, agent.reach, buffer.ctypes.data, len(contents))

    async def _mind_loans(self) -> None:
        """While any loan is out, answers its reader, and takes it back if its lease ends."""
        while self._loans:
            await asyncio.sleep(poll_interval_s(max(lent_s for _, lent_s in self._loans.values())))
            await self._agent.answer_readers()
            self._loans = {key: loan for key, loan in self._loans.items() if time.monotonic() - loan[1] < LEASE_S}


def _nixl_between(first: Reach, second: Reach) -> Transport | None:
    if first.machine == second.machine:
        return "nixl-shared-memory"
    return "nixl-rdma" if first.rdma and second.rdma else None

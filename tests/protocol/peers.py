"""Test ends of a connection: an echoing listener, a caller, and a relay that records the bytes between them."""

import asyncio
import contextlib
import socket

import zmq

from tests.waiting import until
from tokenyard.protocol.addresses import Address, address_of, listen_on
from tokenyard.protocol.generation import Refused
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.protocol.sockets.listener import Listener

GREETING = Refused(1, "Nobody else should read this.")


class Echo(contextlib.AbstractContextManager):
    def __init__(self, listening=None, plain=False):
        self.heard = []
        self.listener = Listener(listening or listen_on("127.0.0.1"), Refused, self._answer, plain)
        self.address = self.listener.address

    def _answer(self, peer, message):
        self.heard.append(message)
        self.listener.send(peer, message)

    def __exit__(self, *_):
        self.listener.close()


class Caller(contextlib.AbstractContextManager):
    def __init__(self, address, accepts=Refused):
        self.heard = []
        self.disconnects = 0
        self.dialer = Dialer(address, accepts, self.heard.append, self._count)

    def _count(self):
        self.disconnects += 1

    async def answer_to(self, message=GREETING):
        """Repeats the message until there is an answer, as the processes of a fleet do."""
        self.heard.clear()
        await until(lambda: self.heard or (self.dialer.send(message) and False))
        return self.heard[0]

    async def is_turned_away(self, message=GREETING):
        await until(lambda: self.heard or self.disconnects >= 2 or (self.dialer.send(message) and False))
        return not self.heard

    def __exit__(self, *_):
        self.dialer.close()


@contextlib.contextmanager
def bare_socket(kind=zmq.DEALER):
    with zmq.Context() as context, context.socket(kind) as bare:
        bare.linger = 0
        yield bare


@contextlib.asynccontextmanager
async def relay(address):
    """Gives another address for a listener, and the bytes that have passed through it in each direction."""
    target, passed = Address.parse(address), (bytearray(), bytearray())

    async def pump(reader, writer, record):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                record.extend(data)
                writer.write(data)

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(target.host, target.port)
        await asyncio.gather(pump(near_reader, far_writer, passed[0]), pump(far_reader, near_writer, passed[1]))

    listening = listen_on("127.0.0.1")
    with contextlib.closing(await asyncio.start_server(connect, sock=listening)):
        yield address_of(listening, target.plain), passed


async def hangs_up_on(address, data):
    """Writes some bytes to a listener, and waits for it to close the connection."""
    reader, writer = await asyncio.open_connection(*Address.parse(address)[:2])
    writer.write(data)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 20)


def unused_port():
    """Bound, so that nobody else takes it, and refusing connections until it is told to listen."""
    bound = socket.socket()
    bound.bind(("127.0.0.1", 0))
    return bound

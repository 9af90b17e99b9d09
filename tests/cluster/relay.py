"""Passes the connections to an inherited socket on to HOST and PORT, until its input is closed."""

import asyncio
import contextlib
import socket
import sys


async def copy(reader, writer):
    with contextlib.closing(writer):
        while chunk := await reader.read(65536):
            writer.write(chunk)


async def main(descriptor, host, port):
    async def relay(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await asyncio.start_server(relay, sock=socket.socket(fileno=int(descriptor)))
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""The tests that start NIXL. test_nixl.py runs them in a network namespace with no way out."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import socket
import subprocess
import sys
import types

import psutil
import pytest
from msgspec.structs import replace

from tests.waiting import until
from tests.worker.engine import ledger
from tests.worker.requests import random_prompt, request, tokens_of
from tests.worker.server.probe import Probe, listening
from tokenyard.frontend.api.operations import WorkerStatus
from tokenyard.protocol.routing import Load, Member
from tokenyard.protocol.secret import use_secret
from tokenyard.protocol.transfer import Fetch, Loan, Reach
from tokenyard.worker import worker
from tokenyard.worker.kv_transfer import connector, nixl_agent, nixl_transport
from tokenyard.worker.kv_transfer.nixl_agent import NUM_BUFFERS, NixlAgent
from tokenyard.worker.kv_transfer.nixl_transport import NixlBlockServer, NixlReader
from tokenyard.worker.kv_transfer.transport import ZmqTransport
from tokenyard.worker.server import attempts, server, service

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run test_nixl.py, which isolates these tests."
use_secret("s" * 32)
# NIXL asks which CUDA build of itself to load, and without this would spend seconds importing torch to find out.
sys.modules["cuda.bindings"] = types.SimpleNamespace(__version__="12")

pytestmark = pytest.mark.anyio

CHUNK_BYTES = 1 << 20


def contents_of(hashes):
    return random.Random(hashes[0]).randbytes(CHUNK_BYTES)


async def read(hashes):
    return memoryview(contents_of(hashes))


def new_agent():
    return NixlAgent(CHUNK_BYTES, rdma=False)


async def all_buffers_return(*agents):
    gc.collect()  # an exception's traceback may refer to one
    await until(lambda: all(agent.num_free_buffers == NUM_BUFFERS for agent in agents))


async def fetch(reader, address, name=b"block"):
    """Checks the bytes of one chunk, and returns the transport that carried them."""
    with contextlib.closing(reader.connect(address)) as transport:
        assert bytes(await transport.read([name])) == contents_of([name])
    return reader.last_transport


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def reader():
    return NixlReader(new_agent())


@pytest.fixture
async def lender():
    with contextlib.closing(lender := NixlBlockServer(new_agent(), listening(), read)):
        yield lender


@pytest.fixture
def other_process():
    """A lender in a process of its own, and its address."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def before_each_read(monkeypatch, action):
    """Runs `action` between a loan and its transfer. It returns the loan to read."""
    original = NixlAgent.read

    async def patched(agent, loan, buffer):
        await original(agent, await action(loan), buffer)

    monkeypatch.setattr(NixlAgent, "read", patched)


@pytest.mark.parametrize(
    ("lends", "borrows", "offered", "used"),
    [
        (True, True, "nixl-shared-memory", "nixl-shared-memory"),
        (True, False, "nixl-shared-memory", "zeromq-encrypted"),
        (False, True, "zeromq-encrypted", "zeromq-encrypted"),
    ],
)
async def test_workers_with_and_without_nixl_exchange_blocks(monkeypatch, lends, borrows, offered, used):
    monkeypatch.setattr(nixl_transport, "MIN_LOAN_BYTES", 1)
    for module in (connector, worker):
        monkeypatch.setattr(module, "CHUNK_BYTES", 256)
    monkeypatch.setattr(attempts, "SILENCE_S", 1000)  # a probe does not ping
    monkeypatch.setattr(server, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(service, "LINGER_S", 0)
    prompt, probes = random_prompt(201, vocab_size=ledger.VOCAB_SIZE), []
    try:
        for use_nixl in (lends, borrows):
            probes.append(Probe("ledger", 10, lambda *_: ledger.ledger_engine()[0], use_nixl, kind="simulated"))
            await until(lambda: probes[-1].info and probes[-1].info.state == "ready")
        source, target = probes
        await source.generate(request(prompt, 1))
        deltas = await target.generate(request(prompt, 8, fetch_from=source.info.blocks_address))
        assert (deltas[0].prompt.cached_tokens, tokens_of(deltas)) == (200, ledger.continuation(prompt, 8))
        await asyncio.gather(source.emptied(), target.emptied())
        shown = [WorkerStatus.of(Member(each.info, each.occupancy, each.all(Load)[-1].rates)) for each in probes]
        assert [each.kv_transport for each in shown] == [offered, used]
        assert shown[1].kv_fetch_bytes_per_s > 0
    finally:
        for probe in probes:
            probe.frontend.close()
            probe.worker.drain()
            await probe.running
            probe.router.close()


async def test_an_agent_listens_on_no_port():
    before = psutil.Process().net_connections()
    agent = new_agent()
    assert agent.metadata
    assert set(psutil.Process().net_connections()) <= set(before)


async def test_more_chunks_at_once_than_there_are_buffers_all_arrive(reader, lender):
    names = [bytes([number]) for number in range(NUM_BUFFERS + 8)]
    with contextlib.closing(transport := reader.connect(lender.address)):
        chunks = await asyncio.gather(*(transport.read([name]) for name in names))
    assert reader.agent.num_free_buffers == 0
    assert all(bytes(chunk) == contents_of([name]) for chunk, name in zip(chunks, names, strict=True))
    chunks.clear()
    await all_buffers_return(reader.agent, lender._agent)


async def test_a_reader_on_another_machine_gets_its_blocks_encrypted(reader, lender):
    reader.agent.reach = Reach("another machine", rdma=True)
    assert await fetch(reader, lender.address) == "zeromq-encrypted"


async def test_buffers_lent_to_a_vanished_reader_come_back(reader, lender, monkeypatch):
    monkeypatch.setattr(nixl_transport, "LEASE_S", 1000)
    with contextlib.closing(vanishing := ZmqTransport(lender.address)):
        for number in range(NUM_BUFFERS):
            assert isinstance(await vanishing._ask(Fetch(number, [b"other"], reader.agent.reach)), Loan)
    assert await fetch(reader, lender.address) == "zeromq-encrypted"
    monkeypatch.setattr(nixl_transport, "LEASE_S", 0)
    await all_buffers_return(lender._agent)
    monkeypatch.setattr(nixl_transport, "LEASE_S", 1000)
    assert await fetch(reader, lender.address) == "nixl-shared-memory"


async def test_what_is_read_after_its_lease_is_thrown_away(reader, lender, monkeypatch):
    async def outlast_the_lease(loan):
        await all_buffers_return(lender._agent)
        reused = lender._agent.take_buffer()
        assert reused.ctypes.data == loan.address
        reused[:] = 0
        return loan

    monkeypatch.setattr(nixl_transport, "LEASE_S", 0)
    before_each_read(monkeypatch, outlast_the_lease)
    assert await fetch(reader, lender.address) == "zeromq-encrypted"


@pytest.mark.parametrize("damage", [{"metadata": b"junk"}, {"address": 4096}, {"length": CHUNK_BYTES + 1}], ids=str)
async def test_a_failed_transfer_falls_back_to_zeromq_and_is_tried_again_later(
    reader, lender, monkeypatch, caplog, damage
):
    async def spoil(loan):
        return replace(loan, **damage)

    with monkeypatch.context() as patches:
        before_each_read(patches, spoil)
        assert await fetch(reader, lender.address) == "zeromq-encrypted"
    assert f"NIXL cannot read from the peer at {lender.address}" in caplog.text
    assert await fetch(reader, lender.address) == "zeromq-encrypted"
    reader._retry_s[lender.address] = 0
    assert await fetch(reader, lender.address) == "nixl-shared-memory"
    await all_buffers_return(reader.agent, lender._agent)


async def test_a_lender_is_reached_again_after_its_idle_connection_is_closed(reader, lender, monkeypatch):
    monkeypatch.setattr(nixl_agent, "IDLE_S", 0)
    for name in (b"first", b"second", b"third"):
        assert await fetch(reader, lender.address, name) == "nixl-shared-memory"


async def test_a_lender_that_is_killed_during_a_loan_costs_only_that_fetch(reader, lender, other_process, monkeypatch):
    async def kill(loan):
        process.kill()
        process.wait()
        return loan

    process, address = other_process
    assert await fetch(reader, address) == "nixl-shared-memory"
    with monkeypatch.context() as patches, pytest.raises(ConnectionError):
        before_each_read(patches, kill)
        await fetch(reader, address)
    assert await fetch(reader, lender.address) == "nixl-shared-memory"
    await all_buffers_return(reader.agent)


async def test_a_transfer_from_a_frozen_lender_keeps_its_buffer_until_it_ends(reader, other_process, monkeypatch):
    process, address = other_process
    with contextlib.closing(transport := ZmqTransport(address)):
        loan = await transport._ask(Fetch(0, [b"block"], reader.agent.reach))
    process.send_signal(signal.SIGSTOP)  # before it has accepted NIXL's connection
    os.waitpid(process.pid, os.WUNTRACED)
    monkeypatch.setattr(nixl_agent, "SILENCE_S", 0.1)
    with pytest.raises(nixl_agent.NixlError, match="has not ended"):
        await reader.agent.read(loan, reader.agent.take_buffer())
    gc.collect()
    assert reader.agent.num_free_buffers == NUM_BUFFERS - 1
    process.send_signal(signal.SIGCONT)
    await all_buffers_return(reader.agent)


async def lend_for_ever():
    nixl_transport.LEASE_S = 1000
    print(NixlBlockServer(new_agent(), listening(), read).address, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(lend_for_ever())

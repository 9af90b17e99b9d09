"""Hands over KV of an 8B model's size between engines with slow steps, beside the rate of the link alone."""

import asyncio
import contextlib
import math
import socket
import time
from multiprocessing.connection import Connection
from statistics import median

import numpy as np

from ...protocol.addresses import listen_on
from ...protocol.blocks import BLOCK_SIZE, BlockHash
from ...protocol.model import ModelCard
from ...protocol.secret import current_secret, use_secret
from ...worker.engine.engine import Engine
from ...worker.engine.step import Limits
from ...worker.kv_cache.allocation import BlockIds
from ...worker.kv_transfer.connector import CHUNK_BYTES, CHUNKS_IN_FLIGHT
from ...worker.kv_transfer.transport import ZmqBlockServer, ZmqTransport
from ...worker.runner.simulated import SimulatedRunner
from ...worker.runner.simulated_timing import Timing
from ...worker.settings import EngineSettings
from .driven_worker import SPAWN, driving, exit_with_parent
from .handover import PROMPT_TOKENS, hand_over

STEP_S = 0.3
TOKEN_BYTES = Timing().kv_bytes_per_token

_VOCAB_SIZE = 1000
_LIMITS = Limits(blocks=PROMPT_TOKENS // BLOCK_SIZE + 16, model_len=2048, sequences=8, step_tokens=8192)


class _RealBytesRunner(SimulatedRunner):
    """A simulated runner whose blocks take their real size in memory. Its steps leave the cores free, as a GPU's do."""

    def __init__(self) -> None:
        super().__init__(Timing.fixed(STEP_S), _VOCAB_SIZE, BLOCK_SIZE)
        self._blocks = np.ones((_LIMITS.blocks, BLOCK_SIZE * TOKEN_BYTES), np.uint8)

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        for block, row in zip(block_ids[0], np.frombuffer(out, np.uint8).reshape(len(block_ids[0]), -1), strict=True):
            row[:] = self._blocks[block]

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._blocks[block_ids[0]] = np.frombuffer(contents, np.uint8).reshape(len(block_ids[0]), -1)


async def measure_wire(encrypted: bool, runs: int) -> str:
    settings, size = EngineSettings("no model", kind="simulated"), PROMPT_TOKENS * TOKEN_BYTES
    ours, theirs = SPAWN.Pipe()
    (sender := SPAWN.Process(target=_send_bytes, args=(encrypted, current_secret(), theirs), daemon=True)).start()
    try:
        async with driving(settings, _start, encrypted) as lender, driving(settings, _start, encrypted) as reader:
            address, links_s, handovers_s = ours.recv_bytes().decode(), [], []
            for _ in range(runs):
                links_s.append(await _time_link(address, size))
                handovers_s.append((await hand_over(lender, reader, PROMPT_TOKENS, BLOCK_SIZE))[1])
    finally:
        sender.kill()
    link_s, handover_s = median(links_s), median(handovers_s)
    return (
        f"wire, {'encrypted' if encrypted else 'plain'}: {handover_s:.3f} s for {size / 1e6:.0f} MB over a link of "
        f"{size / link_s / 1e9:.2f} GB/s (target: at most {1.25 * link_s + STEP_S:.3f} s)"
    )


def _start(settings: EngineSettings, rendezvous: socket.socket) -> Engine:
    card = ModelCard("simulated", BLOCK_SIZE, _VOCAB_SIZE, _LIMITS.model_len, max_num_seqs=_LIMITS.sequences)
    return Engine(card, _LIMITS, _RealBytesRunner(), BLOCK_SIZE * TOKEN_BYTES)


async def _time_link(address: str, size: int) -> float:
    """How long `size` bytes take in the connector's chunks, from a process that has them ready."""
    count, slots, began_s = math.ceil(size / CHUNK_BYTES), asyncio.Semaphore(CHUNKS_IN_FLIGHT), time.monotonic()

    async def read_chunk() -> None:
        async with slots:
            await transport.read([])

    with contextlib.closing(transport := ZmqTransport(address)):
        await asyncio.gather(*(read_chunk() for _ in range(count)))
    return (time.monotonic() - began_s) * size / (count * CHUNK_BYTES)


def _send_bytes(encrypted: bool, secret: str | None, parent: Connection) -> None:
    chunk = np.ones(CHUNK_BYTES, np.uint8).data

    async def read(_: list[BlockHash]) -> memoryview:
        return chunk

    async def serve() -> None:
        server = ZmqBlockServer(listen_on("127.0.0.1"), read, plain=not encrypted)
        parent.send_bytes(server.address.encode())
        await asyncio.Event().wait()

    exit_with_parent()
    use_secret(secret)
    asyncio.run(serve())

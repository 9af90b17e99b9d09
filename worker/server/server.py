"""A worker's sockets and states, on an event loop of their own, so that a long step never looks like silence."""

import asyncio
import contextlib
import os
import socket
import time
from functools import partial

from msgspec import structs

from ...protocol.addresses import listen_on
from ...protocol.blocks import BlockHash
from ...protocol.generation import Drain, DrainAsked, Generate, Hold, Ping, Pong, PoolingRequest, Refused, ToWorker
from ...protocol.routing import HEARTBEAT_S, SILENCE_S, Rates, TierUse, WorkerInfo
from ...protocol.sockets.listener import Listener, Peer
from ..engine.engine import Engine
from ..engine.grammar import GrammarCompiler
from ..engine.loop import AnyEngine, EngineLoop
from ..engine.report import Report
from ..kv_transfer.connector import KVConnector
from ..kv_transfer.nixl_agent import NixlAgent
from ..kv_transfer.nixl_transport import NixlBlockServer, NixlReader
from ..kv_transfer.tier import TierStore
from ..kv_transfer.transport import ZmqBlockServer, ZmqTransport
from ..runner.simulated import SimulatedLink, modelled_block_bytes
from ..runner.simulated_timing import Timing
from ..settings import WorkerSettings
from .event_publisher import EventPublisher
from .service import Service


class WorkerServer:
    """Listens for frontends and reports to the router. It answers pings even while the model is loading."""

    def __init__(self, settings: WorkerSettings, listening: socket.socket) -> None:
        self._settings = settings
        self._service: Service | None = None
        self._blocks: ZmqBlockServer | None = None
        self._nixl_reader: NixlReader | None = None
        self._tiers: list[TierStore] = []
        self._engine: AnyEngine | None = None  # once it has loaded
        self._listener: Listener[ToWorker] = Listener(listening, ToWorker, self._receive)
        info = WorkerInfo(
            settings.id,
            settings.model_name,
            self._listener.address,
            settings.host,
            os.getpid(),
            settings.role,
            simulated=settings.engine.kind == "simulated",
            max_waiting=settings.max_waiting,
        )
        self._publisher = EventPublisher(settings.router_address, info)
        self._drain_asked = asyncio.Event()
        self._supervisor: Peer | None = None  # the sender of the last `Hold`
        self._held_until_s = 0.0
        self._released = asyncio.Event()  # by the supervisor's own `Drain`
        self._heartbeats = asyncio.create_task(self._send_heartbeats())

    async def serve(
        self,
        loop: EngineLoop,
        grammar_compiler: GrammarCompiler | None,
        tiers: list[TierStore],
        nixl: NixlAgent | None,
        reports: asyncio.Queue[Report],
    ) -> None:
        """Serves an engine until it has drained."""
        self._engine = engine = loop.engine
        connector, self._tiers = None, tiers
        lending: dict[str, object] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(loop.stop)
            if isinstance(engine, Engine) and engine.block_bytes:
                self._nixl_reader = NixlReader(nixl) if nixl else None
                connect = self._nixl_reader.connect if self._nixl_reader else ZmqTransport
                connector = stack.enter_context(contextlib.closing(KVConnector(engine, loop.wake, connect, tiers)))
                self._blocks = blocks = self._serve_blocks(connector, engine, nixl)
                stack.callback(blocks.close)
                token_bytes = modelled_block_bytes(engine) // engine.card.block_size
                if engine.card.shares_blocks:
                    lending = {
                        "blocks_address": blocks.address,
                        "kv_transport": blocks.transport,
                        "kv_token_bytes": token_bytes,
                    }
            self._service = service = Service(
                loop, connector, grammar_compiler, self._listener.send, self._settings.max_waiting
            )
            self._publisher.publish(await reports.get(), self._rates(engine))
            step_tokens = engine.limits.step_tokens
            self._publisher.send_snapshot(state="ready", card=engine.card, max_step_tokens=step_tokens, **lending)
            self._send_heartbeat()
            # If the relay fails, so must the worker. It would go on answering pings, and its streams would hang.
            async with asyncio.TaskGroup() as group:
                relay = group.create_task(self._relay(loop, service, reports))
                await self._drained(service)
                relay.cancel()

    def drain(self) -> None:
        self._drain_asked.set()
        if self._supervisor is not None:
            self._listener.send(self._supervisor, DrainAsked())

    def close(self) -> None:
        self._heartbeats.cancel()
        self._publisher.close()
        self._listener.close()

    def _serve_blocks(self, connector: KVConnector, engine: Engine, nixl: NixlAgent | None) -> ZmqBlockServer:
        link = SimulatedLink(Timing(), engine.card.block_size)

        async def read_over_link(hashes: list[BlockHash]) -> memoryview:
            contents = await connector.read(hashes)
            await asyncio.sleep(link.delay_s(contents, time.monotonic()))
            return contents

        read = connector.read if modelled_block_bytes(engine) == engine.block_bytes else read_over_link
        server = partial(NixlBlockServer, nixl) if nixl else ZmqBlockServer
        plain = not self._settings.encrypt_blocks
        return server(listen_on(self._settings.host), read, plain, connector.take_offer, connector.look_up)

    def _rates(self, engine: AnyEngine) -> Rates:
        rates, reader = engine.stats.rates(), self._nixl_reader
        return structs.replace(rates, fetch_transport=reader.last_transport) if reader else rates

    def _send_heartbeat(self) -> None:
        for tier in self._tiers:
            self._publisher.record_blocks(tier.name, *tier.take_changes())
        self._publisher.tier_use = tuple(map(self._use_of, self._tiers))
        self._publisher.send_heartbeat()

    def _use_of(self, tier: TierStore) -> TierUse:
        """A tier's size and use. Those of a simulated engine are scaled up to the KV that its dummy bytes stand for."""
        assert isinstance(self._engine, Engine)
        scale = modelled_block_bytes(self._engine) // self._engine.block_bytes
        return TierUse(tier.name, tier.capacity_bytes * scale, tier.used_bytes * scale, tier.blocks_loaded)

    async def _drained(self, service: Service) -> None:
        await self._drain_asked.wait()
        while not self._released.is_set() and time.monotonic() < self._held_until_s:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._released.wait()
        self._publisher.send_snapshot(state="draining")
        await asyncio.sleep(HEARTBEAT_S)  # requests that were placed here before that are still to come
        while not service.idle:
            await asyncio.sleep(HEARTBEAT_S / 10)

    async def _relay(self, loop: EngineLoop, service: Service, reports: asyncio.Queue[Report]) -> None:
        while True:
            report = await reports.get()
            # The router first, so that it knows of a stream's blocks before the frontend can ask about them.
            self._publisher.publish(report, self._rates(loop.engine))
            service.deliver(report)
            for prefix in report.saves:
                if self._blocks and prefix.offer_to:
                    self._blocks.offer(prefix.offer_to, prefix.hashes)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S / 2)
            self._send_heartbeat()
            if self._service:
                self._service.drop_abandoned()

    def _receive(self, peer: Peer, message: ToWorker) -> None:
        match message:
            case Drain() if peer == self._supervisor:
                self._released.set()
                self._drain_asked.set()
            case Drain():
                self.drain()
            case Hold():
                self._supervisor, self._held_until_s = peer, time.monotonic() + SILENCE_S
                if self._drain_asked.is_set():
                    self.drain()  # asks again, since any message may be lost
            case _ if self._service:
                self._service.receive(peer, message)
            case Ping(attempts):
                self._listener.send(peer, Pong(dict.fromkeys(attempts)))
            case Generate(attempt) | PoolingRequest(attempt):
                self._listener.send(peer, Refused(attempt, "The model is still loading.", HEARTBEAT_S))

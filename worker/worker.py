"""One worker: an engine on the caller's thread, and a server on another."""

import asyncio
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import uvloop

from ..protocol.addresses import address_of, listen_on
from ..protocol.identity import changed_while_loading, tokenizer_digest
from ..protocol.model import ModelCard
from .engine.engine import Engine
from .engine.grammar import GrammarCompiler
from .engine.loop import AnyEngine, EngineLoop
from .engine.report import Report
from .kv_transfer.connector import CHUNK_BYTES
from .kv_transfer.nixl_agent import NixlAgent, start_nixl
from .kv_transfer.opening import open_tiers
from .runner.simulated import modelled_block_bytes
from .server.server import WorkerServer
from .settings import EngineSettings, WorkerSettings
from .startup.startup import start_engine


class Worker:
    """A worker process's first rank: it loads a model, and serves it until it has drained."""

    def __init__(self, settings: WorkerSettings) -> None:
        """Starts to listen, and tells the router that this worker is starting."""
        self._settings = settings
        listening = listen_on(settings.host)
        self._rendezvous = listen_on("127.0.0.1")  # all ranks are on this machine
        self.address, self.rendezvous = address_of(listening), address_of(self._rendezvous)
        self._io = uvloop.new_event_loop()
        threading.Thread(target=self._io.run_forever, name="io", daemon=True).start()

        async def listen() -> WorkerServer:
            return WorkerServer(settings, listening)

        self._server = asyncio.run_coroutine_threadsafe(listen(), self._io).result()

    def run(self, start: Callable[[EngineSettings, socket.socket], AnyEngine] = start_engine) -> None:
        """Loads the model, and serves until drained. Raises `SetupError` if the model cannot be served.

        A test or a benchmark may make the engine with a `start` of its own.
        """
        settings = self._settings.engine
        try:
            with self._rendezvous:
                loop = EngineLoop(start(settings, self._rendezvous))
            if isinstance(loop.engine, Engine) and loop.engine.adapter_loader:
                loop.engine.adapter_loader.on_end = loop.wake
            samples = settings.kind == "torch" and isinstance(loop.engine, Engine)
            grammar_compiler = _load_grammar_compiler(Path(settings.folder), loop.engine.card) if samples else None
            tiers = open_tiers(settings, loop.engine)
            nixl = _start_nixl(self._settings, loop.engine)
            reports: asyncio.Queue[Report] = asyncio.Queue()
            serving = asyncio.run_coroutine_threadsafe(
                self._server.serve(loop, grammar_compiler, tiers, nixl, reports), self._io
            )
            loop.run(lambda report: self._io.call_soon_threadsafe(reports.put_nowait, report))
            serving.result()
        finally:
            self._io.call_soon_threadsafe(self._server.close)

    def drain(self) -> None:
        """Any thread or signal handler may call this."""
        self._io.call_soon_threadsafe(self._server.drain)


def _start_nixl(settings: WorkerSettings, engine: AnyEngine) -> NixlAgent | None:
    """Starts NIXL only for an engine that has real KV to share."""
    if not (settings.use_nixl and isinstance(engine, Engine) and engine.card.shares_blocks):
        return None
    if modelled_block_bytes(engine) != engine.block_bytes:
        return None
    return start_nixl(max(CHUNK_BYTES, engine.block_bytes), settings.host, plain=not settings.encrypt_blocks)


def _load_grammar_compiler(folder: Path, card: ModelCard) -> GrammarCompiler:
    """The compiler is the last to read the tokenizer, which must still be the one that the card names."""
    grammar_compiler = GrammarCompiler(folder, card.vocab_size)
    if tokenizer_digest(folder) != card.tokenizer:
        raise changed_while_loading(folder)
    return grammar_compiler


def follow(settings: EngineSettings, rank: int, rendezvous: str) -> None:
    """Runs one of the later ranks of a tensor-parallel worker, until the first rank exits."""
    from .startup import ranks

    ranks.follow(settings, rank, rendezvous)

"""Starts NIXL where it is installed, and reads other workers' memory with it.

UCX, which NIXL runs on, asks a peer for no secret, and its TCP transport would let whoever connects read and write the
whole process. So it is given only shared memory, which the kernel keeps to one user, and RDMA where that is allowed.
"""

import asyncio
import contextlib
import importlib
import importlib.util
import logging
import mmap
import os
import time
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...protocol.addresses import Address
from ...protocol.routing import SILENCE_S
from ...protocol.transfer import Loan, Reach

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Buffer: TypeAlias = NDArray[np.uint8]

NUM_BUFFERS = 32

IDLE_S = 60.0
"""The connection to a lender is closed once it has been unused for this long, since the lender may be gone."""

_RDMA_DEVICES = Path("/sys/class/infiniband")
_KEPT_VARIABLES = ("NIXL_LOG_LEVEL", "NIXL_PLUGIN_DIR")  # others can name a metadata store, or open a metrics port


class NixlError(Exception):
    """A transfer has failed, or has not ended in time."""


@dataclass(slots=True)
class _Lender:
    transfers: int = 0  # in flight
    close_after_s: float = 0.0


class NixlAgent:
    """A NIXL agent with its registered buffers. It belongs to one event loop, and calls NIXL on a thread of its own."""

    def __init__(self, buffer_bytes: int, rdma: bool) -> None:
        self.name = uuid.uuid4().hex
        self.reach = Reach(_machine(), rdma)
        _confine(rdma)
        nixl = importlib.import_module("nixl")
        library_log = logging.getLogger("nixl")  # which the import has pointed at stdout
        library_log.handlers, library_log.propagate = [], True
        library_log.setLevel(logging.WARNING)
        # A progress thread would spin on a core, and a listener would bind every interface.
        self._agent = nixl.nixl_agent(
            self.name, nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False, backends=["UCX"])
        )
        self._buffer_bytes = buffer_bytes
        self._memory = mmap.mmap(-1, NUM_BUFFERS * buffer_bytes, mmap.MAP_PRIVATE)
        self._free_offsets = list(range(0, len(self._memory), buffer_bytes))
        start = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._agent.register_memory([(start, len(self._memory), 0, "")], "DRAM")
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._thread = ThreadPoolExecutor(1, "kv nixl")
        self._lenders: dict[str, _Lender] = {}  # by agent name; only that thread uses it
        self._transfers: set[asyncio.Task[str | None]] = set()

    @property
    def num_free_buffers(self) -> int:
        return len(self._free_offsets)

    def take_buffer(self) -> Buffer | None:
        """A registered buffer, or None if all are in use. It is free again once nothing refers to it or to a view."""
        if not self._free_offsets:
            return None
        buffer = np.frombuffer(self._memory, np.uint8, self._buffer_bytes, offset := self._free_offsets.pop())
        weakref.finalize(buffer, self._free_offsets.append, offset)
        return buffer

    async def read(self, loan: Loan, buffer: Buffer) -> None:
        """Copies a loan to the start of `buffer`. Raises `NixlError` if that fails."""
        if not 0 < loan.length <= len(buffer):
            raise NixlError(f"A loan of {loan.length} bytes does not fit a buffer of {len(buffer)}.")
        # The task outlives a timeout or a cancellation, and so keeps the buffer from reuse while a write may land.
        self._transfers.add(task := asyncio.create_task(self._transfer(loan, buffer)))
        task.add_done_callback(self._transfers.discard)
        await asyncio.wait([task], timeout=SILENCE_S)
        if failure := task.result() if task.done() else f"A transfer has not ended in {SILENCE_S:g} s.":
            raise NixlError(failure)

    async def answer_readers(self) -> None:
        """Does the lender's part of any transfers under way, such as accepting a connection."""
        await self._call(self._agent.get_new_notifs)

    async def _transfer(self, loan: Loan, buffer: Buffer) -> str | None:
        """Runs a transfer to its end, however long that takes. Returns why it failed, if it did."""
        began_s, handle, state = time.monotonic(), None, "ERR"
        try:
            handle = await self._call(self._prepare, loan, buffer)
            state = await self._call(self._agent.transfer, handle)
            while state == "PROC":
                await asyncio.sleep(poll_interval_s(began_s))
                state = await self._call(self._agent.check_xfer_state, handle)
            return None if state == "DONE" else "A transfer has ended with an error."
        except Exception as error:  # NIXL's errors have no other base class
            return repr(error)
        finally:
            self._thread.submit(self._finish, loan.agent, handle, succeeded=state == "DONE")

    def _prepare(self, loan: Loan, buffer: Buffer) -> Any:
        agent = self._agent
        self._close_unused()
        is_new = loan.agent not in self._lenders
        self._lenders.setdefault(loan.agent, _Lender()).transfers += 1
        if is_new:
            agent.add_remote_agent(loan.metadata)
        here, there = (
            agent.get_xfer_descs([(address, loan.length, 0)], "DRAM") for address in (buffer.ctypes.data, loan.address)
        )
        return agent.initialize_xfer("READ", here, there, loan.agent)

    def _finish(self, name: str, handle: Any, succeeded: bool) -> None:
        lender = self._lenders[name]
        lender.transfers -= 1
        lender.close_after_s = time.monotonic() + (IDLE_S if succeeded else 0)
        if handle is not None:
            handle.release()

    def _close_unused(self) -> None:
        for name, lender in list(self._lenders.items()):
            if not lender.transfers and lender.close_after_s <= time.monotonic():
                del self._lenders[name]
                with contextlib.suppress(Exception):  # NIXL forgets a lender by itself if it sees it disconnect
                    self._agent.remove_remote_agent(name)

    async def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


def start_nixl(buffer_bytes: int, host: str, plain: bool) -> NixlAgent | None:
    """An agent for a worker that listens on `host`, or None if NIXL is not installed or cannot start."""
    if importlib.util.find_spec("nixl") is None:
        return None
    try:
        return NixlAgent(buffer_bytes, may_use_rdma(host, plain))
    except Exception as error:
        log.warning("NIXL is installed but cannot start, so KV travels over ZeroMQ: %r", error)
        return None


def may_use_rdma(host: str, plain: bool) -> bool:
    """RDMA is not encrypted, and other machines can reach it, which a worker on loopback does not allow."""
    return plain and not Address(host, 0).is_loopback and any(_RDMA_DEVICES.glob("*"))


def poll_interval_s(since_s: float) -> float:
    """How long to sleep between polls of a transfer: a millisecond at first, and longer once it seems to be stuck."""
    return min(max((time.monotonic() - since_s) / 100, 0.001), 0.1)


def _confine(rdma: bool) -> None:
    """Sets what NIXL and UCX may open. They read the environment as they load."""
    settings = {
        "NIXL_CONFIG_FILE": os.devnull,
        "UCX_TLS": "self,posix,cma,ib" if rdma else "self,posix,cma",  # not sysv, whose segments the group can read
        "UCX_MM_ERROR_HANDLING": "y",  # or NIXL would not use shared memory
        "UCX_VFS_ENABLE": "n",
        "UCX_ERROR_SIGNALS": "",  # the worker keeps its own signal handlers
        "UCX_DEBUG_SIGNO": "0",
    }
    for name, value in list(os.environ.items()):
        is_ours = name in settings or (name.startswith("NIXL_") and name not in _KEPT_VARIABLES)
        if is_ours and value != settings.get(name):
            log.warning("%s is ignored, since Tokenyard decides what NIXL opens and contacts.", name)
            del os.environ[name]
    os.environ.update(settings)


def _machine() -> str:
    """The same for two processes if they can share memory: those of one user, on one kernel, in one container."""
    namespaces = [Path("/proc/self/ns", kind).readlink() for kind in ("pid", "ipc", "user")]
    return " ".join(map(str, [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.getuid(), *namespaces]))

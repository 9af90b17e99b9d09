"""Starts the ranks of a tensor-parallel worker. Rank 0 runs the engine, and the others repeat its runner's calls."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import TypeAlias

import msgspec
import psutil
import torch.distributed as dist

from ...protocol.heap import wait_for_work
from ...protocol.secret import current_secret, derived_key
from ..engine.engine import Engine
from ..engine.step import Bitmasks, ModelRunnerOutput, Runner, RunnerLost, SchedulerOutput
from ..kv_cache.allocation import BlockIds
from ..memory import freeze_gc
from ..models.tensor_parallel import TPGroup
from ..ops.cuda.requirements import check_requirements
from ..settings import EngineSettings
from .loading import load
from .rank_adapters import load_on_every_rank, serve_adapter_loads
from .rank_copies import RankCopies, serve_copies

_START_TIMEOUT = timedelta(hours=1)
"""NCCL's ranks meet in the store at their first collective, which one may reach long after another's self-check."""

_THREAD_END_S = 5  # a follower's threads end with rank 0's connections, unless one is stuck in an adapter's file


class _Sample(msgspec.Struct, frozen=True, tag=True):
    """A call of `Runner.sample`."""

    bitmasks: Bitmasks


_Call: TypeAlias = SchedulerOutput | _Sample


class _LeaderRunner:
    """Rank 0's `Runner`, which sends each step to the other ranks before making it.

    Calls go over plain connections, since a collective would time out while the worker is idle.
    """

    def __init__(self, runner: Runner, followers: list[Connection], copies: RankCopies) -> None:
        self._runner = runner
        self._followers = followers
        self._copies = copies
        self.lookahead = runner.lookahead

    def forward(self, step: SchedulerOutput) -> None:
        with _lost_on_error():
            self._broadcast(step)
            self._runner.forward(step)

    def sample(self, bitmasks: Bitmasks) -> Callable[[], ModelRunnerOutput]:
        with _lost_on_error():
            self._broadcast(_Sample(bitmasks))
            return self._runner.sample(bitmasks)

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        self._copies.read(block_ids, out)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._copies.write(block_ids, contents)

    def _broadcast(self, call: _Call) -> None:
        message = msgspec.msgpack.encode(call)
        for follower in self._followers:
            follower.send_bytes(message)


@contextlib.contextmanager
def _lost_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunnerLost("The ranks may no longer be in step.") from error


def lead(settings: EngineSettings, rendezvous: socket.socket) -> Engine:
    """Makes rank 0's engine: waits for the other ranks to connect to `rendezvous`, and loads the model with them."""
    host, ranks = rendezvous.getsockname()[0], settings.tensor_parallel
    # torch's TCPStore would be open to every user of the machine. Only this user can open this file, which has no name.
    path = f"/proc/{os.getpid()}/fd/{os.memfd_create('ranks')}"
    store = dist.FileStore(path, ranks)
    followers = [_accept_follower(rendezvous) for _ in range(1, ranks)]
    for follower in followers:
        follower.send_bytes(path.encode())
    copiers = [_accept_follower(rendezvous) for _ in followers]  # each connects again once it has the path
    for follower in followers:
        follower.send_bytes(b"")  # only now may it make its third connection, so that the kinds are not mixed up
    loaders = [_accept_follower(rendezvous) for _ in followers]
    loaded = load(settings, _enter_group(settings, 0, host, store))
    if own := loaded.load_adapter:
        loaded = msgspec.structs.replace(loaded, load_adapter=partial(load_on_every_rank, own, loaders))
    return loaded.engine(_LeaderRunner(loaded.runner, followers, RankCopies(loaded.runner, copiers)))


def follow(settings: EngineSettings, rank: int, rendezvous: str) -> None:
    """Runs a rank other than 0: loads its share of the model, and repeats rank 0's calls until that rank exits."""
    leader = _connect(rendezvous)
    store = dist.FileStore(leader.recv_bytes().decode(), settings.tensor_parallel)
    copies = _connect(rendezvous)
    leader.recv_bytes()
    loads = _connect(rendezvous)
    host = rendezvous.removeprefix("tcp://").split(":")[0]
    loaded = load(settings, _enter_group(settings, rank, host, store))
    runner = loaded.runner
    threads = [threading.Thread(target=serve_copies, args=(runner, copies), name="kv copies", daemon=True)]
    if own := loaded.load_adapter:
        threads.append(threading.Thread(target=serve_adapter_loads, args=(own, loads), name="adapters", daemon=True))
    for thread in threads:
        thread.start()
    freeze_gc()
    decoder = msgspec.msgpack.Decoder(_Call)
    with contextlib.suppress(EOFError):
        while True:
            wait_for_work(leader.poll)
            match decoder.decode(leader.recv_bytes()):
                case SchedulerOutput() as step:
                    runner.forward(step)
                case _Sample(bitmasks):
                    runner.sample(bitmasks)
    for thread in threads:  # one that ended later would free the model while Python exits, and torch would abort
        thread.join(_THREAD_END_S)


def _connect(rendezvous: str) -> Connection:
    host, port = rendezvous.removeprefix("tcp://").split(":")
    leader = _connection(socket.create_connection((host, int(port))))
    answer_challenge(leader, _key())
    return leader


def _accept_follower(rendezvous: socket.socket) -> Connection:
    """Waits for a process to connect and prove that it holds the fleet's secret, since it will see every prompt."""
    while True:
        peer = _connection(rendezvous.accept()[0])
        try:
            deliver_challenge(peer, _key())
        except (AuthenticationError, EOFError, OSError):
            peer.close()
        else:
            return peer


def _key() -> bytes:
    return derived_key(current_secret() or "", "ranks")


def _connection(connected: socket.socket) -> Connection:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(connected.detach())


def _enter_group(settings: EngineSettings, rank: int, host: str, store: dist.Store) -> TPGroup:
    """Joins the ranks' process group, on the worker's own interface. Gloo and NCCL would each pick another.

    All ranks are on one machine.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    if settings.device == "cuda":
        check_requirements(settings.kernels)  # ahead of NCCL, whose own complaint would not say what to do
    backend = {"cpu": "gloo", "cuda": "nccl"}[settings.device]
    store.set_timeout(_START_TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=settings.tensor_parallel)
    return TPGroup(rank, settings.tensor_parallel, settings.reproducible)

"""Loads an adapter on every rank of a tensor-parallel worker. Each reads the node's store, and keeps its own share.

No collective is used, so a load waits for no step, and one that fails leaves the ranks in step.
"""

import contextlib
from multiprocessing.connection import Connection

import msgspec

from ...protocol.adapter import AdapterId
from ...protocol.errors import SetupError
from ..engine.adapter_loader import LoadAdapter, try_load
from ..engine.adapter_slots import AdapterLoad


def load_on_every_rank(own: LoadAdapter, followers: list[Connection], slot: int, adapter: AdapterId) -> None:
    """Rank 0's side. Given its first two arguments, this is a `LoadAdapter`."""
    for follower in followers:
        follower.send_bytes(msgspec.msgpack.encode((slot, adapter)))
    try:
        own(slot, adapter)
    finally:
        faults = [follower.recv_bytes() for follower in followers]
    if any(faults):
        raise SetupError(max(faults).decode())


def serve_adapter_loads(own: LoadAdapter, leader: Connection) -> None:
    """Another rank's side: makes its part of each load, and replies with its fault or nothing, until rank 0 exits."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            load = msgspec.msgpack.decode(leader.recv_bytes(), type=AdapterLoad)
            leader.send_bytes((try_load(own, load).fault or "").encode())

"""Copies adapters between the supervisor's store and those of a cluster's nodes, by Ray's tasks.

That is done before a request can name an adapter, so no request waits for Ray or for the supervisor.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocol.adapter import AdapterId
from ...protocol.errors import SetupError
from ..adapters.store import Store
from ..cluster.environment import restore_user_variables
from ..cluster.nodes import Node, NodeId

Result = TypeVar("Result")

PIECE_BYTES = 8 << 20
PIECES_AT_ONCE = 4
"""The most pieces in transit. They pass through Ray's object store, which is kept small."""

CALL_TIMEOUT_S = 60.0
REMOVAL_TIMEOUT_S = 5.0


def _use_store(name: str, method: Callable[..., Result], *arguments: object) -> Result:
    restore_user_variables()
    return method(Store(name), *arguments)


_task: Any = ray.remote(num_cpus=0, max_retries=0)(_use_store)  # a piece that is retried would be appended twice


class AdapterCopies:
    """A fleet's adapter stores: `own` on this machine, and one on each node. Its methods raise `SetupError`."""

    def __init__(self, name: str) -> None:
        self.own = Store(name)
        self._name = name
        self._node_locks: defaultdict[NodeId, asyncio.Lock] = defaultdict(asyncio.Lock)  # so that nothing is sent twice
        self._pieces = asyncio.Semaphore(PIECES_AT_ONCE)

    async def push(self, node: Node) -> None:
        """Gives a node every adapter that it lacks."""
        async with self._node_locks[node.id]:
            if own := self.own.held():
                for adapter in own - await self._on(node, Store.held):
                    await self._copy(adapter, self._here, partial(self._on, node))

    async def pull(self, node: Node) -> None:
        """Takes every adapter that this machine lacks from a node."""
        for adapter in await self._on(node, Store.held) - self.own.held():
            await self._copy(adapter, partial(self._on, node), self._here)

    async def keep_only(self, adapters: set[AdapterId], nodes: Iterable[Node]) -> None:
        """Removes every other adapter. A node that cannot be reached keeps its copies until a later call."""

        async def on_node(node: Node) -> None:
            with contextlib.suppress(SetupError):
                await self._on(node, Store.keep_only, adapters)

        async with contextlib.AsyncExitStack() as stack:
            for lock in list(self._node_locks.values()):
                await stack.enter_async_context(lock)
            self.own.keep_only(adapters)
        await asyncio.gather(*map(on_node, nodes))

    def remove(self, nodes: Iterable[Node]) -> None:
        """Removes the stores. It waits only a few seconds for the nodes, and raises nothing."""
        if self.own.held() and (tasks := [self._start(node, Store.remove) for node in nodes]):
            ray.wait(tasks, num_returns=len(tasks), timeout=REMOVAL_TIMEOUT_S)
        self.own.remove()

    async def _copy(
        self, adapter: AdapterId, source: Callable[..., Awaitable[Any]], target: Callable[..., Awaitable[Any]]
    ) -> None:
        transfer = secrets.token_hex(8)
        for start in itertools.count(0, PIECE_BYTES):
            async with self._pieces:
                piece = await source(Store.read_piece, adapter, start, PIECE_BYTES)
                await target(Store.write_piece, adapter, transfer, piece, is_last := len(piece) < PIECE_BYTES)
            if is_last:
                return

    async def _here(self, method: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.to_thread(method, self.own, *arguments)

    async def _on(self, node: Node, method: Callable[..., Result], *arguments: object) -> Result:
        """Calls a method of a node's store."""
        try:
            result: Result = await asyncio.wait_for(self._start(node, method, *arguments), CALL_TIMEOUT_S)
        except RayTaskError as error:
            raise SetupError(f"On the node {node.address}: {error.cause}") from error
        except (RayError, TimeoutError) as error:
            raise SetupError(f"The node {node.address} has not answered for its copies of the adapters.") from error
        return result

    def _start(self, node: Node, method: Callable[..., object], *arguments: object) -> Any:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        return _task.options(scheduling_strategy=there).remote(self._name, method, *arguments)

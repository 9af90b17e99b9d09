"""The supervisor's part in adapters: it owns the list, and keeps the bytes on the nodes for as long as they are needed.

A change is checked against the workers' cards, copied to their nodes and recorded, in that order, before any frontend
hears of it. So a request never names an adapter that its worker's node lacks.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from typing import NoReturn, Protocol

from ...protocol.adapter import AdapterId, LoraSupport, stored_modules
from ...protocol.adapter_list import AdapterList, ServedAdapter
from ...protocol.errors import SetupError
from ...protocol.reloading import AdapterChange, UnloadAdapter
from ..adapters.catalog import AdapterPlan, Catalog
from ..adapters.modules_flag import check_name
from ..cluster.nodes import Node
from ..planning.plan import Plan
from .adapter_copies import AdapterCopies
from .adapter_record import AdapterRecord

log = logging.getLogger(__name__)

UNUSED_S = 60.0
"""How long an unloaded adapter's bytes are kept after its last request, in case a cut-off frontend still uses it."""

_MAINTENANCE_INTERVAL_S = 0.25
_RETRY_S = 30.0


class Workers(Protocol):
    """What the manager needs to know of the workers. `Supervisor` implements it."""

    def nodes(self, only_with_adapters: bool) -> list[Node]:
        """The cluster's live nodes, or only those with a worker that takes adapters. One machine has none."""

    def lora_supports(self, plan: Plan) -> dict[str, set[LoraSupport]]:
        """For each model, the adapters that its loaded workers can run. Only workers that match `plan` count."""


class AdapterManager:
    """The list of adapters and their copies. Call `change` and `follow`, and write to the store, within `changing`."""

    def __init__(
        self,
        plan: Plan,
        fleet: Workers,
        read: Callable[[str, str, str, AdapterPlan], Awaitable[ServedAdapter]],
        report: Callable[[str], None],
    ) -> None:
        """`read` runs `store_adapter` in a child process. `report` gets each adapter that does not suit its model."""
        self._lock = asyncio.Lock()
        self._plan = plan
        self._fleet = fleet
        self._read = read
        self._report = report
        self._copies = AdapterCopies(plan.adapters.store)
        self._record = AdapterRecord(plan)
        self._catalog = self._recorded = self._record.load()
        self._publish(frozenset())
        self._has_resumed = False
        self._compatible: set[tuple[AdapterId, LoraSupport]] = set()  # the pairs that have passed the check
        self._last_used_s: dict[AdapterId, float] = {}  # of the stored adapters that are not listed
        self._in_use: Collection[AdapterId] | None = None
        self._now_s = 0.0
        self._recovered = asyncio.Event()  # set after the first `maintain`

    async def run(self) -> NoReturn:
        """Calls `maintain` several times a second, until cancelled."""
        while True:
            pause_s = _MAINTENANCE_INTERVAL_S
            try:
                await self.maintain()
            except SetupError as error:
                log.warning("The upkeep of the adapters is put off for %g s. %s", _RETRY_S, error)
                pause_s = _RETRY_S
            self._recovered.set()
            await asyncio.sleep(pause_s)

    async def maintain(self) -> None:
        """Restores lost copies, checks unchecked adapters, and removes unused copies. Raises `SetupError`."""
        async with self._lock:
            if not self._has_resumed:
                await self._resume()
            await self._recover()
            await self._drop_incompatible()
            await self._remove_unused()

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Holds the lock on the list and the store."""
        await self._recovered.wait()  # before the lock, since a reload holds that while its new workers wait for this
        async with self._lock:
            yield

    def note_use(self, in_use: Collection[AdapterId] | None, now_s: float) -> None:
        """Records the adapters of all open requests. None means that a frontend has yet to get the latest list."""
        self._in_use, self._now_s = in_use, now_s

    async def copy_to(self, node: Node) -> None:
        """Copies the adapters to the node of a worker that is about to load. Raises `SetupError`."""
        await self._recovered.wait()
        await self._copies.push(node)

    async def change(self, request: AdapterChange) -> str:
        """Loads or unloads one adapter, and returns a sentence that says so. A `SetupError` changes nothing."""
        if isinstance(request, UnloadAdapter):
            return await self._commit(self._catalog.unloading(request.name), self._plan)
        check_name(request.name)
        base = self._catalog.base_for(request, self._plan.adapters)
        adapter = await self._read(request.name, request.root, base, self._plan.adapters)
        changes = await self._commit(self._catalog.loading(adapter), self._plan)
        return changes or f"The adapter {request.name} has these contents already."

    async def follow(self, plan: Plan) -> str:
        """Applies a reload's adapters once its new workers have loaded. Returns what changed, in sentences.

        The reload fails unless every adapter, including those that requests loaded, suits the new weights and limits.
        """
        return await self._commit(self._catalog.following(plan.adapters), plan)

    def forget(self) -> None:
        """Removes the list and the copies from a cluster, when the fleet has ended."""
        if self._plan.ray_address is None:
            return
        if self._recorded != Catalog():
            self._record.save(Catalog())
        self._copies.remove(self._fleet.nodes(only_with_adapters=False))

    async def _commit(self, catalog: Catalog, plan: Plan) -> str:
        """Checks a catalog, copies its adapters to the nodes, saves it and publishes it. Returns what changed."""
        supports, before = self._fleet.lora_supports(plan), self._catalog
        for adapter in catalog.adapters.values():
            if adapter.model not in supports and adapter != before.adapters.get(adapter.name):
                raise SetupError(f"{adapter.model} has no worker yet, against which to check {adapter.name!r}.")
        if problems := await self._problems(catalog.adapters.values(), supports):
            raise SetupError(next(iter(problems.values())))
        if _ids(catalog) - _ids(before):
            await self._push_to_all()
        elif plan is not self._plan:
            await self._try_to_push()  # so that a reload mends a node that has lost its copies
        await self._save(catalog)
        self._plan, self._catalog = plan, catalog
        self._publish(self.listing.unchecked)
        return catalog.changes_from(before)

    async def _problems(
        self, adapters: Iterable[ServedAdapter], supports: dict[str, set[LoraSupport]]
    ) -> dict[str, str]:
        """For each adapter that its model's workers cannot run, its name and the reason."""
        problems = {}
        for adapter in adapters:
            for support in supports.get(adapter.model, ()):
                if (adapter.id, support) in self._compatible:
                    continue
                modules = await asyncio.to_thread(stored_modules, self._copies.own.folder / adapter.id)
                if problem := support.problem_with(modules):
                    problems[adapter.name] = f"The adapter {adapter.name!r} does not suit {adapter.model}. {problem}"
                else:
                    self._compatible.add((adapter.id, support))
        return problems

    async def _resume(self) -> None:
        """Merges this supervisor's config into its predecessor's list. New adapters are marked as unchecked."""
        before, catalog = self._catalog.adapters, self._catalog.resumed(self._plan.adapters)
        new = frozenset(name for name, each in catalog.adapters.items() if each != before.get(name))
        if new:
            await self._try_to_push()
        self._catalog, self._has_resumed = catalog, True
        self._publish(new)

    async def _recover(self) -> None:
        """Fetches from the nodes any listed adapter that this machine lacks, and unloads those that are lost."""
        if not self._catalog.adapters or _ids(self._catalog) <= self._copies.own.held():
            return
        results = [await _error_of(self._copies.pull(node)) for node in self._fleet.nodes(only_with_adapters=False)]
        held = self._copies.own.held()
        lost = [name for name, each in self._catalog.adapters.items() if each.id not in held]
        if lost and (failure := next(filter(None, results), None)):
            raise failure
        for name in lost:
            log.error("No copy of the adapter %s is left, so it is unloaded. Reload, or load it again.", name)
            self._drop(name)
        await self._push_to_all()

    async def _drop_incompatible(self) -> None:
        """Checks the adapters that were listed before any worker had loaded. Saves the list once all are checked."""
        if self._catalog.adapters:
            supports = self._fleet.lora_supports(self._plan)
            for name, problem in (await self._problems(self._catalog.adapters.values(), supports)).items():
                self._report(problem)
                self._drop(name)
            adapters = self._catalog.adapters
            if checked := {name for name in self.listing.unchecked if adapters[name].model in supports}:
                self._publish(self.listing.unchecked - checked)
        if not self.listing.unchecked:
            await self._save(self._catalog)

    async def _remove_unused(self) -> None:
        held, listed = self._copies.own.held(), _ids(self._catalog)
        in_use = held if self._in_use is None else set(self._in_use)
        self._last_used_s = {
            each: self._now_s if each in in_use else self._last_used_s.get(each, self._now_s) for each in held - listed
        }
        if unused := {each for each, used_s in self._last_used_s.items() if self._now_s - used_s >= UNUSED_S}:
            kept = (held - unused) | in_use
            await self._copies.keep_only(kept, self._fleet.nodes(only_with_adapters=False))
            self._compatible = {pair for pair in self._compatible if pair[0] in kept}

    async def _push_to_all(self) -> None:
        pushes = (_error_of(self._copies.push(node)) for node in self._fleet.nodes(only_with_adapters=True))
        if failure := next(filter(None, await asyncio.gather(*pushes)), None):
            raise failure

    async def _try_to_push(self) -> None:
        if failure := await _error_of(self._push_to_all()):
            log.warning("A node may lack some adapters until the next reload. %s", failure)

    async def _save(self, catalog: Catalog) -> None:
        if catalog != self._recorded:
            await asyncio.to_thread(self._record.save, catalog)
            self._recorded = catalog

    def _drop(self, name: str) -> None:
        self._catalog = self._catalog.unloading(name)
        self._publish(self.listing.unchecked)

    def _publish(self, unchecked: frozenset[str]) -> None:
        adapters = self._catalog.adapters
        names = unchecked.intersection(adapters)
        self.listing: AdapterList = AdapterList(secrets.token_hex(8), list(adapters.values()), names)


def _ids(catalog: Catalog) -> set[AdapterId]:
    return {each.id for each in catalog.adapters.values()}


async def _error_of(work: Awaitable[None]) -> SetupError | None:
    """Awaits `work`, and returns its error in place of raising it, so that one node's failure stops no other."""
    try:
        await work
    except SetupError as error:
        return error
    return None

"""Decides what a fleet's list of adapters becomes at a reload or a request. It has no I/O."""

from typing import Literal, Self

from msgspec import Struct, structs

from ...protocol.adapter_list import ServedAdapter
from ...protocol.errors import SetupError
from ...protocol.reloading import LoadAdapter


class UnknownAdapter(SetupError):
    """No adapter has the name that is to be unloaded."""


class AdapterPlan(Struct, frozen=True):
    """The adapters in the config, which are already in the store of the machine that read it."""

    store: str = "default"  # its name, on every node
    bases: dict[str, str | None] = {}  # the models that take adapters, each with its `--download-dir`
    model_names: frozenset[str] = frozenset()  # of all the models, with their aliases
    configured: list[ServedAdapter] = []
    stamps: dict[str, str] = {}  # of each one's files, by its name, so that a reload reads only those that changed


class Catalog(Struct, frozen=True):
    """The adapters in force: the config's, with what requests have since loaded and unloaded. It is stored as JSON."""

    version: Literal[1] = 1
    adapters: dict[str, ServedAdapter] = {}  # by name
    configured: list[ServedAdapter] = []  # as the config last had them
    requested: frozenset[str] = frozenset()  # the names of those that a request loaded

    def following(self, plan: AdapterPlan) -> Self:
        """The catalog after a reload.

        An adapter that a request loaded stays, unless the config now uses its name or its base takes no adapters.
        """
        configured = {each.name: each for each in plan.configured}
        kept = {
            name: each
            for name, each in self.adapters.items()
            if name in self.requested and name not in configured and _is_allowed(each, plan)
        }
        return structs.replace(self, adapters=configured | kept, configured=plan.configured, requested=frozenset(kept))

    def resumed(self, plan: AdapterPlan) -> Self:
        """The catalog for a new supervisor: this one if the config's adapters are the same, or else `following`."""
        unchanged = plan.configured == self.configured and all(
            _is_allowed(each, plan) for each in self.adapters.values()
        )
        return self if unchanged else self.following(plan)

    def base_for(self, request: LoadAdapter, plan: AdapterPlan) -> str:
        """The model that a request's adapter is for. Raises `SetupError` if the request cannot be granted."""
        name, bases = request.name, list(plan.bases)
        if name in plan.model_names:
            raise SetupError(f"{name!r} is the name of a model. Give the adapter another.")
        if name in self.adapters and not request.may_replace:
            raise SetupError(f"An adapter is named {name!r} already. To replace it, set `load_inplace` to true.")
        if not bases:
            raise SetupError("No model here takes adapters. Serve one with --enable-lora.")
        base = request.model or (self.adapters[name].model if name in self.adapters else None)
        if base is None and len(bases) == 1:
            return bases[0]
        if base is None or base not in bases:
            raise SetupError(f"Set `base_model_name` to a model that takes adapters: {', '.join(bases)}.")
        return base

    def loading(self, adapter: ServedAdapter) -> Self:
        adapters = self.adapters | {adapter.name: adapter}
        return structs.replace(self, adapters=adapters, requested=self.requested | {adapter.name})

    def unloading(self, name: str) -> Self:
        if name not in self.adapters:
            raise UnknownAdapter(f"No adapter is named {name!r}.")
        adapters = {each.name: each for each in self.adapters.values() if each.name != name}
        return structs.replace(self, adapters=adapters, requested=self.requested - {name})

    def changes_from(self, before: "Catalog") -> str:
        """Sentences that list the adapters loaded, replaced and unloaded since `before`. Empty if there are none."""
        old, new = before.adapters, self.adapters
        lists = {
            "Loaded": [name for name in new if name not in old],
            "Replaced": [name for name in new if name in old and not _same_answers(old[name], new[name])],
            "Unloaded": [name for name in old if name not in new],
        }
        return " ".join(
            f"{verb} the adapter{'s' * (len(names) > 1)} {', '.join(names)}." for verb, names in lists.items() if names
        )


def _is_allowed(adapter: ServedAdapter, plan: AdapterPlan) -> bool:
    return adapter.model in plan.bases and adapter.name not in plan.model_names


def _same_answers(one: ServedAdapter, other: ServedAdapter) -> bool:
    return (one.model, one.id) == (other.model, other.id)

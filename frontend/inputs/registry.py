"""Picks the model for a request: the one that it names, or else the only one that can do the job."""

import copy
from collections.abc import Callable, Iterable, Iterator

from ...protocol.adapter_list import AdapterList
from ..core.errors import InvalidRequest, Unavailable, UnknownModel
from ..keys import matches
from .model import AnyModel, Model, PoolingModel, Skill

_SKILL_VERBS: dict[Skill, str] = {
    "generate": "generate text",
    "chat": "chat",
    "infill": "fill in the middle",
    "embed": "make embeddings",
    "rerank": "rerank",
}

_SUGGESTED_ADAPTERS = 20


class ModelRegistry:
    """The models that this frontend serves, and their adapters. Iterating over it gives the models' names."""

    def __init__(self, models: Iterable[AnyModel]) -> None:
        self._models = {model.name: model for model in models}
        self._adapted: dict[str, Model] = {}
        self._awaits_adapters = False  # until a supervisor lists the adapters, an unknown name may be one
        self._allows: Callable[[str], bool] = lambda _: True  # filters adapters at look-up, as there may be thousands
        aliases = [(alias, model) for model in self._models.values() for alias in model.aliases]
        aliases.sort(key=lambda pair: ("*" in pair[0], -len(pair[0])))  # the most specific first
        self._patterns = aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def only(self, allows: Callable[[str], bool]) -> "ModelRegistry":
        """A registry of the models and adapters whose own names `allows` accepts, which may be none."""
        allowed = ModelRegistry(model for name, model in self._models.items() if allows(name))
        allowed._adapted, allowed._awaits_adapters, allowed._allows = self._adapted, self._awaits_adapters, allows
        return allowed

    def with_adapters(self, listing: AdapterList) -> "ModelRegistry":
        """The same models, with these adapters in place of any others. One whose base is not here is left out."""
        registry = copy.copy(self)
        registry._adapted = {
            each.name: base.with_adapter(each)
            for each in listing.adapters
            if isinstance(base := self._models.get(each.model), Model) and each.name not in self._models
        }
        generators = (each for each in self._models.values() if isinstance(each, Model))
        registry._awaits_adapters = not listing.revision and any(each.takes_adapters for each in generators)
        return registry

    @property
    def adapted(self) -> list[Model]:
        """A model for each adapter."""
        return [model for name, model in self._adapted.items() if self._allows(name)]

    @property
    def aliases(self) -> list[str]:
        """The aliases that are whole names, and not patterns."""
        aliases = (alias for model in self._models.values() for alias in model.aliases)
        return [alias for alias in dict.fromkeys(aliases) if "*" not in alias and alias not in self._models]

    def any(self, name: str | None) -> AnyModel:
        """The named model, of any kind. With no name, the only generating model, or else the only model."""
        if name:
            return self._named(name, "generate")
        return self._default("generate", self._capable("generate") or self._default_candidates())

    def generator(self, name: str | None, skill: Skill) -> Model:
        """The generating model for a request.

        It may lack a chat template or the tokens for infill. Building the request then fails, and says which is
        missing.
        """
        if name:
            model = self._named(name, skill)
        else:
            model = self._default(skill, self._capable(skill) or self._capable("generate"))
        if not isinstance(model, Model):
            raise self._incapable(model, skill)
        return model

    def pooler(self, name: str | None, skill: Skill, *others: Skill) -> PoolingModel:
        """The embedder or reranker for a request. The `others` are skills to fall back on if no model has `skill`."""
        skills = skill, *others
        skill = next(filter(self._capable, skills), skill)
        model = self._named(name, skill) if name else self._default(skill, self._capable(skill))
        if not isinstance(model, PoolingModel) or model.skills.isdisjoint(skills):
            raise self._incapable(model, skill)
        return model

    def _named(self, name: str, skill: Skill) -> AnyModel:
        """The model or adapter with this name, or else a model with a matching alias, preferably with the skill."""
        if name in self._models:
            return self._models[name]
        if name in self._adapted and self._allows(name):
            return self._adapted[name]
        matching = [model for pattern, model in self._patterns if matches(pattern, name)]
        chosen = next((model for model in matching if skill in model.skills), matching[0] if matching else None)
        # A pattern would give an adapter's request to a base model, whose answer the client could not tell apart.
        may_be_adapter = chosen is None or (isinstance(chosen, Model) and name not in chosen.aliases)
        if self._awaits_adapters and may_be_adapter and self._allows(name):
            raise Unavailable(f"The `model` {name!r} may be an adapter, but no supervisor has listed those yet.")
        if chosen is None:
            raise UnknownModel(f"The `model` {name!r} is not served here. {self._served_names('Ask for')}", "model")
        return chosen

    def _served_names(self, opening: str) -> str:
        """A sentence that lists what a client may ask for."""
        adapters = [model.name for model in self.adapted]
        more = [f"and {len(adapters) - _SUGGESTED_ADAPTERS} more adapters"] * (len(adapters) > _SUGGESTED_ADAPTERS)
        names = ", ".join([*self, *adapters[:_SUGGESTED_ADAPTERS], *more])
        return f"{opening}: {names}." if names else "This key may use no model."

    def _default_candidates(self) -> list[AnyModel]:
        """The models for a request that names none. Adapters count only for a key that may use no base model."""
        return list(self._models.values() or self.adapted)

    def _capable(self, skill: Skill) -> list[AnyModel]:
        return [model for model in self._default_candidates() if skill in model.skills]

    def _default(self, skill: Skill, capable: list[AnyModel]) -> AnyModel:
        if not capable:
            raise InvalidRequest(
                f"No model here can {_SKILL_VERBS[skill]}. {self._served_names('The models are')}", "model"
            )
        return _only(capable)

    def _incapable(self, model: AnyModel, skill: Skill) -> InvalidRequest:
        """The error for a request to a model that lacks the skill."""
        capable = ", ".join(each.name for each in self._capable(skill))
        advice = f"Ask for: {capable}" if capable else "No model here can"
        return InvalidRequest(f"The `model` {model.name!r} cannot {_SKILL_VERBS[skill]}. {advice}.", "model")


def _only(models: list[AnyModel]) -> AnyModel:
    """The single candidate for a request that names no model. With several, the client has to choose."""
    if len(models) > 1:
        raise InvalidRequest(f"Set `model` to one of: {', '.join(model.name for model in models)}.", "model")
    return models[0]

"""Picks the model for a request: the one that it names, or else the only one that can do the job."""

from collections.abc import Iterable, Iterator

from ..core.errors import InvalidRequest, UnknownModel
from .model import AnyModel, Model, PoolingModel, Skill

_JOBS: dict[Skill, str] = {
    "generate": "generate text",
    "chat": "chat",
    "infill": "fill in the middle",
    "embed": "make embeddings",
    "rerank": "rerank",
}


class ModelRegistry:
    def __init__(self, models: Iterable[AnyModel]) -> None:
        self._models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def any(self, name: str | None) -> AnyModel:
        """With no name, a model that generates goes before the others."""
        return self._named(name) if name else _only(self._able("generate") or list(self._models.values()))

    def generator(self, name: str | None, skill: Skill) -> Model:
        """The model may lack a chat template or the tokens for infill: building the request then says which."""
        model = self._named(name) if name else self._default(skill, self._able(skill) or self._able("generate"))
        if not isinstance(model, Model):
            raise self._unfit(model, skill)
        return model

    def pooler(self, name: str | None, skill: Skill) -> PoolingModel:
        model = self._named(name) if name else self._default(skill, self._able(skill))
        if not isinstance(model, PoolingModel) or skill not in model.skills:
            raise self._unfit(model, skill)
        return model

    def _named(self, name: str) -> AnyModel:
        if name not in self._models:
            raise UnknownModel(f"The `model` {name!r} is not served here. Ask for: {', '.join(self)}.", "model")
        return self._models[name]

    def _able(self, skill: Skill) -> list[AnyModel]:
        return [model for model in self._models.values() if skill in model.skills]

    def _default(self, skill: Skill, able: list[AnyModel]) -> AnyModel:
        if not able:
            raise InvalidRequest(f"No model here can {_JOBS[skill]}. The models are: {', '.join(self)}.", "model")
        return _only(able)

    def _unfit(self, model: AnyModel, skill: Skill) -> InvalidRequest:
        able = ", ".join(each.name for each in self._able(skill))
        advice = f"Ask for: {able}" if able else "No model here can"
        return InvalidRequest(f"The `model` {model.name!r} cannot {_JOBS[skill]}. {advice}.", "model")


def _only(models: list[AnyModel]) -> AnyModel:
    if len(models) > 1:
        raise InvalidRequest(f"Set `model` to one of: {', '.join(model.name for model in models)}.", "model")
    return models[0]

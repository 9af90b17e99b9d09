"""The request and the response of vLLM's `/v1/score`, which scores pairs of texts and keeps their order."""

import itertools
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self, TypeAlias, cast

from msgspec import Meta, Struct

from ....protocol.generation import PoolingInput
from ....protocol.model import ModelCard
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...inputs.model import PoolingModel, Skill
from ...inputs.pooling import MAX_INPUTS, Truncator
from ...serving.pooling_dialect import Outputs
from .embeddings import EUCLIDEAN, scaled
from .pairs import PairsBody, reranker_scores
from .request import EncodingUsage

Texts: TypeAlias = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]

_QUERY_FIELDS = "queries", "text_1", "data_1"
_DOCUMENT_FIELDS = "documents", "text_2", "data_2", "items"


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class ScoreList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: EncodingUsage


class _Side(NamedTuple):
    """The queries or the documents, and the field that the request gave them in."""

    field: str
    texts: list[str]

    def labelled(self) -> list[tuple[str, str]]:
        """Each text, and its path in the body."""
        return [(text, f"{self.field}[{index}]") for index, text in enumerate(self.texts)]


class ScoreRequest(PairsBody, frozen=True, kw_only=True):
    """One query for all the documents, or one for each. vLLM has had several names for the two."""

    queries: Texts | None = None
    """One text for all the documents, or one for each. `text_1` and `data_1` are other names for it."""
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    """The scores come in their order. `text_2`, `data_2` and `items` are other names for it."""
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, cls.unsupported)
        queries, documents = body._sides()
        if len(queries.texts) not in (1, len(documents.texts)):
            raise InvalidRequest(
                f"`{queries.field}` has {len(queries.texts)} texts and `{documents.field}` has {len(documents.texts)}. "
                "Give one query, or one for each document.",
                queries.field,
            )
        return body

    @property
    def skills(self) -> Sequence[Skill]:
        return "rerank", "embed"

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        """For a reranker, the pairs. For an embedder, the queries and then the documents."""
        truncator, (queries, documents) = Truncator(model, card, self), self._sides()
        if "embed" in model.skills:
            limits = (queries, self.max_tokens_per_query), (documents, self.max_tokens_per_doc)
            return [truncator.text(*each, max_tokens=limit) for side, limit in limits for each in side.labelled()]
        tokenized = [truncator.query(*each, self.max_tokens_per_query) for each in queries.labelled()]
        pairs = zip(itertools.cycle(tokenized), documents.labelled())
        return [truncator.pair(query, *document, self.max_tokens_per_doc) for query, document in pairs]

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        if "embed" in model.skills:
            scores = _cosines(outputs, queries=len(self._sides()[0].texts))
        else:
            scores = reranker_scores(outputs, self.use_activation is not False and model.pipeline.applies_sigmoid)
        data = [Score(index, score) for index, score in enumerate(scores)]
        return ScoreList(self._answer_id("score"), int(time.time()), model.name, data, EncodingUsage(tokens, tokens))

    def _sides(self) -> tuple[_Side, _Side]:
        return self._side(_QUERY_FIELDS), self._side(_DOCUMENT_FIELDS)

    def _side(self, fields: Sequence[str]) -> _Side:
        given = [field for field in fields if getattr(self, field) is not None]
        if len(given) != 1:
            raise InvalidRequest(f"Give exactly one of `{'`, `'.join(fields)}`.", (given or fields)[0])
        texts = getattr(self, given[0])
        return _Side(given[0], [texts] if isinstance(texts, str) else texts)


def _cosines(vectors: Outputs, queries: int) -> list[float]:
    """The cosine between each document's vector and its query's. The first `queries` vectors are the queries'."""
    units = scaled(vectors, EUCLIDEAN)
    return cast(list[float], (units[:queries] * units[queries:]).sum(axis=1).tolist())

"""The requests and responses of `/v1/rerank`: in Jina's and Cohere's shape for `documents`, and TEI's for `texts`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from ....protocol.generation import PoolingInput
from ....protocol.model import ModelCard
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...inputs.model import PoolingModel, Skill
from ...inputs.pooling import MAX_INPUTS, Truncator
from ...serving.pooling_dialect import Outputs
from .pairs import PairsBody, reranker_scores
from .request import EncodingUsage


class Document(Struct, frozen=True):
    text: str


Documents: TypeAlias = Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Struct, tag_field="object", tag="list"):
    id: str
    model: str
    usage: EncodingUsage
    results: list[Ranked]
    data: list[Ranked]  # `results` again, under the name that the Continue client reads


class RankedText(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class RerankRequest(PairsBody, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **PairsBody.unsupported,
        "rank_fields": [["text"]],
        "max_chunks_per_doc": [],
        "return_embeddings": [False],
    }

    query: str
    documents: str | Documents | None = None
    """With these the answer has `results`, as in the APIs of Jina, Cohere and vLLM."""
    texts: Documents | None = None
    """In place of `documents`. The answer is then a bare array, as in TEI's API."""
    top_n: int = 0
    """How many of the best documents to return. 0 or less keeps all."""
    return_documents: bool = True
    return_text: bool = False
    raw_scores: bool = False
    """Gives logits, in place of their sigmoids."""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, cls.unsupported)
        if (body.documents is None) == (body.texts is None):
            raise InvalidRequest("Give either `documents` or `texts`.", "documents")
        if body.raw_scores and body.use_activation:
            raise InvalidRequest("`raw_scores` and `use_activation` disagree. Give one.", "raw_scores")
        return body

    @property
    def skills(self) -> Sequence[Skill]:
        return ("rerank",)

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        truncator, field = Truncator(model, card, self), "texts" if self.texts else "documents"
        query = truncator.query(self.query, "query", self.max_tokens_per_query)
        return [
            truncator.pair(query, text, f"{field}[{n}]", self.max_tokens_per_doc)
            for n, text in enumerate(self._texts())
        ]

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        scores, texts = reranker_scores(outputs, self._takes_sigmoid(model)), self._texts()
        best = np.argsort(-outputs[:, 0], kind="stable")[: self.top_n if 0 < self.top_n < len(texts) else None].tolist()
        if self.texts:
            return [RankedText(n, scores[n], texts[n] if self.return_text else None) for n in best]
        results = [Ranked(n, scores[n], Document(texts[n]) if self.return_documents else None) for n in best]
        return Ranking(self._answer_id("rerank"), model.name, EncodingUsage(tokens, tokens), results, results)

    def _takes_sigmoid(self, model: PoolingModel) -> bool:
        """Whether logits go through a sigmoid. These APIs define scores from 0 to 1, so by default they do."""
        if self.use_activation is None:
            return not self.raw_scores
        return self.use_activation and model.pipeline.applies_sigmoid

    def _texts(self) -> list[str]:
        if isinstance(self.documents, str):
            return [self.documents]
        return [each if isinstance(each, str) else each.text for each in self.documents or self.texts or ()]

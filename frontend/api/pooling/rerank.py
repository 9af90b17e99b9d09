"""The requests and responses of `/v1/rerank`: in Jina's and Cohere's shape for `documents`, and TEI's for `texts`."""

from typing import Annotated, Self, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from ....protocol.generation import PoolingInput
from ....protocol.model import ModelCard
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...inputs.model import PoolingModel, Skill
from ...inputs.pooling import MAX_INPUTS, TextOptions, Truncator
from ...serving.pooling_dialect import Outputs
from .embeddings import EncodingUsage

# Unsupported fields of vLLM and Cohere, each with the harmless values that are still accepted.
_UNSUPPORTED: dict[str, list[object]] = {
    "instruction": [],
    "chat_template_kwargs": [{}],
    "add_special_tokens": [True],
    "rank_fields": [["text"]],
    "max_chunks_per_doc": [],
}


class Document(Struct, frozen=True):
    text: str


Documents: TypeAlias = Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Struct, tag_field="object", tag="list"):
    model: str
    usage: EncodingUsage
    results: list[Ranked]
    data: list[Ranked]  # `results` again, under the name that the Continue client reads


class RankedText(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class RerankRequest(TextOptions, frozen=True, kw_only=True):
    query: str
    model: str | None = None
    documents: Documents | None = None
    texts: Annotated[Documents, Meta(description="In place of `documents`, for TEI's bare array.")] | None = None
    top_n: Annotated[int, Meta(description="0 or less keeps all.")] = 0
    return_documents: bool = False
    return_text: bool = False
    raw_scores: Annotated[bool, Meta(description="Logits, in place of scores from 0 to 1.")] = False
    use_activation: (
        Annotated[bool, Meta(description="true gives the checkpoint's own activation, and false the logits.")] | None
    ) = None
    max_tokens_per_query: Annotated[int, Meta(ge=0, description="Keeps its first tokens. 0 keeps all.")] = 0
    max_tokens_per_doc: Annotated[int, Meta(ge=0, description="Keeps each one's first tokens. 0 keeps all.")] = 0

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, _UNSUPPORTED)
        if (body.documents is None) == (body.texts is None):
            raise InvalidRequest("Give either `documents` or `texts`.", "documents")
        if body.raw_scores and body.use_activation:
            raise InvalidRequest("`raw_scores` and `use_activation` disagree. Give one.", "raw_scores")
        return body

    @property
    def skill(self) -> Skill:
        return "rerank"

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        truncator, field = Truncator(model, card, self), "texts" if self.texts else "documents"
        query = truncator.query(self.query, self.max_tokens_per_query)
        return [
            truncator.pair(query, text, f"{field}[{n}]", self.max_tokens_per_doc)
            for n, text in enumerate(self._texts())
        ]

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        logits, texts = outputs[:, 0].astype(float), self._texts()
        scores = (np.exp(-np.logaddexp(0, -logits)) if self._takes_sigmoid(model) else logits).tolist()
        best = np.argsort(-logits, kind="stable")[: self.top_n if 0 < self.top_n < len(texts) else None].tolist()
        if self.texts:
            return [RankedText(n, scores[n], texts[n] if self.return_text else None) for n in best]
        results = [Ranked(n, scores[n], Document(texts[n]) if self.return_documents else None) for n in best]
        return Ranking(model.name, EncodingUsage(tokens, tokens), results, results)

    def _takes_sigmoid(self, model: PoolingModel) -> bool:
        """Whether logits go through a sigmoid. These APIs define scores from 0 to 1, so by default they do."""
        if self.use_activation is None:
            return not self.raw_scores
        return self.use_activation and model.pipeline.applies_sigmoid

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents or self.texts or ()]

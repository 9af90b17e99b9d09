"""`/v1/embeddings`, and llama.cpp's `/embedding`."""

import base64
from typing import Annotated, Any, Literal, Self, cast

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ...protocol.generation import Passage
from ...protocol.routing import ModelCard
from ..bodies import decode_body
from ..errors import InvalidRequest
from ..model import EncodingModel, Skill
from ..prompts import OneOrMore, check_ids, listed
from .dialect import Outputs
from .passages import MAX_INPUTS, Fitter, Truncation

_FOREIGN_IDS = " LangChain sends OpenAI's ids, unless it is given check_embedding_ctx_length=False."


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EncodingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EncodingUsage


class EmbeddingRequest(Truncation, frozen=True, kw_only=True):
    input: OneOrMore
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: (
        Annotated[int, Meta(ge=1, description="Keeps the leading values, and scales them to length 1.")] | None
    ) = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, {})

    @property
    def skill(self) -> Skill:
        return "embed"

    def passages(self, model: EncodingModel, card: ModelCard) -> list[Passage]:
        if (self.dimensions or 0) > (card.dimensions or 0):
            raise InvalidRequest(
                f"`dimensions` is {self.dimensions}, but the model has {card.dimensions}.", "dimensions"
            )
        if len(inputs := listed(self.input, "input")) > MAX_INPUTS:
            raise InvalidRequest(f"`input` has {len(inputs)} items; the limit is {MAX_INPUTS}.", "input")
        fitter, passages = Fitter(model, card, self), []
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                passages.append(fitter.text(each, f"input[{index}]"))
            else:
                check_ids(each, min(model.tokenizer.size, card.vocab_size), "input", advice=_FOREIGN_IDS)
                passages.append(fitter.ids(each, f"input[{index}]"))
        return passages

    def answer(self, model: EncodingModel, outputs: Outputs, tokens: int) -> object:
        data = [Embedding(index, self._written(row)) for index, row in enumerate(self._shortened(outputs))]
        return EmbeddingList(model.name, data, EncodingUsage(tokens, tokens))

    def _shortened(self, outputs: Outputs) -> Outputs:
        if self.dimensions is None:
            return outputs
        kept = outputs[:, : self.dimensions]
        return cast(Outputs, kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), np.float32(1e-12)))

    def _written(self, row: Outputs) -> Any:
        """Floats become JSON a row at a time, since millions of Python's own would take many times the memory."""
        if self.encoding_format == "base64":
            return base64.b64encode(row.tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(row.tolist()))


class NativeEmbedding(Struct):
    index: int
    embedding: list[list[float]]  # one row, since it is pooled


class NativeEmbeddingRequest(EmbeddingRequest, frozen=True, kw_only=True):
    input: OneOrMore = ""
    content: OneOrMore | None = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        call = decode_body(raw, cls, {"encoding_format": ["float"]})
        if not call.input and call.content is None:
            raise InvalidRequest("Give the text to embed as `content`.", "content")
        return msgspec.structs.replace(call, input=call.input or call.content or "")

    def answer(self, model: EncodingModel, outputs: Outputs, tokens: int) -> object:
        return [NativeEmbedding(index, [self._written(row)]) for index, row in enumerate(self._shortened(outputs))]

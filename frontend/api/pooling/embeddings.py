"""The requests and responses of `/v1/embeddings`, and of llama.cpp's `/embedding`."""

import base64
from typing import Annotated, Any, Literal, Self, cast

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....protocol.generation import PoolingInput
from ....protocol.model import ModelCard
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...core.prompts import OneOrMore, check_ids, listed
from ...inputs.model import PoolingModel, Skill
from ...inputs.pooling import FOREIGN_IDS_ADVICE, MAX_INPUTS, TextOptions, Truncator
from ...serving.pooling_dialect import Outputs

# Unsupported fields of other servers and of sentence-transformers, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, list[object]] = {
    "messages": [],
    "instruction": [],
    "input_type": [],
    "task": [],
    "normalized": [],
    "late_chunking": [False],
    "embedding_type": ["float"],
    "output_dimension": [],
    "output_dtype": ["float"],
    "embedding_types": [["float"]],
    "task_type": [],
    "activation": [],
    "prompt": [""],
    "normalize_embeddings": [],
    "truncate_dim": [],
    "precision": ["float32"],
}

_NO_NORM, _INT16_RANGE, _EUCLIDEAN = -1, 0, 2  # llama.cpp's `embd_normalize`; a value above 0 is the p of a p-norm
_INT16_LARGEST = 32_760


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


class EmbeddingRequest(TextOptions, frozen=True, kw_only=True):
    input: OneOrMore
    model: str | None = None
    add_special_tokens: Annotated[bool, Meta(description="Whether to frame each input, text or ids.")] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"
    dimensions: (
        Annotated[int, Meta(ge=1, description="Keeps the leading values, and scales them to length 1.")] | None
    ) = None
    normalize: Annotated[bool, Meta(description="Whether vectors have length 1, whatever the checkpoint.")] | None = (
        None
    )
    use_activation: Annotated[bool, Meta(description="vLLM's name for `normalize`.")] | None = None
    embd_normalize: (
        Annotated[int, Meta(ge=-1, le=2**31, description="-1 is no norm, 0 the range of int16, and p the p-norm.")]
        | None
    ) = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, _UNSUPPORTED)

    @property
    def skill(self) -> Skill:
        return "embed"

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        if (self.dimensions or 0) > (card.dimensions or 0):
            raise InvalidRequest(
                f"`dimensions` is {self.dimensions}, but the model has {card.dimensions}.", "dimensions"
            )
        if len(inputs := listed(self.input, "input")) > MAX_INPUTS:
            raise InvalidRequest(f"`input` has {len(inputs)} items; the limit is {MAX_INPUTS}.", "input")
        truncator, norm, pooling_inputs = Truncator(model, card, self), self._norm(), []
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                pooling_inputs.append(truncator.text(each, f"input[{index}]", self.add_special_tokens is not False))
            elif self.prompt_name is not None:
                raise InvalidRequest("`prompt_name` is for text, and `input` has ids. Send the text.", "prompt_name")
            else:
                check_ids(each, min(model.tokenizer.size, card.vocab_size), "input", advice=FOREIGN_IDS_ADVICE)
                pooling_inputs.append(truncator.ids(each, f"input[{index}]", self.add_special_tokens))
        return [replace(each, skips_normalize=True) for each in pooling_inputs] if norm == _NO_NORM else pooling_inputs

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        data = [Embedding(index, self._written(row)) for index, row in enumerate(self._vectors(outputs))]
        return EmbeddingList(model.name, data, EncodingUsage(tokens, tokens))

    def _norm(self) -> int | None:
        """The norm to scale vectors by, in llama.cpp's numbering. None leaves them as the checkpoint makes them."""
        switches = {"normalize": self.normalize, "use_activation": self.use_activation}
        asked = {name: _EUCLIDEAN if on else _NO_NORM for name, on in switches.items() if on is not None}
        if self.embd_normalize is not None:
            asked["embd_normalize"] = self.embd_normalize
        if len(set(asked.values())) > 1:
            raise InvalidRequest(f"`{'` and `'.join(asked)}` disagree. Give one.", next(iter(asked)))
        return next(iter(asked.values()), _EUCLIDEAN if self.dimensions else None)

    def _vectors(self, outputs: Outputs) -> Outputs:
        """The outputs, cut to `dimensions` and normalized as the request asks."""
        kept, norm = outputs[:, : self.dimensions], self._norm()
        return kept if norm is None or norm == _NO_NORM else _scaled(kept, norm)

    def _written(self, row: Outputs) -> Any:
        """Encodes one vector, as base64 or as raw JSON.

        Floats are encoded a row at a time, since millions of Python floats would take many times the array's memory.
        """
        values = row.astype(np.dtype(self.embed_dtype).newbyteorder(self.endianness), copy=False)
        if self.encoding_format == "base64":
            return base64.b64encode(values.tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(values.tolist()))


def _scaled(rows: Outputs, norm: int) -> Outputs:
    """Scales each row to length 1 in the p-norm `norm` or, for `_INT16_RANGE`, to the range of int16."""

    def divided(rows: Outputs, order: float) -> Outputs:
        return cast(Outputs, rows / np.maximum(np.linalg.norm(rows, order, axis=1, keepdims=True), np.float32(1e-12)))

    if norm == _EUCLIDEAN:
        return divided(rows, norm)
    within_one = divided(rows, np.inf)  # so that no high power overflows or vanishes
    return within_one * np.float32(_INT16_LARGEST) if norm == _INT16_RANGE else divided(within_one, norm)


class NativeEmbedding(Struct):
    index: int
    embedding: list[list[float]]  # one row, since the tokens' vectors are pooled


class NativeEmbeddingRequest(EmbeddingRequest, frozen=True, kw_only=True):
    """The body of llama.cpp's `/embedding`, which may give its input as `content`."""

    input: OneOrMore = ""
    content: OneOrMore | None = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, _UNSUPPORTED | {"encoding_format": ["float"]})
        if not body.input and body.content is None:
            raise InvalidRequest("Give the text to embed as `content`.", "content")
        return replace(body, input=body.input or body.content or "")

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        return [NativeEmbedding(index, [self._written(row)]) for index, row in enumerate(self._vectors(outputs))]

"""The requests and responses of `/v1/embeddings`, and of llama.cpp's `/embedding`."""

import base64
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, cast

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....protocol.generation import PoolingInput
from ....protocol.model import ModelCard
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...core.prompts import OneOrMore, check_ids, listed
from ...inputs.conversation import Conversation
from ...inputs.model import PoolingModel, Skill
from ...inputs.pooling import FOREIGN_IDS_ADVICE, MAX_INPUTS, Truncator
from ...serving.pooling_dialect import Outputs
from ..openai.messages import Message
from .request import EncodingUsage, PoolingBody

_NO_NORM, _INT16_RANGE, EUCLIDEAN = -1, 0, 2  # llama.cpp's `embd_normalize`; a value above 0 is the p of a p-norm
_INT16_LARGEST = 32_760

Chats: TypeAlias = Annotated[
    list[Message | Annotated[list[Message], Meta(min_length=1)]], Meta(min_length=1, max_length=MAX_INPUTS)
]


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: EncodingUsage


class EmbeddingRequest(PoolingBody, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {  # of other servers, and of sentence-transformers
        **PoolingBody.unsupported,
        "input_type": [],
        "task": [],
        "normalized": [],
        "late_chunking": [False],
        "embedding_type": ["float"],
        "output_dimension": [],
        "output_dtype": ["float"],
        "embedding_types": [["float"]],
        "task_type": [],
        "prompt": [""],
        "normalize_embeddings": [],
        "truncate_dim": [],
        "precision": ["float32"],
        "tools": [[]],
    }

    input: OneOrMore | None = None
    """A string or token ids, or a list of either."""
    messages: Chats | None = None
    """A chat or a list of chats, in place of `input`. They go through the chat template."""
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_special_tokens: bool | None = None
    """Whether to put the model's special tokens around each input. By default text gets them, and chats do not."""
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    """Keeps this many leading values, which are scaled to length 1 by default."""
    normalize: bool | None = None
    """True scales each vector to length 1, and false skips the model's own normalisation."""
    use_activation: bool | None = None
    """vLLM's name for `normalize`."""
    embd_normalize: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    """As in llama.cpp: -1 for no scaling, 0 for a largest magnitude of 32,760, or else that p-norm."""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, cls.unsupported)
        if (body.input is None) == (body.messages is None):
            raise InvalidRequest("Give either `input` or `messages`.", "input")
        if body.continue_final_message and body.add_generation_prompt:
            field = "continue_final_message"
            raise InvalidRequest(f"`{field}` and `add_generation_prompt` cannot both be true.", field)
        return body

    @property
    def skills(self) -> Sequence[Skill]:
        return ("embed",)

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        if (self.dimensions or 0) > (card.dimensions or 0):
            raise InvalidRequest(
                f"`dimensions` is {self.dimensions}, but the model has {card.dimensions}.", "dimensions"
            )
        truncator, norm = Truncator(model, card, self), self._norm()
        pooling_inputs = (
            self._chats(self.messages, truncator) if self.messages else self._inputs(model, card, truncator)
        )
        return [replace(each, skips_normalize=True) for each in pooling_inputs] if norm == _NO_NORM else pooling_inputs

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        data = [Embedding(index, self._written(row)) for index, row in enumerate(self._vectors(outputs))]
        return EmbeddingList(self._answer_id("embd"), int(time.time()), model.name, data, EncodingUsage(tokens, tokens))

    def _inputs(self, model: PoolingModel, card: ModelCard, truncator: Truncator) -> list[PoolingInput]:
        for field in ("add_generation_prompt", "continue_final_message", "chat_template_kwargs"):
            if getattr(self, field):
                raise InvalidRequest(f"`{field}` is for `messages`, and `input` goes through no template.", field)
        if len(inputs := listed(self.input or "", "input")) > MAX_INPUTS:
            raise InvalidRequest(f"`input` has {len(inputs)} items; the limit is {MAX_INPUTS}.", "input")
        pooling_inputs = []
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                pooling_inputs.append(truncator.text(each, f"input[{index}]", self.add_special_tokens is not False))
            elif self.prompt_name is not None:
                raise InvalidRequest("`prompt_name` is for text, and `input` has ids. Send the text.", "prompt_name")
            else:
                check_ids(each, min(model.tokenizer.size, card.vocab_size), "input", advice=FOREIGN_IDS_ADVICE)
                pooling_inputs.append(truncator.ids(each, f"input[{index}]", self.add_special_tokens))
        return pooling_inputs

    def _chats(self, given: Chats, truncator: Truncator) -> list[PoolingInput]:
        if self.prompt_name is not None:
            raise InvalidRequest("`prompt_name` is for `input`. Put the prompt in a message.", "prompt_name")
        if len(kinds := set(map(type, given))) > 1:
            raise InvalidRequest("`messages` must hold only messages, or only lists of them.", "messages")
        chats = {f"messages[{n}]": chat for n, chat in enumerate(given)} if kinds == {list} else {"messages": given}
        return [self._chat(cast(list[Message], chat), field, truncator) for field, chat in chats.items()]

    def _chat(self, messages: list[Message], field: str, truncator: Truncator) -> PoolingInput:
        # No turn follows, so an image is refused in any message.
        history = [message.chat_message(f"{field}[{index}]", newest=True) for index, message in enumerate(messages)]
        variables = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
        conversation = Conversation(history, variables, continues=self.continue_final_message)
        return truncator.chat(conversation, field, bool(self.add_special_tokens))

    def _norm(self) -> int | None:
        """The norm to scale vectors by, in llama.cpp's numbering. None leaves them as the checkpoint makes them."""
        switches = {"normalize": self.normalize, "use_activation": self.use_activation}
        asked = {name: EUCLIDEAN if on else _NO_NORM for name, on in switches.items() if on is not None}
        if self.embd_normalize is not None:
            asked["embd_normalize"] = self.embd_normalize
        if len(set(asked.values())) > 1:
            raise InvalidRequest(f"`{'` and `'.join(asked)}` disagree. Give one.", next(iter(asked)))
        return next(iter(asked.values()), EUCLIDEAN if self.dimensions else None)

    def _vectors(self, outputs: Outputs) -> Outputs:
        """The outputs, cut to `dimensions` and normalized as the request asks."""
        kept, norm = outputs[:, : self.dimensions], self._norm()
        return kept if norm is None or norm == _NO_NORM else scaled(kept, norm)

    def _written(self, row: Outputs) -> Any:
        """Encodes one vector, as base64 or as raw JSON.

        Floats are encoded a row at a time, since millions of Python floats would take many times the array's memory.
        """
        values = row.astype(np.dtype(self.embed_dtype).newbyteorder(self.endianness), copy=False)
        if self.encoding_format == "base64":
            return base64.b64encode(values.tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(values.tolist()))


def scaled(rows: Outputs, norm: int) -> Outputs:
    """Scales each row to length 1 in the p-norm `norm` or, for `_INT16_RANGE`, to the range of int16."""

    def divided(rows: Outputs, order: float) -> Outputs:
        return cast(Outputs, rows / np.maximum(np.linalg.norm(rows, order, axis=1, keepdims=True), np.float32(1e-12)))

    if norm == EUCLIDEAN:
        return divided(rows, norm)
    within_one = divided(rows, np.inf)  # so that no high power overflows or vanishes
    return within_one * np.float32(_INT16_LARGEST) if norm == _INT16_RANGE else divided(within_one, norm)


class NativeEmbedding(Struct):
    index: int
    embedding: list[list[float]]  # one row, since the tokens' vectors are pooled


class NativeEmbeddingRequest(EmbeddingRequest, frozen=True, kw_only=True):
    """The body of llama.cpp's `/embedding`, which may give its input as `content`."""

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **EmbeddingRequest.unsupported,
        "encoding_format": ["float"],
        "messages": [],
    }

    content: OneOrMore | None = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, cls.unsupported)
        if not body.input and body.content is None:
            raise InvalidRequest("Give the text to embed as `content`.", "content")
        return replace(body, input=body.input or body.content or "")

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        return [NativeEmbedding(index, [self._written(row)]) for index, row in enumerate(self._vectors(outputs))]

"""What the bodies of the pooling routes share: the fields that all take or refuse, and the usage that all report."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from ...core.ranges import Priority
from ...inputs.pooling import TextOptions


class EncodingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class PoolingBody(TextOptions, frozen=True, kw_only=True):
    """The base of the bodies for embeddings, reranking and scores."""

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "instruction": [],
        "activation": [],
        "chat_template": [],
        "padding": ["do_not_pad"],
        "mm_processor_kwargs": [{}],
        "media_io_kwargs": [{}],
    }
    """Known fields that cannot be honoured, each with the harmless values that are still accepted."""

    model: str | None = None
    priority: Priority = 0
    request_id: Annotated[str, Meta(max_length=128)] | None = None
    """The end of the answer's `id`."""

    def _answer_id(self, prefix: str) -> str:
        return f"{prefix}-{self.request_id or secrets.token_hex(12)}"

"""What reranking and scoring share: pairs of a query and a document, and how a logit becomes a score."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, cast

import numpy as np
from msgspec import Meta

from ...serving.pooling_dialect import Outputs
from .request import PoolingBody


class PairsBody(PoolingBody, frozen=True, kw_only=True):
    """The base of the bodies of `/v1/rerank` and `/v1/score`."""

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **PoolingBody.unsupported,
        "chat_template_kwargs": [{}],
        "add_special_tokens": [True],
        "softmax": [],
    }

    use_activation: (
        Annotated[bool, Meta(description="true gives the checkpoint's own activation, and false the logits.")] | None
    ) = None
    max_tokens_per_query: Annotated[int, Meta(ge=0, description="Keeps its first tokens. 0 keeps all.")] = 0
    max_tokens_per_doc: Annotated[int, Meta(ge=0, description="Keeps each one's first tokens. 0 keeps all.")] = 0


def reranker_scores(outputs: Outputs, sigmoid: bool) -> list[float]:
    """Each pair's logit, or the sigmoid of it."""
    logits = outputs[:, 0].astype(float)
    return cast(list[float], (np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits).tolist())

"""What reranking and scoring share: pairs of a query and a document, and how a logit becomes a score."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, cast

import numpy as np

from ...core.ranges import Count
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

    use_activation: bool | None = None
    """True gives what `CrossEncoder.predict` does, and false gives the logits."""
    max_tokens_per_query: Count = 0
    """Keeps this many of a query's first tokens. 0 keeps all."""
    max_tokens_per_doc: Count = 0
    """Keeps this many of each document's first tokens. 0 keeps all."""


def reranker_scores(outputs: Outputs, sigmoid: bool) -> list[float]:
    """Each pair's logit, or the sigmoid of it."""
    logits = outputs[:, 0].astype(float)
    return cast(list[float], (np.exp(-np.logaddexp(0, -logits)) if sigmoid else logits).tolist())

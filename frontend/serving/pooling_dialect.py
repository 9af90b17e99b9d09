"""The protocol that the body of a pooling request, for embeddings or reranking, implements."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from ...protocol.generation import PoolingInput
from ...protocol.model import ModelCard
from ..inputs.model import PoolingModel, Skill

Outputs: TypeAlias = npt.NDArray[np.float32]
"""The model's outputs: [inputs, dimensions]."""


class PoolingApiRequest(Protocol):
    """The decoded body of a request for embeddings or reranking."""

    @property
    def model(self) -> str | None: ...

    @property
    def priority(self) -> int: ...

    @property
    def skills(self) -> Sequence[Skill]:
        """The kinds of model that can serve the request, the preferred one first."""

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]:
        """Validates and tokenizes the body's inputs."""

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object:
        """The JSON body of the response. `tokens` is the total over all inputs."""

"""What a route for embeddings or reranking must provide."""

from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from ...protocol.generation import PoolingInput
from ...protocol.model import ModelCard
from ..inputs.model import PoolingModel, Skill

Outputs: TypeAlias = npt.NDArray[np.float32]
"""[passages, dimensions]"""


class PoolingApiRequest(Protocol):
    @property
    def model(self) -> str | None: ...

    @property
    def skill(self) -> Skill: ...

    def pooling_inputs(self, model: PoolingModel, card: ModelCard) -> list[PoolingInput]: ...

    def answer(self, model: PoolingModel, outputs: Outputs, tokens: int) -> object: ...

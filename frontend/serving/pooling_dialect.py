"""What a route for embeddings or reranking must provide."""

from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from ...protocol.generation import Passage
from ...protocol.model import ModelCard
from ..inputs.model import EncodingModel, Skill

Outputs: TypeAlias = npt.NDArray[np.float32]
"""[passages, dimensions]"""


class EncodingCall(Protocol):
    @property
    def model(self) -> str | None: ...

    @property
    def skill(self) -> Skill: ...

    def passages(self, model: EncodingModel, card: ModelCard) -> list[Passage]: ...

    def answer(self, model: EncodingModel, outputs: Outputs, tokens: int) -> object: ...

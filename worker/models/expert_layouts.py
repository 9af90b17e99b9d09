"""The ways in which checkpoints store a layer's experts, and which of them each family comes in."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ..ops.experts import ExpertWeights
from ..ops.quantization import QuantizedWeight
from .formats.matrix import StoredMatrix
from .tensor_parallel import Split
from .weight_reader import WeightReader

# A matrix's tensor has one of these after the name that it would have in floating point, or in place of its `weight`.
_PACKED_ENDINGS, _PACKED_WEIGHT = ("", "_packed", "_blocks"), ".qweight"
_USE_ANOTHER = "Use another quantisation of the model, or one that is not quantised."


class StoredExperts(NamedTuple):
    """One layer's experts in a checkpoint."""

    weights: WeightReader
    prefix: str  # of their tensors' names
    experts: int
    width: int
    hidden_size: int

    def has(self, name: str) -> bool:
        """Whether a matrix of this name is there, in any format."""
        names = [*(name + ending for ending in _PACKED_ENDINGS), name.removesuffix(".weight") + _PACKED_WEIGHT]
        return any(self.prefix + each in self.weights.checkpoint for each in names)

    def matrix(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> StoredMatrix:
        """A whole matrix. With `expert`, it is that expert's part of a tensor which has them all."""
        place = None if expert is None else Split(self.experts, slice(expert, expert + 1))
        checkpoint = self.weights.checkpoint
        return StoredMatrix(checkpoint, self.prefix + name, Split.whole(outputs), Split.whole(inputs), place)

    def read(self, *matrices: StoredMatrix) -> Tensor | QuantizedWeight:
        """Reads matrices one under another. The experts' kernels take them only as one, with its inputs in order."""
        (weight, input_order), *others = self.weights.read(matrices)
        if input_order is not None:
            raise SetupError(
                f"{matrices[0].module} is quantised in act-order, which is not supported in experts. {_USE_ANOTHER}"
            )
        if others:
            names = " and ".join(matrix.module for matrix in matrices)
            raise SetupError(
                f"{names} are stored in different formats, which is not supported in experts. {_USE_ANOTHER}"
            )
        return weight


class ExpertLayout(Protocol):
    def is_in(self, stored: StoredExperts) -> bool: ...

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights: ...


class Separate(NamedTuple):
    """Each expert is three linear layers with these names, under `experts.NUMBER.`."""

    gate: str
    up: str
    down: str

    def is_in(self, stored: StoredExperts) -> bool:
        return stored.has(f"experts.0.{self.gate}.weight")

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        gate, up, down = (f"experts.{expert}.{name}.weight" for name in self)
        width, hidden = stored.width, stored.hidden_size
        return ExpertWeights(
            stored.read(stored.matrix(gate, width, hidden), stored.matrix(up, width, hidden)),
            stored.read(stored.matrix(down, hidden, width)),
        )


class Stacked(NamedTuple):
    """Two tensors with these names hold every expert."""

    gate_up: str  # [experts, 2 * width, hidden_size], the gate's half first
    down: str  # [experts, hidden_size, width]
    is_transposed: bool = False  # the last two axes of each are swapped

    def is_in(self, stored: StoredExperts) -> bool:
        return stored.has(self.gate_up)

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        width, hidden = stored.width, stored.hidden_size
        both = stored.matrix(self.gate_up, 2 * width, hidden, expert), stored.matrix(self.down, hidden, width, expert)
        gate_up, down = (stored.read(each._replace(is_transposed=self.is_transposed)) for each in both)
        return ExpertWeights(gate_up, down)


class StackedTransposed:
    """Qwen3-VL's: as `Stacked`, with the inputs first in weights and scales. Only their shapes tell the two apart."""

    def is_in(self, stored: StoredExperts) -> bool:
        width, hidden = stored.width, stored.hidden_size
        name, shape = (_STACKED.down, (width, hidden)) if width != hidden else (_STACKED.gate_up, (hidden, 2 * width))
        checkpoint, name = stored.weights.checkpoint, stored.prefix + name
        return name in checkpoint and checkpoint.stored(name).shape[1:] == shape

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        return _STACKED._replace(is_transposed=True).read(stored, expert)


class Interleaved:
    """gpt-oss's: stacked, with biases, and with the gate in the even outputs. Floats are stored transposed."""

    def is_in(self, stored: StoredExperts) -> bool:
        return stored.has("experts.gate_up_proj")

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        width, hidden = stored.width, stored.hidden_size
        gate_up, gate_up_bias = self._read(stored, stored.matrix("experts.gate_up_proj", 2 * width, hidden, expert))
        down, down_bias = self._read(stored, stored.matrix("experts.down_proj", hidden, width, expert))
        if isinstance(gate_up, Tensor):
            gate_up = _even_rows_first(gate_up)
        else:
            gate_up = gate_up._replace(values=_even_rows_first(gate_up.values), scales=_even_rows_first(gate_up.scales))
        return ExpertWeights(gate_up, down, _even_rows_first(gate_up_bias), down_bias)

    def _read(self, stored: StoredExperts, matrix: StoredMatrix) -> tuple[Tensor | QuantizedWeight, Tensor]:
        bias = matrix.read(f"{matrix.name}_bias", (matrix.outputs.size,))
        return stored.read(matrix._replace(is_transposed=not stored.weights.is_quantized(matrix))), bias


def _even_rows_first(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[0::2], interleaved[1::2]])


Layouts: TypeAlias = tuple[ExpertLayout, ...]
"""The layouts that a family's experts may be stored in. Its published checkpoints use the first."""

_SEPARATE = Separate("gate_proj", "up_proj", "down_proj")  # as quantisers save any family
_STACKED = Stacked("experts.gate_up_proj", "experts.down_proj")  # as transformers holds any family

QWEN: Layouts = (_SEPARATE, _STACKED)  # and GLM
QWEN_VL: Layouts = (StackedTransposed(), *QWEN)
MIXTRAL: Layouts = (Separate("w1", "w3", "w2"), _SEPARATE, _STACKED)
GRANITE: Layouts = (Stacked("input_linear.weight", "output_linear.weight"), _SEPARATE, _STACKED)
GEMMA: Layouts = (_STACKED, _SEPARATE)
GPT_OSS: Layouts = (Interleaved(),)


def expert_reader(stored: StoredExperts, layouts: Layouts) -> Callable[[int], ExpertWeights]:
    """A function that reads an expert, in the layout that the checkpoint has, and refuses one unlike the others."""
    layout = next((each for each in layouts if each.is_in(stored)), layouts[0])
    first_by_format: dict[object, int] = {}

    def read(expert: int) -> ExpertWeights:
        weights = layout.read(stored, expert)
        first_by_format.setdefault((_format_of(weights.gate_up), _format_of(weights.down)), expert)
        if len(first_by_format) > 1:
            raise SetupError(
                f"The experts {' and '.join(map(str, first_by_format.values()))} of {stored.prefix.rstrip('.')} are "
                f"stored in different formats, which is not supported within a layer. {_USE_ANOTHER}"
            )
        return weights

    return read


def _format_of(weight: Tensor | QuantizedWeight) -> object:
    if isinstance(weight, Tensor):
        return None
    return weight.element, weight.block, weight.scales.dtype, weight.zero_points is None, weight.fp8_activations

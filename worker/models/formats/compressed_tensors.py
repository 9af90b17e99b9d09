"""`compressed-tensors`, which llm-compressor writes: FP8, int8, and integers of 4 or 8 bits packed into words."""

import re
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from ....protocol.errors import SetupError
from ...ops.quantization import Element
from ..weight_file import FLOATS
from .base import CheckpointFormat, check_patterns
from .matrix import HostWeight, StoredMatrix
from .packing import ELEMENTS, WORD, held_values, sort_by_group, unpack, word_count, words_with
from .scales import Block, held_weight, read_scales

_PACKED = "pack-quantized"
_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")


class _QuantizationArgs(Struct, frozen=True):
    """How weights or activations are quantised."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None

    @property
    def block(self) -> Block | None:
        """The weights that share a scale, or None if the strategy is not supported."""
        match self.strategy, self.group_size, self.block_structure:
            case ("tensor", _, _) | (None, None, _):
                return Block(None, None)
            case "channel", _, _:
                return Block(1, None)
            case "group" | None, int(size), _:
                return Block.of_group(size)
            case "block", _, (outputs, inputs):
                return Block(outputs, inputs)
        return None

    @property
    def has_group_order(self) -> bool:
        return self.actorder in ("group", "dynamic", True)


class _Scheme(Struct, frozen=True):
    targets: list[str]  # modules' names, `re:` patterns for them, or classes
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    format: str | None = None


class CompressedTensors(CheckpointFormat, frozen=True, kw_only=True):
    """FP8, int8 (W8A8, W8A16) or 4-bit (W4A16) weights, in one or several `config_groups`, with any `actorder`."""

    config_groups: dict[str, _Scheme] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        names = [*(self.ignore or ()), *(target for scheme in self._schemes for target in scheme.targets)]
        check_patterns(name.removeprefix("re:") for name in names if name.startswith("re:"))

    @property
    def reorders_inputs(self) -> bool:
        return any(scheme.weights and scheme.weights.has_group_order for scheme in self._schemes)

    def unsupported(self) -> str | None:
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            return f"the sparsity format {sparsity!r}"
        if self.moe_sparsity_config or self.transform_config:
            return "a transform_config" if self.transform_config else "a moe_sparsity_config"
        if not self._schemes:
            return "no scheme for its weights"
        return next(filter(None, map(self._unsupported_in, self._schemes)), None)

    def excludes(self, module: str) -> bool:
        return any(_matches(target, module) for target in self.ignore or ())

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        checkpoint, name = matrix.checkpoint, matrix.name
        return f"{name}_scale" in checkpoint or f"{name}_packed" in checkpoint or not checkpoint.stored(name).is_float

    def read(self, matrix: StoredMatrix) -> HostWeight:
        scheme = self._scheme_for(matrix)
        args, activations = scheme.weights, scheme.input_activations
        assert args and args.block
        block = args.block
        element, values = _read_values(matrix, args, is_packed=(scheme.format or self.format) == _PACKED)
        scales = read_scales(matrix, f"{matrix.name}_scale", block, FLOATS)
        weight = held_weight(matrix, element, values, scales, block, _read_zero_points(matrix, args, block))
        if element == "fp8" and activations and (activations.type, activations.num_bits) == ("float", 8):
            weight = weight._replace(fp8_activations=True)
        if args.has_group_order or f"{matrix.name}_g_idx" in matrix.checkpoint:
            groups = matrix.read(f"{matrix.name}_g_idx", (matrix.inputs.size,), [torch.int32, torch.int64])
            if (groups != -1).any():  # older versions save -1 for no order
                return sort_by_group(matrix, weight, groups, block.inputs or matrix.inputs.size)
        return HostWeight(weight)

    @property
    def _schemes(self) -> list[_Scheme]:
        return [scheme for scheme in (self.config_groups or {}).values() if scheme.weights]

    def _unsupported_in(self, scheme: _Scheme) -> str | None:
        args, layout = scheme.weights, scheme.format or self.format
        assert args
        if layout not in (_PACKED, *_UNPACKED):
            return f"the format {layout!r}"
        kinds = [("int", 4), ("int", 8)] + [("float", 8)] * (layout != _PACKED)
        if (args.type, args.num_bits) not in kinds:
            return f"{args.type} weights of {args.num_bits} bits"
        if (block := args.block) is None:
            return f"the strategy {args.strategy!r}"
        if not args.symmetric and (layout, args.num_bits, block.outputs) != (_PACKED, 4, 1):
            return "zero points that are not for packed 4-bit groups or channels"
        return block.unsupported()

    def _scheme_for(self, matrix: StoredMatrix) -> _Scheme:
        """As in the library, a module's name outranks a pattern, and a pattern outranks its class."""
        module, schemes = matrix.module, self._schemes
        by_target = {target: scheme for scheme in schemes for target in scheme.targets}
        matching = sorted(
            (each for each in by_target if _matches(each, module)), key=lambda each: ("re:" in each, each)
        )
        for target in [*matching, "Embedding" if "embed_tokens" in module else "Linear"]:
            if target in by_target:
                return by_target[target]
        if len(schemes) == 1:  # targets are names in memory, and transformers saves some modules under others
            return schemes[0]
        raise SetupError(
            f"{module} is quantised in {matrix.checkpoint.folder}, but no group in config.json targets it."
        )


def _matches(target: str, module: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), module)) if target.startswith("re:") else target == module


def _read_values(matrix: StoredMatrix, args: _QuantizationArgs, is_packed: bool) -> tuple[Element, Tensor]:
    if args.type == "float":
        return "fp8", matrix.read_weight([torch.float8_e4m3fn])
    if not is_packed:
        return "int8", matrix.read_weight([torch.int8])
    (outputs, inputs), bits, columns = matrix.shape, args.num_bits, matrix.columns
    shape = outputs, word_count(inputs, bits)
    words = matrix.read(f"{matrix.name}_packed", shape, WORD, matrix.outputs.held, words_with(columns, bits))
    return ELEMENTS[bits], held_values(words, bits, columns)


def _read_zero_points(matrix: StoredMatrix, args: _QuantizationArgs, block: Block) -> Tensor | None:
    """[outputs, groups]. They are packed along the outputs, and have the same offset as the weights."""
    name, (outputs, groups) = f"{matrix.name}_zero_point", block.grid(matrix)
    if not args.symmetric:
        return unpack(matrix.read(name, (word_count(outputs, 4), groups), WORD).T, 4).T
    if name in matrix.checkpoint:  # older versions save zeros
        stored = matrix.read(name, matrix.stored_shape(name), [matrix.checkpoint.stored(name).dtype])
        if not stored.is_meta and stored.float().any():
            raise SetupError(f"{name} in {matrix.checkpoint.folder} is not zero, but config.json says symmetric.")
    return None

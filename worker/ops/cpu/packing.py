"""Rearranges weights into the panels that `encoding` describes."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from ..arrays import Ints
from ..dtypes import type_name
from ..lazy_matrix import LazyMatrix
from ..quantization import QuantizedWeight
from .encoding import Encoding
from .jit import kernel
from .simd import PANEL
from .storage import Arena

Panels: TypeAlias = npt.NDArray[np.uint8]

_PIECE_BYTES = 1 << 18  # packed at a time, so that the copies stay in the cache and add nothing to peak memory


class PackedMatrices:
    """One or more matrices of one shape and encoding, each perhaps with a bias.

    Zeros pad a matrix to an even number of panels, so that they pair up.
    """

    def __init__(
        self, arena: Arena, count: int, like: Tensor | LazyMatrix | QuantizedWeight, has_bias: bool, dtype: torch.dtype
    ) -> None:
        """Makes room for `count` matrices such as `like`. If that is not quantised, they are held in `dtype`."""
        self.outputs, self.inputs = like.shape
        self.padded_outputs = -(-self.outputs // (2 * PANEL)) * 2 * PANEL
        self.encoding, self._dtype = _encoding_of(like, dtype), dtype
        size = count, self.padded_outputs // PANEL, self.encoding.panel_bytes(PANEL, self.inputs)
        self.panels: Panels = arena.take(size, torch.uint8).numpy()
        self.biases = np.zeros((count, self.padded_outputs if has_bias else 0), np.float32)

    def put(self, index: int, weight: Tensor | LazyMatrix | QuantizedWeight, bias: Tensor | None) -> None:
        given = tuple(weight.shape), _encoding_of(weight, self._dtype), bias is not None
        if given != (expected := ((self.outputs, self.inputs), self.encoding, self.biases.size > 0)):
            raise ValueError(f"Matrix {index} has the shape, encoding and bias {given}, and the first has {expected}.")
        panels = torch.from_numpy(self.panels[index])
        count = max(_PIECE_BYTES // panels.shape[1], 1)
        for first in range(0, len(panels), count):
            target, outputs = panels[first : first + count], slice(first * PANEL, (first + count) * PANEL)
            if isinstance(weight, QuantizedWeight):
                words = _by_panel(_as_words(weight.values[outputs]), len(target)).numpy()
                _place_words(words, self.inputs, self.encoding.row_bytes(PANEL), target.numpy())
            else:
                rows = target.view(self._dtype).view(len(target), self.inputs, PANEL)
                _place(weight[outputs].detach(), rows)
        if isinstance(weight, QuantizedWeight):
            self._place_headers(weight, panels)
        if bias is not None:
            self.biases[index, : self.outputs] = bias.detach().float().numpy()

    def _place_headers(self, weight: QuantizedWeight, panels: Tensor) -> None:
        encoding = self.encoding
        headers = panels[:, self.inputs * encoding.row_bytes(PANEL) :]
        headers = torch.unflatten(headers, 1, (-1, encoding.header_bytes(PANEL)))
        count = max(_PIECE_BYTES // headers[0].numel(), 1)
        for first in range(0, len(panels), count):
            scales, zero_points = headers[first : first + count].tensor_split([encoding.scale_bytes(PANEL)], dim=2)
            blocks = torch.arange(first * PANEL, (first + len(scales)) * PANEL).clamp(max=self.outputs - 1)
            blocks //= weight.block[0]
            _place(weight.scales.index_select(0, blocks), scales.view(_scale_dtype(weight)))
            if weight.zero_points is not None:
                _place(weight.zero_points.index_select(0, blocks), zero_points)


def exact_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a panel keeps these floating-point numbers as float32 would, in the least room."""
    return tensor.dtype if tensor.dtype in (torch.bfloat16, torch.float16) else torch.float32


def _encoding_of(weight: Tensor | LazyMatrix | QuantizedWeight, dtype: torch.dtype) -> Encoding:
    if not isinstance(weight, QuantizedWeight):
        return Encoding(type_name(dtype))
    scale = "e8m0" if weight.element == "mxfp4" else type_name(_scale_dtype(weight))
    group = weight.block[1] if weight.block[1] < weight.shape[1] else None
    return Encoding(weight.element, scale, group, weight.zero_points is not None)


def _scale_dtype(weight: QuantizedWeight) -> torch.dtype:
    return torch.uint8 if weight.element == "mxfp4" else exact_dtype(weight.scales)


def _by_panel(source: Tensor, panels: int) -> Tensor:
    """[outputs, columns] -> [panels, PANEL, columns], with zeros for the outputs that are lacking."""
    if lacking := panels * PANEL - len(source):
        source = F.pad(source, (0, 0, 0, lacking))
    return torch.unflatten(source, 0, (panels, PANEL))


def _place(source: Tensor, target: Tensor) -> None:
    """Copies `source`, [outputs, rows], transposed into `target`, [panels, rows, PANEL]."""
    source = _by_panel(source, len(target))
    if target.dtype == torch.bfloat16:
        torch.unflatten(target, 2, (-1, 2)).copy_(torch.unflatten(source, 1, (2, -1)).permute(0, 3, 2, 1))
    else:
        target.copy_(source.transpose(1, 2))


def _as_words(values: Tensor) -> Tensor:
    """A copy of rows of bytes, as rows of int32."""
    words = torch.empty(len(values), -(-values.shape[1] // 4), dtype=torch.int32)
    words.view(torch.uint8)[:, : values.shape[1]] = values.view(torch.uint8)
    return words


@kernel
def _place_words(words: Ints, inputs: int, row_bytes: int, panels: Panels) -> None:
    """Transposes 8-bit or 4-bit numbers into the panels' rows. It moves whole words, and only then takes them apart.

    words: [panels, PANEL, words of an output]. panels: [panels, bytes].
    """
    bits, column = 8 * row_bytes // PANEL, np.empty(PANEL, np.int32)
    per_word = 32 // bits
    for panel in range(len(panels)):
        for word in range(words.shape[2]):
            for i in range(PANEL):
                column[i] = words[panel, i, word]
            for place in range(min(per_word, inputs - word * per_word)):
                row, shift = panels[panel][(word * per_word + place) * row_bytes :], place * bits
                if bits == 8:
                    for i in range(row_bytes):
                        row[i] = column[i] >> shift
                else:
                    for i in range(row_bytes):
                        row[i] = column[i] >> shift & 15 | column[i + PANEL // 2] >> shift << 4

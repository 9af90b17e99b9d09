"""How a panel of weights lies in memory, and the vector code that reads it as float32.

A panel holds `width` outputs of a matrix, as bytes. It begins with one row of `width` numbers for each input. If those
are quantised, a header follows for each group of inputs: a row of scales, and perhaps one of zero points in uint8.

A row of bfloat16 or of 4-bit numbers is in pairs: numbers j and j + width / 2 are the low and the high half of the j-th
word or byte. One mask or shift then takes a whole register of them apart.

A float24 is the top of a float32. A run of FLOAT24_RUN of them is their top 16 bits, and then their other 8.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from ..quantization import FP4_VALUES
from .jit import AVX512

_BITS = {
    "float32": 32,
    "float24": 24,
    "float16": 16,
    "bfloat16": 16,
    "int8": 8,
    "uint8": 8,
    "fp8": 8,
    "e8m0": 8,
    "int4": 4,
    "mxfp4": 4,
}

FLOAT24_RUN = 16

_F32, _I8, _I16, _I32, _I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))

# The last bit of a float32 from 2 ** 23 on is worth 1, and so is the fifth last of one from 2 ** 19 on. So a byte's
# low or high half needs only to be put into such a float, which is taken off again with the zero point.
_INT4_EXPONENTS = 23, 19

# FP8 and FP4 are read as float16, whose larger exponent bias makes them this many times too small. The scales undo it.
_SHRINKAGE = {"fp8": 2.0**8} if AVX512 else {"fp8": 2.0**8, "mxfp4": 2.0**14}


@dataclass(frozen=True)
class Encoding:
    """The kinds of number in a panel. To Numba it is a type, so a kernel is compiled for each on first use."""

    element: str  # a floating-point type, or a `quantization.Element`
    scale: str | None = None  # a floating-point type, or e8m0; None if the weights are not quantised
    group: int | None = None  # the inputs that share a scale; None for all of them
    has_zero_points: bool = False

    def row_bytes(self, width: int) -> int:
        return width * _BITS[self.element] // 8

    def scale_bytes(self, width: int) -> int:
        return width * _BITS[self.scale] // 8 if self.scale else 0

    def header_bytes(self, width: int) -> int:
        return self.scale_bytes(width) + width * self.has_zero_points

    def panel_bytes(self, width: int, inputs: int) -> int:
        return inputs * self.row_bytes(width) + -(-inputs // (self.group or inputs)) * self.header_bytes(width)

    @property
    def _numba_type_(self) -> Any:
        return _type_of(self)


class _EncodingType(types.Opaque):  # type: ignore[misc]
    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        super().__init__(repr(encoding))


register_model(_EncodingType)(models.OpaqueModel)
unbox(_EncodingType)(lambda _type, _value, call: NativeValue(call.context.get_dummy_value()))
_type_of = cache(_EncodingType)


class PanelReader:
    """Emits loads of a panel's weights, which come out as `QuantizedWeight.dequantize` gives them, to the bit.

    The exceptions are FP8's code for NaN, which is read as 480, and MXFP4's least scale, 2 ** -127, which is read as 0.
    """

    def __init__(self, builder: Any, start: Any, encoding: Encoding, width: int, inputs: Any) -> None:
        self._builder, self._encoding, self._width = builder, encoding, width
        self._floats = ir.VectorType(_F32, width)
        self._rows = builder.bitcast(start, cgutils.voidptr_t)
        self._headers = self._advanced(self._rows, inputs, encoding.row_bytes(width))
        self._scales = self._offsets = None

    def begin_group(self, group: Any) -> None:
        """Loads the header that the following rows are scaled by."""
        builder, encoding = self._builder, self._encoding
        header = self._advanced(self._headers, group, encoding.header_bytes(self._width))
        self._scales = self._numbers(header, encoding.scale)
        if encoding.element in _SHRINKAGE:
            self._scales = builder.fmul(self._scales, self._floats(_SHRINKAGE[encoding.element]))
        if encoding.element == "int4":
            stored = builder.gep(header, [_I64(encoding.scale_bytes(self._width))])
            zero_points = self._numbers(stored, "uint8") if encoding.has_zero_points else self._floats(8.0)
            bases = [2.0**exponent for exponent in _INT4_EXPONENTS for _ in range(self._width // 2)]
            self._offsets = builder.fadd(zero_points, self._floats(bases))

    def load_row(self, row: Any) -> Any:
        encoding = self._encoding
        weights = self._numbers(self._advanced(self._rows, row, encoding.row_bytes(self._width)), encoding.element)
        if self._offsets is not None:
            weights = self._builder.fsub(weights, self._offsets)
        return weights if self._scales is None else self._builder.fmul(weights, self._scales)

    def _numbers(self, address: Any, kind: str | None) -> Any:
        """A row in float32. See the constants above for what int4, FP8 and FP4 still need."""
        builder, floats, width, pairs = self._builder, self._floats, self._width, self._width // 2

        def load(number: Any, count: int) -> Any:
            return builder.load(builder.bitcast(address, ir.VectorType(number, count).as_pointer()), align=1)

        def load_bytes(extend: Any, number: Any, count: int) -> Any:
            return extend(load(_I8, count), ir.VectorType(number, count))

        match kind:
            case "float32":
                return load(_F32, width)
            case "float24":
                runs = [
                    self._float24_run(self._advanced(address, _I64(first), 3)) for first in range(0, width, FLOAT24_RUN)
                ]
                return self._joined(*runs) if len(runs) == 2 else runs[0]
            case "float16":
                return builder.fpext(load(ir.HalfType(), width), floats)
            case "bfloat16":  # the top half of a float32
                words = load(_I32, pairs)
                halves = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
                return builder.bitcast(self._joined(*halves), floats)
            case "int8":
                return builder.sitofp(load(_I8, width), floats)
            case "uint8":
                return builder.uitofp(load(_I8, width), floats)
            case "e8m0":  # a float32's exponent
                words = load_bytes(builder.zext, _I32, width)
                return builder.bitcast(builder.shl(words, words.type(23)), floats)
            case "fp8":
                words = load_bytes(builder.sext, _I16, width)
                return self._from_float16(builder.shl(words, words.type(7)), 0xBF80)
            case "int4":
                words = load_bytes(builder.zext, _I32, pairs)
                low, high = (
                    builder.or_(builder.and_(words, words.type(mask)), words.type(127 + exponent << 23))
                    for mask, exponent in zip((0x0F, 0xF0), _INT4_EXPONENTS, strict=True)
                )
                return builder.bitcast(self._joined(low, high), floats)
            case "mxfp4" if AVX512:
                words = load_bytes(builder.zext, _I32, pairs)
                return self._joined(self._look_up_fp4(words), self._look_up_fp4(builder.lshr(words, words.type(4))))
            case "mxfp4":
                words = load_bytes(builder.zext, _I16, pairs)
                codes = self._joined(builder.shl(words, words.type(12)), builder.shl(words, words.type(8)))
                return self._from_float16(builder.ashr(codes, codes.type(3)), 0x8E00)
        raise ValueError(f"A panel cannot hold {kind}.")

    def _float24_run(self, address: Any) -> Any:
        builder, words = self._builder, ir.VectorType(_I32, FLOAT24_RUN)

        def shifted(start: Any, number: Any, bits: int) -> Any:
            parts = builder.load(builder.bitcast(start, ir.VectorType(number, FLOAT24_RUN).as_pointer()), align=1)
            return builder.shl(builder.zext(parts, words), words(bits))

        high, low = shifted(address, _I16, 16), shifted(self._advanced(address, _I64(FLOAT24_RUN), 2), _I8, 8)
        return builder.bitcast(builder.or_(high, low), ir.VectorType(_F32, FLOAT24_RUN))

    def _from_float16(self, words: Any, mask: int) -> Any:
        halves = self._builder.and_(words, words.type(mask))
        return self._builder.fpext(
            self._builder.bitcast(halves, ir.VectorType(ir.HalfType(), self._width)), self._floats
        )

    def _look_up_fp4(self, codes: Any) -> Any:
        """An AVX-512 register holds all sixteen values, and a permutation reads only the low four bits of an index."""
        table = ir.VectorType(_F32, len(FP4_VALUES))([float(value) for value in FP4_VALUES])
        signature = ir.FunctionType(table.type, [table.type, codes.type])
        permute = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.x86.avx512.permvar.sf.512")
        return self._builder.call(permute, [table, codes])

    def _joined(self, first: Any, second: Any) -> Any:
        return self._builder.shuffle_vector(first, second, ir.VectorType(_I32, self._width)(list(range(self._width))))

    def _advanced(self, address: Any, count: Any, size: int) -> Any:
        return self._builder.gep(address, [self._builder.mul(count, _I64(size))])

"""The little that is written in LLVM's portable vector code: one matrix product, and a few single instructions.

Each element of a product is one chain of fp32 multiply-adds, in the order of the inner dimension. So its bits do not
depend on which other rows are computed with it, nor on how the work is divided among threads.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ..quantization import GROUP

_, _CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_AVX512 = "+avx512f" in _FEATURES

IS_AMD = _CPU_NAME.startswith("znver")

PANEL = 32 if _AVX512 else 16
"""Columns of weights that are multiplied at once: two registers' worth."""

TILE_ROWS = 12 if _AVX512 else 6
"""Rows whose sums over a panel fit in the registers, with a few left for the operands."""

_F32, _I8, _I32, _I64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FIRST = _I64(0)


def product(width: int, accumulate: bool = False, most_rows: int = TILE_ROWS) -> Any:
    """Builds `f(c, a, b, ahead=None)`, which sets `c[:, :width]` to `a @ b[:, :width]`, or adds that to it.

    `a` has up to `most_rows` rows. `b` is a matrix as `_Weights` describes, or a tuple of them that stand side by side.
    `ahead` is a contiguous array to fetch into the L2 cache meanwhile, at an even pace and in a stream for each of `b`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, b, ahead = zip(signature.args, arguments, strict=True)
        parts = zip(b[0], cgutils.unpack_tuple(builder, b[1]), strict=True) if isinstance(b[0], types.UniTuple) else [b]
        out, left = _Rows(context, builder, *c), _Rows(context, builder, *a)
        rights = [_Weights(context, builder, *part, width) for part in parts]
        depth = left.columns if rights[0].is_quantized else rights[0].count
        prefetcher = _Prefetcher(context, builder, *ahead, streams=len(rights), steps=depth)
        vector = ir.VectorType(_F32, width)

        def emit_tile(height: int) -> None:
            cells = [(row, part) for row in range(height) for part in range(len(rights))]
            places = [out.pointer(_I64(row), vector, _I64(part)) for row, part in cells]
            starts = [builder.load(place, align=4) if accumulate else vector(0.0) for place in places]
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with _each_row(builder, rights, depth) as (inner, weights):
                prefetcher.fetch(inner)
                for (row, part), total in zip(cells, sums, strict=True):
                    factor = _splat(builder, builder.load(left.pointer(_I64(row), _F32, inner)), width)
                    terms = factor, weights[part], builder.load(total)
                    builder.store(_call(builder, f"fmuladd.v{width}f32", *terms), total)
            for total, place in zip(sums, places, strict=True):
                builder.store(builder.load(total), place, align=4)

        end = builder.append_basic_block()
        switch = builder.switch(left.count, end)
        for height in range(1, most_rows + 1):  # unrolled for each, so that the sums stay in registers
            switch.add_case(_I64(height), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit_tile(height)
            builder.branch(end)
        builder.position_at_end(end)

    return intrinsic(lambda _, c, a, b, ahead=None: (types.void(c, a, b, ahead or types.none), emit))


def _emit_dequantize(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    target, source = zip(signature.args, arguments, strict=True)
    out = _Rows(context, builder, *target)
    with _each_row(builder, [_Weights(context, builder, *source, PANEL)], out.count) as (row, [weights]):
        builder.store(weights, out.pointer(row, weights.type), align=4)


dequantize = intrinsic(lambda _, target, panel: (types.void(target, panel), _emit_dequantize))
"""`dequantize(target, panel)` fills `target`, [inputs, PANEL], with the weights as a product reads them."""


class _Rows:
    """Emits accesses to a two-dimensional array whose rows are contiguous."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.count, self.columns = cgutils.unpack_tuple(builder, array.shape)
        self._builder = builder
        self._bytes = builder.bitcast(array.data, cgutils.voidptr_t)
        self._stride = builder.extract_value(array.strides, 0)

    def pointer(self, row: Any, pointee: Any, index: Any = _FIRST) -> Any:
        start = self._builder.gep(self._bytes, [self._builder.mul(row, self._stride)])
        return self._builder.gep(self._builder.bitcast(start, pointee.as_pointer()), [index])

    def load(self, row: Any, vector: Any) -> Any:
        return self._builder.load(self.pointer(row, vector), align=1)


class _Weights(_Rows):
    """Emits loads of a row's first `width` numbers as float32, which holds each exactly. They are stored as one of:

    - float32, or float16 viewed as int16;
    - bfloat16 viewed as uint32, where word j holds the numbers j and j + width / 2;
    - int8, where each GROUP rows follow two that hold their scales, in bfloat16 as above.
    """

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any, width: int) -> None:
        super().__init__(context, builder, array_type, value)
        self._dtype = array_type.dtype
        self._floats = ir.VectorType(_F32, width)
        self.is_quantized = self._dtype == types.int8
        if self._dtype != types.float32:  # only a panel is ever packed, and a constant stride frees registers
            self._stride = _I64(width if self.is_quantized else 2 * width)

    def load_float32(self, row: Any) -> Any:
        builder, floats = self._builder, self._floats
        if self._dtype == types.float32:
            return self.load(row, floats)
        if self._dtype == types.int16:
            return builder.fpext(self.load(row, ir.VectorType(ir.HalfType(), floats.count)), floats)
        if self._dtype == types.int8:
            return builder.sitofp(self.load(row, ir.VectorType(_I8, floats.count)), floats)
        return self.load_bfloat16(row)

    def load_bfloat16(self, row: Any) -> Any:
        """Loads pairs of bfloat16 as float32, of which a bfloat16 is the top half."""
        builder, width = self._builder, self._floats.count
        words = self.load(row, ir.VectorType(_I32, width // 2))
        low, high = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
        both = builder.shuffle_vector(low, high, ir.VectorType(_I32, width)(list(range(width))))
        return builder.bitcast(both, self._floats)


@contextlib.contextmanager
def _each_row(builder: Any, matrices: list[_Weights], depth: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Emits a loop over the inner dimension. Its body gets the index, and that row of each matrix."""
    if not matrices[0].is_quantized:
        with cgutils.for_range(builder, depth) as loop:
            yield loop.index, [each.load_float32(loop.index) for each in matrices]
        return
    with cgutils.for_range_slice(builder, _FIRST, depth, _I64(GROUP)) as (start, group):
        scale_row = builder.mul(group, _I64(GROUP + 2))
        scales = [each.load_bfloat16(scale_row) for each in matrices]
        with cgutils.for_range(builder, _call(builder, "smin.i64", builder.sub(depth, start), _I64(GROUP))) as loop:
            row = builder.add(scale_row, builder.add(loop.index, _I64(2)))
            scaled = [builder.fmul(each.load_float32(row), scale) for each, scale in zip(matrices, scales, strict=True)]
            yield builder.add(start, loop.index), scaled


class _Prefetcher:
    """Emits the prefetches of an array, or nothing for None. A core fetches more in two streams than in one."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any, streams: int, steps: Any) -> None:
        self._builder, self._starts = builder, []
        if isinstance(array_type, types.Array):
            array = context.make_array(array_type)(context, builder, value)
            length = builder.udiv(builder.mul(array.nitems, array.itemsize), _I64(streams))
            start = builder.bitcast(array.data, cgutils.voidptr_t)
            self._starts = [builder.gep(start, [builder.mul(length, _I64(stream))]) for stream in range(streams)]
            self._step_bytes = builder.udiv(builder.add(length, builder.sub(steps, _I64(1))), steps)

    def fetch(self, step: Any) -> None:
        builder, read, to_l2, data = self._builder, _I32(0), _I32(2), _I32(1)
        for start in self._starts:
            address = builder.gep(start, [builder.mul(step, self._step_bytes)])
            _call(builder, "prefetch.p0", address, read, to_l2, data, returns=ir.VoidType())


def _splat(builder: Any, scalar: Any, width: int) -> Any:
    """Emits a vector with `scalar` in every lane."""
    single = builder.insert_element(ir.VectorType(_F32, 1)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, width)([0] * width))


def _call(builder: Any, name: str, *arguments: Any, returns: Any = None) -> Any:
    """Emits a call of the LLVM intrinsic with this name."""
    signature = ir.FunctionType(returns or arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _instruction(name: str, operands: int, flags: tuple[str, ...] = ()) -> tuple[Any, Any]:
    """The signature and the emitter of a Numba intrinsic that is one float32 instruction."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        result = _call(builder, f"{name}.f32", *arguments)
        result.fastmath.update(flags)
        return result

    return types.float32(*[types.float32] * operands), emit


multiply_add = intrinsic(lambda _, a, b, c: _instruction("fmuladd", 3))
larger = intrinsic(lambda _, a, b: _instruction("maxnum", 2, ("nnan", "nsz")))  # unlike `max`, it is vectorised

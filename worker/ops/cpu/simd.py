"""The little that is written in LLVM's portable vector code: one matrix product, and a few single instructions.

Each element of a product is one chain of fp32 multiply-adds, in the order of the inner dimension. So its bits do not
depend on which other rows are computed with it, nor on how the work is divided among threads.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]

PANEL = 32 if _AVX512 else 16
"""Columns of weights that are multiplied at once: two registers' worth."""

TILE_ROWS = 12 if _AVX512 else 6
"""Rows whose sums over a panel fit in the registers, with a few left for the operands."""

_PREFETCH_BYTES = 4096  # the hardware's own prefetcher stops at each page boundary
_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def product(width: int, accumulate: bool = False) -> Any:
    """Builds `f(c, a, b)`, which sets `c[:, :width]` to `a @ b[:, :width]`, or adds that to it.

    `a` has up to TILE_ROWS rows. `b` is float32, float16 viewed as int16, or pairs of bfloat16 viewed as uint32.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, b = (_Rows(context, builder, *each) for each in zip(signature.args, arguments, strict=True))
        vector = ir.VectorType(_F32, width)
        end = builder.append_basic_block()
        switch = builder.switch(a.count, end)
        for count in range(1, TILE_ROWS + 1):  # unrolled for each count, so that the sums stay in registers
            switch.add_case(_I64(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            rows = [_I64(row) for row in range(count)]
            starts = [c.load(row, vector) if accumulate else vector([0.0] * width) for row in rows]
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with cgutils.for_range(builder, b.count) as inner:
                b.prefetch(inner.index)
                right = b.widen(inner.index, width)
                for row, total in zip(rows, sums, strict=True):
                    left = _splat(builder, builder.load(builder.gep(a.pointer(row, _F32), [inner.index])), width)
                    builder.store(_call(builder, f"fmuladd.v{width}f32", left, right, builder.load(total)), total)
            for row, total in zip(rows, sums, strict=True):
                builder.store(builder.load(total), c.pointer(row, vector), align=4)
            builder.branch(end)
        builder.position_at_end(end)

    return intrinsic(lambda _, c, a, b: (types.void(c, a, b), emit))


class _Rows:
    """Emits accesses to a two-dimensional array whose rows are contiguous."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.count = builder.extract_value(array.shape, 0)
        self._builder = builder
        self._dtype = array_type.dtype
        self._bytes = builder.bitcast(array.data, cgutils.voidptr_t)
        self._stride = builder.extract_value(array.strides, 0)

    def pointer(self, row: Any, pointee: Any) -> Any:
        start = self._builder.gep(self._bytes, [self._builder.mul(row, self._stride)])
        return self._builder.bitcast(start, pointee.as_pointer())

    def load(self, row: Any, vector: Any) -> Any:
        return self._builder.load(self.pointer(row, vector), align=2)

    def prefetch(self, row: Any) -> None:
        ahead = self._builder.gep(self.pointer(row, ir.IntType(8)), [_I64(_PREFETCH_BYTES)])
        read, keep, data = _I32(0), _I32(3), _I32(1)
        _call(self._builder, "prefetch.p0", ahead, read, keep, data, returns=ir.VoidType())

    def widen(self, row: Any, width: int) -> Any:
        """The first `width` numbers of a row, as float32."""
        builder, floats = self._builder, ir.VectorType(_F32, width)
        if self._dtype == types.float32:
            return self.load(row, floats)
        if self._dtype == types.int16:
            return builder.fpext(self.load(row, ir.VectorType(ir.HalfType(), width)), floats)
        # A bfloat16 is the top half of a float32, and word j holds the numbers j and j + width / 2.
        words = self.load(row, ir.VectorType(_I32, width // 2))
        low, high = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
        both = builder.shuffle_vector(low, high, ir.VectorType(_I32, width)(list(range(width))))
        return builder.bitcast(both, floats)


def _splat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(_F32, 1)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, width)([0] * width))


def _call(builder: Any, name: str, *arguments: Any, returns: Any = None) -> Any:
    signature = ir.FunctionType(returns or arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _instruction(name: str, operands: int, flags: tuple[str, ...] = ()) -> tuple[Any, Any]:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        result = _call(builder, f"{name}.f32", *arguments)
        result.fastmath.update(flags)
        return result

    return types.float32(*[types.float32] * operands), emit


multiply_add = intrinsic(lambda _, a, b, c: _instruction("fmuladd", 3))
larger = intrinsic(lambda _, a, b: _instruction("maxnum", 2, ("nnan", "nsz")))  # unlike `max`, it is vectorised

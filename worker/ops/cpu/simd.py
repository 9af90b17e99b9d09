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
from numba.extending import intrinsic

from .encoding import PanelReader
from .jit import AVX512, IS_AMD

PANEL = 32 if AVX512 else 16
"""Columns of weights that are multiplied at once: two registers' worth."""

TILE_ROWS = 12 if AVX512 else 6
"""Rows whose sums over a panel fit in the registers, with a few left for the operands."""

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FIRST = _I64(0)
_ANY_HEIGHT = range(1, TILE_ROWS + 1)
_STREAMS = 8  # that a product which is bound by memory prefetches in; more gain nothing


def product(width: int, accumulate: bool = False, heights: range = _ANY_HEIGHT, memory_bound: bool = False) -> Any:
    """Builds `f(c, a, b, ahead=None, encoding=None)`, which sets `c[:, :width]` to `a @ b[:, :width]`, or adds that.

    `a` has one of these `heights`. `b` is a matrix of float32 or, given its encoding, a panel. It may also be a tuple
    of them that stand side by side.
    `ahead` is a contiguous array to fetch into the cache meanwhile. If the product is `memory_bound`, that is done
    at the highest rate, at some cost to the arithmetic.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, b, ahead, (encoding, _) = zip(signature.args, arguments, strict=True)
        is_tuple = isinstance(b[0], types.UniTuple)
        parts = list(zip(b[0], cgutils.unpack_tuple(builder, b[1]), strict=True)) if is_tuple else [b]
        out, left = _Rows(context, builder, *c), _Rows(context, builder, *a)
        depth = left.columns if encoding != types.none else _Rows(context, builder, *parts[0]).count
        rights = _Weights(context, builder, parts, encoding, width, depth)
        prefetcher = _Prefetcher(
            context, builder, *ahead, parts=len(parts), steps=depth, interleave=memory_bound and not IS_AMD
        )
        vector = ir.VectorType(_F32, width)

        def emit_tile(height: int) -> None:
            cells = [(row, part) for row in range(height) for part in range(len(parts))]
            places = [out.pointer(_I64(row), vector, _I64(part)) for row, part in cells]
            starts = [builder.load(place, align=4) if accumulate else vector(0.0) for place in places]
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with rights.each_row() as (inner, weights):
                prefetcher.fetch(inner)
                for (row, part), total in zip(cells, sums, strict=True):
                    factor = _splat(builder, builder.load(left.pointer(_I64(row), _F32, inner)), width)
                    terms = factor, weights[part], builder.load(total)
                    builder.store(_call(builder, f"fmuladd.v{width}f32", *terms), total)
            for total, place in zip(sums, places, strict=True):
                builder.store(builder.load(total), place, align=4)

        end = builder.append_basic_block()
        switch = builder.switch(left.count, end)
        for height in heights:  # unrolled for each, so that the sums stay in registers
            switch.add_case(_I64(height), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit_tile(height)
            builder.branch(end)
        builder.position_at_end(end)

    def signature(_: Any, c: Any, a: Any, b: Any, ahead: Any = None, encoding: Any = None) -> Any:
        return types.void(c, a, b, ahead or types.none, encoding or types.none), emit

    return intrinsic(signature)


def _emit_dequantize(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    target, panel, (encoding, _) = zip(signature.args, arguments, strict=True)
    out = _Rows(context, builder, *target)
    with _Weights(context, builder, [panel], encoding, PANEL, out.count).each_row() as (row, [weights]):
        builder.store(weights, out.pointer(row, weights.type), align=4)


dequantize = intrinsic(lambda _, target, panel, encoding: (types.void(target, panel, encoding), _emit_dequantize))
"""`dequantize(target, panel, encoding)` fills `target`, [inputs, PANEL], with the weights as a product reads them."""


def _if_quantized(_: Any, encoding: Any, first: Any, second: Any) -> Any:
    chosen = first if encoding.encoding.scale else second
    return chosen(encoding, first, second), lambda context, *_: context.get_dummy_value()


if_quantized = intrinsic(_if_quantized)
"""`if_quantized(encoding, first, second)` chooses one of two routines. Unlike with `if`, the other is not compiled."""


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


class _Weights:
    """Emits the loop over the rows of a product's right-hand matrices, which are float32 or else encoded panels."""

    def __init__(self, context: Any, builder: Any, parts: list[Any], encoding: Any, width: int, depth: Any) -> None:
        self._context, self._builder, self._parts, self._width, self._depth = context, builder, parts, width, depth
        self._encoding = None if encoding == types.none else encoding.encoding

    @contextlib.contextmanager
    def each_row(self) -> Iterator[tuple[Any, list[Any]]]:
        """The loop's body gets the index, and that row of each matrix in float32."""
        context, builder, encoding, depth = self._context, self._builder, self._encoding, self._depth
        if encoding is None:
            matrices, floats = (
                [_Rows(context, builder, *part) for part in self._parts],
                ir.VectorType(_F32, self._width),
            )
            with cgutils.for_range(builder, depth) as loop:
                yield loop.index, [builder.load(each.pointer(loop.index, floats), align=1) for each in matrices]
            return
        starts = [context.make_array(kind)(context, builder, value).data for kind, value in self._parts]
        panels = [PanelReader(builder, start, encoding, self._width, depth) for start in starts]
        if encoding.scale is None:
            with cgutils.for_range(builder, depth) as loop:
                yield loop.index, [each.load_row(loop.index) for each in panels]
            return
        size = _I64(encoding.group) if encoding.group else depth
        with cgutils.for_range_slice(builder, _FIRST, depth, size) as (start, group):
            for each in panels:
                each.begin_group(group)
            with cgutils.for_range(builder, _call(builder, "smin.i64", builder.sub(depth, start), size)) as loop:
                row = builder.add(start, loop.index)
                yield row, [each.load_row(row) for each in panels]


class _Prefetcher:
    """Emits the prefetches of an array, or nothing for None, at an even pace over the `steps` of a loop.

    A core fetches more in several streams than in one. So the array is cut into `parts`, and each step fetches from all
    of them, into the L2 cache. To `interleave`, they are cut further, into streams that take turns, and are fetched
    into the L1 cache. On an Ice Lake Xeon that reads a third more, though neither change does much without the other.
    """

    def __init__(
        self, context: Any, builder: Any, kind: Any, value: Any, parts: int, steps: Any, interleave: bool
    ) -> None:
        self._builder, self._interleave, self._starts = builder, interleave, []
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            length = builder.udiv(builder.mul(array.nitems, array.itemsize), _I64(parts))
            start = builder.bitcast(array.data, cgutils.voidptr_t)
            self._starts = [builder.gep(start, [builder.mul(length, _I64(part))]) for part in range(parts)]
            self._step_bytes = builder.udiv(builder.add(length, builder.sub(steps, _I64(1))), steps)
            turns = _STREAMS // parts
            self._stream_bytes = builder.udiv(length, _I64(turns))
            self._last_stream = builder.mul(self._stream_bytes, _I64(turns - 1))
            self._offset = cgutils.alloca_once_value(builder, _FIRST)

    def fetch(self, step: Any) -> None:
        if not self._starts:
            return
        builder, read, data = self._builder, _I32(0), _I32(1)
        offset = self._take_turn() if self._interleave else builder.mul(step, self._step_bytes)
        for start in self._starts:
            locality = _I32(3 if self._interleave else 2)
            _call(builder, "prefetch.p0", builder.gep(start, [offset]), read, locality, data, returns=ir.VoidType())

    def _take_turn(self) -> Any:
        """The offset to fetch. The next is at the same place in the next stream, or a step further in the first."""
        builder = self._builder
        offset = builder.load(self._offset)
        back = builder.sub(self._step_bytes, self._last_stream)
        jump = builder.select(builder.icmp_unsigned("<", offset, self._last_stream), self._stream_bytes, back)
        builder.store(builder.add(offset, jump), self._offset)
        return offset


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

"""The matrix product that all the kernels share, and a few single instructions, in LLVM's portable vector code.

Each element of a product is one chain of fp32 multiply-adds, in the order of the inner dimension. So its bits do not
depend on which other rows are computed with it, nor on how the work is divided among threads.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .encoding import Encoding, PanelReader
from .jit import AVX512, IS_AMD
from .storage import LINE_BYTES

PANEL = 32 if AVX512 else 16
"""Columns of weights that are multiplied at once: two registers' worth."""

TILE_ROWS = 12 if AVX512 else 6
"""Rows whose sums over a panel fit in the registers, with a few left for the operands."""

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FIRST = _I64(0)
_ANY_HEIGHT = range(1, TILE_ROWS + 1)
_STREAMS = 8  # a product that is bound by memory prefetches from this many places; more gain nothing
_NEAR_BYTES = 4096  # how far a near prefetch runs ahead of the reading; from 3 to 6 KiB is as good

_Pattern: TypeAlias = Literal["even", "interleaved", "near"]  # see `_Prefetcher`


def product(width: int, accumulate: bool = False, heights: range = _ANY_HEIGHT, memory_bound: bool = False) -> Any:
    """Builds `f(c, a, b, ahead=None, encoding=None)`, which sets `c[:, :width]` to `a @ b[:, :width]`, or adds that.

    `a` has one of these `heights`. `b` is a matrix of float32 or, given its encoding, a panel. It may also be a tuple
    of them, whose results stand side by side in `c`, or go to a tuple of as many arrays.
    `ahead` is a contiguous array, or a tuple of equal ones, to fetch into the cache meanwhile. If the product is
    `memory_bound`, that is done at the highest rate, at some cost to the arithmetic. Some cores reach that rate
    by fetching the memory that follows `b`, and then `ahead` is not used.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, b, ahead, (encoding, _) = zip(signature.args, arguments, strict=True)
        parts = _members(builder, *b)
        outs, left = [_Rows(context, builder, *each) for each in _members(builder, *c)], _Rows(context, builder, *a)
        depth = left.columns if encoding != types.none else _Rows(context, builder, *parts[0]).count
        rights = _Weights(context, builder, parts, encoding, width, depth)
        row_bytes = 4 * width if encoding == types.none else encoding.encoding.row_bytes(width)
        lines = len(parts) * -(-row_bytes // LINE_BYTES)
        pattern = _fastest_pattern(len(parts), encoding.encoding) if memory_bound else "even"
        fetched = parts if pattern == "near" else _members(builder, *ahead)
        prefetcher = _Prefetcher(context, builder, fetched, lines, depth, pattern)
        vector = ir.VectorType(_F32, width)
        places_in_each = range(len(parts) // len(outs))
        targets = [partial(out.pointer, pointee=vector, index=_I64(at)) for out in outs for at in places_in_each]

        def emit_tile(height: int) -> None:
            cells = [(row, part) for row in range(height) for part in range(len(parts))]
            places = [targets[part](_I64(row)) for row, part in cells]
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


def _fastest_pattern(panels: int, encoding: Encoding) -> _Pattern:
    """How this CPU best prefetches for a product that is bound by reading so many panels side by side."""
    if not IS_AMD:
        return "interleaved"
    return "near" if AVX512 and panels > 1 and encoding.scale is None else "even"


def _members(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """The type and the value of each array in an argument that is an array, a tuple of arrays or None."""
    if isinstance(kind, types.UniTuple):
        return list(zip(kind, cgutils.unpack_tuple(builder, value), strict=True))
    return [(kind, value)] if isinstance(kind, types.Array) else []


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
            matrices = [_Rows(context, builder, *part) for part in self._parts]
            floats = ir.VectorType(_F32, self._width)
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
    """Emits the prefetches of some arrays of one size, at an even pace over the `steps` of a loop.

    Each step fetches as many cache `lines` as it reads, in one of three patterns:

    - even: into the L2 cache, from different parts of the arrays, since a core fetches more in several streams.
    - interleaved: into the L1 cache, with the parts cut further, into streams that take turns. On an Ice Lake Xeon
      that reads a third more, though neither change does much without the other.
    - near: into the L1 cache, a little ahead in the arrays that the loop is reading. On Zen 5 that reads a fifth more.
    """

    def __init__(
        self, context: Any, builder: Any, arrays: list[Any], lines: int, steps: Any, pattern: _Pattern
    ) -> None:
        self._builder, self._pattern, self._starts = builder, pattern, []
        for kind, value in arrays:
            array, parts = context.make_array(kind)(context, builder, value), lines // len(arrays)
            length = builder.mul(array.nitems, array.itemsize)
            start = builder.bitcast(array.data, cgutils.voidptr_t)
            if pattern == "near":
                offsets = [_I64(_NEAR_BYTES + part * LINE_BYTES) for part in range(parts)]
            else:
                length = builder.udiv(length, _I64(parts))
                offsets = [builder.mul(length, _I64(part)) for part in range(parts)]
            self._starts += [builder.gep(start, [offset]) for offset in offsets]
        if arrays:
            self._step_bytes = builder.udiv(builder.add(length, builder.sub(steps, _I64(1))), steps)
            turns = _STREAMS // lines
            self._stream_bytes = builder.udiv(length, _I64(turns))
            self._last_stream = builder.mul(self._stream_bytes, _I64(turns - 1))
            self._offset = cgutils.alloca_once_value(builder, _FIRST)

    def fetch(self, step: Any) -> None:
        if not self._starts:
            return
        builder = self._builder
        offset = self._take_turn() if self._pattern == "interleaved" else builder.mul(step, self._step_bytes)
        for start in self._starts:
            _prefetch_line(builder, builder.gep(start, [offset]), into_l1=self._pattern != "even")

    def _take_turn(self) -> Any:
        """The offset to fetch. The next is at the same place in the next stream, or a step further in the first."""
        builder = self._builder
        offset = builder.load(self._offset)
        back = builder.sub(self._step_bytes, self._last_stream)
        jump = builder.select(builder.icmp_unsigned("<", offset, self._last_stream), self._stream_bytes, back)
        builder.store(builder.add(offset, jump), self._offset)
        return offset


def _prefetch_line(builder: Any, address: Any, into_l1: bool = False) -> None:
    """Emits a prefetch of one cache line, into the L2 cache unless `into_l1`."""
    read, locality, data = _I32(0), _I32(3 if into_l1 else 2), _I32(1)
    _call(builder, "prefetch.p0", address, read, locality, data, returns=ir.VoidType())


def _emit_prefetch_start(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    _prefetch_line(builder, builder.bitcast(array.data, cgutils.voidptr_t))


prefetch_start = intrinsic(lambda _, array: (types.void(array), _emit_prefetch_start))
"""`prefetch_start(array)` prefetches an array's first cache line, which also brings its page into the TLB."""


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

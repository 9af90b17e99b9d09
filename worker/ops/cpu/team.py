"""The threads that share a kernel's tasks.

OpenMP makes every thread attend every loop, so one that has lost its core stalls them all, hundreds of times a step.
Here the caller posts its tasks on a board and sets to work. Helpers take tasks if they happen to be running, and the
caller waits only for those that were taken. On a busy machine a step slows down by its share of the cores, no more.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import kernel, routine

Board: TypeAlias = npt.NDArray[np.int64]

# The board's cells, a cache line apart where threads write to them.
_UNTAKEN, _FUNCTION, _ARGUMENTS, _COUNT, _RUNS = range(5)
_UNFINISHED = 8
_SLEEPERS, _BELL, _THREADS, _CELLS = range(16, 20)

# A helper offers its core to other threads all the time, and the caller only if a helper seems to have lost its own.
_HELPER_LOOKS, _CALLER_LOOKS = 250, 500_000
_PATIENCE = 2000  # offers before a helper sleeps: about a millisecond, which bridges two steps
_RUNS_PER_THREAD = 6  # tasks are taken in runs: few enough to stream memory, and enough to even out

_I64 = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # (index, address of the arguments)

_yield_core = types.ExternalFunction("sched_yield", types.intc())
_read, _write = (
    types.ExternalFunction(name, types.intp(types.intc, types.voidptr, types.intp)) for name in ("read", "write")
)


class Team:
    """One thread at a time may run kernels. The helpers leave when the team is collected."""

    def __init__(self, threads: int) -> None:
        self.board: Board = np.zeros(_CELLS, np.int64)
        ear, self.board[_BELL] = os.pipe()
        self.board[_THREADS] = threads
        for _ in range(threads - 1):
            threading.Thread(target=_help_until_dismissed, args=(self.board, os.dup(ear)), daemon=True).start()
        for descriptor in (ear, int(self.board[_BELL])):
            weakref.finalize(self, os.close, descriptor).atexit = False
        self._tape: list[Callable[[], object]] | None = None

    def run(self, function: Callable[..., None], *arguments: object) -> None:
        """Calls a kernel, whose first parameter is the board."""
        function(self.board, *arguments)
        if self._tape is not None:
            self._tape.append(partial(function, self.board, *arguments))

    @contextlib.contextmanager
    def recording(self, tape: list[Callable[[], object]]) -> Iterator[None]:
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None


def _help_until_dismissed(board: Board, ear: int) -> None:
    _help(board, ear)
    os.close(ear)


def _spread(_: Any, board: Any, task: Any, count: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        given = [
            _borrow(context, builder, *each)
            for each in zip(arguments, cgutils.unpack_tuple(builder, values[3]), strict=True)
        ]
        packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, given))

        compiled = task.dispatcher.get_compile_result(types.void(types.int64, *arguments))
        context.add_linking_libs([compiled.library])
        entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(entry.args[1], packed.type)), len(given))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [entry.args[0], *unpacked])
        inner.ret_void()

        addresses = [builder.ptrtoint(each, _I64) for each in (entry, packed)]
        context.compile_internal(
            builder, _post, types.void(board, *[types.int64] * 3), [values[0], *addresses, values[2]]
        )

    return types.void(board, task, types.int64, arguments), emit


spread = intrinsic(_spread)
"""In a kernel, `spread(board, task, count, arguments)` calls `task(index, *arguments)` for each index below `count`."""


def _borrow(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An array without its reference count, which the threads would fight over."""
    if not isinstance(kind, types.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _post(board: Board, function: int, arguments: int, count: int) -> None:
    if count == 1:
        _call(function, 0, arguments)
        return
    board[_FUNCTION], board[_ARGUMENTS], board[_COUNT] = function, arguments, count
    board[_RUNS] = board[_UNFINISHED] = runs = min(count, _RUNS_PER_THREAD * board[_THREADS])
    _swap(board, _UNTAKEN, runs)
    if _load(board, _SLEEPERS):
        _write(board[_BELL], board.ctypes, _swap(board, _SLEEPERS, 0))  # a byte for each
    _work(board)
    while not _soon(board, _UNFINISHED, False, _CALLER_LOOKS):
        _yield_core()


@kernel
def _help(board: Board, ear: int) -> None:
    byte = np.empty(1, np.uint8)
    while True:
        idle = 0
        while idle < _PATIENCE:
            if _soon(board, _UNTAKEN, True, _HELPER_LOOKS):
                _work(board)
                idle = 0
            else:
                _yield_core()
                idle += 1
        _add(board, _SLEEPERS, 1)  # a post that slips in before this is done without it
        if _read(ear, byte.ctypes, 1) == 0:
            return


@routine
def _work(board: Board) -> None:
    while True:
        end = _add(board, _UNTAKEN, -1)
        if end <= 0:
            return
        # The rest of the board is read only now, since it cannot change while a run is unfinished.
        function, arguments, count, runs = board[_FUNCTION], board[_ARGUMENTS], board[_COUNT], board[_RUNS]
        for index in range(count * (end - 1) // runs, count * end // runs):
            _call(function, index, arguments)
        _add(board, _UNFINISHED, -1)


@routine
def _soon(board: Board, cell: int, positive: bool, looks: int) -> bool:
    for _ in range(looks):  # noqa: SIM110
        if (_load(board, cell) > 0) == positive:
            return True
    return False


def _cell(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _atomic(operation: str) -> Any:
    """Builds `f(board, cell, operand)`, which returns what the cell held before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(operation, _cell(context, builder, signature, values), values[2], "seq_cst")

    return intrinsic(lambda _, board, cell, operand: (types.int64(board, types.int64, types.int64), emit))


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load_atomic(_cell(context, builder, signature, values), "acquire", 8)


def _emit_call(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
    builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])


_add, _swap = _atomic("add"), _atomic("xchg")
_load = intrinsic(lambda _, board, cell: (types.int64(board, types.int64), _emit_load))
_call = intrinsic(lambda _, function, index, arguments: (types.void(*[types.int64] * 3), _emit_call))

"""The threads that share a kernel's tasks.

OpenMP makes every thread attend every loop, so one that has lost its core stalls them all, hundreds of times a step.
Here the caller posts its tasks on a board and sets to work. Helpers take tasks if they happen to be running, and the
caller waits only for those that were taken. On a busy machine a step slows down by its share of the cores, no more.

Each thread has a lane of consecutive tasks, so that it streams through memory, and then it helps with the others'.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import kernel, routine
from .storage import aligned

TaskQueue: TypeAlias = npt.NDArray[np.int64]
Job: TypeAlias = npt.NDArray[np.int64]
"""A kernel's call as plain words: its task's address, the number of tasks, and their arguments."""

_TASK_ADDRESS, _COUNT, _ARGUMENTS = range(3)
_JOB_CELLS = 128

# The board's cells, a cache line apart where threads write to them. It starts with the latest job, and ends in lanes.
_LINE = 8
_UNFINISHED = _JOB_CELLS
_SLEEPERS, _BELL, _THREADS = range(_UNFINISHED + _LINE, _UNFINISHED + _LINE + 3)
_LANES = _SLEEPERS + _LINE
_UNTAKEN, _END = range(2)  # within a lane

# A helper offers its core to other threads all the time, and the caller only if a helper seems to have lost its own.
_HELPER_LOOKS, _CALLER_LOOKS = 250, 500_000
_PATIENCE = 2000  # offers before a helper sleeps: about a millisecond, which bridges two steps

_I64 = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # (index, address of the arguments)

_yield_core = types.ExternalFunction("sched_yield", types.intc())
_read, _write = (
    types.ExternalFunction(name, types.intp(types.intc, types.voidptr, types.intp)) for name in ("read", "write")
)


class ThreadPool:
    """One thread at a time may run kernels. The helpers leave when the team is collected."""

    def __init__(self, threads: int) -> None:
        self.board: TaskQueue = aligned(np.zeros(_LANES + (threads + 1) * _LINE, np.int64))
        self.listener: Callable[[Job], None] | None = None
        ear, self.board[_BELL] = os.pipe()
        self.board[_THREADS] = threads
        for lane in range(1, threads):
            threading.Thread(target=_help_until_dismissed, args=(self.board, lane, os.dup(ear)), daemon=True).start()
        for descriptor in (ear, int(self.board[_BELL])):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def run(self, function: Callable[..., None], *arguments: object) -> None:
        """Calls a kernel, whose first parameter is the board, and which does all its work in one `spread`."""
        function(self.board, *arguments)
        if self.listener:
            self.listener(self.board[:_JOB_CELLS].copy())

    def repeat(self, jobs: Job) -> None:
        """Runs jobs that the listener was given, a row each. They hold addresses, and keep no memory alive."""
        _repeat(self.board, jobs)


def _help_until_dismissed(board: TaskQueue, lane: int, ear: int) -> None:
    _help(board, lane, ear)
    os.close(ear)


def _spread(_: Any, board: Any, task: Any, count: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        given = [
            _borrow(context, builder, *each)
            for each in zip(arguments, cgutils.unpack_tuple(builder, values[3]), strict=True)
        ]
        packed = cgutils.make_anonymous_struct(builder, given)

        compiled = task.dispatcher.get_compile_result(types.void(types.int64, *arguments))
        context.add_linking_libs([compiled.library])
        entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(entry.args[1], packed.type.as_pointer())))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [entry.args[0], *unpacked])
        inner.ret_void()

        job = cgutils.make_anonymous_struct(builder, [builder.ptrtoint(entry, _I64), values[2], packed])
        assert context.get_abi_sizeof(job.type) <= 8 * _JOB_CELLS, "A task has more arguments than a job holds."
        cells = context.make_array(board)(context, builder, values[0]).data
        builder.store(job, builder.bitcast(cells, job.type.as_pointer()))
        context.compile_internal(builder, lambda posted: _post(posted), types.void(board), values[:1])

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


@kernel
def _repeat(board: TaskQueue, jobs: Job) -> None:
    for job in range(len(jobs)):
        for cell in range(_JOB_CELLS):
            board[cell] = jobs[job, cell]
        _post(board)


@routine
def _post(board: TaskQueue) -> None:
    count, threads = board[_COUNT], board[_THREADS]
    if count == 1:
        _perform(board, 0)
        return
    board[_UNFINISHED] = count
    for lane in range(threads):
        start, end = -(-count * lane // threads), -(-count * (lane + 1) // threads)
        board[_LANES + lane * _LINE + _END] = end
        _swap(board, _LANES + lane * _LINE + _UNTAKEN, end - start)
    if _load(board, _SLEEPERS):
        _write(board[_BELL], board.ctypes, _swap(board, _SLEEPERS, 0))  # a byte for each
    _work(board, 0)
    while not _soon(board, _UNFINISHED, False, _CALLER_LOOKS):
        _yield_core()


@kernel
def _help(board: TaskQueue, lane: int, ear: int) -> None:
    byte = np.empty(1, np.uint8)
    while True:
        idle = 0
        while idle < _PATIENCE:
            if _soon(board, _LANES + lane * _LINE + _UNTAKEN, True, _HELPER_LOOKS):
                _work(board, lane)
                idle = 0
            else:
                _yield_core()
                idle += 1
        _add(board, _SLEEPERS, 1)  # a post that slips in before this is done without it
        if _read(ear, byte.ctypes, 1) == 0:
            return


@routine
def _work(board: TaskQueue, own_lane: int) -> None:
    finished, threads = 0, board[_THREADS]
    for turn in range(threads):
        lane = _LANES + (own_lane + turn) % threads * _LINE
        while _load(board, lane + _UNTAKEN) > 0:
            untaken = _add(board, lane + _UNTAKEN, -1)
            if untaken > 0:  # the job is read only now, since it cannot change while a task is unfinished
                _perform(board, board[lane + _END] - untaken)
                finished += 1
    if finished:
        _add(board, _UNFINISHED, -finished)


@routine
def _perform(board: TaskQueue, task: int) -> None:
    _call(board[_TASK_ADDRESS], task, board.ctypes.data + 8 * _ARGUMENTS)


@routine
def _soon(board: TaskQueue, cell: int, positive: bool, looks: int) -> bool:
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

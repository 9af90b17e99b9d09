"""The threads that share a kernel's tasks.

OpenMP makes every thread attend every loop, so a thread that has lost its core stalls them all, hundreds of times a
step. Here the caller posts its tasks on a queue and starts on them. Helper threads take tasks if they happen to be
running, and the caller waits only for the tasks that were taken. On a busy machine a step slows down by its share of
the cores, and no more.

Each thread first does its own share of consecutive tasks, so that it streams through memory, and then takes from the
other threads' shares.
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
"""The memory through which the threads of a pool share tasks."""

Job: TypeAlias = npt.NDArray[np.int64]
"""A kernel's call as plain words: its task's address, the number of tasks, and their arguments."""

_TASK_ADDRESS, _COUNT, _ARGUMENTS = range(3)
_JOB_CELLS = 128

# The queue's cells: the latest job, counters, and each thread's share. Those that threads write are a cache line apart.
_LINE = 8
_UNFINISHED = _JOB_CELLS
_SLEEPERS, _WAKE_WRITER, _THREADS = range(_UNFINISHED + _LINE, _UNFINISHED + _LINE + 3)
_SHARES = _SLEEPERS + _LINE
_UNTAKEN, _END = range(2)  # within a share

# Polls between yields of the core. A helper yields often, and the caller only if a helper seems to have lost its core.
_HELPER_POLLS, _CALLER_POLLS = 250, 500_000
_YIELDS_BEFORE_SLEEP = 2000  # about a millisecond, which keeps a helper awake between two steps

_I64 = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # (index, address of the arguments)

_yield_core = types.ExternalFunction("sched_yield", types.intc())
_read, _write = (
    types.ExternalFunction(name, types.intp(types.intc, types.voidptr, types.intp)) for name in ("read", "write")
)


class ThreadPool:
    """Runs kernels on the calling thread and `threads - 1` helpers, which exit when the pool is collected.

    Only one thread at a time may call a pool.
    """

    def __init__(self, threads: int) -> None:
        self.queue: TaskQueue = aligned(np.zeros(_SHARES + (threads + 1) * _LINE, np.int64))
        self.on_job: Callable[[Job], None] | None = None
        wake_reader, self.queue[_WAKE_WRITER] = os.pipe()
        self.queue[_THREADS] = threads
        for share in range(1, threads):
            threading.Thread(target=_run_helper, args=(self.queue, share, os.dup(wake_reader)), daemon=True).start()
        for descriptor in (wake_reader, int(self.queue[_WAKE_WRITER])):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def run(self, function: Callable[..., None], *arguments: object) -> None:
        """Calls a kernel, whose first parameter is the queue, and which does all its work in one `parallel_for`."""
        function(self.queue, *arguments)
        if self.on_job:
            self.on_job(self.queue[:_JOB_CELLS].copy())

    def replay(self, jobs: Job) -> None:
        """Runs jobs that `on_job` was given, a row each. Jobs hold addresses, and keep no memory alive."""
        _replay(self.queue, jobs)


def _run_helper(queue: TaskQueue, share: int, wake_reader: int) -> None:
    _help(queue, share, wake_reader)
    os.close(wake_reader)


def _parallel_for(_: Any, queue: Any, task: Any, count: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        given = [
            _without_refcount(context, builder, *each)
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
        cells = context.make_array(queue)(context, builder, values[0]).data
        builder.store(job, builder.bitcast(cells, job.type.as_pointer()))
        context.compile_internal(builder, lambda posted: _post(posted), types.void(queue), values[:1])

    return types.void(queue, task, types.int64, arguments), emit


parallel_for = intrinsic(_parallel_for)
"""In a kernel, `parallel_for(queue, task, count, arguments)` calls `task(i, *arguments)` for each i below `count`."""


def _without_refcount(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An array without its reference count, which the threads would contend for. Other values are returned as is."""
    if not isinstance(kind, types.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


@routine
def thread_count(queue: TaskQueue) -> int:
    """How many threads share a kernel's tasks. Each starts on an equal run of them."""
    return int(queue[_THREADS])


@kernel
def _replay(queue: TaskQueue, jobs: Job) -> None:
    for job in range(len(jobs)):
        for cell in range(_JOB_CELLS):
            queue[cell] = jobs[job, cell]
        _post(queue)


@routine
def _post(queue: TaskQueue) -> None:
    """Divides the tasks of the queue's job among the threads, works on them, and returns when all are done."""
    count, threads = queue[_COUNT], queue[_THREADS]
    if count == 1:
        _run_task(queue, 0)
        return
    queue[_UNFINISHED] = count
    for share in range(threads):
        start, end = -(-count * share // threads), -(-count * (share + 1) // threads)
        queue[_SHARES + share * _LINE + _END] = end
        _swap(queue, _SHARES + share * _LINE + _UNTAKEN, end - start)
    if _load(queue, _SLEEPERS):
        _write(queue[_WAKE_WRITER], queue.ctypes, _swap(queue, _SLEEPERS, 0))  # a byte wakes each sleeper
    _work(queue, 0)
    while not _poll(queue, _UNFINISHED, False, _CALLER_POLLS):
        _yield_core()


@kernel
def _help(queue: TaskQueue, share: int, wake_reader: int) -> None:
    """A helper's loop: takes tasks, and sleeps on a pipe when none comes. It returns once the pipe is closed."""
    byte = np.empty(1, np.uint8)
    while True:
        idle = 0
        while idle < _YIELDS_BEFORE_SLEEP:
            if _poll(queue, _SHARES + share * _LINE + _UNTAKEN, True, _HELPER_POLLS):
                _work(queue, share)
                idle = 0
            else:
                _yield_core()
                idle += 1
        _add(queue, _SLEEPERS, 1)  # a job posted just before this line is done without this helper
        if _read(wake_reader, byte.ctypes, 1) == 0:
            return


@routine
def _work(queue: TaskQueue, own_share: int) -> None:
    """Takes tasks until none is left, starting with the thread's own share."""
    finished, threads = 0, queue[_THREADS]
    for turn in range(threads):
        share = _SHARES + (own_share + turn) % threads * _LINE
        while _load(queue, share + _UNTAKEN) > 0:
            untaken = _add(queue, share + _UNTAKEN, -1)
            if untaken > 0:  # the job is read only now, since it cannot change while a task is unfinished
                _run_task(queue, queue[share + _END] - untaken)
                finished += 1
    if finished:
        _add(queue, _UNFINISHED, -finished)


@routine
def _run_task(queue: TaskQueue, task: int) -> None:
    _call(queue[_TASK_ADDRESS], task, queue.ctypes.data + 8 * _ARGUMENTS)


@routine
def _poll(queue: TaskQueue, cell: int, positive: bool, polls: int) -> bool:
    """Reads a cell up to `polls` times, and says whether `cell > 0` came to equal `positive`."""
    for _ in range(polls):  # noqa: SIM110
        if (_load(queue, cell) > 0) == positive:
            return True
    return False


def _cell(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _atomic(operation: str) -> Any:
    """Builds `f(queue, cell, operand)`, which returns what the cell held before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(operation, _cell(context, builder, signature, values), values[2], "seq_cst")

    return intrinsic(lambda _, queue, cell, operand: (types.int64(queue, types.int64, types.int64), emit))


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load_atomic(_cell(context, builder, signature, values), "acquire", 8)


def _emit_call(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
    builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])


_add, _swap = _atomic("add"), _atomic("xchg")
_load = intrinsic(lambda _, queue, cell: (types.int64(queue, types.int64), _emit_load))
_call = intrinsic(lambda _, function, index, arguments: (types.void(*[types.int64] * 3), _emit_call))

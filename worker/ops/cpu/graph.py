"""Records a forward pass as a flat list of calls, as a CUDA graph does.

Between two kernels the weights have swept the caches, so the Python around them is slow: a third of a lone
sequence's step. A replay skips all of it, and runs each stretch of kernels in one call, without the GIL.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .storage import Scratch
from .thread_pool import ThreadPool

_Call: TypeAlias = Callable[[], object]


class CpuGraph:
    """Records `function` on the first call. Later calls do the same work on the same memory, whatever that now holds.

    Graphs share their scratch buffers, so a result is valid only until any graph is next called.
    """

    def __init__(self, thread_pool: ThreadPool, scratch: Scratch, function: Callable[[], Tensor]) -> None:
        self._thread_pool, self._scratch = thread_pool, scratch
        self._function = function  # jobs hold only addresses, and this keeps the inputs at them alive
        self._calls: list[_Call] = []
        self._result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._result is None:
            self._result = self._record()
        else:
            for call in self._calls:
                call()
        return self._result

    def _record(self) -> Tensor:
        recorded: list[Any] = []  # jobs and calls
        self._thread_pool.on_job = recorded.append
        try:
            with _TorchCalls(recorded.append, self._scratch):
                result = self._function()
        finally:
            self._thread_pool.on_job = None
        for are_calls, group in groupby(recorded, callable):
            stretch = list(group)
            self._calls += stretch if are_calls else [partial(self._thread_pool.replay, np.stack(stretch))]
        return result


class _TorchCalls(TorchFunctionMode):
    """Records the torch calls that compute one tensor or work in place. Views and shapes need no replaying.

    Tensors from `torch.empty` are put in scratch buffers, so that their addresses stay valid.
    """

    def __init__(self, record: Callable[[_Call], None], scratch: Scratch) -> None:
        self._record, self._scratch = record, scratch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like):
            return self._scratch.like(result)
        call = partial(func, *map(self._scratch.alias, args), **kwargs or {})
        if result is None or (args and result is args[0]):
            self._record(call)
        elif isinstance(result, Tensor) and not any(_overlap(result, each) for each in args):
            self._record(lambda: result.copy_(call()))
        return result


def _overlap(tensor: Tensor, other: object) -> bool:
    """Whether two tensors are views of the same storage."""
    return isinstance(other, Tensor) and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()

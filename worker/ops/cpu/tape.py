"""Records a forward pass as a flat list of calls, as a CUDA graph does.

Between two kernels the weights have swept the caches, so the Python around them is slow: a third of a lone
sequence's step. A replay skips all of it but the calls themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .team import Team

_ALLOCATORS = torch.empty, torch.empty_like


def record(team: Team, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The result does the same work on the same memory, so `function` may not branch on what that memory holds."""
    tape: list[Callable[[], object]] = []
    with team.recording(tape), _TorchCalls(tape):
        output = function()

    def replay() -> Tensor:
        for call in tape:
            call()
        return output

    return replay


class _TorchCalls(TorchFunctionMode):
    """Notes the torch calls that compute one tensor, or work in place. Views and shapes need no repeating."""

    def __init__(self, tape: list[Callable[[], object]]) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        if result is None or (args and result is args[0]):
            self._tape.append(call)
        elif isinstance(result, Tensor) and result._base is None and func not in _ALLOCATORS:
            self._tape.append(lambda: result.copy_(call()))
        return result

"""Stand-ins for a GPU."""

import contextlib
import itertools
import timeit
import weakref

import numpy as np
import torch
import triton.language as tl
from torch.nn.attention import varlen
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from tokenyard.worker.ops.cuda.device import DeviceProperties

# Outside debug mode the interpreter discards its checks for overflow, and they take half its time.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def create_dot(_, a, b, sums, *options):
    """Adds in one order for every row, as a GPU does. The interpreter calls BLAS, which on some CPUs does not."""

    def widened(each):
        if each.dtype.scalar.is_fp8():
            return interpreter._convert_float(each.data, each.dtype, tl.float16, None).view(np.float16)
        return each.data

    operands = (np.ascontiguousarray(widened(each), sums.data.dtype) for each in (a, b))
    return interpreter.TensorHandle(np.einsum("...ik,...kj->...ij", *operands) + sums.data, sums.dtype.scalar)


interpreter.InterpreterBuilder.create_dot = create_dot


def _computes_bfloat16_in_float32(method):
    """The interpreter holds bfloat16 as integers, and would compute with those. This widens, and rounds the result."""

    def widened(value):
        if not isinstance(value, interpreter.TensorHandle) or value.dtype.scalar != tl.bfloat16:
            return value
        return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def compute(builder, *arguments):
        wide = [
            tl.float32 if isinstance(each, tl.dtype) and each.scalar == tl.bfloat16 else widened(each)
            for each in arguments
        ]
        result = method(builder, *wide)
        wanted = (
            arguments[1] if method.__name__ == "cast_impl" else arguments[2 * (method.__name__ == "create_dot")].dtype
        )
        if wanted.scalar != tl.bfloat16 or result.data.dtype == bool:
            return result
        bits = torch.tensor(result.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    return compute


for _name in ("cast_impl", "binary_op", "create_fma", "create_dot"):
    setattr(
        interpreter.InterpreterBuilder,
        _name,
        _computes_bfloat16_in_float32(getattr(interpreter.InterpreterBuilder, _name)),
    )


@varlen._varlen_attn.register_kernel("cpu")
def _varlen_attn(query, key, value, starts, key_starts, max_q, max_k, causal, scale, window, gqa, used_keys, *_):
    """torch has this only for GPUs. What FlashAttention would not write, and a segment with no keys, are NaN here."""
    assert causal and query.shape == key.shape == value.shape and starts.dtype == used_keys.dtype == torch.int32
    assert starts.tolist() == sorted(key_starts.tolist()) and starts.diff().max() <= min(max_q, max_k)
    out, log_totals = torch.full_like(query, torch.nan), torch.full(query.shape[1::-1], torch.nan)
    for (first, end), keys in zip(itertools.pairwise(starts.tolist()), used_keys.tolist(), strict=True):
        if keys:
            scores = torch.einsum("qhd,khd->hqk", query[first:end].float(), key[first : first + keys].float()) * scale
            scores.masked_fill_(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
            out[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(2), value[first : first + keys].float())
            log_totals[:, first:end] = scores.logsumexp(2)
    return out, log_totals, torch.zeros(2, dtype=torch.uint64)


class HostDevice:
    """A `Device` that keeps tensors in the host's memory, where Triton's interpreter runs the kernels."""

    place = torch.device("cpu")
    properties = DeviceProperties("interpreter", capability=90, num_sms=1, memory_bytes=1 << 30)

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.replays = []

    def free_bytes(self):
        return self.properties.memory_bytes

    def held_bytes(self):
        return 0

    def transient_bytes(self, work):
        work()
        return 0

    def upload(self, array):
        return torch.from_numpy(array).to(self.place, copy=True)

    def download(self, tensor):
        copy = tensor.clone()
        return lambda: copy

    def copy_stream(self):
        return contextlib.nullcontext()

    def time_s(self, work):
        return timeit.timeit(work, number=1)

    def capture(self, function):
        """As with graphs in one pool, the result is always the same buffer, and a replay spoils all the others."""
        result = function()
        is_own = not result.is_floating_point()  # tokens are; hidden states go to a tensor that was there before

        def replay():
            for graph in self.graphs:
                graph.result.fill_(-1)
            self.replays.append((function.func.__name__, len(result)))
            return self.replay(function, result)

        replay.result = result
        if is_own:
            self.graphs.add(replay)
        return replay

    def replay(self, function, result):
        return result.copy_(function())

    def replayed_rows(self, name="_forward"):
        return [rows for replayed, rows in self.replays if replayed == name]


class MetaDevice(HostDevice):
    """A `Device` whose tensors have only shapes, so reading one back raises. Downloads are counted, and give zeros."""

    place = torch.device("meta")

    def __init__(self, properties):
        super().__init__()
        self.properties = properties
        self.waits = 0

    def upload(self, array):
        with _disable_current_modes():  # the host's side of a copy is no stray tensor
            return super().upload(array)

    def download(self, tensor):
        with _disable_current_modes():
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype)

        def wait():
            self.waits += 1
            return zeros

        return wait

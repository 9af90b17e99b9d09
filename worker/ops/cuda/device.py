"""All that needs a real GPU: memory, copies and graphs. Steps go on one stream, and copies of KV on another."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import numpy.typing as npt
import torch
from torch import Tensor

from ....protocol.errors import SetupError


class DeviceProperties(NamedTuple):
    """What the kernels' tiling and the memory budget need to know of a GPU."""

    name: str
    capability: int  # 90 for sm_90
    num_sms: int
    memory_bytes: int

    @property
    def is_modern(self) -> bool:
        """Whether the GPU has bfloat16, and tensor cores that Triton uses."""
        return self.capability >= 80

    @property
    def converts_fp8(self) -> bool:
        """Whether the GPU has instructions that widen FP8, and that multiply it."""
        return self.capability >= 89


def read_properties() -> DeviceProperties:
    """Those of this process's current GPU. This does not open a context on it."""
    gpu = torch.cuda.get_device_properties()
    return DeviceProperties(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.total_memory)


class Device(Protocol):
    """A GPU, or a test's stand-in for one. Its last four methods are as `Ops` describes them."""

    place: torch.device
    properties: DeviceProperties

    def free_bytes(self) -> int:
        """The memory that no process is using."""

    def held_bytes(self) -> int:
        """The memory that this process's tensors and graphs take."""

    def transient_bytes(self, work: Callable[[], None]) -> int:
        """Calls `work`, and says how much more memory it held at its peak than it left behind."""

    def time_s(self, work: Callable[[], object]) -> float:
        """How long the device takes over `work`, which is called many times."""

    def upload(self, array: npt.NDArray[Any]) -> Tensor: ...

    def download(self, tensor: Tensor) -> Callable[[], Tensor]: ...

    def copy_stream(self) -> AbstractContextManager[None]: ...

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]: ...


class Gpu:
    """The `Device` for this process's current GPU.

    Copies go through pinned buffers from torch's cache, which reuses a buffer only once it has been dropped and its
    copy has finished. So the host can run a step ahead of the GPU without overwriting a pending upload.
    """

    def __init__(self) -> None:
        try:
            self.place = torch.device("cuda", torch.cuda.current_device())
            self._side_stream, self._copy_stream = torch.cuda.Stream(), torch.cuda.Stream()
        except RuntimeError as error:
            raise SetupError(f"The GPU cannot be opened: {error}") from error
        self.properties = read_properties()
        self._graphs: WeakSet[_Graph] = WeakSet()

    def free_bytes(self) -> int:
        _release_unused()
        return torch.cuda.mem_get_info()[0]

    def held_bytes(self) -> int:
        _release_unused()
        return torch.cuda.memory_reserved()

    def transient_bytes(self, work: Callable[[], None]) -> int:
        _release_unused()
        torch.cuda.reset_peak_memory_stats()
        work()
        _release_unused()
        return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()

    def time_s(self, work: Callable[[], object]) -> float:
        from triton.testing import do_bench  # here, since plain torch does without Triton

        return float(do_bench(work, warmup=5, rep=25, return_mode="median")) / 1000  # all in milliseconds

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.place, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # its waiter sleeps, and does not wait for any later step
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    @contextmanager
    def copy_stream(self) -> Iterator[None]:
        with torch.cuda.stream(self._copy_stream):
            try:
                yield
            finally:  # even after an error, since part of a write may be under way
                ended = torch.cuda.Event(blocking=True)
                ended.record()
                ended.synchronize()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Graphs share their memory, so a result lasts only until any of them is replayed."""
        # A pool cannot be used again after its last graph has gone, so it is taken from a graph that is alive.
        graph = _Graph(function, self._side_stream, sibling=next(iter(self._graphs), None))
        self._graphs.add(graph)
        return graph


class _Graph:
    """A CUDA graph of one function, in the same memory pool as its `sibling`."""

    def __init__(self, function: Callable[[], Tensor], stream: torch.cuda.Stream, sibling: "_Graph | None") -> None:
        self._function = function  # a graph holds only addresses, and this keeps the tensors at them alive
        self._graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()  # what a first call does cannot be captured: compiling, cuBLAS's workspace, NCCL's handshake
        pool = sibling._graph.pool() if sibling else None
        gc.disable()  # freeing an older graph would spoil this capture
        try:
            # Entering waits for the device. Other threads, NCCL's watchdog for one, may go on calling CUDA.
            with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                self._result = function()
        finally:
            gc.enable()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


def _release_unused() -> None:
    """Returns all unused memory to the driver, so that the counts show only what is in use."""
    torch.cuda.synchronize()
    gc.collect()  # a graph and its function's owner refer to each other
    torch.cuda.empty_cache()

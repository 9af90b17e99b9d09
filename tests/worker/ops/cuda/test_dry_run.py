import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import pytest
import torch
from msgspec import structs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from tests.worker.ops.cuda.devices import MetaDevice
from tests.worker.ops.cuda.dry_run import CARDS, SHARED_BYTES, compile_and_serve, every_kind_of_request, meta_engine
from tokenyard.bench.gpu import QWEN3_0_6B
from tokenyard.worker.runner.model_runner import ModelRunner

KERNELS = {"_attend", "_fused_add_rms_norm", "_merge_splits", "_sample", "_silu_and_mul", "_rotate_and_store"}


class Watch(TorchDispatchMode):
    """Notes each operation and kernel that is given a tensor of the host's."""

    def __init__(self):
        super().__init__()
        self.seen, self.on_host = set(), set()

    def note(self, name, arguments):
        self.seen.add(name)
        if any(torch.is_tensor(each) and each.is_cpu for each in tree_leaves(arguments)):
            self.on_host.add(name)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.note(str(operation), (args, kwargs, result))
        return result


def test_a_step_uses_no_tensor_of_the_host_and_reads_nothing_back(monkeypatch):
    watch, device = Watch(), MetaDevice(CARDS[90])
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, _: lambda *args, **_: watch.note(kernel.fn.__name__, args)
    )

    def launch(runner, step, unwatched=ModelRunner.launch):
        masked = structs.replace(
            step.chunks[0], grammar_bitmask=b"\xff" * (QWEN3_0_6B["vocab_size"] // 8)
        )  # as by a grammar
        with watch:
            return unwatched(runner, structs.replace(step, chunks=[masked, *step.chunks[1:]]))

    monkeypatch.setattr(ModelRunner, "launch", launch)
    meta_engine("qwen3-0.6b", device).run(every_kind_of_request())
    assert device.replayed_rows and watch.seen > KERNELS
    assert watch.on_host == set()


def test_a_decoding_step_is_launched_before_the_one_wait_for_the_last(monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    device = MetaDevice(CARDS[90])
    engine = meta_engine("qwen3-0.6b", device)
    engine.scheduler.add(every_kind_of_request()[0])
    for launched in range(1, 5):
        engine.step()
        assert (len(device.replayed_rows), device.waits) == (launched, launched - 1)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """A process in which Triton compiles, and has nothing cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            process.submit(int).result()
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "capability", "dtype"),
    [
        *product(["qwen3-0.6b", "llama3-8b", "head-256"], [80, 89, 90], ["bfloat16"]),
        ("head-80", 90, "float16"),
        ("head-256", 89, "float32"),
        ("qwen3-0.6b", 75, "float16"),
    ],
)
def test_every_kernel_compiles_for_the_card_before_serving_begins(compiler, model, capability, dtype):
    at_start, serving = compiler.submit(compile_and_serve, model, capability, getattr(torch, dtype)).result()
    assert {cubin.kernel for cubin in at_start} == KERNELS | (set() if model == "llama3-8b" else {"_qk_norm"})
    assert serving == at_start
    assert max(cubin.shared_bytes for cubin in at_start) <= SHARED_BYTES[capability]
    if model != "head-256":
        assert not any(cubin.stack_bytes for cubin in at_start)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(90, "bfloat16"), (75, "float16")])
def test_the_int8_kernels_compile_for_the_card_before_serving_begins(compiler, capability, dtype):
    at_start, serving = compiler.submit(
        compile_and_serve, "qwen3-0.6b", capability, getattr(torch, dtype), "int8"
    ).result()
    products = [cubin for cubin in at_start if cubin.kernel == "_multiply"]
    assert products and serving == at_start
    assert all(cubin.shared_bytes <= SHARED_BYTES[capability] and not cubin.stack_bytes for cubin in products)

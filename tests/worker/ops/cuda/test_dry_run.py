import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from tests.worker.ops.cuda.devices import MetaDevice
from tests.worker.ops.cuda.dry_run import (
    CARDS,
    SHARED_BYTES,
    compile_and_serve,
    compile_and_serve_hybrid,
    every_kind_of_request,
    meta_engine,
)
from tests.worker.requests import random_prompt, request
from tokenyard.bench.random_models import QWEN3_0_6B
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.ops.plain.attention import FP8
from tokenyard.worker.runner.model_runner import ModelRunner

KERNELS = {
    *("_rms_norm", "_qk_norm", "_act_and_mul", "_rotate_and_store", "prefill", "decode", "merge_spans"),
    *("_survey", "_shortlist", "_cut", "_perturb", "_pick"),
}
EXPERT_KERNELS = {"multiply", "_choose_experts", "sort_picks", "multiply_picks", "add_picks"}
LORA_KERNELS = {"shrink", "look_up", "expand"}
MATRIX_KERNELS = {"prefill", "decode", "multiply", "multiply_picks", "prefill_latents", "decode_latents", "shrink"}
MODES = {"int8": {"quantize": "int8"}, "reproducible with fp8 KV": {"reproducible": True, "kv_dtype": FP8}}
"""They have every kernel of a dense model. With no flags, a worker has those of the first, less the product."""


class Watch(TorchDispatchMode):
    """Notes each operation and kernel that is launched, and those that are given a tensor of the host's."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.seen, self.on_host = [], set()
        monkeypatch.setattr(
            KernelInterface, "__getitem__", lambda kernel, _: lambda *args, **_: self.note(kernel.fn.__name__, args)
        )

    def note(self, name, arguments):
        self.seen.append(name)
        if any(torch.is_tensor(each) and each.is_cpu for each in tree_leaves(arguments)):
            self.on_host.add(name)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.note(str(operation), (args, kwargs, result))
        return result


@pytest.mark.parametrize(("model", "adapter"), [("qwen3-0.6b", None), ("qwen3-30b-a3b", None), ("qwen3-0.6b", "a")])
def test_a_step_uses_no_tensor_of_the_host_and_reads_nothing_back(monkeypatch, model, adapter):
    watch, device = Watch(monkeypatch), MetaDevice(CARDS[90])
    bitmask = b"\xff" * (QWEN3_0_6B["vocab_size"] // 8)  # as from a grammar

    def forward(runner, step, unwatched=ModelRunner.forward):
        with watch:
            unwatched(runner, step)

    def sample(runner, _, unwatched=ModelRunner.sample):
        with watch:
            return unwatched(runner, {0: bitmask})

    monkeypatch.setattr(ModelRunner, "forward", forward)
    monkeypatch.setattr(ModelRunner, "sample", sample)
    meta_engine(model, device, lora=bool(adapter)).run(every_kind_of_request(adapter))
    kernels = KERNELS if model == "qwen3-0.6b" else KERNELS - {"_act_and_mul"} | EXPERT_KERNELS
    assert device.replayed_rows() and set(watch.seen) > kernels | {"aten.masked_fill_.Scalar"}
    assert watch.on_host == set()
    assert LORA_KERNELS & set(watch.seen) == (LORA_KERNELS if adapter else set())


def test_a_decoding_step_is_launched_before_the_one_wait_for_the_last(monkeypatch):
    Watch(monkeypatch)
    device = MetaDevice(CARDS[90])
    engine = meta_engine("qwen3-0.6b", device)
    engine.scheduler.add(every_kind_of_request()[0])
    for launched in range(1, 5):
        engine.step()
        assert (len(device.replayed_rows()), device.waits) == (launched, launched - 1)


def test_a_step_that_samples_nothing_is_waited_for_before_its_blocks_count_as_written(monkeypatch):
    Watch(monkeypatch)
    device = MetaDevice(CARDS[90])
    engine = meta_engine("qwen3-0.6b", device)
    engine.add(every_kind_of_request()[2])  # a prompt of two steps
    for ended in range(2):
        engine.step()
        assert (engine.scheduler.kv_cache.steps_ended, device.waits) == (ended, ended)


def test_a_mixed_step_launches_no_more_than_a_decoding_step(monkeypatch):
    watch, device = Watch(monkeypatch), MetaDevice(CARDS[90])
    engine = meta_engine("qwen3-0.6b", device)
    device.replay = lambda function, result: watch.note("graph", ()) or result

    def launches():
        watch.seen.clear()
        with watch:
            engine.step()
        return Counter(watch.seen)

    for seed in range(10):
        engine.scheduler.add(request(random_prompt(BLOCK_SIZE, seed), 9, Sampling(top_p=0.9)))
    engine.step()
    decoding = launches()  # in which each sequence begins a block, as some do in any step of a large batch
    engine.scheduler.add(request(random_prompt(200), 9, Sampling(top_k=5)))
    mixed = launches()
    assert device.replayed_rows()[-2:] == [16, 256]
    assert mixed <= decoding
    assert mixed["graph"] == 2 and not KERNELS & set(mixed)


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
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["qwen3-0.6b", "qwen3-8b"])
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_every_kernel_compiles_before_serving_with_no_spills_and_the_cards_best_instructions(
    compiler, capability, model, mode
):
    at_start, serving = compiler.submit(compile_and_serve, model, capability, **MODES[mode]).result()
    assert {cubin.kernel for cubin in at_start} >= KERNELS | {"multiply"}
    assert_all_are_ready_and_quick(at_start, serving, capability)


PACKED_AND_MIXED = {"qwen3-30b-a3b": 90, "qwen3-30b-a3b-fp8": 89, "gpt-oss-20b": 100, "qwen3-8b-int4": 80}
"""Each is compiled for one card, unless COMPILE_ALL is set. That takes minutes."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "capability", "reproducible"),
    product([*PACKED_AND_MIXED, "qwen3-8b-fp8"], [80, 89, 90, 100], [False, True])
    if os.environ.get("COMPILE_ALL")
    else [(*each, False) for each in PACKED_AND_MIXED.items()],
)
def test_so_do_those_of_experts_and_of_packed_weights(compiler, model, capability, reproducible):
    at_start, serving = compiler.submit(compile_and_serve, model, capability, reproducible=reproducible).result()
    assert {cubin.kernel for cubin in at_start} >= ({"multiply"} if "8b" in model else EXPERT_KERNELS)
    assert_all_are_ready_and_quick(at_start, serving, capability)


LATENT_CASES = [(90, 8, {})]
if os.environ.get("COMPILE_ALL"):
    LATENT_CASES += [(90, 8, {"kv_dtype": FP8}), (90, 8, {"reproducible": True}), (90, 4, {})]
    LATENT_CASES += [(capability, 8, {}) for capability in (80, 89, 100)]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "tp_size", "options"), LATENT_CASES, ids=str)
def test_so_do_those_of_a_rank_of_deepseek_v3(compiler, capability, tp_size, options):
    work = compiler.submit(compile_and_serve, "deepseek-v3", capability, tp_size=tp_size, **options)
    at_start, serving = work.result()
    kernels = {"store_latents", "prefill_latents", "decode_latents", "merge_spans"} | EXPERT_KERNELS
    kernels.add("multiply_heads" if options.get("reproducible") else "merge_expanded")
    assert {cubin.kernel for cubin in at_start} >= kernels
    assert_all_are_ready_and_quick(at_start, serving, capability)


def assert_all_are_ready_and_quick(at_start, serving, capability):
    assert serving <= at_start
    for cubin in at_start:
        assert cubin.shared_bytes <= SHARED_BYTES[capability], cubin
        assert not cubin.stack_bytes, cubin
        if cubin.kernel in MATRIX_KERNELS:
            assert any(re.match(r"mma|wgmma\.mma|tcgen05\.mma", name) for name in cubin.loop_instructions), cubin
            assert cubin.loop_instructions & {"cp.async.16B", "ld.global.v4.b32"}, cubin


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "capability", "dtype", "quantize"),
    [
        ("head-256", 89, torch.bfloat16, "none"),
        ("head-256", 89, torch.float32, "none"),
        ("head-512", 89, torch.bfloat16, "none"),
        ("head-80", 90, torch.float16, "none"),
        ("qwen3-8b", 120, torch.bfloat16, "none"),
        ("qwen3-0.6b", 75, torch.float16, "int8"),
    ],
)
def test_other_heads_types_and_cards_compile_before_serving_too(compiler, model, capability, dtype, quantize):
    at_start, serving = compiler.submit(compile_and_serve, model, capability, dtype=dtype, quantize=quantize).result()
    assert {cubin.kernel for cubin in at_start} >= KERNELS
    assert serving <= at_start
    assert max(cubin.shared_bytes for cubin in at_start) <= SHARED_BYTES[capability]
    if model not in ("head-256", "head-512") and capability != 120:
        assert not any(cubin.stack_bytes for cubin in at_start)


@pytest.mark.slow
@pytest.mark.parametrize("reproducible", [False, True])
def test_so_do_those_of_a_hybrid_model(compiler, reproducible):
    work = compiler.submit(compile_and_serve_hybrid, "qwen3.5-27b", 90, reproducible=reproducible)
    at_start, serving = work.result()
    kernels = {"convolve", "store_windows", "recur", "gated_norm", "_sigmoid_gate"}
    assert {cubin.kernel for cubin in at_start} >= kernels | (set() if reproducible else {"copy_states"})
    assert_all_are_ready_and_quick(at_start, serving, 90)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 100] if os.environ.get("COMPILE_ALL") else [90])
def test_so_do_those_of_adapters(compiler, capability):
    at_start, serving = compiler.submit(compile_and_serve, "qwen3-8b", capability, lora=True).result()
    assert {cubin.kernel for cubin in at_start} >= LORA_KERNELS
    assert_all_are_ready_and_quick(at_start, serving, capability)

"""Runs the engine at a real model's shapes on the `meta` device, where nothing is allocated or computed."""

import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.worker.ops.cuda.devices import MetaDevice
from tests.worker.requests import random_prompt, request
from tokenyard.bench.gpu.checkpoints import FP8_BLOCKS, INT4, MXFP4, save_checkpoint
from tokenyard.bench.random_models import GPT_OSS_20B, QWEN3_0_6B, QWEN3_5_27B, QWEN3_8B, QWEN3_30B_A3B
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.protocol.generation import Sampling, Stopping
from tokenyard.protocol.model import ModelCard
from tokenyard.worker.engine.step import Limits
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.ops.cuda.device import DeviceProperties
from tokenyard.worker.ops.cuda.latent import CudaLatentAttention
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.runner.adapter_pool import AdapterPool
from tokenyard.worker.runner.kv_cache import with_groups
from tokenyard.worker.runner.model_runner import ModelRunner
from tokenyard.worker.runner.native_backend import NativeBackend
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import LoadedModel
from tokenyard.worker.startup.model_source import ModelSource
from tokenyard.worker.startup.self_check.lora_step import random_adapter
from tokenyard.worker.startup.self_check.outline import build_outline
from tokenyard.worker.startup.startup import warm_up

MODELS = {
    "qwen3-0.6b": QWEN3_0_6B,
    "qwen3.5-27b": QWEN3_5_27B | {"full_attention_interval": 2},
    "qwen3-8b": QWEN3_8B,
    "qwen3-8b-fp8": QWEN3_8B | {"quantization_config": FP8_BLOCKS},
    "qwen3-8b-int4": QWEN3_8B | {"quantization_config": INT4},
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3-30b-a3b-fp8": QWEN3_30B_A3B | {"quantization_config": FP8_BLOCKS},
    "gpt-oss-20b": GPT_OSS_20B | {"quantization_config": MXFP4},
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "quantization_config": FP8_BLOCKS},
    "head-512": QWEN3_0_6B | {"head_dim": 512, "num_key_value_heads": 2},
    "head-256": QWEN3_0_6B | {"head_dim": 256},
    "head-80": QWEN3_0_6B | {"head_dim": 80, "num_attention_heads": 28, "num_key_value_heads": 4},
}
CARDS = {
    75: DeviceProperties("T4", 75, 40, 16 << 30),
    80: DeviceProperties("A100", 80, 108, 80 << 30),
    89: DeviceProperties("L4", 89, 58, 24 << 30),
    90: DeviceProperties("H100", 90, 132, 80 << 30),
    100: DeviceProperties("B200", 100, 148, 180 << 30),
    120: DeviceProperties("RTX 5090", 120, 170, 32 << 30),
}
# The most that one program may have.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def meta_engine(model, device, dtype=torch.bfloat16, quantize="none", tp_size=1, lora=False, **options):
    """The first rank's. `options` are those of `CudaOps`."""
    ops = CudaOps(device, dtype, 1, **options)
    ops.graph_sizes = (1, 2, 16, 256)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), MODELS[model] | {"num_hidden_layers": 2}, device.place)
        source = ModelSource.read(EngineSettings(folder, quantize=quantize), Checkpoint(Path(folder)))
        decoder = build_outline(source, ops, tp_size)
    limits = with_groups(Limits(blocks=2000, model_len=1000, sequences=256, step_tokens=512), decoder)
    for mixer in decoder.mixers:
        if isinstance(mixer.kernels, CudaLatentAttention):
            mixer.kernels.least_expanded_rows = 256
    pool = AdapterPool(decoder, 16, 64, partial(random_adapter, decoder.lora_sites.shapes)) if lora else None
    runner = ModelRunner(NativeBackend(decoder, limits, adapters=pool), limits)
    card = ModelCard(model, BLOCK_SIZE, runner.vocab_size, limits.model_len, lora=pool and pool.support)
    return LoadedModel(card, limits, runner, load_adapter=pool and pool.load).engine()


def every_kind_of_request(adapter=None):
    sampling = Sampling(top_k=5, top_p=0.5, min_p=0.1, repetition_penalty=2, logit_bias={3: 1})
    return [
        request(random_prompt(1), 5),
        request(random_prompt(35, 1), 4, sampling, logprobs=2, prompt_logprobs=2, adapter=adapter),
        request(random_prompt(600, 2), stopping=Stopping(2, min_tokens=1, eos_tokens=frozenset([9])), adapter=adapter),
    ]


class Cubin(NamedTuple):
    """One compiled kernel, and what it needs of the card."""

    kernel: str
    key: str
    shared_bytes: int
    stack_bytes: int  # of registers that did not fit
    loop_instructions: frozenset  # the names of the PTX instructions inside its innermost loops


def _loop_instructions(ptx):
    """A loop runs from a label to a later branch back to it. A copy to shared memory gets its size, as `.16B`."""
    loops = [
        (start, branch.end())
        for branch in re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", ptx)
        if 0 <= (start := ptx.find(f"{branch[1]}:")) < branch.start()
    ]
    innermost = [(start, end) for start, end in loops if not any(start < other < last < end for other, last in loops)]
    text = re.sub(
        r"cp\.async\.c[ag]\S* [^;]*?\], 0x10\b", "cp.async.16B", "".join(ptx[slice(*loop)] for loop in innermost)
    )
    return frozenset(re.findall(r"\b(?:mma|wgmma|tcgen05|ld\.global|cp\.async)\.[\w.:]+", text))


class _Driver:
    """Has Triton compile for a card that is not here, just as it would for a launch, and notes what was launched."""

    def __init__(self):
        self.utils = self
        self.capability = None
        self.launched = set()

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[device]}

    def launcher_cls(self, source, metadata):
        [ptx] = Path(triton.runtime.cache.get_cache_manager(metadata.hash).cache_dir).glob("*.ptx")
        instructions = _loop_instructions(ptx.read_text())

        def launch(x, y, z, stream, stack_bytes, *arguments):
            self.launched.add(Cubin(metadata.name, metadata.hash, metadata.shared, stack_bytes, instructions))

        return launch

    def load_binary(self, name, cubin, shared_bytes, device):
        """Returns the size of the kernel's stack in place of its handle, so that each launch gets to see it."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        return name, int(re.search(r"STACK:(\d+)", usage)[1]), 0, 0, 1024


_driver = _Driver()


def compile_and_serve(model, capability, **options):
    """The cubins that start-up launches, and those that serving then does. Needs a process with no interpreter."""
    triton.runtime.driver.set_active(_driver)
    _driver.capability, _driver.launched = capability, set()
    warm_up(engine := meta_engine(model, MetaDevice(CARDS[capability]), **options))
    at_start, _driver.launched = _driver.launched, set()
    for count in (0, 1, 2, 16, 140):
        crowd = [request(random_prompt(2 + each % 3), 3) for each in range(count)]
        engine.run(crowd + every_kind_of_request("a" if engine.card.lora else None))
    return at_start, _driver.launched


def compile_and_serve_hybrid(model, capability, **options):
    """The same, with our kernels around fla-core's. Those tune themselves on a card, so they are left out."""

    def chunked_rule(q, k, v, g, beta, initial_state, **_):
        return torch.empty_like(v), torch.empty_like(initial_state)

    with (
        mock.patch("tokenyard.worker.ops.cuda.torch_products.fla_version", lambda: "1.0"),
        mock.patch("tokenyard.worker.ops.cuda.ops.chunked_rule", lambda: chunked_rule),
        mock.patch("tokenyard.worker.ops.cuda.gated_delta.ROWS_PER_CHUNKED_RUN", 128),  # the graphs here end at 256
    ):
        return compile_and_serve(model, capability, **options)

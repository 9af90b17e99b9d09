"""What a worker's process takes, as the system counts it: mapped files included."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.waiting import wait_until
from tests.worker.checkpoints import edit_config
from tokenyard.protocol.heap import release_freed_memory
from tokenyard.worker.engine import loop
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.model_source import ModelSource
from tokenyard.worker.startup.simulation import simulated_engine
from tokenyard.worker.startup.startup import start_engine


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def growth(small, large, quantize):
    """How much starting the large model adds to the process's peak memory, and to what stays.

    The small model starts first, to bring in the libraries and the kernels.
    """
    start_engine(EngineSettings(small, dtype="bfloat16", quantize=quantize), rendezvous=None)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    engine = start_engine(EngineSettings(large, quantize=quantize, kv_cache_memory_bytes=1 << 30), rendezvous=None)
    assert engine.limits.blocks * engine.block_bytes > 1e9
    return status_bytes("VmHWM") - before, status_bytes("VmRSS") - before


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "weight_bytes"), [("none", 2), ("int8", 1 + 2 / 32)])
def test_a_worker_holds_one_copy_of_the_weights_and_none_of_its_unused_kv_cache(tiny, smollm2, quantize, weight_bytes):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, settled = process.submit(growth, str(tiny), str(smollm2), quantize).result()
    one_copy = Checkpoint(smollm2).parameters * weight_bytes
    assert one_copy * 0.95 < settled < one_copy + 40e6
    assert peak < one_copy + 120e6


def test_an_idle_worker_returns_the_memory_that_a_burst_has_freed(tiny, monkeypatch):
    monkeypatch.setattr("tokenyard.protocol.heap.RELEASE_AFTER_IDLE_S", 0.01)
    engine_loop = loop.EngineLoop(simulated_engine(EngineSettings(str(tiny))))
    burst = [b"x" * size for size in [40_000] * 4000]
    peak = status_bytes("VmRSS")
    del burst[1::2]  # 80 MB in holes, which `free` cannot return
    assert status_bytes("VmRSS") > peak - 20e6
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(engine_loop.run, lambda _: None)
        try:
            wait_until(lambda: status_bytes("VmRSS") < peak - 50e6)
        finally:
            engine_loop.stop()
        running.result()


def save_awq_experts(folder, vocab_size, layers, hidden=1024, width=512, experts=112):
    """A `qwen3_moe` in AWQ whose tensors are all zeros. Returns the bytes of one layer."""

    def packed(name, outputs, inputs):
        shapes = {"qweight": (inputs, outputs // 8), "qzeros": (inputs // 128, outputs // 8)}
        words = {f"{name}.{key}": torch.zeros(shape, dtype=torch.int32) for key, shape in shapes.items()}
        return words | {f"{name}.scales": torch.zeros(inputs // 128, outputs).half()}

    def layer(prefix):
        shapes = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden], "mlp.gate": [experts, hidden]}
        shapes |= {"self_attn.q_norm": [128], "self_attn.k_norm": [128]}
        tensors = {f"{prefix}{name}.weight": torch.zeros(shape).half() for name, shape in shapes.items()}
        for name in "qkvo":
            tensors |= packed(f"{prefix}self_attn.{name}_proj", hidden, hidden)
        for expert in range(experts):
            for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
                tensors |= packed(f"{prefix}mlp.experts.{expert}.{name}_proj", *shape)
        return tensors

    tensors = {"model.embed_tokens.weight": torch.zeros(vocab_size, hidden, dtype=torch.float16)}
    tensors["model.norm.weight"] = torch.zeros(hidden).half()
    for index in range(layers):
        tensors |= (last := layer(f"model.layers.{index}."))
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": vocab_size, "num_hidden_layers": layers, "hidden_size": hidden, "num_experts": experts}
    sizes |= {"moe_intermediate_size": width, "num_attention_heads": 8, "num_key_value_heads": 8}
    edit_config(
        folder, model_type="qwen3_moe", tie_word_embeddings=True, quantization_config={"quant_method": "awq"}, **sizes
    )
    return sum(each.nbytes for each in last.values())


def peak_of_building(small, large):
    """How much building the large model adds to the process's peak memory, once the small one has been built."""

    def build(folder):
        return ModelSource.read(EngineSettings(str(folder)), Checkpoint(folder)).build(CpuOps(torch.float16), TPGroup())

    build(small)
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    build(large)
    return status_bytes("VmHWM") - before


@pytest.mark.slow
def test_loading_a_quantised_model_peaks_at_its_size_and_one_layer_though_its_embedding_outweighs_the_rest(tmp_path):
    save_awq_experts(small := tmp_path / "small", vocab_size=64, layers=1, experts=8)
    layer_bytes = save_awq_experts(large := tmp_path / "large", vocab_size=150_000, layers=3)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak = process.submit(peak_of_building, small, large).result()
    size = (large / "model.safetensors").stat().st_size
    assert size * 0.95 < peak < size + layer_bytes

"""The kernels of adapters, and the engine on them."""

import pytest
import torch

from tests.adapters import store_adapter
from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.ops.cuda.devices import HostDevice
from tests.worker.ops.lora_reference import SHAPES, assert_right_and_the_same_alone
from tests.worker.peft_adapters import save_with_peft
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_row_gets_its_own_adapters_term(device, half, shape):
    dtype = torch.float32 if len(shape.outputs) == 3 else half
    assert_right_and_the_same_alone(CudaOps(device, dtype, 1), shape, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_a_batch_of_adapters_and_the_base_gives_pefts_greedy_tokens_from_graphs(tmp_path, device):
    folder, store = make_checkpoint(tmp_path / "model", "qwen3", num_hidden_layers=1), tmp_path / "store"
    models = {None: reference_model(folder)}
    for seed in range(2):
        model = save_with_peft(tmp_path / "adapter", reference_model(folder), seed)
        models[store_adapter(store, tmp_path / "adapter")] = model
    ops = CudaOps(device, torch.float32, 1)
    ops.graph_sizes = (1, 4, 12)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 12, "kv_cache_memory_bytes": 1 << 20, "max_loras": 2}
    engine = load(EngineSettings(str(folder), adapter_store=str(store), **limits), ops=ops).engine()
    requests = [request(random_prompt(5), 3, adapter=adapter) for adapter in models]
    streams = engine.run(requests)
    for each, model in zip(requests, models.values(), strict=True):
        assert tokens_of(streams[each.attempt]) == reference_greedy(model, each.prompt.tokens, 3)
    if isinstance(device, HostDevice):
        assert device.replayed_rows("_adapted_forward")

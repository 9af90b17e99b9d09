"""What only a real GPU can show: copies and graphs that run behind the host, and its memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton

from tests.worker.checkpoints import make_checkpoint
from tests.worker.ops.cuda.dry_run import every_kind_of_request
from tests.worker.requests import random_prompt, request
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.startup.startup import warm_up

pytestmark = pytest.mark.gpu


def keep_busy():
    torch.cuda._sleep(10**9)  # cycles


def test_uploads_that_queue_behind_a_step_keep_their_contents(device):
    keep_busy()
    array, uploads = np.zeros(1000, np.int32), []
    for value in range(50):
        array[:] = value
        uploads.append(device.upload(array))
    assert torch.equal(torch.stack(uploads).cpu(), torch.arange(50).int()[:, None].expand(50, 1000))


def test_another_thread_gets_a_download_as_it_was_when_asked_for(device):
    tensor = torch.zeros(1000, device=device.place)
    keep_busy()
    wait = device.download(tensor.add_(1))
    tensor.add_(1)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(wait).result().tolist() == [1] * 1000


def test_a_graph_sees_new_inputs_and_keeps_what_only_its_function_held(device):
    x = torch.zeros(4, device=device.place)
    replay = device.capture(partial(torch.add, x, torch.full([4], 10.0, device=device.place)))
    litter = [torch.full([4], torch.nan, device=device.place) for _ in range(100)]
    x += 1
    assert replay().tolist() == [11] * 4
    del litter


def test_a_collective_can_be_captured(device, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.zeros(4, device=device.place)

    def total():
        dist.all_reduce(doubled := 2 * x)
        return doubled

    replay = device.capture(total)
    x += 1
    result = replay().tolist()
    del replay  # NCCL would wait for the graph
    dist.destroy_process_group()
    assert result == [2] * 4


def test_serving_neither_compiles_nor_waits_but_for_results(tmp_path, make_engine, monkeypatch):
    folder = make_checkpoint(tmp_path, "qwen3", torch.bfloat16, max_position_embeddings=1024)
    warm_up(engine := make_engine(folder, device="cuda", kv_cache_memory_bytes=64 << 20))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    requests = [*every_kind_of_request(), *(request(random_prompt(length), length) for length in range(1, 40))]
    torch.cuda.set_sync_debug_mode("error")  # which lets waits for an event pass
    try:
        streams = engine.run(requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(streams) == len(requests)
    assert compiled == []


def test_the_kv_cache_fills_the_share_of_memory_and_no_more(device, make_engine):
    free_bytes = device.free_bytes()
    warm_up(engine := make_engine(device="cuda", gpu_memory_fraction=0.25))
    share = (free_bytes - torch.cuda.mem_get_info()[0]) / device.properties.memory_bytes
    assert 0.15 < engine.limits.blocks * engine.block_bytes / device.properties.memory_bytes < share <= 0.25


def test_a_kv_cache_larger_than_the_card_is_refused(device, make_engine):
    with pytest.raises(SetupError, match="is free beside the weights"):
        make_engine(device="cuda", kv_cache_memory_bytes=2 * device.properties.memory_bytes)

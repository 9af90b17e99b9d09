from pathlib import Path
from types import SimpleNamespace

import pytest
from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager

from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.launching.endpoint import Endpoint
from tokenyard.deploy.launching.progress import ready_message
from tokenyard.deploy.planning.checks import check_fleet
from tokenyard.deploy.planning.gpus import count_gpus
from tokenyard.deploy.planning.layout import Layout, lay_out
from tokenyard.deploy.planning.plan import Served, Snapshot, make_plan
from tokenyard.deploy.serve import serve
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError


def model(name="chat", task="generate", **flags):
    return ServeOptions(model=name, **flags), task


EMBEDDER, RERANKER = model("embedder", "embed"), model("reranker", "rerank")


def layouts(models, gpus):
    check_fleet([options for options, _ in models], gpus)
    return lay_out(models, gpus)


def plan_for(*models, gpus=0):
    pairs = zip(models, layouts(models, gpus), strict=True)
    return make_plan([Served(options, Path("/model"), task, layout) for (options, task), layout in pairs], gpus)


@pytest.mark.parametrize(
    ("flags", "gpus", "layout"),
    [
        ({}, 0, Layout("cpu", {"both": 1})),
        ({}, 4, Layout("cuda", {"both": 4})),
        ({"device": "cpu"}, 4, Layout("cpu", {"both": 1})),
        ({"engine": "simulated", "workers": 9}, 4, Layout("cpu", {"both": 9})),
        ({"tensor_parallel": 2}, 0, Layout("cpu", {"both": 1})),
        ({"tensor_parallel": 2}, 5, Layout("cuda", {"both": 2})),
        ({"workers": 2}, 4, Layout("cuda", {"both": 2})),
        ({"prefill_workers": 1}, 0, Layout("cpu", {"decode": 1, "prefill": 1})),
        ({"prefill_workers": 1, "tensor_parallel": 2}, 8, Layout("cuda", {"decode": 3, "prefill": 1})),
    ],
)
def test_workers_fill_the_gpus_unless_told_otherwise(flags, gpus, layout):
    assert layouts([model(**flags)], gpus) == [layout]


@pytest.mark.parametrize(
    ("flags", "gpus", "message"),
    [
        ({"device": "cuda"}, 0, "1 needed, 0 visible"),
        ({"workers": 3, "tensor_parallel": 2}, 4, "6 needed, 4 visible"),
        ({"prefill_workers": 1}, 1, "2 needed, 1 visible"),
        ({"gpu_memory_fraction": 90}, 1, "--gpu-memory-fraction is 90"),
        ({"gpu_memory_fraction": float("nan")}, 1, "--gpu-memory-fraction is nan"),
        ({"max_workers": 3}, 2, "3 needed, 2 visible"),
        ({"workers": 3, "max_workers": 2}, 0, "--max-workers is 2, which is below --min-workers, 3"),
        ({"prefill_workers": 3, "max_prefill_workers": 2}, 0, "--max-prefill-workers is 2"),
        ({"prefill_workers": 1, "enable_prefix_caching": False}, 0, "--no-enable-prefix-caching"),
        ({"hf_overrides": {"architectures": ["A"]}}, 0, "--hf-overrides cannot set architectures"),
        ({"hf_overrides": {"text_config": {"eos_token_id": 1}}}, 0, "--hf-overrides cannot set eos_token_id"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, 0, "gives rope_scaling the value 'yarn'"),
        ({"kv_offloading_size": float("nan")}, 0, "--kv-offloading-size is nan. Give a size in GiB"),
        ({"kv_disk_path": "kv", "kv_disk_size": -1}, 0, "--kv-disk-size is -1"),
        ({"kv_disk_path": "kv"}, 0, "needs both --kv-disk-path and a --kv-disk-size"),
        ({"kv_disk_size": 1}, 0, "needs both --kv-disk-path and a --kv-disk-size"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, 0, "extends the prefix cache"),
        ({"fleet_name": "a/b"}, 0, "--fleet-name is 'a/b'"),
        ({"engine": "simulated", "tensor_parallel": 2}, 0, "--tensor-parallel"),
    ],
)
def test_what_cannot_run_is_refused_with_the_numbers(flags, gpus, message):
    with pytest.raises(SetupError, match=message):
        layouts([model(**flags)], gpus)


def test_always_disaggregating_needs_a_prefill_worker():
    with pytest.raises(SetupError, match="--prefill-workers"):
        serve(ServeOptions(disaggregate="always"))


@pytest.mark.parametrize(
    ("flags", "bounds"),
    [
        ({"max_workers": 4}, [(1, 4)]),
        ({"workers": 2, "max_workers": 4, "max_prefill_workers": 3}, [(2, 4), (1, 3)]),
        ({"prefill_workers": 2, "max_prefill_workers": 3}, [(5, 5), (2, 3)]),
    ],
)
def test_each_pool_has_its_own_bounds(flags, bounds):
    assert [(pool.size, pool.max_size) for pool in plan_for(model(**flags), gpus=8).pools] == bounds


def test_on_a_cluster_a_rank_claims_what_it_will_use_and_gpus_may_come_later():
    cluster = {"ray_address": "auto", "device": "cuda"}
    plan = plan_for(
        model("a/b", workers=9, **cluster),
        model("a/c", gpu_memory_fraction=0.4, **cluster),
        model("a/d", "embed", **cluster),
    )
    found = [(pool.size, pool.gpu_claim, pool.engine.gpu_memory_fraction) for pool in plan.pools]
    assert found == [(9, 1, 0.9), (1, 0.4, 0.4), (1, 0.1, 0.1)]
    assert plan.pools[0].snapshot == Snapshot("a/b", commit="model")


def test_the_engine_is_given_its_flags():
    flags = {"kernels": "torch", "kv_cache_dtype": "fp8", "reproducible": True, "hf_overrides": {"rope_theta": 1}}
    [pool] = plan_for(model(**flags, enable_prefix_caching=False)).pools
    assert not pool.engine.prefix_caching
    assert {name: getattr(pool.engine, name) for name in flags} == flags


@pytest.mark.parametrize(("share", "claim"), [(0.1, 0.501), (0.5, 0.501), (0.8, 0.8)])
def test_on_a_cluster_no_two_ranks_of_a_worker_fit_on_one_gpu(share, claim):
    [pool] = plan_for(model(tensor_parallel=2, gpu_memory_fraction=share, ray_address="auto", device="cuda")).pools
    assert (pool.gpu_claim, pool.engine.gpu_memory_fraction) == (claim, share)


def test_every_rank_of_every_pool_counts_as_colocated():
    plan = plan_for(model(workers=2, prefill_workers=1, tensor_parallel=2))
    assert [(pool.role, pool.size, pool.engine.colocated_workers) for pool in plan.pools] == [
        ("decode", 2, 6),
        ("prefill", 1, 6),
    ]


@pytest.mark.parametrize(("visible", "gpus"), [(None, 4), ("", 0), ("-1", 0), ("2,0", 2), ("1,", 1), ("0,1,2,3,4", 4)])
def test_gpus_are_counted_within_cuda_visible_devices(monkeypatch, visible, gpus):
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert count_gpus() == gpus


def ready_on(host, plan, access=None):
    endpoint = Endpoint.of(SimpleNamespace(getsockname=lambda: (host, 1)), access or Access())
    return ready_message(plan, endpoint, dict.fromkeys(plan.model_names, 8192))


def test_the_ready_message_says_what_is_running():
    plan = plan_for(model("a/b", prefill_workers=1, tensor_parallel=2), gpus=8)
    details = "3 decode workers and 1 prefill worker on cuda, 2 ranks each; context of 8,192 tokens"
    assert f"Serving a/b at http://127.0.0.1:1 ({details})" in ready_on("127.0.0.1", plan)


@pytest.mark.parametrize(
    ("host", "bound", "local", "who"),
    [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", "anyone on this machine"),
        ("0.0.0.0", "0.0.0.0", "127.0.0.1", "anyone who can reach it"),
        ("::", "[::]", "[::1]", "anyone who can reach it"),
        ("192.0.2.1", "192.0.2.1", "192.0.2.1", "anyone who can reach it"),
    ],
)
def test_the_ready_message_gives_the_bound_address_and_says_who_needs_no_key(host, bound, local, who):
    plan = plan_for(model())
    for access in Access(), Access(admin_keys=["hush"]):
        message = ready_on(host, plan, access)
        assert f" at http://{bound}:1 " in message and f"curl http://{local}:1/" in message and who in message
    closed = ready_on(host, plan, Access(["hush"]))
    assert "Bearer $KEY" in closed and "anyone" not in closed and "hush" not in closed


@pytest.mark.parametrize(
    ("models", "gpus", "expected"),
    [
        ([model(), EMBEDDER, RERANKER], 1, [(1, 0.998, 0.7), (1, 0.001, 0.1), (1, 0.001, 0.1)]),
        ([model(), EMBEDDER], 4, [(4, 0.999, 0.8), (1, 0.001, 0.1)]),
        ([model(workers=3), EMBEDDER], 4, [(3, 1, 0.9), (1, 1, 0.9)]),
        ([model(), model("coder")], 4, [(2, 1, 0.9), (2, 1, 0.9)]),
        ([model(), model("coder")], 1, [(1, 0.5, 0.45), (1, 0.5, 0.45)]),
        ([model(), model("coder", gpu_memory_fraction=0.2)], 1, [(1, 0.5, 0.7), (1, 0.5, 0.2)]),
        ([EMBEDDER, RERANKER], 2, [(1, 1, 0.9), (1, 1, 0.9)]),
        ([EMBEDDER, RERANKER], 1, [(1, 0.001, 0.45), (1, 0.001, 0.45)]),
        ([model(), model("embedder", "embed", device="cpu")], 1, [(1, 1, 0.9), (1, 1, 0.9)]),
    ],
)
def test_models_share_gpus_only_if_there_are_too_few(models, gpus, expected):
    found = [(each.workers["both"], each.gpu_claim, each.gpu_memory_fraction) for each in layouts(models, gpus)]
    assert found == [pytest.approx(each) for each in expected]


@pytest.mark.parametrize(
    ("models", "gpus", "message"),
    [
        ([model(), model()], 0, "Two models are named 'chat'"),
        ([model(gpu_memory_fraction=0.95), EMBEDDER], 1, "take 1.05 of its memory"),
        ([model(gpu_memory_fraction=0.9), model("coder")], 1, "take 0.9 of its memory"),
        ([model(tensor_parallel=2), model("coder")], 2, "need 3, and 2 are visible"),
        ([model("embedder", "embed", prefill_workers=1)], 0, "embedder does not generate"),
    ],
)
def test_models_that_cannot_run_together_are_refused(models, gpus, message):
    with pytest.raises(SetupError, match=message):
        layouts(models, gpus)


def test_models_that_generate_divide_the_cores_and_the_others_do_not():
    plan = plan_for(model(workers=2), model("coder"), EMBEDDER)
    assert [(pool.engine.colocated_workers, pool.gpu_claim) for pool in plan.pools] == [(3, 0), (3, 0), (1, 0)]
    assert "curl http://127.0.0.1:1/v1/embeddings" in ready_on("127.0.0.1", plan)

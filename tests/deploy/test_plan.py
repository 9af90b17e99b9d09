from pathlib import Path

import pytest
from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager

from tokenyard.deploy.gpus import count_gpus
from tokenyard.deploy.options import ServeOptions
from tokenyard.deploy.plan import Layout, lay_out, make_plan
from tokenyard.deploy.progress import ready_message
from tokenyard.protocol.errors import SetupError


def plan_for(gpus=0, **flags):
    options = ServeOptions(**flags)
    return make_plan(options, lay_out(options, gpus), Path("/model"))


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
    assert lay_out(ServeOptions(**flags), gpus) == layout


@pytest.mark.parametrize(
    ("flags", "gpus", "message"),
    [
        ({"device": "cuda"}, 0, "1 needed, 0 visible"),
        ({"workers": 3, "tensor_parallel": 2}, 4, "6 needed, 4 visible"),
        ({"prefill_workers": 1}, 1, "2 needed, 1 visible"),
        ({"gpu_memory_fraction": 90}, 1, "--gpu-memory-fraction is 90"),
        ({"gpu_memory_fraction": float("nan")}, 1, "--gpu-memory-fraction is nan"),
        ({"disaggregate": "always"}, 0, "--prefill-workers"),
        ({"engine": "simulated", "tensor_parallel": 2}, 0, "--tensor-parallel"),
    ],
)
def test_what_cannot_run_is_refused_with_the_numbers(flags, gpus, message):
    with pytest.raises(SetupError, match=message):
        lay_out(ServeOptions(**flags), gpus)


def test_every_rank_of_every_pool_is_a_neighbour():
    plan = plan_for(workers=2, prefill_workers=1, tensor_parallel=2)
    assert [(pool.role, pool.size, pool.engine.neighbours) for pool in plan.pools] == [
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


def test_the_ready_message_says_what_is_running():
    plan = plan_for(gpus=8, model="a/b", prefill_workers=1, tensor_parallel=2)
    expected = "Serving a/b at http://h:1 (3 decode workers and 1 prefill worker on cuda, 2 ranks each)"
    assert expected in ready_message(plan, "http://h:1")

"""The gated delta rule's Triton kernels, and how they share a step with the chunked form."""

import importlib.util
import math
from itertools import pairwise

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from tests.worker.ops.cuda.devices import HostDevice
from tests.worker.ops.delta_reference import (
    SHAPES,
    assert_follows_the_equations,
    assert_same_bits_as_in_decoding,
)
from tokenyard.worker.ops.cuda import gated_delta, torch_products
from tokenyard.worker.ops.cuda import ops as cuda_ops
from tokenyard.worker.ops.cuda.device import Gpu
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.torch_products import TorchProducts
from tokenyard.worker.ops.dtypes import type_name
from tokenyard.worker.ops.gated_delta import DeltaShape
from tokenyard.worker.startup.self_check import child, operations
from tokenyard.worker.startup.self_check.delta_steps import EVERY_KIND, DeltaChunk, DeltaStep, random_delta
from tokenyard.worker.startup.self_check.subject import Check, Report, Subject, Tune
from tokenyard.worker.startup.self_check.uses import DeltaUse

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # in the rows that pad a step

SMALL = DeltaShape(1, 2, 16, 32, 4)


class ChunkedByTransformers:
    """Keeps to what fla-core documents of its graph mode, and notes the lengths of the runs that it is given."""

    def __init__(self):
        self.lengths = []

    def __call__(self, q, k, v, g, beta, *, scale, initial_state, cu_seqlens, **options):
        assert options == {"output_final_state": True, "state_v_first": True, "use_graph": True}
        assert scale == k.shape[3] ** -0.5 and cu_seqlens[0] == 0 and len(initial_state) == len(cu_seqlens) - 1
        self.lengths.append(cu_seqlens.diff().tolist())
        q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
        out, final_state = torch.full_like(v, torch.nan), initial_state.clone()
        for run, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            if start < end:
                inputs, before = [each[:, start:end] for each in (q, k, v, g, beta)], initial_state[run, None].mT
                out[:, start:end], after = torch_chunk_gated_delta_rule(
                    *inputs, initial_state=before, output_final_state=True
                )
                final_state[run] = after[0].mT
        return out, final_state


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_kind_of_chunk_follows_the_equations(device, shape):
    ops = CudaOps(device, torch.float32, 1)
    step = DeltaStep.random(ops, shape, EVERY_KIND, padding=3)
    step.ba[-9:] *= 20
    assert_follows_the_equations(ops, random_delta(ops, shape), shape, step)


def test_the_recurrence_launches_no_more_runs_than_its_plan_holds(device):
    """With one row in each chunk and a multiple of four rows, the plan has no room for the metadata's spare chunk."""
    ops, launches = CudaOps(device, torch.float32, 1), []
    delta = random_delta(ops, SMALL)
    launch = delta._launcher

    def launcher(tunable, grid, outputs, *arguments):
        if tunable is delta._recur:
            runs = arguments[-8]
            launches.append((grid({"LINES": 8})[2], len(runs) // 3))
        launch(tunable, grid, outputs, *arguments)

    delta._launcher = launcher
    DeltaStep.random(ops, SMALL, [DeltaChunk(1)] * 4).run(ops, delta)
    assert launches == [(4, 4)]


def test_a_prompt_has_the_bits_of_decoding(device, half):
    ops = CudaOps(device, half, 1, reproducible=True)
    step = DeltaStep.random(ops, SMALL, [DeltaChunk(1), DeltaChunk(5, "zeros", (2,))])
    assert_same_bits_as_in_decoding(ops, random_delta(ops, SMALL), step)


@pytest.mark.parametrize(("padding", "lengths"), [(0, [9, 12]), (12, [9, 12, 8]), (36, [9, 12, 8, 0, 0])])
def test_the_chunked_form_gets_the_longest_stretch_of_the_longest_chunks(device, monkeypatch, padding, lengths):
    monkeypatch.setattr(gated_delta, "ROWS_PER_CHUNKED_RUN", 14)
    monkeypatch.setattr(gated_delta, "_LEAST_CHUNKED_ROWS", 4)
    rule, ops = ChunkedByTransformers(), CudaOps(device, torch.float32, 1)
    monkeypatch.setattr(cuda_ops, "chunked_rule", lambda: rule)
    monkeypatch.setattr(TorchProducts, "chunked_delta", lambda *_: True)
    chunks = [DeltaChunk(1), DeltaChunk(9, "zeros"), DeltaChunk(1), DeltaChunk(19, "in place", (5, 17)), DeltaChunk(8)]
    assert_follows_the_equations(ops, random_delta(ops, SMALL), SMALL, DeltaStep.random(ops, SMALL, chunks, padding))
    assert rule.lengths == [lengths]


def test_the_chunked_form_is_left_out_for_the_same_bits_if_it_has_failed_or_if_it_is_not_installed(monkeypatch):
    usual = TorchProducts(HostDevice.properties, torch.bfloat16, reproducible=False)
    monkeypatch.setattr(torch_products, "fla_version", lambda: "1.0")
    assert usual.chunked_delta(SMALL)
    for changes in {"reproducible": True}, {"failed": ["chunked_delta"]}, {"dtype": torch.float32}:
        assert not usual._replace(**changes).chunked_delta(SMALL)
    monkeypatch.setattr(torch_products, "fla_version", lambda: None)
    assert not usual.chunked_delta(SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reproducible"), [("gated_delta", True), ("chunked_delta", False)])
def test_the_self_check_passes_until_a_state_is_spoilt(device, half, monkeypatch, name, reproducible):
    def spoiling(delta, qkvz, ba, state, *others, sound=gated_delta.CudaGatedDelta.__call__):
        out = sound(delta, qkvz, ba, state, *others)
        state.recurrent[-1].mul_(1.5)
        return out

    for module in gated_delta, operations:
        monkeypatch.setattr(module, "ROWS_PER_CHUNKED_RUN", 16)
    monkeypatch.setattr(gated_delta, "_LEAST_CHUNKED_ROWS", 8)
    monkeypatch.setattr(torch_products, "fla_version", lambda: "1.0")
    monkeypatch.setattr(cuda_ops, "chunked_rule", lambda: rule)
    subject = Subject(300, (DeltaUse(name, SMALL),), type_name(half), reproducible=reproducible)
    rule, task = ChunkedByTransformers(), Check(subject, {}, [name], [])
    assert list(child._check(device, task)) == [Report()]
    assert rule.lengths[-1:] == ([] if reproducible else [[13, 9, 0, 0, 0]])
    monkeypatch.setattr(gated_delta.CudaGatedDelta, "__call__", spoiling)
    [report] = child._check(device, task)
    assert "differs from plain torch" in report.failure


@pytest.mark.slow
def test_both_kernels_with_tilings_are_tuned(device):
    subject = Subject(300, (DeltaUse("gated_delta", SMALL),), "float32")
    report, _ = child._tune(device, Tune(subject, budget_s=math.inf))
    assert [name.split()[1] for name in report.tilings] == ["convolution", "recurrence"]


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")
def test_fla_core_follows_the_equations():
    ops, shape = CudaOps(Gpu(), torch.float16, 1), DeltaShape(2, 6, 128, 128, 4)
    chunks = [*EVERY_KIND, DeltaChunk(500, "in place", (30, 450)), DeltaChunk(100, "zeros")]
    assert_follows_the_equations(ops, random_delta(ops, shape), shape, DeltaStep.random(ops, shape, chunks, 200), 0.03)


@pytest.mark.parametrize("gates", [1, 1100])
def test_a_gate_for_each_row_or_for_each_number(device, half, gates):
    x, logits = (torch.randn(3, width, dtype=half, device=device.place) for width in (1100, gates))
    expected = (x.float() * logits.float().sigmoid()).to(half)
    CudaOps(device, half, 1).sigmoid_gate(x, logits)
    torch.testing.assert_close(x, expected)

"""The kernels of latent attention, against its expanded form in float64."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.worker.ops.latent_reference import assert_rotates_and_stores, layer_and_step
from tokenyard.worker.ops.cuda import attention as cuda_attention
from tokenyard.worker.ops.cuda import latent, latent_expansion
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.tuner import Tuner
from tokenyard.worker.ops.latent import LatentShape
from tokenyard.worker.ops.plain.attention import FP8
from tokenyard.worker.startup.self_check import child, operations, workloads
from tokenyard.worker.startup.self_check.subject import Check, Subject
from tokenyard.worker.startup.self_check.uses import LatentUse

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")  # in unused lanes

SMALL, DEEPSEEK = LatentShape(3, 24, 16, 8, 10, False), LatentShape(20, 512, 128, 64, 128, True)
CHUNKS = [(1, 1), (1, 150), (2, 40), (9, 9), (1, 3), (25, 70)]


def assert_close(result, expected, dtype):
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(result.cpu().double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("shape", "kv_dtype"), [(SMALL, None), (DEEPSEEK, FP8)], ids=str)
def test_queries_are_rotated_and_normalised_latents_are_stored(device, half, shape, kv_dtype):
    tolerance = torch.finfo(half).eps
    assert_rotates_and_stores(
        CudaOps(device, half, 1, kv_dtype), shape, 2 * tolerance, torch.finfo(kv_dtype or half).eps
    )


@pytest.mark.parametrize(
    ("shape", "wide", "kv_dtype"),
    [(SMALL, True, None), (SMALL, False, FP8), pytest.param(DEEPSEEK, False, None, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_absorbed_form_equals_the_expanded_one(device, half, shape, wide, kv_dtype):
    ops = CudaOps(device, torch.float32 if wide else half, 1, kv_dtype)
    attention, step, expected = layer_and_step(ops, shape, CHUNKS)
    assert_close(step.attend(ops, attention), expected, ops.dtype)


@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=str)
def test_a_large_steps_prompts_go_through_torchs_attention_and_its_decoding_rows_do_not(device, half, kv_dtype):
    if not device.properties.is_modern:
        pytest.skip("torch's attention needs compute capability 8.0")
    ops = CudaOps(device, half, 1, kv_dtype)
    attention, step, expected = layer_and_step(ops, SMALL, CHUNKS)
    attention.least_expanded_rows = len(step.positions)
    with mock.patch.object(latent_expansion, "varlen_attn", wraps=latent_expansion.varlen_attn) as varlen_attn:
        assert_close(step.attend(ops, attention), expected, half)
    assert [keys for keys in varlen_attn.call_args.kwargs["seqused_k"].tolist() if keys] == [9, 25]


def test_a_graph_of_a_size_that_expands_serves_a_step_that_does_not(device, half):
    ops = CudaOps(device, half, 1)
    attention, step, expected = layer_and_step(ops, SMALL, [(1, 20), (10, 12)])
    attention.least_expanded_rows = 12
    metadata, pad = step.metadata(ops, attention), lambda rows: torch.cat([rows, rows[:1]])
    metadata = metadata._replace(positions=pad(metadata.positions), req_indices=pad(metadata.req_indices))
    assert_close(attention.attend(pad(step.queries), step.cache, metadata, step.scale)[:11], expected, half)


def test_only_the_longest_chunks_are_expanded():
    counts = np.array([1, 10, 20, 21, 22, 1, 1, 23, 24, 11, 25, 26, 27, 1], np.int32)
    bounds = latent_expansion.plan_bounds(counts, counts > 8).tolist()
    assert bounds[:17] == [0, 11, 31, 31, 52, 52, 74, 76, 99, 99, 123, 134, 159, 159, 185, 185, 212]
    assert bounds[17:33] == [number for keys in range(20, 28) for number in (0, keys)]


def test_under_reproducible_a_row_of_a_prompt_has_the_bits_that_it_has_when_it_decodes_alone(device, half, monkeypatch):
    monkeypatch.setattr(cuda_attention, "FIXED_SPAN", 64)
    monkeypatch.setattr(latent.CudaLatentAttention, "least_expanded_rows", 1)
    ops = CudaOps(device, half, 1, reproducible=True)
    attention, step, expected = layer_and_step(ops, SMALL, [(1, 7), (12, 70)])
    assert_close(together := step.attend(ops, attention), expected, half)
    for row in (0, 1, 6, 7, 12):
        assert torch.equal(step.one_row(row).attend(ops, attention)[0], together[row])


SUBJECT = Subject(300, tuple(LatentUse(name, SMALL) for name in ("latent_attention", "varlen_attn")), "float16")


@pytest.fixture
def failures_of(device, monkeypatch):
    """Runs one check, on contexts that are short enough for the interpreter."""
    monkeypatch.setattr(cuda_attention, "FIXED_SPAN", 64)
    monkeypatch.setattr(operations, "FIXED_SPAN", 64)
    return lambda name, subject=SUBJECT: [
        report.failure for report in child._check(device, Check(subject, {}, [name], [])) if report.failure
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "owner", "part"),
    [("latent_attention", latent.CudaLatentAttention, "attend_absorbed"), ("varlen_attn", latent, "attend_expanded")],
)
def test_each_form_passes_its_check_until_a_fault_is_planted_in_it(failures_of, monkeypatch, name, owner, part):
    sound = getattr(owner, part)

    def wrong(*arguments):
        results, log_totals = sound(*arguments)
        return 1.1 * results, log_totals

    assert failures_of(name) == []
    monkeypatch.setattr(owner, part, wrong)
    assert "differs from plain torch" in failures_of(name)[0]


@pytest.mark.slow
def test_the_kernels_pass_their_check_of_bits(failures_of):
    assert failures_of("latent_attention", structs.replace(SUBJECT, reproducible=True)) == []


@pytest.mark.slow
def test_decode_prefill_and_the_products_of_heads_are_tuned(device, half):
    tuner = Tuner(device, reproducible=True, deadline_s=math.inf)
    ops = CudaOps(device, half, 1, reproducible=True, launcher=tuner)
    for tuner.prefix, work in workloads.tuning_workloads(ops, SUBJECT, device.properties):
        work()
    kinds = [" ".join(name.split()[:2]) for name in tuner.chosen]
    assert kinds == ["decode product", "decode latent", "decode product", "prefill latent"]

"""The scorecard's count of bytes and arithmetic, against torch's own count."""

import msgspec
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, GraniteMoeConfig, GraniteMoeForCausalLM, LlamaConfig, LlamaForCausalLM

from tokenyard.bench.scorecard.shares import ModelShape, bytes_per_token, flops_per_token
from tokenyard.bench.workloads import WORKLOADS, Group

NETWORK = ModelShape(100, 32, 48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)


@pytest.fixture(scope="module")
def model():
    config = LlamaConfig(**msgspec.structs.asdict(NETWORK), tie_word_embeddings=True, attn_implementation="eager")
    return LlamaForCausalLM(config)


def test_a_token_reads_every_matrix_once(model):
    assert bytes_per_token(NETWORK, 2) == 2 * sum(each.numel() for each in model.parameters() if each.dim() == 2)


def test_a_token_reads_only_its_own_experts():
    shape = msgspec.structs.replace(NETWORK, num_local_experts=8, num_experts_per_tok=2)
    model = GraniteMoeForCausalLM(GraniteMoeConfig(**msgspec.structs.asdict(shape), tie_word_embeddings=True))
    matrices, experts = (sum(each.numel() for each in model.parameters() if each.dim() == dims) for dims in (2, 3))
    assert bytes_per_token(shape, 1) == matrices + experts * 2 / 8


def test_the_arithmetic_is_that_of_a_prompt_and_its_answer(model, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "tiny", [Group(clients=2, requests=2, prompt_tokens=1, output_tokens=6)])
    cache = DynamicCache()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for _ in range(6):
            model(torch.tensor([[1]]), cache=cache)
    assert flops_per_token(NETWORK, "tiny") == pytest.approx(counter.get_total_flops() / 6, rel=0.001)


def test_a_shared_prefix_counts_once(monkeypatch):
    def total(requests):
        monkeypatch.setitem(WORKLOADS, "tiny", [Group(2, requests, 1, output_tokens=1, prefix_tokens=500)])
        return requests * flops_per_token(NETWORK, "tiny")

    assert total(2) < 1.01 * total(1)

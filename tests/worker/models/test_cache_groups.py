"""A model whose layers keep different shapes of KV, and so fall into two cache groups."""

import shutil

import pytest
import torch
from msgspec import structs

from tests.worker.checkpoints import edit_tensors, make_checkpoint, reference_logits, reference_model
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.models.decoder import Decoder
from tokenyard.worker.models.layers.attention import Attention
from tokenyard.worker.models.layers.decoder_layer import DecoderLayer
from tokenyard.worker.models.layers.feed_forward import DenseFeedForward
from tokenyard.worker.models.layers.norm import RMSNorm
from tokenyard.worker.models.registry import TEXT_MODELS, Family

KV_HEADS = [2, 1, 2]  # by layer
TOKEN_BYTES = 2 * sum(KV_HEADS) * 16 * 4
PROMPT = random_prompt(2 * BLOCK_SIZE + 9)


def build(hf_config, loader):
    def layer(index, prefix):
        own = loader._replace(config=structs.replace(loader.config, kv_heads=KV_HEADS[index]))
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(own, f"{prefix}self_attn.", index),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model, and its equal for transformers: a Llama whose middle layer has the same KV head twice."""

    def with_copies_of_one_head(folder, copies):
        names = [f"model.layers.1.self_attn.{each}_proj.weight" for each in "kv"]
        edit_tensors(folder, lambda tensors: tensors | {name: tensors[name][:16].repeat(copies, 1) for name in names})
        return folder

    llama = make_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=3)
    grouped = shutil.copytree(llama, tmp_path_factory.mktemp("grouped") / "model")
    return with_copies_of_one_head(grouped, 1), with_copies_of_one_head(llama, 2)


@pytest.fixture
def start(folders, make_engine, monkeypatch):
    monkeypatch.setitem(TEXT_MODELS, "llama", Family(build))
    return lambda: make_engine(folders[0], max_num_batched_tokens=23, kv_cache_memory_bytes=320 * TOKEN_BYTES)


def test_the_cache_is_sized_from_the_layers_specs(start):
    engine = start()
    assert engine.limits.group_blocks == [320 // BLOCK_SIZE] * 2
    assert engine.block_bytes == BLOCK_SIZE * TOKEN_BYTES


@pytest.fixture
def distinct_ids(start):
    """Makes engines whose second group hands out other block ids than the first, so that a mix-up of the two shows."""

    def make():
        engine = start()
        engine.scheduler.kv_cache._pools[1].allocate(3)
        return engine

    return make


def test_two_groups_give_the_logprobs_of_transformers(folders, distinct_ids):
    crowd = [request(random_prompt(20, seed=1), 12)]
    deltas = run_one(distinct_ids(), request(PROMPT, 24, logprobs=0, prompt_logprobs=0), crowd)
    tokens = PROMPT + tokens_of(deltas)
    expected = reference_logits(reference_model(folders[1]), tokens[:-1]).log_softmax(1)
    ours = [each.logprob for each in deltas[0].prompt.logprobs + logprobs_of(deltas)]
    assert ours == pytest.approx(expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist(), abs=2e-4)


def test_the_blocks_of_both_groups_move_to_another_engine(start, distinct_ids):
    source, target = distinct_ids(), start()
    expected = run_one(source, request(PROMPT, logprobs=3))
    target.scheduler.add(fetching := request(PROMPT, logprobs=3, fetch_from="the source"))
    target.step()
    [hashes] = [load.hashes for load in target.scheduler.transfers.take_loads()]
    assert target.copier.write(fetching.attempt, hashes, source.copier.read(hashes)) == 4
    target.scheduler.transfers.end_fetch(fetching.attempt)
    deltas = target.run([])[fetching.attempt]
    assert deltas[0].prompt.cached_tokens == 2 * BLOCK_SIZE
    assert (tokens_of(deltas), logprobs_of(deltas)) == (tokens_of(expected), logprobs_of(expected))
    assert bytes(target.copier.read(hashes)) == bytes(source.copier.read(hashes))

"""The whole engine on the CUDA operations, with its padding, static buffers and overlapped steps."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.worker.checkpoints import VOCAB_SIZE, make_checkpoint, reference_greedy, reference_model
from tests.worker.engine.test_not_finite import DAMAGED, assert_failed, damage
from tests.worker.ops.cuda.devices import HostDevice
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tests.worker.runner.modelled_time import modelled_time
from tokenyard.bench.engine_timing import random_requests, timed
from tokenyard.bench.gpu.checkpoints import save_checkpoint
from tokenyard.bench.random_models import QWEN3_0_6B
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.protocol.generation import Sampling
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.plain_ops import SPARE_BYTES, PlainCudaOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": 1 << 20}
OTHER_VARIANTS = [
    "llama-biases", "mistral", "qwen2", "gpt_oss", "gemma4_text-experts", "qwen3_5_moe_text", "deepseek_v3"
]  # fmt: skip


@pytest.fixture
def cuda_engine(device):
    def make(folder, dtype=torch.float32, **settings):
        share_bytes = device.held_bytes() + SPARE_BYTES + (256 << 20)  # earlier tests may leave cuBLAS's workspaces
        ops = CudaOps(device, dtype, share_bytes / device.properties.memory_bytes)
        ops.graph_sizes = (1, 4, 20)
        return load(EngineSettings(str(folder), **SMALL | settings), ops=ops).engine()

    return make


def ragged_requests(**fields):
    """Three requests that end at different steps, so decoding goes from three rows, padded to four, down to one."""
    return [request(random_prompt(length, length), count, **fields) for length, count in [(3, 5), (14, 4), (22, 5)]]


@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # in the rows that pad a step
@pytest.mark.parametrize("variant", ["qwen3", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_VARIANTS)])
def test_greedy_tokens_are_those_of_transformers(tmp_path, device, cuda_engine, variant):
    folder, requests = make_checkpoint(tmp_path, variant), ragged_requests()
    streams, model = cuda_engine(folder).run(requests), reference_model(folder)
    for each in requests:
        assert tokens_of(streams[each.attempt]) == reference_greedy(model, each.prompt.tokens, each.stopping.max_tokens)
    if isinstance(device, HostDevice):
        assert set(device.replayed_rows()) == {1, 4, 20} and set(device.replayed_rows("_sample_plainly")) == {1, 4}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
def test_nan_fails_one_request_though_its_next_step_is_already_launched(tmp_path, cuda_engine):
    folder = damage(make_checkpoint(tmp_path, tie_word_embeddings=False), "model.embed_tokens.weight")
    engine, broken, healthy = cuda_engine(folder), request([3, DAMAGED], 3), request([3, 4], 3)
    streams = engine.run([broken, healthy])
    assert_failed(streams[broken.attempt])
    assert tokens_of(streams[healthy.attempt]) == reference_greedy(reference_model(folder), [3, 4], 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_a_quantised_checkpoint_gives_the_greedy_tokens_of_its_dequantised_twin(tmp_path, cuda_engine):
    writers = pytest.importorskip("tests.worker.models.formats.writers")
    source = make_checkpoint(tmp_path / "plain", "qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    quantized, twin = writers.quantize_checkpoint(source, tmp_path, partial(writers.awq, group_size=32))
    prompt = random_prompt(18)
    expected = reference_greedy(reference_model(twin), prompt, 3)
    assert tokens_of(run_one(cuda_engine(quantized), request(prompt, 3))) == expected


@pytest.mark.slow
def test_half_precision_strays_little_further_than_in_transformers(tmp_path, cuda_engine, half):
    folder, requests = make_checkpoint(tmp_path, "qwen3", half), ragged_requests(logprobs=0, prompt_logprobs=0)
    streams = cuda_engine(folder, half).run(requests)
    models = reference_model(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=half).requires_grad_(False)
    errors = []
    for each in requests:
        deltas = streams[each.attempt]
        tokens = torch.tensor([each.prompt.tokens + tokens_of(deltas)])
        exact, theirs = (
            model(tokens).logits[0, :-1].float().log_softmax(1).gather(1, tokens.T[1:])[:, 0] for model in models
        )
        ours = torch.tensor([score.logprob for score in deltas[0].prompt.logprobs + logprobs_of(deltas)])
        errors.append(torch.stack([ours, theirs]) - exact)
    our_error, their_error = torch.cat(errors, dim=1).norm(dim=1)
    assert our_error < 2 * their_error


@pytest.mark.slow
def test_seeded_samples_are_those_of_plain_torch_even_after_preemption(tiny, device, make_engine, cuda_engine):
    sampling = Sampling(seed=7, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={5: 2})
    requests = [request(random_prompt(length, length), 6, sampling) for length in (13, 14, 15)]
    engine = cuda_engine(tiny, kv_cache_memory_bytes=5 * make_engine().block_bytes)
    plain = load(EngineSettings(str(tiny), **SMALL), ops=PlainCudaOps(device, torch.float32, 1)).engine()
    streams, expected = engine.run(requests), plain.run(requests)
    assert engine.scheduler.preemptions
    for each in requests:
        assert tokens_of(streams[each.attempt]) == tokens_of(expected[each.attempt])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_a_draft_model_shares_the_noise_of_the_sampler(tiny, cuda_engine):
    """So a model that drafts for itself is right at any temperature. Its graphs share their memory with the others."""
    generate = request(random_prompt(3), 8, Sampling(seed=7, temperature=2))
    with modelled_time() as clock:
        deltas = run_one(cuda_engine(tiny, draft_folder=str(tiny), speculate=3, max_model_len=16), generate)
    assert tokens_of(deltas) == tokens_of(run_one(cuda_engine(tiny), generate))
    drafts = sum(chunk.num_samples - 1 for [chunk] in clock.served)
    assert drafts == 8 - len(deltas) > 1


@pytest.mark.slow
def test_blocks_that_one_engine_reads_let_another_carry_on(tiny, cuda_engine, half):
    source, target, prompt = cuda_engine(tiny, half), cuda_engine(tiny, half), random_prompt(2 * BLOCK_SIZE + 1)
    expected = tokens_of(run_one(source, request(prompt, 3)))
    hashes = block_hashes(Prompt(prompt), source.card)
    target.scheduler.add(fetching := request(prompt, 3, fetch_from="the source"))
    target.step()
    assert target.copier.write(fetching.attempt, hashes, source.copier.read(hashes)) == 2
    target.scheduler.transfers.end_fetch(fetching.attempt)
    deltas = target.run([])[fetching.attempt]
    assert (deltas[0].prompt.cached_tokens, tokens_of(deltas)) == (2 * BLOCK_SIZE, expected)


@pytest.mark.slow
def test_the_benchmark_times_random_weights(tmp_path, device, cuda_engine, half):
    toy = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    save_checkpoint(tmp_path, QWEN3_0_6B | toy | {"num_key_value_heads": 1}, device.place)
    run = timed(cuda_engine(tmp_path, half, kv_cache_memory_bytes=None))
    assert run(random_requests([3, 3], 3, VOCAB_SIZE)) > 0  # it raises unless every token came

"""Under --reproducible a seeded request has the same tokens and logprobs, to the bit, however it comes to be run."""

import pytest
import torch
import torch.distributed as dist
from msgspec import structs

from tests.worker.checkpoints import make_checkpoint
from tests.worker.ops.cuda.devices import HostDevice
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.protocol.generation import Sampling
from tokenyard.protocol.prompt import block_hashes
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.cuda import attention
from tokenyard.worker.ops.cuda.device import Gpu
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.plain.attention import FP8
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

pytestmark = pytest.mark.slow

SPAN = 64
# The answer begins in one span and ends in the next. Its biases make it repeat the prompt, so that drafts are accepted.
SAMPLING = Sampling(seed=3, top_p=0.9, logit_bias={5: 30, 6: 28})
REQUEST = request([*random_prompt(SPAN - 11), *[5] * 8], 7, SAMPLING, logprobs=3)

ON_GPU = [pytest.param((Gpu, torch.bfloat16, kv), marks=pytest.mark.gpu, id=str(kv)) for kv in (None, FP8)]


@pytest.fixture(scope="module", params=ON_GPU if torch.cuda.is_available() else [(HostDevice, torch.float16, None)])
def start(request, tmp_path_factory):
    (kind, dtype, kv_dtype), folder = request.param, make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")

    def start(**settings):
        ops = CudaOps(kind(), dtype, 1, kv_dtype, reproducible=True)
        ops.graph_sizes = (4,) if kind is HostDevice else ops.graph_sizes
        return load(EngineSettings(str(folder), **{"kv_cache_memory_bytes": 1 << 20} | settings), ops=ops).engine()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "FIXED_SPAN", SPAN)
        yield start


@pytest.fixture(scope="module")
def first(start):
    """The engine that has run the request alone, and its answer there."""
    engine = start()
    return engine, answer(run_one(engine, REQUEST))


def answer(deltas):
    return list(zip(tokens_of(deltas), logprobs_of(deltas), strict=True))


def test_in_a_crowd_that_cuts_its_prompt_into_chunks(start, first):
    crowd = [request(random_prompt(length, length), 4, Sampling(top_k=4)) for length in (3, 20)]
    assert answer(run_one(start(max_num_batched_tokens=27), REQUEST, crowd)) == first[1]


def test_from_the_cache(first):
    deltas = run_one(first[0], REQUEST)
    assert deltas[0].prompt.cached_tokens == 3 * BLOCK_SIZE and answer(deltas) == first[1]


def test_from_a_peers_blocks(start, first):
    engine, hashes = start(), block_hashes(REQUEST.prompt, first[0].card)
    engine.scheduler.add(structs.replace(REQUEST, fetch_from="the peer"))
    engine.step()
    assert engine.copier.write(REQUEST.attempt, hashes, first[0].copier.read(hashes)) == 3
    engine.scheduler.transfers.end_fetch(REQUEST.attempt)
    assert answer(engine.run([])[REQUEST.attempt]) == first[1]


def test_with_speculation(start, first):
    deltas = run_one(start(speculate=3), REQUEST)
    assert max(len(delta.tokens) for delta in deltas) > 1 and answer(deltas) == first[1]


def test_after_a_preemption(start, first):
    engine = start(kv_cache_memory_bytes=6 * first[0].block_bytes)
    deltas = run_one(engine, REQUEST, [request(random_prompt(BLOCK_SIZE - 1), 6)])
    assert engine.scheduler.preemptions and answer(deltas) == first[1]


def test_after_a_failover_that_computes_decoded_tokens_as_a_prompt(start, first):
    resumed = structs.replace(REQUEST, generated=[token for token, _ in first[1][:5]])
    assert answer(run_one(start(), resumed)) == first[1][5:]


@pytest.mark.parametrize(("reproducible", "collective"), [(False, "all_reduce"), (True, "all_gather")])
def test_a_cards_ranks_are_added_in_their_order_and_not_by_nccl(monkeypatch, reproducible, collective):
    called = []
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    for name in ("all_reduce", "all_gather"):
        monkeypatch.setattr(dist, name, lambda *_, name=name: called.append(name))
    TPGroup(0, 4, reproducible).all_reduce(torch.empty(3, device="meta"))
    assert called == [collective]

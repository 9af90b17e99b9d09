"""Tensor-parallel ranks, each in a process of its own, against one rank that holds the whole model."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch

from tests.worker.checkpoints import make_checkpoint
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.ranks import follow, lead

OWN, FOREIGN = random_prompt(50, seed=1), random_prompt(50, seed=2)


def sampled(prompt, **fields):
    return request(prompt, 12, Sampling(seed=3, top_k=20, frequency_penalty=0.5), logprobs=1, **fields)


def blocks_of(engine, prompt):
    return bytes(engine.copier.read(block_hashes(Prompt(prompt), engine.card)))


def as_leader(settings, rendezvous, foreign_blocks):
    """Runs in rank 0's process: one request of its own, and one that resumes from a single rank's blocks."""
    engine = lead(settings, rendezvous)
    own = run_one(engine, sampled(OWN))
    with pytest.raises(IndexError):  # on both ranks, which go on
        engine._runner.read_blocks([[10**9]], memoryview(bytearray(engine.block_bytes)))
    engine.scheduler.add(fetching := sampled(FOREIGN, fetch_from="peer"))
    engine.step()
    [load] = engine.scheduler.transfers.take_loads()
    engine.copier.write(load.attempt, load.hashes, memoryview(foreign_blocks))
    engine.scheduler.transfers.end_fetch(load.attempt)
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in psutil.Process().net_connections()}
    return own, engine.run([])[fetching.attempt], blocks_of(engine, OWN), engine.card, hosts


@pytest.mark.parametrize(
    ("variant", "quantize", "sizes"),
    [
        ("qwen3", "none", {}),
        pytest.param("llama-biases", "none", {}, marks=pytest.mark.slow),  # both ranks hold its one KV head
        pytest.param("qwen3", "int8", {"intermediate_size": 128}, marks=pytest.mark.slow),  # no group is split
    ],
)
def test_two_ranks_match_one_and_exchange_blocks_with_it(tmp_path, make_engine, variant, quantize, sizes):
    whole = make_engine(make_checkpoint(tmp_path, variant, **sizes), quantize=quantize)
    expected = [run_one(whole, sampled(prompt)) for prompt in (OWN, FOREIGN)]
    settings = EngineSettings(str(tmp_path), tensor_parallel=2, colocated_workers=2, quantize=quantize)
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as rendezvous, ProcessPoolExecutor(1, context) as leader:
        stranger = socket.create_connection(rendezvous.getsockname())  # it is first in the queue, with no secret
        stranger.sendall(b"\0\0\0\5guess")
        follower = context.Process(target=follow, args=(settings, 1, address_of(rendezvous)), daemon=True)
        follower.start()
        *streams, blocks, card, hosts = leader.submit(
            as_leader, settings, rendezvous, blocks_of(whole, FOREIGN)
        ).result()
    follower.join(60)

    with stranger, stranger.makefile("rb") as heard:
        assert heard.read().endswith(b"#FAILURE#")
    assert follower.exitcode == 0
    assert (card, hosts) == (whole.card, {"127.0.0.1"})
    assert streams[1][0].prompt.cached_tokens == 48
    for ours, theirs in zip(streams, expected, strict=True):
        assert tokens_of(ours) == tokens_of(theirs)
        logprobs = [[each.logprob for each in logprobs_of(deltas)] for deltas in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    kv = [torch.frombuffer(bytearray(each), dtype=torch.float32) for each in (blocks, blocks_of(whole, OWN))]
    torch.testing.assert_close(*kv, atol=1e-4, rtol=1e-4)


def alone_and_in_a_crowd(settings, rendezvous):
    engine = lead(settings, rendezvous)
    crowds = [], [request(random_prompt(5 + each, each), 3 + 4 * each) for each in range(3)]
    return [logprobs_of(run_one(engine, sampled(OWN, cache_salt=str(len(crowd))), crowd)) for crowd in crowds]


@pytest.mark.slow
def test_three_ranks_give_a_request_the_same_bits_in_any_batch(tmp_path):
    """Two ranks would prove nothing, since their sum is the same in either order."""
    make_checkpoint(tmp_path, num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    settings = EngineSettings(str(tmp_path), tensor_parallel=3, colocated_workers=3)
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as rendezvous, ProcessPoolExecutor(1, context) as leader:
        for rank in (1, 2):
            context.Process(target=follow, args=(settings, rank, address_of(rendezvous)), daemon=True).start()
        alone, in_a_crowd = leader.submit(alone_and_in_a_crowd, settings, rendezvous).result()
    assert len(alone) == 12 and alone == in_a_crowd


def test_a_rank_reads_only_its_share_of_the_weights(tiny, monkeypatch):
    sizes, read = [], Checkpoint.read_stacked
    monkeypatch.setattr(Checkpoint, "read_stacked", lambda *a: (sizes.append((t := read(*a)).numel()), t)[1])
    monkeypatch.setattr(TPGroup, "all_reduce", lambda self, x: x)
    monkeypatch.setattr(TPGroup, "all_gather", lambda self, x, dim: x)
    load(EngineSettings(str(tiny)), TPGroup(1, 2))
    assert 0.5 < sum(sizes) / Checkpoint(tiny).parameters < 0.53


def test_heads_that_do_not_divide_are_refused(tiny):
    with pytest.raises(SetupError, match="4 attention heads and 2 KV heads cannot be divided evenly among 3 ranks"):
        load(EngineSettings(str(tiny)), TPGroup(0, 3))
